//! How much a pool may hold before reusing memory, at the cost of moves and waits, beats growing.

use std::collections::VecDeque;

use super::tuning::{
    ALLOCATIONS_BETWEEN_REPEATS, CACHE_ALWAYS_ALLOWED, CACHE_PER_PEAK, GRANT_PER_DEVICE,
    GRANT_PER_PEAK, HITS_OF_A_GOOD_CACHE, MOST_SLACK_PER_HEAP, MOST_SLACK_PER_POOL,
    REMEMBERED_LOSSES, REMEMBERED_MISSES, REPEATS, SLACK_PER_RESHUFFLE,
};
use crate::units::{GRANULE, StreamHandle};

/// A stream's handle and id, which outlast its heap.
pub type StreamName = (StreamHandle, Option<u64>);

/// A request that found no hole.
#[derive(Clone, Copy)]
pub struct Miss {
    pub len: u64,
    pub live: u64,
    /// How many blocks the pool's heaps have ever made.
    pub allocations: u64,
    /// Reuse would make one stream wait for another.
    pub costs_a_wait: bool,
}

impl Miss {
    fn repeats(self, earlier: Miss) -> bool {
        self.len == earlier.len && self.live.abs_diff(earlier.live) < GRANULE
    }
}

/// The most that a pool keeps of memory that it cannot move, given its peak of live bytes.
pub fn cache_bound(peak_live: u64) -> u64 {
    CACHE_PER_PEAK * peak_live + CACHE_ALWAYS_ALLOWED
}

/// The slack that one heap has earned by coming back for memory that others took. Streams, graphs
/// and threads that come and go never come back, so they earn none.
#[derive(Clone, Copy, Default)]
pub struct HeapSlack {
    bytes: u64,
    /// The heap's count of allocations when it last came back.
    allocations: u64,
}

impl HeapSlack {
    pub fn bytes(self) -> u64 {
        self.bytes
    }

    /// More than a first page is worth keeping only for a heap whose cache mostly works.
    pub fn after_coming_back(self, allocations: u64) -> HeapSlack {
        let bytes = match allocations - self.allocations >= HITS_OF_A_GOOD_CACHE {
            true => self.bytes + SLACK_PER_RESHUFFLE,
            false => self.bytes.saturating_sub(SLACK_PER_RESHUFFLE),
        };
        HeapSlack { bytes: bytes.clamp(GRANULE, MOST_SLACK_PER_HEAP), allocations }
    }
}

/// What a pool has learnt about its job. A trim starts it afresh.
#[derive(Default)]
pub struct GrowthBudget {
    /// The most bytes seen live on a slow path.
    peak_live: u64,
    /// How often memory has changed address, heap or size class.
    reshuffles: u64,
    /// The latest misses, and how often each has come.
    misses: VecDeque<(Miss, u32)>,
    granted: u64,
    /// The streams that others have lately taken memory from, latest first.
    losers: VecDeque<StreamName>,
}

impl GrowthBudget {
    pub fn peak_live(&self) -> u64 {
        self.peak_live
    }

    /// `heap_slack` is the sum of the heaps' [`HeapSlack`].
    pub fn allowance(&self, live: u64, heap_slack: u64, growth_slack: f64) -> u64 {
        let peak = self.peak_live.max(live);
        if growth_slack == 0.0 {
            return peak;
        }
        let earned = (self.reshuffles * SLACK_PER_RESHUFFLE).min(MOST_SLACK_PER_POOL) + heap_slack;
        peak + earned.max((peak as f64 * growth_slack) as u64) + self.granted
    }

    pub fn note_loss(&mut self, stream: StreamName) {
        if !self.losers.contains(&stream) {
            self.losers.truncate(REMEMBERED_LOSSES - 1);
            self.losers.push_front(stream);
        }
    }

    /// Whether `stream` has lost memory since this was last asked.
    pub fn take_loss(&mut self, stream: StreamName) -> bool {
        let position = self.losers.iter().position(|&loser| loser == stream);
        position.and_then(|position| self.losers.remove(position)).is_some()
    }

    pub fn note_live(&mut self, live: u64) {
        self.peak_live = self.peak_live.max(live);
    }

    pub fn note_reshuffle(&mut self) {
        self.reshuffles += 1;
    }

    /// Notes a miss that would exceed the allowance by `excess`, and raises the allowance by that
    /// if the same keeps happening and it is cheap beside `capacity`.
    pub fn try_raise(&mut self, miss: Miss, excess: u64, capacity: u64) -> bool {
        let known = self.misses.iter().position(|&(known, _)| miss.repeats(known));
        let (last, times) = known.and_then(|index| self.misses.remove(index)).unwrap_or((miss, 1));
        let counts = miss.costs_a_wait
            || miss.allocations.abs_diff(last.allocations) >= ALLOCATIONS_BETWEEN_REPEATS;
        let (last, times) = if counts { (miss, times.saturating_add(1)) } else { (last, times) };
        self.misses.truncate(REMEMBERED_MISSES - 1);
        self.misses.push_front((last, times));
        // Growing changes where blocks land, which causes new misses. So once the pool has grown,
        // two repeats are enough.
        let is_repeating = times >= if self.granted == 0 { REPEATS } else { 2 };
        let most = (capacity / GRANT_PER_DEVICE).max(self.peak_live / GRANT_PER_PEAK);
        let is_granted = is_repeating && self.granted + excess <= most;
        self.granted += if is_granted { excess } else { 0 };
        is_granted
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::{GIB, MIB};

    const CAPACITY: u64 = 128 * GIB;

    fn miss(allocations: u64) -> Miss {
        Miss { len: 100 * MIB, live: GIB, allocations, costs_a_wait: false }
    }

    #[test]
    fn no_slack_means_none_however_it_was_earned() {
        let mut budget = GrowthBudget::default();
        budget.note_live(GIB);
        budget.note_reshuffle();
        assert_eq!(budget.allowance(MIB, GIB, 0.0), GIB);
    }

    #[test]
    fn a_miss_that_keeps_coming_back_raises_the_allowance_up_to_a_share_of_the_device() {
        let mut budget = GrowthBudget::default();
        let steps = (0..100).map(|step| miss(step * ALLOCATIONS_BETWEEN_REPEATS));
        let granted: Vec<bool> =
            steps.map(|miss| budget.try_raise(miss, 100 * MIB, CAPACITY)).collect();
        assert_eq!(granted.iter().position(|&is_granted| is_granted), Some(REPEATS as usize - 1));
        assert_eq!(budget.allowance(0, 0, 0.01), 1000 * MIB);
    }

    #[test]
    fn only_a_heap_whose_cache_works_earns_more_than_a_page() {
        let earned = |hits: u64| {
            let come_back = |slack: HeapSlack, time| slack.after_coming_back(time * hits);
            (1..1000).fold(HeapSlack::default(), come_back).bytes()
        };
        assert_eq!([earned(1), earned(HITS_OF_A_GOOD_CACHE)], [GRANULE, MOST_SLACK_PER_HEAP]);
    }
}
