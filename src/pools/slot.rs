//! A heap in its place among a device's: its pool, how requests reach it, and who is using it.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::family::Figures;
use super::pool::Pool;
use crate::heap::{Heap, Order};
use crate::order::ThreadId;
use crate::policy::Readiness;
use crate::policy::tuning::MISSES_PER_OWN_PAGE;
use crate::stats::{Account, HasMembers, Member};
use crate::units::{Span, StreamHandle};

/// What tells the heaps of one pool apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HeapKey {
    /// By the stream's serial.
    Stream(u64),
    /// A stream's small blocks that overflow. They share host pages, which other requests never see.
    Overflow(u64),
    /// By the capture's id.
    Capture(u64, StreamHandle, Option<ThreadId>),
    /// In a pool shared by graphs, by context id: a capturing stream cannot be asked for its own.
    Graphs(u64, StreamHandle, Option<ThreadId>),
}

pub struct Slot {
    /// Changes when the heap stops serving its stream, which voids the threads' shortcuts to it.
    generation: u32,
    /// Calls that are using the heap, or its stream's handle, while it is unlocked.
    visitors: u32,
    /// Cached calls have made `reported` out of date, and its pool knows that.
    is_stale: bool,
    /// Requests with its key still go to it.
    is_reachable: bool,
    heap: Heap,
    pool: Arc<Pool>,
    index: usize,
    /// How many heaps the slot has had before this one.
    predecessors: u64,
    key: HeapKey,
    reported: Figures,
    /// Its count of allocations when another heap last took from it.
    allocations_at_loss: Option<u64>,
    misses: u32,
}

impl Deref for Slot {
    type Target = Heap;
    #[inline(always)]
    fn deref(&self) -> &Heap {
        &self.heap
    }
}

impl DerefMut for Slot {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Heap {
        &mut self.heap
    }
}

impl HasMembers for Slot {
    fn member_of(&mut self, account: &Account) -> Option<&mut Member> {
        self.heap.members().find(|member| std::ptr::eq(&**member.account(), account))
    }
}

impl Slot {
    pub(super) fn new(index: usize, pool: Arc<Pool>, key: HeapKey, heap: Heap) -> Slot {
        Slot {
            generation: 0,
            visitors: 0,
            is_stale: false,
            is_reachable: true,
            heap,
            pool,
            index,
            predecessors: 0,
            key,
            reported: Figures::default(),
            allocations_at_loss: None,
            misses: 0,
        }
    }

    /// Puts `next` in this slot, which is vacant. Returns the former contents.
    pub(super) fn refill(&mut self, mut next: Slot) -> Slot {
        (next.generation, next.predecessors) = (self.generation, self.predecessors + 1);
        std::mem::replace(self, next)
    }

    pub fn index(&self) -> usize {
        self.index
    }

    pub(super) fn predecessors(&self) -> u64 {
        self.predecessors
    }

    #[inline(always)]
    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    #[inline(always)]
    pub fn generation(&self) -> u32 {
        self.generation
    }

    pub(super) fn key(&self) -> HeapKey {
        self.key
    }

    pub(super) fn is_reachable(&self) -> bool {
        self.is_reachable
    }

    /// Whether its pages stay even if its graphs are gone.
    #[inline(always)]
    pub fn is_kept_by_its_pool(&self) -> bool {
        self.is_for_graphs() && self.pool.is_for_graphs() && !self.pool.is_released()
    }

    /// Outside captures, a heap that graphs share takes frees as its attached stream's own would.
    #[inline(always)]
    pub fn order_of_frees(&self) -> Order {
        match self.order() {
            Order::Graph if self.is_reachable && self.is_kept_by_its_pool() => {
                Some(Order::of(self.stream()))
                    .filter(|&order| order != Order::Ordinary)
                    .unwrap_or(Order::Graph)
            }
            order => order,
        }
    }

    /// Whether its holes may lie on host pages, or on pages that a wake has anchored to swap them.
    pub fn has_holes_off_device(&self) -> bool {
        let is_marked = self.extents().overflow_bytes() > 0 || self.extents().has_anchors();
        is_marked && (self.order() == Order::Orphan || matches!(self.key, HeapKey::Overflow(_)))
    }

    pub fn void_shortcuts(&mut self) {
        self.generation = self.generation.wrapping_add(1);
    }

    /// Sends no more requests to the heap, which goes on with `order`.
    pub fn close(&mut self, order: Order) {
        self.is_reachable = false;
        self.heap.set_order(order);
        self.void_shortcuts();
    }

    #[inline(always)]
    pub fn begin_visit(&mut self) {
        self.visitors += 1;
    }

    #[inline(always)]
    pub fn end_visit(&mut self) {
        self.visitors -= 1;
    }

    pub fn has_visitors(&self) -> bool {
        self.visitors > 0
    }

    /// Every cached call says this, since it does not stop to report the heap's figures.
    #[inline(always)]
    pub fn note_change(&mut self) {
        if !self.is_stale {
            self.is_stale = true;
            self.pool.family().add_changed(self.index);
        }
    }

    /// Another heap is taking memory from it. Unless that is the first time, it returns whether the
    /// heap has allocated since the last.
    pub fn note_loss(&mut self) -> Option<bool> {
        let allocations = self.counts().allocations();
        self.allocations_at_loss.replace(allocations).map(|before| before != allocations)
    }

    /// Counts a miss. False if it is the heap's turn to get memory of its own.
    pub fn may_be_a_guest(&mut self) -> bool {
        self.misses = (self.misses + 1) % MISSES_PER_OWN_PAGE;
        self.misses != 0
    }

    /// It has been found to have no idle extent. Its next change lists it again.
    pub fn unlist_as_donor(&self) {
        self.pool.family().remove_donor(self.index);
    }

    /// Removes an anchor, which may leave extents idle. False if there is no such anchor.
    pub fn unanchor(&mut self, span: Span) -> bool {
        if self.order() != Order::Vacant {
            self.pool.family().report(self.reported, self.reported, Some(self.index));
        }
        let was_there = self.heap.remove_anchor(span);
        self.heap.shed_overflow(span);
        was_there
    }

    /// Tells its pool its figures, if they have changed.
    pub(super) fn report(&mut self) {
        self.is_stale = false;
        let figures = self.figures();
        let old = std::mem::replace(&mut self.reported, figures);
        if figures != old {
            let may_give = figures.reserved - figures.live >= self.strategy().shortest_extent();
            self.pool.family().report(old, figures, may_give.then_some(self.index));
        }
    }

    fn figures(&self) -> Figures {
        let (counts, awaiting_drain) = (self.counts(), self.pending().bytes(Readiness::NeedsDrain));
        match self.order() {
            Order::Vacant | Order::Graph => Figures {
                awaiting_drain,
                ever_allocated: counts.ever_allocated(),
                ..Figures::default()
            },
            order => Figures {
                heaps: 1,
                serving: u64::from(order != Order::Orphan),
                reserved: self.extents().bytes(),
                live: counts.live_bytes(),
                pending: self.pending().total_bytes(),
                ever_allocated: counts.ever_allocated(),
                awaiting_drain,
            },
        }
    }

    /// Whether time alone, with no call on the heap, could give it memory to hand on or end it.
    pub(super) fn is_untidy(&self) -> bool {
        let is_leftover = self.pool.is_released()
            && !self.strategy().is_slow_to_give_back()
            && self.pool.family().is_donor(self.index);
        let awaits_graphs = self.is_for_graphs() && !self.is_kept_by_its_pool();
        !self.pending().is_empty()
            || !self.leftovers().is_empty()
            || is_leftover
            || awaits_graphs
            || self.is_spent()
    }

    /// Whether its slot may go to another heap. An ordinary stream may be dead, and if it is not, an
    /// empty heap is no loss to it.
    pub fn is_spent(&self) -> bool {
        let is_for_overflow =
            matches!(self.key, HeapKey::Overflow(_)) && self.order() != Order::Vacant;
        (matches!(self.order(), Order::Ordinary | Order::Orphan) || is_for_overflow)
            && self.is_empty()
            && !self.has_visitors()
    }
}
