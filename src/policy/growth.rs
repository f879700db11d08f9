//! How much a pool may hold before reusing memory, at the cost of moves and waits, beats growing.

use std::collections::VecDeque;

use super::pace::{MoveDebt, Work};
use super::tuning::{
    ALLOCATIONS_BETWEEN_REPEATS, CACHE_ALWAYS_ALLOWED, CACHE_PER_PEAK, CAPACITY_PER_RESERVE,
    HITS_OF_A_GOOD_CACHE, KEPT_PER_EXCHANGED, LARGEST_GRANTED_BLOCK, MOST_PERCENT_FOR_MOVES,
    MOST_SLACK_PER_HEAP, MOST_SLACK_PER_POOL, PEAK_PER_DIFFERENCE, PEAK_PER_GRANT,
    REMEMBERED_LOSSES, REMEMBERED_MISSES, REPEATS, SLACK_PER_RESHUFFLE,
};
use crate::options::{Preference, Values};
use crate::units::{GRANULE, StreamHandle};

/// A stream's handle and id, which outlast its heap.
pub type StreamName = (StreamHandle, Option<u64>);

/// A request that found no hole.
#[derive(Clone, Copy)]
pub struct Miss {
    pub len: u64,
    pub live: u64,
    pub work: Work,
    /// What the asking heap holds.
    pub own_held: u64,
    /// How far past its allowance growing would take the pool.
    pub excess: u64,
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

/// Whether a pool that holds `held` could take `bytes` of its `room`, and still leave plenty.
pub fn is_roomy(bytes: u64, held: u64, room: u64) -> bool {
    bytes + (held + room) / CAPACITY_PER_RESERVE <= room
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

/// What a pool has learnt about its job.
#[derive(Default)]
pub struct GrowthBudget {
    /// The most bytes seen live on a slow path.
    peak_live: u64,
    peak_before_trim: u64,
    /// The job keeps trimming and then growing as large again.
    is_refilling: bool,
    /// How often memory has changed address, heap or size class.
    reshuffles: u64,
    /// Of all moves, which larger pages make fewer.
    debt: MoveDebt,
    /// Of moves within a heap, which more memory makes fewer. Between heaps it does not.
    own_debt: MoveDebt,
    has_been_in_debt: bool,
    /// The latest misses, and how often each has come.
    misses: VecDeque<(Miss, u32)>,
    /// How far the allowance has been raised to save time.
    granted: u64,
    /// The bytes that one size class has given back so that the other could grow.
    exchanged: u64,
    /// The most streams that have had unfinished frees to offer at once.
    most_busy_streams: u64,
    /// The streams that others have lately taken memory from, latest first.
    losers: VecDeque<StreamName>,
}

/// Whether the options ask for the least memory, whatever that costs.
pub fn is_frugal(options: &Values) -> bool {
    options.prefer == Preference::Memory || options.growth_slack == 0.0
}

impl GrowthBudget {
    pub fn peak_live(&self) -> u64 {
        self.peak_live
    }

    /// `heap_slack` is the sum of the heaps' [`HeapSlack`].
    pub fn allowance(&self, live: u64, heap_slack: u64, options: &Values) -> u64 {
        let peak = self.peak_live.max(live);
        if is_frugal(options) {
            return peak;
        }
        let earned = (self.reshuffles * SLACK_PER_RESHUFFLE).min(MOST_SLACK_PER_POOL) + heap_slack;
        let share = (peak as f64 * options.growth_slack) as u64;
        let former = if self.is_refilling { self.peak_before_trim.saturating_sub(peak) } else { 0 };
        peak + former + earned.max(share) + self.granted
    }

    pub fn wants_large_pages(&self, options: &Values) -> bool {
        !is_frugal(options)
            && (options.prefer == Preference::Speed || self.is_refilling || self.has_been_in_debt)
    }

    /// Forgets the job, unless it has grown back to where it was before the last trim.
    pub fn note_trim(&mut self) {
        let (peak, before) = (self.peak_live, self.peak_before_trim);
        if peak == 0 {
            return;
        }
        let is_refilling = peak.abs_diff(before) <= before / PEAK_PER_DIFFERENCE;
        let kept = if is_refilling { std::mem::take(self) } else { GrowthBudget::default() };
        *self = GrowthBudget { peak_live: 0, peak_before_trim: peak, is_refilling, ..kept };
    }

    /// Returns the most that there have been.
    pub fn note_busy_streams(&mut self, streams: u64) -> u64 {
        self.most_busy_streams = self.most_busy_streams.max(streams);
        self.most_busy_streams
    }

    /// `pages` that had moved before have moved again, `own` of them within their heap. A first move
    /// is part of settling down, and is not counted.
    pub fn note_moves(&mut self, pages: u64, own: u64, work: Work) {
        self.own_debt.pay(work);
        self.own_debt.add_moves(own);
        self.debt.pay(work);
        self.debt.add_moves(pages);
        self.has_been_in_debt |= self.debt.is_too_high();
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

    /// Whether the pool may keep `bytes` of one size class's idle pages, rather than give them back
    /// for the other's sake. It may once it has given some back, since they were then needed again.
    pub fn may_keep_idle(&self, bytes: u64) -> bool {
        bytes <= (KEPT_PER_EXCHANGED * self.exchanged).min(self.peak_live / PEAK_PER_GRANT)
    }

    pub fn note_exchange(&mut self, bytes: u64) {
        self.exchanged += bytes;
    }

    pub fn note_reshuffle(&mut self) {
        self.reshuffles += 1;
    }

    /// Notes a miss, and raises the allowance by its excess if moves are costing too much time or
    /// the same keeps happening.
    pub fn try_raise(&mut self, miss: Miss, options: &Values) -> bool {
        self.own_debt.pay(miss.work);
        let (peak, is_repeating) = (self.peak_live.max(miss.live), self.is_repeating(miss));
        let block = if miss.costs_a_wait { miss.len } else { miss.len.min(LARGEST_GRANTED_BLOCK) };
        let mut most = match options.prefer {
            Preference::Speed => cache_bound(peak) - peak,
            _ if is_repeating => block.max(peak / PEAK_PER_GRANT),
            _ => 0,
        };
        if !miss.costs_a_wait {
            let own_peak = peak.min(miss.own_held + miss.len);
            most = most.max(self.own_debt.share_of(own_peak * MOST_PERCENT_FOR_MOVES / 100));
        }
        let is_granted = self.granted + miss.excess <= most;
        self.granted += if is_granted { miss.excess } else { 0 };
        is_granted
    }

    fn is_repeating(&mut self, miss: Miss) -> bool {
        let known = self.misses.iter().position(|&(known, _)| miss.repeats(known));
        let (last, times) = known.and_then(|index| self.misses.remove(index)).unwrap_or((miss, 1));
        let counts = miss.costs_a_wait
            || miss.work.blocks.abs_diff(last.work.blocks) >= ALLOCATIONS_BETWEEN_REPEATS;
        let (last, times) = if counts { (miss, times.saturating_add(1)) } else { (last, times) };
        self.misses.truncate(REMEMBERED_MISSES - 1);
        self.misses.push_front((last, times));
        // Growing changes where blocks land, which causes new misses. So once the pool has grown,
        // two repeats are enough.
        times >= if self.granted == 0 { REPEATS } else { 2 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::{Options, Origin};
    use crate::units::{GIB, MIB};

    fn options(text: &str) -> Options {
        Options::default().with(text, Origin::Program).unwrap()
    }

    fn miss(len: u64, blocks: u64) -> Miss {
        let work = Work { blocks, bytes: 0 };
        Miss { len, live: GIB, work, own_held: GIB, excess: len, costs_a_wait: false }
    }

    /// What a pool of 1 GiB is granted when every few blocks a miss of a new size moves pages.
    fn granted_to_a_restless_job(options: &Options) -> u64 {
        let mut budget = GrowthBudget::default();
        for round in 1..1000 {
            let miss = miss(10 * MIB + round, 10 * round);
            if !budget.try_raise(miss, options) {
                budget.note_moves(4, 4, miss.work);
            }
        }
        budget.granted
    }

    #[test]
    fn no_slack_means_none_however_it_was_earned() {
        let mut budget = GrowthBudget::default();
        budget.note_live(GIB);
        budget.note_reshuffle();
        for frugal in ["growth_slack:0", "prefer:memory"] {
            assert_eq!(budget.allowance(MIB, GIB, &options(frugal)), GIB);
        }
    }

    #[test]
    fn a_miss_that_keeps_coming_back_is_granted_one_more_block() {
        let (mut budget, options) = (GrowthBudget::default(), options(""));
        let steps = (0..100).map(|step| miss(100 * MIB, step * ALLOCATIONS_BETWEEN_REPEATS));
        let granted: Vec<bool> = steps.map(|miss| budget.try_raise(miss, &options)).collect();
        assert_eq!(granted.iter().position(|&is_granted| is_granted), Some(REPEATS as usize - 1));
        assert_eq!(budget.allowance(0, 0, &options), 100 * MIB);
    }

    #[test]
    fn constant_moves_buy_a_bounded_share_of_the_peak_and_speed_buys_the_peak_again() {
        assert!((280 * MIB..320 * MIB).contains(&granted_to_a_restless_job(&options(""))));
        let for_speed = granted_to_a_restless_job(&options("prefer:speed"));
        assert!((GIB..=cache_bound(GIB) - GIB).contains(&for_speed));
    }

    #[test]
    fn a_trim_forgets_the_peak_unless_the_job_keeps_returning_to_it() {
        let (mut budget, options) = (GrowthBudget::default(), options(""));
        let mut allowance_after_trim_at = |peak| {
            budget.note_live(peak);
            budget.note_trim();
            budget.allowance(0, 0, &options)
        };
        assert_eq!([GIB, GIB, GIB / 2].map(&mut allowance_after_trim_at), [0, GIB, 0]);
    }

    #[test]
    fn the_last_of_the_card_is_not_spent_on_speed() {
        assert!(is_roomy(GIB, 4 * GIB, 4 * GIB) && !is_roomy(GIB, 70 * GIB, 10 * GIB));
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
