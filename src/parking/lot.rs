//! What happens to one device's parked blocks.
//!
//! A block leaves the GPU only once a whole copy of it is queued, and its copy is dropped only once
//! a whole fetch is. So whatever fails, one of the two is intact.

use std::sync::Arc;

use super::ParkedId;
use super::forecast::{Forecast, part};
use super::lanes::{Caller, Direction, Lanes, Point};
use super::queue::{Entry, Order, Queue, SEATS};
use super::store::{IdleSlabs, Store};
use crate::device::{BlockSpec, Device, FreeOrder, PoolChoice, PoolId, RangeInfo, Request};
use crate::driver::Transfer;
use crate::error::{Error, Result};
use crate::units::{Address, SizeClass, Span, StreamHandle};

/// While more than this part of the capacity is not live, caches give way before parked blocks do.
const CACHE_SHARE: f64 = 1.0 / 10.0;
/// At least this part of a request leaves at a time, though it should fit by the figures.
const LEAST_SHARE: f64 = 1.0 / 16.0;

/// A block for the caller to free.
#[must_use]
pub struct Release {
    pub address: Address,
    pub order: FreeOrder,
    _leaver: Arc<()>,
}

/// A block for the caller to allocate, and then to pass to [`Lot::fetch`].
#[derive(Clone, Copy)]
pub struct Wanted {
    pub id: ParkedId,
    pub block: BlockSpec,
    pub pool: PoolChoice,
    pub order: Order,
}

/// How far [`Lot::lend`] has got.
pub enum Loan {
    Made(Span),
    OnceFetched(Wanted),
    OnceHostHasWaited(Point),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    /// Caches have not been emptied yet, so it acts only on a shortage that it knows or expects.
    Early,
    Late,
}

#[derive(Default)]
pub struct Lot {
    queue: Queue,
    store: Store,
    lanes: Lanes,
    forecast: Forecast,
    serials: u64,
    /// The commuter that was returned last, if it had changed. Whatever took its seat now would wait
    /// for the whole of its copy.
    written_last: Option<ParkedId>,
    /// Each [`Release`] has a reference.
    leavers: Arc<()>,
    /// Sleeps and wakes in progress, which change the pages under blocks.
    pauses: u32,
    /// Why the last block that should have left could not.
    refusal: Option<Error>,
}

fn lost() -> Error {
    Error::invalid_state("the block was lost when its GPU was reset")
}

fn wanted(id: ParkedId, entry: &Entry) -> Wanted {
    let block = BlockSpec { tag: entry.tag, ..BlockSpec::of(entry.bytes) };
    let pool = entry.pool.map_or(PoolChoice::DEFAULT, PoolChoice::by_thread);
    Wanted { id, block, pool, order: entry.order }
}

impl Lot {
    pub fn park(
        &mut self,
        caller: &Caller<'_>,
        block: &RangeInfo,
        order: Order,
    ) -> Result<ParkedId> {
        let address = block.span.start;
        let entry = Entry {
            last: caller.now()?,
            bytes: block.requested,
            pool: block.pool,
            tag: block.tag,
            order,
            turn: None,
            address: Some(address),
            copy: None,
            is_commuter: false,
            is_early: false,
        };
        self.serials += 1;
        let id = ParkedId::new(self.serials, caller.device.id.index);
        caller.device.mark_parked(address, id.0, &caller.stream)?;
        self.queue.insert(id, entry);
        self.line_up(caller, id);
        Ok(id)
    }

    /// Ends a loan, and returns the block's address.
    pub fn take_back(
        &mut self,
        caller: &Caller<'_>,
        id: ParkedId,
        has_changed: bool,
    ) -> Result<Address> {
        let entry = self.queue.get(id)?;
        let address = entry.address.filter(|_| entry.turn.is_none());
        let address = address.ok_or_else(|| Error::invalid_state("the block is not borrowed"))?;
        let now = caller.now()?;
        let stale = self.queue.change(id, |entry| {
            entry.last = now;
            entry.copy.take_if(|copy| has_changed || copy.is_lost())
        });
        stale.into_iter().for_each(|copy| self.store.put_back(copy));
        self.line_up(caller, id);
        Ok(address)
    }

    /// Gives a block its turn, and starts the copies that a coming shortage will need.
    fn line_up(&mut self, caller: &Caller<'_>, id: ParkedId) {
        let before = self.queue.totals();
        let entry = self.queue.get(id).expect("the block is parked");
        let (bytes, order, is_stale) = (entry.bytes, entry.order, entry.copy.is_none());
        let goes_now = entry.is_commuter && before.on_host_only > 0 && self.may_copy(caller, entry);
        let turn = self.queue.next_turn(order);
        self.queue.change(id, |entry| entry.turn = Some(turn));
        if order == Order::Stacked {
            self.forecast.note_parked(bytes, before.stacked, || caller.device.live_bytes_here());
            self.copy_ahead(caller);
        } else if goes_now {
            self.written_last = is_stale.then_some(id);
            // It is tried again when the block has to leave.
            let _ = self.copy_out(caller.device, id);
        }
        self.publish(caller.device);
    }

    fn copy_ahead(&mut self, caller: &Caller<'_>) {
        while self.queue.totals().stacked_with_copy < self.forecast.wanted_copies() {
            let next = self.queue.here().find(|(_, entry)| {
                entry.order == Order::Stacked
                    && entry.copy.is_none()
                    && self.may_copy(caller, entry)
            });
            let Some((id, _)) = next else { return };
            self.forecast.note_copy();
            if self.copy_out(caller.device, id).is_err() {
                return;
            }
        }
    }

    /// Its pool is awake, and no sleep or wake is changing pages.
    fn may_touch(&self, device: &Device, entry: &Entry) -> bool {
        self.pauses == 0 && !device.is_asleep(entry.pool)
    }

    fn may_copy(&self, caller: &Caller<'_>, entry: &Entry) -> bool {
        self.may_touch(caller.device, entry)
            && entry.last.owner().context.is_alive()
            && caller.can_order(&entry.last)
    }

    /// The block is on the GPU, and its last work can be ordered. Does nothing if it has a copy.
    fn copy_out(&mut self, device: &Device, id: ParkedId) -> Result<()> {
        let entry = self.queue.get(id)?;
        let Some(start) = entry.address.filter(|_| entry.copy.is_none()) else { return Ok(()) };
        let (block, owner) = (Span { start, len: entry.bytes }, entry.last.owner().clone());
        let (mut copy, mut after) = self.store.take(device, entry.bytes, &entry.last)?;
        after.push(entry.last.clone());
        let lane = (device, &owner, Direction::ToHost);
        let queued = self.lanes.copy(lane, &after, &copy.transfers_from(block));
        copy.last = queued.clone().unwrap_or_else(|_| Point::after_everything(&owner));
        self.queue.change(id, |entry| entry.last = copy.last.clone());
        match queued {
            Ok(_) => self.queue.change(id, |entry| entry.copy = Some(copy)),
            Err(_) => self.store.put_back(copy),
        }
        queued.map(drop)
    }

    /// How to free a block after `last`, with no wait by any stream but the one that it follows.
    fn order_after(&mut self, caller: &Caller<'_>, last: &Point) -> Result<FreeOrder> {
        if caller.is_eager && last.is_of(&caller.stream) && caller.follow(last)? {
            return Ok(FreeOrder::On(caller.stream.handle));
        }
        self.order_aside(caller.device, last, caller.can_order(last))
    }

    fn order_aside(&mut self, device: &Device, last: &Point, can_order: bool) -> Result<FreeOrder> {
        if last.is_passed() {
            return Ok(FreeOrder::Idle);
        }
        if !can_order {
            return Ok(FreeOrder::On(StreamHandle::NONE));
        }
        let lane = (device, last.owner(), Direction::ToHost);
        self.lanes.copy(lane, std::slice::from_ref(last), &[])?;
        Ok(FreeOrder::On(self.lanes.stream(device, last.owner(), Direction::ToHost)?.handle))
    }

    fn evict(&mut self, caller: &Caller<'_>, id: ParkedId) -> Result<(Release, u64)> {
        self.copy_out(caller.device, id)?;
        let last = self.queue.get(id)?.last.clone();
        let order = self.order_after(caller, &last)?;
        let (address, bytes, was_early) = self.queue.change(id, |entry| {
            entry.is_commuter = entry.order == Order::InTurn;
            let address = entry.address.take().expect("the block is on the GPU");
            (address, entry.bytes, std::mem::take(&mut entry.is_early))
        });
        caller.device.unmark_parked(address, id.0, None);
        if was_early {
            self.forecast.note_wasted_fetch(bytes);
        }
        self.publish(caller.device);
        Ok((Release { address, order, _leaver: self.leavers.clone() }, bytes))
    }

    /// The blocks that leave so that `request` may fit. None do if that could not help.
    pub fn make_room(
        &mut self,
        caller: &Caller<'_>,
        request: &Request,
        urgency: Urgency,
    ) -> Vec<Release> {
        let (device, bytes) = (caller.device, request.block.bytes);
        let full_pool = device.pool_at_its_limit(request);
        let (allocated, capacity) = (device.live_bytes_here(), device.capacity());
        let lack = (allocated + bytes).saturating_sub(capacity);
        let totals = self.queue.totals();
        let is_hopeless = bytes > device.properties.total_bytes
            || (lack > totals.parked - totals.on_host_only && !device.may_overflow(request));
        // A small block needs a new page, which no large hole becomes without a wait.
        let may_be_cached = SizeClass::of(bytes) == SizeClass::Small
            || allocated + bytes + part(capacity, CACHE_SHARE) < capacity;
        if is_hopeless || (urgency == Urgency::Early && may_be_cached) {
            return Vec::new();
        }
        let may_copy = urgency == Urgency::Late || self.forecast.is_short();
        let (mut releases, mut missing) = (Vec::new(), lack.max(part(bytes, LEAST_SHARE)).max(1));
        self.refusal = None;
        while missing > 0 {
            let may_copy = may_copy && self.refusal.is_none();
            let Some(id) = self.next_to_leave(caller, full_pool, may_copy) else { break };
            match self.evict(caller, id) {
                Ok((release, bytes)) => {
                    releases.push(release);
                    missing = missing.saturating_sub(bytes);
                }
                // Those that have a copy may still leave.
                Err(error) if may_copy => self.refusal = Some(error),
                Err(_) => break,
            }
        }
        if !releases.is_empty() {
            let demand = allocated + bytes + totals.on_host_only;
            self.forecast.note_shortage(bytes, demand, self.queue.totals().on_host_only, capacity);
            self.copy_ahead(caller);
        }
        releases
    }

    fn next_to_leave(
        &self,
        caller: &Caller<'_>,
        only_of: Option<PoolId>,
        may_copy: bool,
    ) -> Option<ParkedId> {
        self.queue.next_to_leave(|entry| {
            (may_copy || entry.copy.is_some())
                && (only_of.is_none() || entry.pool == only_of)
                && self.may_copy(caller, entry)
        })
    }

    /// Call it again once what it asks for is done.
    pub fn lend(&mut self, caller: &Caller<'_>, id: ParkedId) -> Result<Loan> {
        let entry = self.unlent(id)?;
        let Some(start) = entry.address else {
            let copy = entry.copy.as_ref().expect("a block that has left has a copy");
            if copy.is_lost() {
                return Err(lost());
            }
            return Ok(match caller.can_order(&copy.last) {
                true => Loan::OnceFetched(wanted(id, entry)),
                false => Loan::OnceHostHasWaited(copy.last.clone()),
            });
        };
        if !caller.device.still_has_parked(start, id.0) {
            return Err(lost());
        }
        if !caller.follow(&entry.last)? {
            return Ok(Loan::OnceHostHasWaited(entry.last.clone()));
        }
        let len = entry.bytes;
        self.queue.change(id, |entry| (entry.turn, entry.is_early) = (None, false));
        self.publish(caller.device);
        Ok(Loan::Made(Span { start, len }))
    }

    /// Undoes a loan that the program has not seen.
    pub fn cancel_loan(&mut self, device: &Device, id: ParkedId) {
        let turn = self.queue.next_turn(Order::Stacked);
        self.queue.change(id, |entry| entry.turn = Some(turn));
        self.publish(device);
    }

    /// Makes a loan last for good.
    pub fn forget(&mut self, id: ParkedId) {
        self.queue.remove(id).copy.into_iter().for_each(|copy| self.store.put_back(copy));
    }

    pub fn discard(&mut self, device: &Device, id: ParkedId) -> Result<Option<Release>> {
        let entry = self.unlent(id)?;
        let (address, last) = (entry.address, entry.last.clone());
        let can_order = last.has_an_event() && device.driver.can_wait_across_streams();
        let release =
            address.filter(|&address| device.unmark_parked(address, id.0, None)).map(|address| {
                let order = self.order_aside(device, &last, can_order);
                let order = order.unwrap_or(FreeOrder::On(StreamHandle::NONE));
                Release { address, order, _leaver: self.leavers.clone() }
            });
        self.forget(id);
        self.publish(device);
        Ok(release)
    }

    fn unlent(&self, id: ParkedId) -> Result<&Entry> {
        let entry = self.queue.get(id)?;
        entry.turn.map(|_| entry).ok_or_else(|| {
            Error::invalid_state(
                "the block is borrowed: return it with vralloc_parked_return first",
            )
        })
    }

    /// What to allocate for `id`, unless it is on the GPU.
    pub fn wanted_for(&self, id: ParkedId) -> Result<Option<Wanted>> {
        let entry = self.queue.get(id)?;
        Ok(entry.address.is_none().then(|| wanted(id, entry)))
    }

    /// Queues the copy to `start`, which was just allocated on the caller's stream. False if that
    /// is not needed any more, or not possible yet.
    pub fn fetch(
        &mut self,
        caller: &Caller<'_>,
        id: ParkedId,
        start: Address,
        is_optional: bool,
    ) -> Result<bool> {
        let entry = self.queue.get(id).ok().filter(|entry| entry.address.is_none());
        // Its pool may be going to sleep, which the caller has no reason to know.
        let entry = entry.filter(|entry| !is_optional || self.may_touch(caller.device, entry));
        let Some((copy, len)) = entry.and_then(|entry| Some((entry.copy.as_ref()?, entry.bytes)))
        else {
            return Ok(false);
        };
        if copy.is_lost() || !caller.can_order(&copy.last) {
            return Ok(false);
        }
        let mut transfers = copy.transfers_from(Span { start, len });
        transfers.iter_mut().for_each(|Transfer { from, to, .. }| std::mem::swap(from, to));
        let lane = (caller.device, &caller.stream, Direction::ToGpu);
        let queued = self.lanes.copy(lane, &[copy.last.clone(), caller.now()?], &transfers);
        self.queue.change(id, |entry| {
            let end = queued.clone().unwrap_or_else(|_| Point::after_everything(&caller.stream));
            entry.copy.iter_mut().for_each(|copy| copy.last = end.clone());
            (entry.last, entry.is_early) = (end, queued.is_ok());
            entry.address = queued.is_ok().then_some(start);
        });
        self.publish(caller.device);
        queued.and_then(|_| caller.device.mark_parked(start, id.0, &caller.stream)).map(|()| true)
    }

    /// The first block on the host that the caller's stream will need, and whether it has room.
    pub fn next_to_fetch(&self, caller: &Caller<'_>) -> Option<(Wanted, bool)> {
        let (id, entry) = self.queue.away().find(|(_, entry)| entry.last.is_of(&caller.stream))?;
        let room = caller.device.capacity().saturating_sub(caller.device.live_bytes_here());
        Some((wanted(id, entry), room >= entry.bytes + self.forecast.margin()))
    }

    /// Frees a seat for the commuter `id`.
    pub fn unseat_for(&mut self, caller: &Caller<'_>, id: ParkedId) -> Option<Release> {
        let turn = self.queue.get(id).ok()?.turn;
        let may_leave =
            |entry: &Entry| entry.last.is_of(&caller.stream) && self.may_copy(caller, entry);
        let leaver = if self.queue.totals().commuters_here < SEATS as u64 {
            self.queue.next_commuter(may_leave)?
        } else {
            let mut later = self.queue.here().take_while(|(_, entry)| entry.turn > turn);
            let is_ready = |entry: &Entry| entry.is_commuter && may_leave(entry);
            later.find(|(other, entry)| Some(*other) != self.written_last && is_ready(entry))?.0
        };
        self.evict(caller, leaver).ok().map(|(release, _)| release)
    }

    /// A stream of our own, on which to fetch for one that is capturing.
    pub fn stand_in(&mut self, caller: &Caller<'_>) -> Result<StreamHandle> {
        Ok(self.lanes.stream(caller.device, &caller.stream, Direction::ToGpu)?.handle)
    }

    pub fn has_blocks_here(&self) -> bool {
        self.queue.here().next().is_some()
    }

    pub fn has_leavers(&self) -> bool {
        Arc::strong_count(&self.leavers) > 1
    }

    pub fn take_refusal(&mut self) -> Option<Error> {
        self.refusal.take()
    }

    pub fn set_paused(&mut self, is_paused: bool) {
        self.pauses = if is_paused { self.pauses + 1 } else { self.pauses - 1 };
    }

    /// With nothing parked the job is over, and says nothing about the next.
    pub fn take_idle_slabs(&mut self, device: &Device) -> IdleSlabs {
        if self.queue.totals().parked == 0 {
            self.forecast = Forecast::default();
        }
        self.store.take_idle_slabs(device)
    }

    pub fn keep_slabs(&mut self, slabs: IdleSlabs) {
        self.store.keep(slabs);
    }

    fn publish(&self, device: &Device) {
        let totals = self.queue.totals();
        device.note_parked(totals.parked, totals.on_host_only);
    }
}
