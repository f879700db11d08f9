//! A heap's latest frees, one by one.
//!
//! A merged hole has the stamp of its latest part, so a small free behind slow work would hide a
//! large finished one beside it. This tells which parts of such a hole are finished after all.

use crate::order::Timeline;
use crate::policy::tuning::REMEMBERED_FREES;
use crate::range::Stamp;
use crate::units::{Address, Span};

pub struct FreeLog {
    latest: [(Span, Stamp); REMEMBERED_FREES],
    next: usize,
    /// The highest stamp that has dropped out.
    forgotten: Stamp,
}

impl Default for FreeLog {
    fn default() -> FreeLog {
        let unused = (Span { start: Address(0), len: 0 }, Stamp::default());
        FreeLog { latest: [unused; REMEMBERED_FREES], next: 0, forgotten: Stamp::default() }
    }
}

impl FreeLog {
    /// Every stamp that a range is given must be noted.
    #[inline(always)]
    pub fn note(&mut self, span: Span, stamp: Stamp) {
        let (_, oldest) =
            std::mem::replace(&mut self.latest[self.next % REMEMBERED_FREES], (span, stamp));
        self.forgotten = self.forgotten.max(oldest);
        self.next = self.next.wrapping_add(1);
    }

    /// Whether the stream had passed every free in `span` at the last poll.
    pub fn is_finished(&self, span: Span, timeline: &Timeline) -> bool {
        let is_clear =
            |&(freed, stamp): &(Span, Stamp)| timeline.has_passed(stamp) || !freed.overlaps(span);
        timeline.has_passed(self.forgotten) && self.latest.iter().all(is_clear)
    }
}
