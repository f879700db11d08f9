//! Which frees get a fence. An event costs more than the rest of a free, and threads that record
//! them at once hold each other up.

use super::tuning::{
    EAGER_FENCES, FENCED_BLOCK, FENCED_HOLE, LIVE_PER_UNFENCED, MOST_UNFENCED_FREES,
};
use crate::units::SizeClass;

/// Whether other streams would gain enough from a freed block of `len` to pay for an event.
#[inline]
pub fn is_worth_a_fence(len: u64, len_of_hole: impl FnOnce() -> u64) -> bool {
    len >= FENCED_BLOCK || (SizeClass::of(len) == SizeClass::Large && len_of_hole() >= FENCED_HOLE)
}

/// When one heap's next fence is due.
///
/// An ordinary stream may be destroyed after any free, and what no fence covers then takes a drain to
/// release, which only a shortage justifies. So it fences every free at first. Once it is busy it
/// leaves unfenced only a small part of what it has live, and so nothing after its last block.
#[derive(Clone, Copy)]
pub struct FenceSchedule {
    /// So many more frees get a fence each.
    eager_frees: u64,
    is_ordinary: bool,
    unfenced_frees: u32,
    unfenced_bytes: u64,
    most_unfenced_bytes: u64,
}

impl FenceSchedule {
    /// For an ordinary stream that cannot be told from the next to have its handle.
    pub const ALWAYS: FenceSchedule =
        FenceSchedule { eager_frees: u64::MAX, ..FenceSchedule::new(true) };

    pub const fn new(is_ordinary: bool) -> FenceSchedule {
        FenceSchedule {
            is_ordinary,
            eager_frees: if is_ordinary { EAGER_FENCES } else { 0 },
            unfenced_frees: 0,
            unfenced_bytes: 0,
            most_unfenced_bytes: u64::MAX,
        }
    }

    /// A drain takes as long as the longest kernel, so little is left to one once memory is short.
    pub fn fit_to(&mut self, is_roomy: bool, may_skip: bool) {
        self.most_unfenced_bytes = match (may_skip, is_roomy) {
            (false, _) => 0,
            (true, false) => FENCED_BLOCK,
            (true, true) => u64::MAX,
        };
    }

    /// For the free of `len` of the heap's `live` bytes.
    #[inline(always)]
    pub fn is_due(&self, len: u64, live: u64) -> bool {
        let most_bytes = || ((live - len) / LIVE_PER_UNFENCED).min(self.most_unfenced_bytes);
        let has_skipped_enough = || {
            self.unfenced_frees >= MOST_UNFENCED_FREES || self.unfenced_bytes + len > most_bytes()
        };
        self.eager_frees > 0 || (self.is_ordinary && has_skipped_enough())
    }

    #[inline(always)]
    pub fn note_unfenced(&mut self, len: u64) {
        self.unfenced_frees = self.unfenced_frees.wrapping_add(1);
        self.unfenced_bytes = self.unfenced_bytes.wrapping_add(len);
    }

    pub fn note_fence(&mut self) {
        self.eager_frees = self.eager_frees.saturating_sub(1);
        (self.unfenced_frees, self.unfenced_bytes) = (0, 0);
    }

    /// Another heap wanted memory that no fence covered, and will likely come again.
    pub fn note_demand(&mut self) {
        self.eager_frees = self.eager_frees.max(EAGER_FENCES);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::{GIB, KIB, MIB};

    /// Which of a thousand frees of `len` get a fence, in a heap with 1 GiB live.
    fn fenced(mut schedule: FenceSchedule, len: u64) -> Vec<usize> {
        let free = |_: &usize| {
            let is_due = schedule.is_due(len, GIB);
            if is_due {
                schedule.note_fence()
            } else {
                schedule.note_unfenced(len)
            }
            is_due
        };
        (0..1000).filter(free).collect()
    }

    #[test]
    fn a_small_free_is_not_fenced_whatever_lies_beside_it() {
        assert!(!is_worth_a_fence(MIB, || GIB));
        assert!(is_worth_a_fence(2 * MIB, || GIB) && !is_worth_a_fence(2 * MIB, || 2 * MIB));
    }

    #[test]
    fn an_ordinary_stream_fences_its_first_frees_and_then_few_unless_they_are_large() {
        let small = fenced(FenceSchedule::new(true), KIB);
        let first = EAGER_FENCES as usize;
        assert!(small[first - 1] == first - 1 && (first + 20..first + 50).contains(&small.len()));
        assert_eq!(fenced(FenceSchedule::new(true), GIB / 4).len(), 1000);
        let busy = FenceSchedule { eager_frees: 0, ..FenceSchedule::new(true) };
        assert!(busy.is_due(KIB, KIB), "the last block");
    }

    #[test]
    fn an_attached_stream_fences_only_for_a_while_after_it_is_asked_to() {
        let mut schedule = FenceSchedule::new(false);
        assert!(fenced(schedule, GIB).is_empty());
        schedule.note_demand();
        assert_eq!(fenced(schedule, KIB).len(), EAGER_FENCES as usize);
    }
}
