//! Allocating and freeing while someone listens. The cached path comes here on one test.

use super::Allocator;
use super::thread;
use crate::device::{Block, BlockSpec, Device, FreeOrder, RangeInfo, Request};
use crate::error::Result;
use crate::trace::Call;
use crate::units::Address;

impl Allocator {
    /// It has its own copy of the cached path, which keeps a recording cheap.
    #[inline(always)]
    pub(super) fn allocate_watched(&self, device: &Device, request: &Request) -> Result<Block> {
        let Request { block: BlockSpec { bytes, tag, .. }, stream, pool, .. } = *request;
        let shortcut = thread::shortcut(device.shortcut_key(stream, pool));
        let cached = || device.allocate_cached(shortcut?, request.block);
        let block = if self.watchers.are_checking() {
            self.obtain_checked(device, request)?
        } else if let Some(block) = cached() {
            block
        } else {
            self.obtain(device, request)?
        };
        self.record(Call::Allocate { device: device.id, address: block.start, bytes, stream }, tag);
        if self.watchers.want_events()
            && let Ok(block) = self.block_around(block.start)
        {
            self.announce(device, &block, false);
        }
        Ok(block)
    }

    #[cold]
    fn obtain_checked(&self, device: &Device, request: &Request) -> Result<Block> {
        let mut request = *request;
        request.block.is_padded = self.options()?.pads_blocks();
        let block = self.obtain(device, &request)?;
        let (_, heap) = self.owner(block.start)?;
        device.checks().start(heap, block).inspect_err(|_| {
            // The first failure is the one to report.
            let _ = device.free(heap, block.start, FreeOrder::Allocating, None);
        })
    }

    #[inline(never)]
    pub(super) fn free_watched(
        &self,
        (device, heap): (&Device, usize),
        address: Address,
        order: FreeOrder,
    ) -> Result<()> {
        let call = match order {
            FreeOrder::Allocating | FreeOrder::Cached => Call::Free { address },
            FreeOrder::On(stream) => Call::FreeOn { address, stream },
            FreeOrder::Idle => Call::FreeIdle { address },
        };
        self.record(call, 0);
        // A check that the driver refuses, as at exit, must not keep the block from being freed.
        if self.watchers.are_checking()
            && let Ok(Some(overrun)) = device.checks().end(heap, address, order)
        {
            self.report_overrun(&overrun);
        }
        if self.watchers.want_events() {
            let announce = |block: &RangeInfo| self.announce(device, block, true);
            return device.free(heap, address, order, Some(&announce));
        }
        let cached = device.free_cached(heap, address, order);
        cached.map_or_else(|| device.free(heap, address, order, None), Ok)
    }

    /// Tells of the blocks that restoring a pool has freed and made.
    pub(super) fn announce_restored(&self, device: &Device, [freed, made]: &[Vec<RangeInfo>; 2]) {
        for block in freed {
            self.record(Call::Free { address: block.span.start }, 0);
        }
        for &RangeInfo { device, span, requested: bytes, stream, tag, .. } in made {
            self.record(Call::Allocate { device, address: span.start, bytes, stream }, tag);
        }
        if self.watchers.want_events() {
            freed.iter().for_each(|block| self.announce(device, block, true));
            made.iter().for_each(|block| self.announce(device, block, false));
        }
    }

    #[inline(always)]
    pub(super) fn record(&self, call: Call, tag: u32) {
        self.files.recorder.record(call, self.tag_text(tag));
    }
}
