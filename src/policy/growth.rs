//! How much a pool may hold before reusing memory, at the cost of moves, beats growing.
//!
//! Its allowance is its peak of live bytes, plus a little slack, plus a grant for its debt of moves.
//! No clock is read, so a replay makes the same choices as the live job, and so does a slow machine.

use super::tuning::{
    BYTES_PER_MOVE, CACHE_PER_PEAK, CAPACITY_PER_RESERVE, FULL_DEBT, FULL_GRANT_OF_A_SMALL_POOL,
    LEAST_SLACK, MOST_MOVES_COUNTED, MOST_PERCENT_FOR_MOVES, MOVES_OWED_FOR_LARGE_PAGES,
    PEAK_PER_SURVIVOR,
};
use crate::options::{Preference, Values};

/// The most that a pool keeps of memory that it cannot move, given its peak of live bytes.
pub fn cache_bound(peak_live: u64) -> u64 {
    CACHE_PER_PEAK * peak_live + LEAST_SLACK
}

/// Whether a pool that holds `reserved` could take `bytes` of its `room`, and still leave plenty.
pub fn is_roomy(bytes: u64, reserved: u64, room: u64) -> bool {
    bytes + (reserved + room) / CAPACITY_PER_RESERVE <= room
}

/// Whether the options ask for the least memory, whatever that costs.
pub fn is_frugal(options: &Values) -> bool {
    options.prefer == Preference::Memory || options.growth_slack == 0.0
}

/// What a pool has learnt about its job.
#[derive(Default)]
pub struct Growth {
    /// The most bytes seen live on a slow path.
    peak_live: u64,
    /// The bytes that the job has yet to allocate in order to pay for its moves.
    debt: u64,
    /// Its running total of those at the last payment. It wraps.
    ever_allocated: u64,
    /// How far the allowance has been raised to save time.
    granted: u64,
    /// The program gives back what is idle at its waits, so a page is soon given back whole.
    is_trimmed_at_waits: bool,
}

impl Growth {
    pub fn peak_live(&self) -> u64 {
        self.peak_live
    }

    pub fn allowance(&self, live: u64, options: &Values) -> u64 {
        let peak = self.peak_live.max(live);
        let slack = ((peak as f64 * options.growth_slack) as u64).max(LEAST_SLACK);
        if is_frugal(options) { peak } else { peak + slack + self.granted }
    }

    pub fn is_in_debt(&self) -> bool {
        self.debt > MOVES_OWED_FOR_LARGE_PAGES * BYTES_PER_MOVE
    }

    pub fn note_live(&mut self, live: u64) {
        self.peak_live = self.peak_live.max(live);
    }

    /// Pays off debt. Another thread may have seen the pool's total higher.
    pub fn note_allocated(&mut self, ever_allocated: u64) {
        let since = ever_allocated.wrapping_sub(self.ever_allocated);
        if since.cast_signed() > 0 {
            (self.debt, self.ever_allocated) = (self.debt.saturating_sub(since), ever_allocated);
        }
    }

    /// So many pages that had moved before have moved again, to another address, heap or size class.
    /// A first move is part of settling down. The ceiling ends a bad spell soon after its cause.
    pub fn note_moves(&mut self, pages: u64) {
        let cost = pages.min(MOST_MOVES_COUNTED) * BYTES_PER_MOVE;
        self.debt = (self.debt + cost).min(2 * FULL_DEBT * BYTES_PER_MOVE);
    }

    /// Raises the allowance by `excess`, if the debt justifies that. The grant rises as its square,
    /// so the short bursts of a training job's first steps get next to nothing.
    pub fn try_raise(&mut self, excess: u64, live: u64, options: &Values) -> bool {
        let peak = self.peak_live.max(live);
        let full_grant = (peak * MOST_PERCENT_FOR_MOVES / 100).max(FULL_GRANT_OF_A_SMALL_POOL);
        let part = (self.debt as f64 / (FULL_DEBT * BYTES_PER_MOVE) as f64).min(1.0);
        let most = match options.prefer {
            Preference::Speed => cache_bound(peak) - peak,
            Preference::Balance | Preference::Memory => (full_grant as f64 * part * part) as u64,
        };
        let is_granted = self.granted + excess <= most;
        self.granted += if is_granted { excess } else { 0 };
        is_granted
    }

    /// Returns whether the job goes on, with `live` bytes. One that has ended is forgotten.
    pub fn note_trim(&mut self, live: u64) -> bool {
        let goes_on = live > self.peak_live / PEAK_PER_SURVIVOR;
        if !goes_on {
            self.forget();
        }
        goes_on
    }

    pub fn forget(&mut self) {
        *self = Growth { ever_allocated: self.ever_allocated, ..Growth::default() };
    }

    pub fn note_trim_at_a_wait(&mut self) {
        self.is_trimmed_at_waits = true;
    }

    pub fn is_trimmed_at_waits(&self) -> bool {
        self.is_trimmed_at_waits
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

    /// What a pool of 1 GiB is granted when a miss moves a page after every so many `bytes`.
    fn granted_with_a_move_every(bytes: u64, options: &Options) -> u64 {
        let mut growth = Growth::default();
        for round in 1..1000 {
            growth.note_allocated(round * bytes);
            if !growth.try_raise(10 * MIB, GIB, options) {
                growth.note_moves(1);
            }
        }
        growth.granted
    }

    #[test]
    fn no_slack_means_none() {
        for frugal in ["growth_slack:0", "prefer:memory"] {
            assert_eq!(Growth::default().allowance(GIB, &options(frugal)), GIB);
        }
    }

    #[test]
    fn only_constant_moves_buy_a_share_of_the_peak_and_speed_buys_the_peak_again() {
        assert_eq!(granted_with_a_move_every(BYTES_PER_MOVE, &options("")), 0);
        assert!((280 * MIB..320 * MIB).contains(&granted_with_a_move_every(GIB, &options(""))));
        let for_speed = granted_with_a_move_every(GIB, &options("prefer:speed"));
        assert!((GIB..=cache_bound(GIB) - GIB).contains(&for_speed));
    }

    #[test]
    fn one_large_request_buys_next_to_nothing() {
        let mut growth = Growth::default();
        growth.note_moves(10_000);
        assert!(!growth.try_raise(10 * MIB, 10 * GIB, &options("")));
    }

    #[test]
    fn a_trim_forgets_the_peak_of_a_job_that_has_ended() {
        let mut growth = Growth::default();
        growth.note_live(GIB);
        assert!(growth.note_trim(GIB / 10) && growth.peak_live() == GIB);
        assert!(!growth.note_trim(MIB) && growth.peak_live() == 0);
    }

    #[test]
    fn the_last_of_the_card_is_not_spent_on_speed() {
        assert!(is_roomy(GIB, 4 * GIB, 4 * GIB) && !is_roomy(GIB, 70 * GIB, 10 * GIB));
    }
}
