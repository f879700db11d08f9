//! The calls on parked blocks: the allocations and frees around what `parking` decides.

use std::time::Duration;

use super::{Allocator, Target};
use crate::device::{Block, Device, FreeOrder, Request};
use crate::error::{Error, ErrorKind, Result};
use crate::parking::{Caller, Loan, Order, ParkedId, Release, Urgency, Wanted};
use crate::trace::Call;
use crate::units::{Address, StreamHandle};

const LEAVERS_POLLS: u32 = 200;

impl Allocator {
    /// Takes over a block whose last use is queued on `stream`, or ordered before it.
    pub fn park(&self, address: Address, stream: StreamHandle, order: Order) -> Result<ParkedId> {
        let (device, heap) = self.owner(address)?;
        let block = device.block_around(heap, address)?;
        if block.span.start != address {
            let message = format!("{address} is inside a block, not at its start");
            return Err(Error::new(ErrorKind::InvalidPointer, message));
        }
        if !device.id.kind.is_gpu() {
            return Err(Error::unsupported("only GPU memory can be parked"));
        }
        let caller = Caller::named(device, stream)?;
        let id = self.parking.lot(device).park(&caller, &block, order)?;
        self.record(Call::Park { address }, 0);
        Ok(id)
    }

    /// The block, for work on `stream` until [`Allocator::return_parked`].
    pub fn borrow_parked(&self, id: ParkedId, stream: StreamHandle) -> Result<(&Device, Block)> {
        self.bring_back(id, stream, false)
    }

    /// The block, for good.
    pub fn unpark(&self, id: ParkedId, stream: StreamHandle) -> Result<(&Device, Block)> {
        self.bring_back(id, stream, true)
    }

    pub fn return_parked(
        &self,
        id: ParkedId,
        stream: StreamHandle,
        has_changed: bool,
    ) -> Result<()> {
        let caller = Caller::named(self.device_of_parked(id)?, stream)?;
        let address = self.parking.lot(caller.device).take_back(&caller, id, has_changed)?;
        self.record(Call::Park { address }, 0);
        self.fetch_ahead(&caller);
        Ok(())
    }

    /// Starts to fetch the block, if there is room for it.
    pub fn prefetch_parked(&self, id: ParkedId, stream: StreamHandle) -> Result<()> {
        let caller = Caller::named(self.device_of_parked(id)?, stream)?;
        let wanted = self.parking.lot(caller.device).wanted_for(id)?;
        match wanted.filter(|_| caller.is_eager).map(|wanted| self.fetch(&caller, wanted, true)) {
            Some(Err(error)) if !error.is_out_of_memory() => Err(error),
            _ => Ok(()),
        }
    }

    pub fn free_parked(&self, id: ParkedId) -> Result<()> {
        let device = self.device_of_parked(id)?;
        let release = self.parking.lot(device).discard(device, id)?;
        release.into_iter().for_each(|release| self.release(release));
        Ok(())
    }

    fn device_of_parked(&self, id: ParkedId) -> Result<&Device> {
        let device = self.known_device(Target::gpu(id.gpu())).ok().flatten();
        device.ok_or_else(|| id.unknown())
    }

    fn bring_back(
        &self,
        id: ParkedId,
        stream: StreamHandle,
        is_for_good: bool,
    ) -> Result<(&Device, Block)> {
        let device = self.device_of_parked(id)?;
        let caller = Caller::named(device, stream)?;
        let block = loop {
            let loan = self.parking.lot(device).lend(&caller, id)?;
            match loan {
                Loan::Made(block) => break block,
                Loan::OnceHostHasWaited(point) => point.wait()?,
                Loan::OnceFetched(wanted) if caller.is_eager => {
                    self.fetch(&caller, wanted, false)?;
                }
                Loan::OnceFetched(wanted) => {
                    // The copy is made once and now, outside the graph.
                    let stand_in = self.parking.lot(device).stand_in(&caller)?;
                    self.fetch(&Caller::on(device, stand_in)?, wanted, false)?;
                }
            }
        };
        // A graph must keep the memory.
        if !caller.is_eager {
            let marked = self.mark_used(block.start, stream);
            marked.inspect_err(|_| self.parking.lot(device).cancel_loan(device, id))?;
        }
        if is_for_good {
            self.parking.lot(device).forget(id);
            device.unmark_parked(block.start, id.0, Some(&caller.stream));
        }
        self.record(Call::Unpark { address: block.start }, 0);
        if caller.is_eager {
            self.fetch_ahead(&caller);
        }
        Ok((device, block))
    }

    /// Whether it has begun a fetch. Another thread may have got there first.
    fn fetch(&self, caller: &Caller<'_>, wanted: Wanted, is_optional: bool) -> Result<bool> {
        let (Wanted { id, block, pool, .. }, stream) = (wanted, caller.stream.handle);
        let request = Request { block, stream, pool, may_overflow: true, is_optional };
        let address = self.allocate_uncached(caller.device, &request)?.start;
        let fetched = self.parking.lot(caller.device).fetch(caller, id, address, is_optional);
        match fetched {
            Ok(true) => {}
            Ok(false) => self.free_surely(address, FreeOrder::Allocating),
            Err(_) => self.free_surely(address, FreeOrder::On(StreamHandle::NONE)),
        }
        fetched
    }

    /// Fetches the blocks that are needed next, while there is room or a commuter can give way.
    /// Whatever fails here is tried again when the block is asked for.
    fn fetch_ahead(&self, caller: &Caller<'_>) {
        let lot = || self.parking.lot(caller.device);
        let mut has_unseated = false;
        loop {
            let Some((wanted, has_room)) = lot().next_to_fetch(caller) else { return };
            let may_fit = std::mem::take(&mut has_unseated) || has_room;
            if may_fit && self.fetch(caller, wanted, true).unwrap_or(false) {
                continue;
            }
            if has_room || wanted.order == Order::Stacked {
                return;
            }
            let Some(release) = lot().unseat_for(caller, wanted.id) else { return };
            self.release(release);
            has_unseated = true;
        }
    }

    fn release(&self, release: Release) {
        self.free_surely(release.address, release.order);
    }

    /// A free fails only if the driver cannot tell of a capture, which one with no stream never asks.
    fn free_surely(&self, address: Address, order: FreeOrder) {
        let free = |order| self.free(address, order);
        let _ = free(order).or_else(|_| free(FreeOrder::On(StreamHandle::NONE)));
    }

    pub(super) fn has_parked_blocks(&self, device: &Device) -> bool {
        self.parking.lot_if_used(device).is_some_and(|lot| lot.has_blocks_here())
    }

    /// Moves parked blocks to the host for a request that has found no room. False if none can go.
    pub(super) fn evict_for(&self, device: &Device, request: &Request, urgency: Urgency) -> bool {
        let caller = self.has_parked_blocks(device).then(|| Caller::on(device, request.stream));
        let Some(Ok(caller)) = caller else { return false };
        let releases = self.parking.lot(device).make_room(&caller, request, urgency);
        releases.into_iter().map(|release| self.release(release)).count() > 0
    }

    /// Other threads may have evicted blocks, and not freed them yet. False if nothing is parked.
    pub(super) fn wait_for_evictions(&self, device: &Device) -> bool {
        let is_leaving = || self.parking.lot_if_used(device).map(|lot| lot.has_leavers());
        // It is bounded, since this very thread may be in a callback of such a free.
        for _ in (0..LEAVERS_POLLS).take_while(|_| is_leaving() == Some(true)) {
            std::thread::sleep(Duration::from_millis(1));
        }
        is_leaving().is_some()
    }

    /// Gives back the pinned memory that holds no copy. False if there is none.
    pub(super) fn trim_parking(&self, device: &Device) -> bool {
        let slabs = self.parking.lot_if_used(device).map(|mut lot| lot.take_idle_slabs(device));
        slabs.is_some_and(|mut slabs| {
            let has_released = slabs.release(device);
            self.parking.lot(device).keep_slabs(slabs);
            has_released
        })
    }

    /// No copy of a parked block begins while `swap` changes the pages under live blocks.
    pub(super) fn with_parking_paused<T>(&self, device: &Device, swap: impl FnOnce() -> T) -> T {
        let is_used = self.parking.lot_if_used(device).map(|mut lot| lot.set_paused(true));
        let outcome = swap();
        is_used.inspect(|()| self.parking.lot(device).set_paused(false));
        outcome
    }
}
