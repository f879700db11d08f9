//! Whether moving pages is taking more than its share of a job's time.
//!
//! No clock is read. The job's time is estimated from what it allocates, so a replay makes the
//! same choices as the live job, and so does a slow machine.

use super::tuning::{
    BYTES_PER_NANOSECOND, MOST_MOVES_COUNTED, MOVES_OWED_FOR_FULL_GRANT,
    MOVES_OWED_FOR_LARGE_PAGES, NANOSECONDS_PER_BLOCK, NANOSECONDS_PER_MOVE, TIME_PER_MOVE_BUDGET,
};

const FULL_DEBT: u64 = MOVES_OWED_FOR_FULL_GRANT * NANOSECONDS_PER_MOVE;

/// Running totals of the blocks that a job has made. They wrap, so only differences mean anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Work {
    pub blocks: u64,
    pub bytes: u64,
}

impl Work {
    pub fn plus(self, more: Work) -> Work {
        Work { blocks: self.blocks + more.blocks, bytes: self.bytes.wrapping_add(more.bytes) }
    }

    pub fn since(self, earlier: Work) -> Work {
        Work { blocks: self.blocks - earlier.blocks, bytes: self.bytes.wrapping_sub(earlier.bytes) }
    }

    /// About the least time that a job takes to make these blocks and compute what goes in them.
    fn nanoseconds(self) -> u64 {
        self.blocks * NANOSECONDS_PER_BLOCK + self.bytes / BYTES_PER_NANOSECOND
    }
}

/// The time spent on moves that the job's own work has not yet paid off.
#[derive(Default)]
pub struct MoveDebt {
    nanoseconds: u64,
    counted: Work,
}

impl MoveDebt {
    /// `work` is the pool's total, which another thread may have seen higher.
    pub fn pay(&mut self, work: Work) {
        if work.blocks > self.counted.blocks {
            let earned = work.since(self.counted).nanoseconds() / TIME_PER_MOVE_BUDGET;
            (self.nanoseconds, self.counted) = (self.nanoseconds.saturating_sub(earned), work);
        }
    }

    /// The debt has a ceiling, so that a bad spell is forgotten soon after it ends.
    pub fn add_moves(&mut self, pages: u64) {
        let cost = pages.min(MOST_MOVES_COUNTED) * NANOSECONDS_PER_MOVE;
        self.nanoseconds = (self.nanoseconds + cost).min(2 * FULL_DEBT);
    }

    /// The part of `whole` that this debt justifies spending. It rises as the square, so the short
    /// bursts of a training job's first steps get next to nothing.
    pub fn share_of(&self, whole: u64) -> u64 {
        let part = (self.nanoseconds as f64 / FULL_DEBT as f64).min(1.0);
        (whole as f64 * part * part) as u64
    }

    pub fn is_too_high(&self) -> bool {
        self.nanoseconds > MOVES_OWED_FOR_LARGE_PAGES * NANOSECONDS_PER_MOVE
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::GIB;

    /// The debt of a job that moves a page after every so many blocks.
    fn debt_with_a_move_every(blocks: u64) -> MoveDebt {
        let mut debt = MoveDebt::default();
        for round in 1..1000 {
            debt.pay(Work { blocks: round * blocks, bytes: 0 });
            debt.add_moves(1);
        }
        debt
    }

    #[test]
    fn moves_within_their_share_of_the_time_justify_nothing() {
        let blocks = TIME_PER_MOVE_BUDGET * NANOSECONDS_PER_MOVE / NANOSECONDS_PER_BLOCK;
        let (within, beyond) = (debt_with_a_move_every(blocks), debt_with_a_move_every(blocks / 2));
        assert!(!within.is_too_high() && within.share_of(GIB) < GIB / 10_000);
        assert!(beyond.is_too_high() && beyond.share_of(GIB) == GIB);
    }

    #[test]
    fn one_large_request_is_no_debt_to_speak_of() {
        let mut debt = MoveDebt::default();
        debt.add_moves(10_000);
        assert!(!debt.is_too_high());
    }

    #[test]
    fn work_that_is_reported_late_pays_nothing() {
        let mut debt = debt_with_a_move_every(1);
        debt.pay(Work { blocks: 1, bytes: u64::MAX });
        assert_eq!(debt.share_of(GIB), GIB);
    }
}
