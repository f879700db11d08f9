//! Allocating and freeing, and finding a block by its address.

use super::thread::{self, THREAD};
use super::{Allocator, pressure};
use crate::device::{
    Block, BlockSpec, Device, FreeOrder, PoolChoice, PoolId, RangeInfo, Request, SavedBlock, Trim,
};
use crate::error::{Error, ErrorKind, Result};
use crate::trace::Call;
use crate::units::{Address, GRANULE, MAX_REQUEST, MIN_ALIGNMENT, Span, StreamHandle};

/// Where a block should go, beyond its device and stream.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    /// `None` follows the thread's route, then the stream's.
    pool: Option<PoolChoice>,
    alignment: u64,
    may_overflow: bool,
}

impl Placement {
    pub const USUAL: Placement =
        Placement { pool: None, alignment: MIN_ALIGNMENT, may_overflow: true };

    /// An alignment of zero is the usual one.
    #[inline(always)]
    pub fn new(pool: Option<PoolChoice>, alignment: u64) -> Result<Placement> {
        if alignment > GRANULE || alignment & alignment.wrapping_sub(1) != 0 {
            return Err(Error::invalid_argument(format!(
                "an alignment is a power of two of at most 2 MiB, not {alignment}"
            )));
        }
        Ok(Placement { pool, alignment: alignment.max(MIN_ALIGNMENT), may_overflow: true })
    }

    pub fn without_overflow(self) -> Placement {
        Placement { may_overflow: false, ..self }
    }
}

impl Allocator {
    pub fn allocate(&self, device: &Device, bytes: u64, stream: StreamHandle) -> Result<Block> {
        self.allocate_with(device, bytes, stream, Placement::USUAL)
    }

    /// Zero bytes give an empty block at address zero, and touch nothing.
    #[inline(always)]
    pub fn allocate_with(
        &self,
        device: &Device,
        bytes: u64,
        stream: StreamHandle,
        placement: Placement,
    ) -> Result<Block> {
        let cached = self.allocate_cached(device, bytes, stream, placement);
        cached.map_or_else(|| self.allocate_slowly(device, bytes, stream, placement), Ok)
    }

    /// The part of [`Allocator::allocate_with`] that cannot fail or block.
    #[inline(always)]
    pub(crate) fn allocate_cached(
        &self,
        device: &Device,
        bytes: u64,
        stream: StreamHandle,
        Placement { pool, alignment, .. }: Placement,
    ) -> Option<Block> {
        if !(1..=MAX_REQUEST).contains(&bytes) || self.watchers.are_listening() {
            return None;
        }
        let (routed, tag) = THREAD.with(|thread| (thread.pool.get(), thread.tag.get()));
        let shortcut = thread::shortcut(device.shortcut_key(stream, pool.unwrap_or(routed)))?;
        device.allocate_cached(shortcut, BlockSpec { bytes, alignment, tag, is_padded: false })
    }

    #[inline(never)]
    fn allocate_slowly(
        &self,
        device: &Device,
        bytes: u64,
        stream: StreamHandle,
        Placement { pool, alignment, may_overflow }: Placement,
    ) -> Result<Block> {
        if !(1..=MAX_REQUEST).contains(&bytes) {
            return self.empty_or_absurd(device, bytes, stream);
        }
        let (routed, tag) = THREAD.with(|thread| (thread.pool.get(), thread.tag.get()));
        let block = BlockSpec { bytes, alignment, tag, is_padded: false };
        let pool = pool.unwrap_or(routed);
        self.allocate_uncached(
            device,
            &Request { block, stream, pool, may_overflow, is_optional: false },
        )
    }

    #[inline(always)]
    pub(super) fn allocate_uncached(&self, device: &Device, request: &Request) -> Result<Block> {
        if self.watchers.are_listening() {
            return self.allocate_watched(device, request);
        }
        self.obtain(device, request)
    }

    #[inline(never)]
    pub(super) fn obtain(&self, device: &Device, request: &Request) -> Result<Block> {
        self.using(device, || pressure::obtain(self, device, request))
    }

    #[cold]
    fn empty_or_absurd(&self, device: &Device, bytes: u64, stream: StreamHandle) -> Result<Block> {
        if bytes == 0 {
            return Ok(Span { start: Address(0), len: 0 });
        }
        let (block, pool) = (BlockSpec::of(bytes), PoolChoice::DEFAULT);
        let request = Request { block, stream, pool, may_overflow: false, is_optional: false };
        Err(self.refuse(device, &request, None))
    }

    /// Freeing address zero does nothing.
    pub fn free(&self, address: Address, order: FreeOrder) -> Result<()> {
        self.free_cached(address, order).map_or_else(|| self.free_slowly(address, order), Ok)
    }

    /// The part of [`Allocator::free`] that cannot fail or block.
    #[inline(always)]
    pub(crate) fn free_cached(&self, address: Address, order: FreeOrder) -> Option<()> {
        let owner = self.directory.owner(address).filter(|_| !self.watchers.are_listening())?;
        self.numbered(owner.device_number())?.free_cached(owner.heap(), address, order)
    }

    #[inline(never)]
    pub(crate) fn free_slowly(&self, address: Address, order: FreeOrder) -> Result<()> {
        if address == Address(0) {
            return Ok(());
        }
        let (device, heap) = self.owner(address)?;
        if self.watchers.are_listening() {
            return self.free_watched((device, heap), address, order);
        }
        device.free(heap, address, order, None)
    }

    /// Notes that `stream` uses the block too, until it is freed.
    pub fn mark_used(&self, address: Address, stream: StreamHandle) -> Result<()> {
        if address == Address(0) {
            return Ok(());
        }
        let (device, heap) = self.owner(address)?;
        device.mark_used(heap, address, stream)?;
        self.record(Call::Use { address, stream }, 0);
        Ok(())
    }

    /// Gives back idle memory of all the device's pools.
    pub fn trim(&self, device: &Device, trim: Trim) -> Result<()> {
        if device.is_initialized() {
            self.record(Call::Trim { device: device.id, keep_bytes: trim.keep.bytes() }, 0);
        }
        device.trim(None, trim)?;
        if trim.keep.bytes() == 0 && !trim.keeps_host_pages {
            self.trim_parking(device);
        }
        Ok(())
    }

    pub fn block_around(&self, address: Address) -> Result<RangeInfo> {
        let (device, heap) = self.owner(address)?;
        device.block_around(heap, address)
    }

    /// The device, and the index of the heap there, whose memory `address` is in.
    pub fn owner(&self, address: Address) -> Result<(&Device, usize)> {
        let owner = self.directory.owner(address);
        let found =
            owner.and_then(|owner| Some((self.numbered(owner.device_number())?, owner.heap())));
        found.ok_or_else(|| foreign(address))
    }

    /// Sends this thread's allocations on the pool's device to it. Returns the former pool.
    pub fn route_thread(&self, pool: Option<PoolId>) -> Option<PoolId> {
        let choice = pool.map_or(PoolChoice::ROUTED, PoolChoice::by_thread);
        THREAD.with(|thread| thread.pool.replace(choice)).id()
    }

    /// The pool that [`Allocator::route_thread`] has chosen, unless it has been released since.
    pub fn pool_of_thread(&self) -> Option<PoolId> {
        THREAD.with(|thread| thread.pool.get()).id().filter(|&id| self.device_of_pool(id).is_ok())
    }

    /// Like [`Device::wake`], and it asks the neighbours for memory if it must.
    pub fn wake(&self, pool: PoolId) -> Result<()> {
        let device = self.device_of_pool(pool)?;
        self.with_parking_paused(device, || pressure::wake(self, device, pool))
    }

    pub fn sleep(&self, pool: PoolId, keeps_contents: bool) -> Result<()> {
        let device = self.device_of_pool(pool)?;
        self.with_parking_paused(device, || device.sleep(pool, keeps_contents))
    }

    /// Makes exactly the `saved` blocks of a pool live.
    pub fn restore_pool(&self, pool: PoolId, saved: &[SavedBlock]) -> Result<()> {
        let device = self.device_of_pool(pool)?;
        self.announce_restored(device, &device.restore_pool(pool, saved)?);
        Ok(())
    }
}

#[cold]
fn foreign(address: Address) -> Error {
    let message = format!("{address} is not a block of vralloc's, or was freed already");
    Error::new(ErrorKind::InvalidPointer, message)
}
