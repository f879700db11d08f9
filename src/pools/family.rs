//! A pool's running summary of its heaps, so that an allocation visits only those that have
//! changed or have memory to give, however many there are.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::sync::SpinLock;

/// The figures of one heap, or their sum. Heaps of graphs give no memory to others, and count only
/// in `awaiting_drain`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Figures {
    pub heaps: u64,
    /// Those that still serve requests.
    pub serving: u64,
    pub reserved: u64,
    pub live: u64,
    pub pending: u64,
    /// The bytes of all the blocks that they have made, those of heaps that have gone included. It wraps.
    pub ever_allocated: u64,
    /// The bytes of frees that only a drain can release.
    pub awaiting_drain: u64,
}

impl Figures {
    fn replace(&mut self, old: Figures, new: Figures) {
        self.heaps = self.heaps + new.heaps - old.heaps;
        self.serving = self.serving + new.serving - old.serving;
        self.reserved = self.reserved + new.reserved - old.reserved;
        self.live = self.live + new.live - old.live;
        self.pending = self.pending + new.pending - old.pending;
        self.ever_allocated =
            self.ever_allocated.wrapping_add(new.ever_allocated.wrapping_sub(old.ever_allocated));
        self.awaiting_drain = self.awaiting_drain + new.awaiting_drain - old.awaiting_drain;
    }
}

#[derive(Default)]
pub struct Family {
    state: SpinLock<State>,
    /// A copy of the total, for frees to read under no lock.
    serving: AtomicU64,
}

#[derive(Default)]
struct State {
    total: Figures,
    /// Heaps whose cached calls are not in the total yet.
    changed: BTreeSet<usize>,
    /// Heaps that may have idle extents, each with the number of the report that first said so.
    donors: BTreeMap<usize, u64>,
    reports: u64,
}

impl Family {
    /// As of each heap's last report.
    pub fn total(&self) -> Figures {
        self.state.lock().total
    }

    #[inline]
    pub fn has_several_serving(&self) -> bool {
        self.serving.load(Ordering::Relaxed) > 1
    }

    /// The longest-standing first, which are the least likely to miss what they give.
    pub fn donors(&self) -> Vec<usize> {
        let mut donors: Vec<_> =
            self.state.lock().donors.iter().map(|(&heap, &since)| (since, heap)).collect();
        donors.sort_unstable();
        donors.into_iter().map(|(_, heap)| heap).collect()
    }

    pub(super) fn report(&self, old: Figures, new: Figures, donor: Option<usize>) {
        let state = &mut *self.state.lock();
        state.total.replace(old, new);
        state.reports += 1;
        donor.map(|heap| state.donors.entry(heap).or_insert(state.reports));
        if old.serving != new.serving {
            self.serving.store(state.total.serving, Ordering::Relaxed);
        }
    }

    pub(super) fn is_donor(&self, heap: usize) -> bool {
        self.state.lock().donors.contains_key(&heap)
    }

    pub(super) fn remove_donor(&self, heap: usize) {
        self.state.lock().donors.remove(&heap);
    }

    #[inline(never)]
    pub(super) fn add_changed(&self, heap: usize) {
        self.state.lock().changed.insert(heap);
    }

    pub(super) fn take_changed(&self) -> BTreeSet<usize> {
        std::mem::take(&mut self.state.lock().changed)
    }
}
