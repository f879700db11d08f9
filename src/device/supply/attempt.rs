//! One attempt to supply a request: the pool's figures as it began, and what follows from them.

use std::cell::{Cell, OnceCell};

use super::Reach;
use crate::device::fencing;
use crate::device::request::Block;
use crate::device::route::Route;
use crate::driver::Place;
use crate::error::Result;
use crate::heap::{Idle, Placed, Taken};
use crate::memory::{Extent, Memory};
use crate::order::{Barrier, PlannedFence, Stream};
use crate::policy::{BlockSpec, Effort, Need, PageRequest, Readiness, Waiter, is_frugal, is_roomy};
use crate::pools::{Figures, HeapGuard, HeapId, Pool, Pools, Turn};
use crate::range::{NodeId, Stamp};
use crate::stats::Counter;
use crate::units::Span;

/// The context of the heap's stream is entered throughout.
pub struct Attempt<'a> {
    pools: &'a Pools,
    memory: &'a Memory,
    turn: &'a Turn<'a>,
    route: &'a Route<'a>,
    /// The heap's.
    stream: &'a Stream,
    spec: BlockSpec,
    need: Need,
    effort: Effort,
    reach: Reach,
    /// Those of the heaps that could give memory to this one, with this request's bytes as live.
    family: Figures,
    /// What they may hold before growing is worse than reusing.
    allowance: u64,
    free_bytes: OnceCell<u64>,
    lack: Cell<u64>,
}

impl<'a> Attempt<'a> {
    pub fn new(
        (pools, memory): (&'a Pools, &'a Memory),
        turn: &'a Turn<'a>,
        route: &'a Route<'a>,
        spec: BlockSpec,
        effort: Effort,
        reach: Reach,
        stream: &'a Stream,
    ) -> Attempt<'a> {
        let pool = route.pool();
        let need = pool.strategy().need(&spec, effort >= Effort::Tight);
        let mut family = pools.heaps().figures_of(pool);
        family.live += need.block_len;
        pool.growth().note_allocated(family.ever_allocated);
        let allowance = match effort {
            Effort::Usual => pool.growth().allowance(family.live, pool.options()),
            Effort::Tight | Effort::Waiting | Effort::Last => 0,
        };
        let (free_bytes, lack) = Default::default();
        Attempt {
            pools,
            memory,
            turn,
            route,
            stream,
            spec,
            need,
            effort,
            reach,
            family,
            allowance,
            free_bytes,
            lack,
        }
    }

    pub fn pools(&self) -> &'a Pools {
        self.pools
    }

    pub fn memory(&self) -> &'a Memory {
        self.memory
    }

    pub fn turn(&self) -> &'a Turn<'a> {
        self.turn
    }

    pub fn route(&self) -> &'a Route<'a> {
        self.route
    }

    pub fn pool(&self) -> &'a Pool {
        self.route.pool()
    }

    pub fn heap(&self) -> HeapGuard<'a> {
        self.route.heap()
    }

    pub fn stream(&self) -> &'a Stream {
        self.stream
    }

    pub fn spec(&self) -> &BlockSpec {
        &self.spec
    }

    pub fn need(&self) -> Need {
        self.need
    }

    pub fn effort(&self) -> Effort {
        self.effort
    }

    pub fn reach(&self) -> Reach {
        self.reach
    }

    pub fn is_tight(&self) -> bool {
        self.effort >= Effort::Tight
    }

    pub fn family(&self) -> &Figures {
        &self.family
    }

    // Whether to grow.

    pub fn may_grow_by(&self, bytes: u64) -> bool {
        self.family.reserved + bytes <= self.allowance && bytes <= self.room_under_limits()
    }

    /// Whether memory may be spent to save time.
    fn may_spend(&self) -> bool {
        !self.is_tight() && !is_frugal(self.pool().options())
    }

    /// Whether the pool may grow by `bytes` after all, since reuse is costing it too much.
    pub fn try_raise(&mut self, bytes: u64) -> bool {
        let (Figures { reserved, live, .. }, options) = (self.family, self.pool().options());
        let room = || self.room_under_limits().min(self.free_bytes());
        // What it holds too much already could not be helped, and is not charged.
        let excess = (reserved + bytes).saturating_sub(self.allowance).min(bytes);
        let is_granted = self.may_spend()
            && is_roomy(bytes, reserved, room())
            && self.pool().growth().try_raise(excess, live, options);
        if is_granted {
            self.allowance = self.allowance.max(reserved + bytes);
        }
        is_granted
    }

    /// Whether the request has left plenty of room, as far as the attempt had to find out.
    pub fn was_roomy(&self) -> bool {
        let free = self.free_bytes.get().map(|free| free.saturating_sub(self.need.hole_len));
        let room = self.room_under_limits().min(free.unwrap_or(self.memory.total_bytes()));
        !self.is_tight() && is_roomy(0, self.family.reserved + self.need.hole_len, room)
    }

    /// What the driver had left when it was first asked. If it cannot say, the last attempt still
    /// tries.
    pub fn free_bytes(&self) -> u64 {
        *self.free_bytes.get_or_init(|| self.free_bytes_now())
    }

    pub fn free_bytes_now(&self) -> u64 {
        let free = self.memory.look_at_free_bytes();
        // That look may have found the libraries started.
        free.saturating_sub(self.reach.headroom.min(self.memory.headroom()))
    }

    pub fn room_under_limits(&self) -> u64 {
        self.memory.room(self.pool().budget())
    }

    pub fn page_request(&self, missing: u64, room: u64) -> PageRequest {
        let (Figures { reserved, live, heaps, .. }, growth) = (self.family, self.pool().growth());
        let may_spend = self.may_spend();
        PageRequest {
            missing,
            block_len: self.need.hole_len,
            reserved,
            live,
            room,
            is_tight: self.is_tight(),
            restless_heaps: (may_spend && growth.is_in_debt()).then_some(heaps),
            is_short_lived: may_spend && growth.is_trimmed_at_waits(),
        }
    }

    /// Notes that `bytes` of new memory could not be had.
    pub fn note_lack(&self, bytes: u64) {
        let free = if self.memory.place() == Place::Pinned { u64::MAX } else { self.free_bytes() };
        self.lack.set(bytes.saturating_sub(self.room_under_limits().min(free)));
    }

    pub fn lack(&self) -> u64 {
        self.lack.get()
    }

    /// The most that this attempt will do to use freed memory.
    pub fn tolerance(&self) -> Readiness {
        let waiter = Waiter {
            is_in_order: self.route.is_in_order(),
            can_wait: self.memory.driver().can_wait_across_streams(),
        };
        let excess = (self.family.reserved + self.need.hole_len).saturating_sub(self.allowance);
        waiter.tolerance(self.effort, excess, self.pool().options())
    }

    // Moving memory.

    /// Takes the part of `idle` that `choose` picks, after making the stream wait for it if it must.
    /// `choose` is told what [`crate::pools::Slot::note_loss`] says. `None` if that has used it meanwhile.
    pub fn take(
        &self,
        donor: HeapId,
        idle: &Idle,
        choose: impl FnOnce(&HeapGuard<'_>, Option<bool>) -> Span,
    ) -> Result<Option<Taken>> {
        let reopen = || self.pools.heaps().reopen(donor);
        if idle.readiness > Readiness::InOrder {
            let Some(fences) = reopen().and_then(|heap| idle.fences(&heap)) else {
                return Ok(None);
            };
            fences.iter().try_for_each(|fence| fence.make_stream_wait(self.stream.handle))?;
            self.count(Counter::StreamWaits);
        }
        let Some(mut heap) = reopen() else { return Ok(None) };
        let is_own = donor.index == self.route.index();
        let has_come_back = if is_own { None } else { heap.note_loss() };
        let span = choose(&heap, has_come_back);
        let taken = idle.take(&mut heap, span);
        // A stamp means nothing on another heap's timeline.
        Ok(taken.map(|taken| Taken {
            stamp: if is_own { taken.stamp } else { Stamp::default() },
            ..taken
        }))
    }

    pub fn count(&self, counter: Counter) {
        self.memory.count(self.pool().budget(), counter, 1);
    }

    /// The stamp after which the device has finished with `taken`. If the stream was made to wait,
    /// that stamp gets a fence, which the caller records with [`Attempt::record`].
    pub fn stamp_of(heap: &mut HeapGuard<'_>, taken: &[Taken]) -> (Stamp, Option<PlannedFence>) {
        if taken.iter().any(|taken| taken.readiness > Readiness::InOrder) {
            let planned = heap.plan_prompt_fence();
            return (planned.stamp(), Some(planned));
        }
        (taken.iter().map(|taken| taken.stamp).max().unwrap_or_default(), None)
    }

    pub fn record(&self, planned: Option<PlannedFence>) {
        if let Some(planned) = planned {
            let heap = self.heap().id();
            fencing::record(self.pools, heap, self.stream, planned, Barrier::Avoid);
        }
    }

    /// Adds `extents`, which are side by side, to the heap. Returns the hole around them.
    pub fn add_extents(
        &self,
        heap: &mut HeapGuard<'_>,
        extents: Vec<Extent>,
        stamp: Stamp,
    ) -> NodeId {
        let len = extents.iter().map(|extent| extent.span.len).sum();
        let span = Span { start: extents[0].span.start, len };
        self.memory.assign(span, heap.index());
        heap.add_extents(extents, stamp)
    }

    /// Makes the block at the low end of `hole`.
    pub fn place(&self, mut heap: HeapGuard<'_>, hole: NodeId) -> Block {
        let placed = heap.place_in(hole, &self.spec, self.need);
        self.finish(heap, placed)
    }

    pub fn finish(&self, heap: HeapGuard<'_>, placed: Placed) -> Block {
        self.route.finish(self.pools, heap, placed)
    }
}
