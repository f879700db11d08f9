//! How much a pool may hold before reusing memory, at the cost of moves, beats growing.
//!
//! Its allowance is its peak of live bytes, plus a little slack, plus what it has been granted
//! because moves were taking too much of its time.

use super::pace::{MoveDebt, Work};
use super::tuning::{
    CACHE_ALWAYS_ALLOWED, CACHE_PER_PEAK, CAPACITY_PER_RESERVE, FULL_GRANT_OF_A_SMALL_POOL,
    MOST_PERCENT_FOR_MOVES, MOST_SLACK_PER_POOL, PEAK_PER_DIFFERENCE, SLACK_PER_RESHUFFLE,
};
use crate::options::{Preference, Values};

/// The most that a pool keeps of memory that it cannot move, given its peak of live bytes.
pub fn cache_bound(peak_live: u64) -> u64 {
    CACHE_PER_PEAK * peak_live + CACHE_ALWAYS_ALLOWED
}

/// Whether a pool that holds `held` could take `bytes` of its `room`, and still leave plenty.
pub fn is_roomy(bytes: u64, held: u64, room: u64) -> bool {
    bytes + (held + room) / CAPACITY_PER_RESERVE <= room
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
    debt: MoveDebt,
    has_been_in_debt: bool,
    /// How far the allowance has been raised to save time.
    granted: u64,
}

/// Whether the options ask for the least memory, whatever that costs.
pub fn is_frugal(options: &Values) -> bool {
    options.prefer == Preference::Memory || options.growth_slack == 0.0
}

impl GrowthBudget {
    pub fn peak_live(&self) -> u64 {
        self.peak_live
    }

    pub fn allowance(&self, live: u64, options: &Values) -> u64 {
        let peak = self.peak_live.max(live);
        if is_frugal(options) {
            return peak;
        }
        let earned = (self.reshuffles * SLACK_PER_RESHUFFLE).min(MOST_SLACK_PER_POOL);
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

    /// `pages` that had moved before have moved again, to another address, heap or size class. A
    /// first move is part of settling down, and is not counted.
    pub fn note_reshuffle(&mut self, pages: u64, work: Work) {
        self.reshuffles += 1;
        self.debt.pay(work);
        self.debt.add_moves(pages);
        self.has_been_in_debt |= self.debt.is_too_high();
    }

    pub fn note_live(&mut self, live: u64) {
        self.peak_live = self.peak_live.max(live);
    }

    /// Raises the allowance by `excess`, if moves are costing too much time.
    pub fn try_raise(&mut self, excess: u64, live: u64, work: Work, options: &Values) -> bool {
        self.debt.pay(work);
        let peak = self.peak_live.max(live);
        let full_grant = (peak * MOST_PERCENT_FOR_MOVES / 100).max(FULL_GRANT_OF_A_SMALL_POOL);
        let most = match options.prefer {
            Preference::Speed => cache_bound(peak) - peak,
            Preference::Balance | Preference::Memory => self.debt.share_of(full_grant),
        };
        let is_granted = self.granted + excess <= most;
        self.granted += if is_granted { excess } else { 0 };
        is_granted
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

    /// What a pool of 1 GiB is granted when every few blocks a miss moves pages.
    fn granted_to_a_restless_job(options: &Options) -> u64 {
        let mut budget = GrowthBudget::default();
        for round in 1..1000 {
            let work = Work { blocks: 10 * round, bytes: 0 };
            if !budget.try_raise(10 * MIB, GIB, work, options) {
                budget.note_reshuffle(4, work);
            }
        }
        budget.granted
    }

    #[test]
    fn no_slack_means_none_however_it_was_earned() {
        let mut budget = GrowthBudget::default();
        budget.note_live(GIB);
        budget.note_reshuffle(0, Work::default());
        for frugal in ["growth_slack:0", "prefer:memory"] {
            assert_eq!(budget.allowance(MIB, &options(frugal)), GIB);
        }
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
            budget.allowance(0, &options)
        };
        assert_eq!([GIB, GIB, GIB / 2].map(&mut allowance_after_trim_at), [0, GIB, 0]);
    }

    #[test]
    fn the_last_of_the_card_is_not_spent_on_speed() {
        assert!(is_roomy(GIB, 4 * GIB, 4 * GIB) && !is_roomy(GIB, 70 * GIB, 10 * GIB));
    }
}
