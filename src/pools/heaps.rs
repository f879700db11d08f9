//! All heaps of a device, each under a lock of its own.

use std::collections::BTreeSet;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use crossbeam_utils::CachePadded;

use super::family::Figures;
use super::pool::Pool;
use super::slot::Slot;
use crate::stats::Account;
use crate::sync::{SpinGuard, SpinLock, wait_until};
use crate::units::Span;

#[derive(Default)]
pub struct Heaps {
    /// Slots are reused but never removed, so an index is always valid.
    slots: boxcar::Vec<CachePadded<SpinLock<Slot>>>,
    /// The heaps that need tidying, and the last that had its turn.
    untidy: SpinLock<(BTreeSet<usize>, usize)>,
    /// The device's statistics.
    account: Arc<Account>,
}

/// Names one heap for good, where an index names whichever heap has that slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeapId {
    pub index: usize,
    predecessors: u64,
}

/// A locked heap. Unlocking it tells its pool what has changed.
pub struct HeapGuard<'a> {
    slot: SpinGuard<'a, Slot>,
    heaps: &'a Heaps,
}

/// While it lives, the heap keeps its slot, its pool stays awake and its stream is not destroyed.
pub struct Visit<'a> {
    heaps: &'a Heaps,
    index: usize,
}

/// While it lives, the memory under a span stays in its heap.
pub struct Anchor<'a> {
    heaps: &'a Heaps,
    heap: HeapId,
    span: Span,
}

impl Drop for Anchor<'_> {
    fn drop(&mut self) {
        self.heaps.reopen(self.heap).map(|mut heap| heap.unanchor(self.span));
    }
}

impl Heaps {
    pub fn count(&self) -> usize {
        self.slots.count()
    }

    pub fn account(&self) -> &Arc<Account> {
        &self.account
    }

    /// For reading, and for the cached path, which calls [`Slot::note_change`] itself.
    #[inline(always)]
    pub fn lock(&self, index: usize) -> SpinGuard<'_, Slot> {
        self.slots[index].lock()
    }

    pub fn open(&self, index: usize) -> HeapGuard<'_> {
        HeapGuard { slot: self.lock(index), heaps: self }
    }

    /// The heap, unless another has taken its slot.
    pub fn reopen(&self, id: HeapId) -> Option<HeapGuard<'_>> {
        Some(self.open(id.index)).filter(|heap| heap.id() == id)
    }

    /// Each heap in turn.
    pub fn each(&self) -> impl Iterator<Item = HeapGuard<'_>> {
        (0..self.count()).map(|index| self.open(index))
    }

    /// The caller holds the table's lock, so the slot's index is [`Heaps::count`].
    pub(super) fn push(&self, slot: Slot) {
        self.slots.push(CachePadded::new(SpinLock::new(slot)));
    }

    /// The sum over the pool's heaps. It visits only those that have changed.
    pub fn figures_of(&self, pool: &Pool) -> Figures {
        pool.family().take_changed().into_iter().for_each(|index| drop(self.open(index)));
        pool.family().total()
    }

    /// Up to `most` heaps that need tidying. Those that still do afterwards list themselves again.
    pub fn take_untidy(&self, most: usize) -> Vec<usize> {
        let (untidy, last) = &mut *self.untidy.lock();
        let in_turn = untidy.range(*last + 1..).chain(untidy.range(..=*last));
        let taken: Vec<usize> = in_turn.take(most).copied().collect();
        taken.iter().for_each(|index| *last = untidy.take(index).unwrap_or(*last));
        taken
    }

    /// The caller holds no lock, and has seen to it that no new visits begin.
    pub fn wait_for_visitors(&self, id: HeapId) {
        wait_until(|| self.reopen(id).is_none_or(|heap| !heap.has_visitors()));
    }

    /// Finds the quota for an allocation that has overdrawn `heap`'s, and unlocks it.
    #[inline(never)]
    pub fn cover_overdraft(&self, mut heap: impl DerefMut<Target = Slot>) {
        let try_lock = |index: usize| self.slots[index].try_lock();
        for tries in 0.. {
            let Some(index) = heap.counts().lender(tries) else { break };
            let sibling = try_lock(index).filter(|other| Arc::ptr_eq(other.pool(), heap.pool()));
            if sibling.is_some_and(|mut sibling| heap.borrow_from(&mut sibling)) {
                return;
            }
        }
        let mut unsettled = [None, None];
        for (account, member) in unsettled.iter_mut().zip(heap.members()) {
            *account = (!member.borrow(try_lock)).then(|| member.account().clone());
        }
        drop(heap);
        unsettled.iter().flatten().for_each(|account| account.settle(|index| self.lock(index)));
    }
}

impl<'a> HeapGuard<'a> {
    pub fn id(&self) -> HeapId {
        HeapId { index: self.index(), predecessors: self.predecessors() }
    }

    /// Unlocks the heap.
    pub fn anchor(mut self, span: Span) -> Anchor<'a> {
        self.add_anchor(span);
        Anchor { heaps: self.heaps, heap: self.id(), span }
    }

    pub fn while_anchored<T>(self, span: Span, action: impl FnOnce() -> T) -> T {
        let _anchor = self.anchor(span);
        action()
    }

    pub(super) fn visit(&mut self) -> Visit<'a> {
        self.begin_visit();
        Visit { heaps: self.heaps, index: self.index() }
    }
}

impl Deref for HeapGuard<'_> {
    type Target = Slot;
    fn deref(&self) -> &Slot {
        &self.slot
    }
}

impl DerefMut for HeapGuard<'_> {
    fn deref_mut(&mut self) -> &mut Slot {
        &mut self.slot
    }
}

impl Drop for HeapGuard<'_> {
    fn drop(&mut self) {
        // A panic may have left the figures in any state.
        if std::thread::panicking() {
            return;
        }
        self.slot.report();
        if self.slot.is_untidy() {
            self.heaps.untidy.lock().0.insert(self.slot.index());
        }
    }
}

impl<'a> Visit<'a> {
    pub fn index(&self) -> usize {
        self.index
    }

    pub fn heap(&self) -> HeapGuard<'a> {
        self.heaps.open(self.index)
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        self.heap().end_visit();
    }
}
