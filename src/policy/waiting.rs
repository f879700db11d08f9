//! When a stream may be made to wait for memory, and which frees get a fence for it to wait on.

use super::tuning::{FENCED_BLOCK, FENCED_HOLE, GROWTH_BEFORE_WAITS};
use crate::units::SizeClass;

/// What it takes for a stream to use a freed range, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Readiness {
    /// Nothing: the device has finished with it.
    Ready,
    /// Nothing: the stream that freed it is the one asking.
    InOrder,
    /// A device-side wait for a fence recorded at a free.
    Prompt,
    /// A device-side wait for a fence recorded later. It also covers work queued after the free,
    /// which may itself be waiting for the asking stream, so it is a last resort.
    Late,
    /// A fence that has not been recorded.
    Unfenced,
    /// The host has to wait for the whole context.
    NeedsDrain,
    /// A graph has to be destroyed.
    Parked,
}

/// How much an attempt to allocate gives up in order to succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effort {
    Usual,
    /// No slack and no rounding.
    Tight,
    /// It also waits for late fences, and uses other heaps' partly used pages.
    Last,
}

/// The stream that wants memory.
#[derive(Clone, Copy)]
pub struct Waiter {
    /// It can be fenced and made to wait during this call: it is a real stream, and not capturing.
    pub is_in_order: bool,
    /// The option `stream_waits`.
    pub may_wait: bool,
}

impl Waiter {
    /// The most that it will do for freed memory, where growing would take the pool `excess` bytes
    /// past its allowance.
    pub fn tolerance(self, effort: Effort, excess: u64) -> Readiness {
        match effort {
            _ if !self.is_in_order => Readiness::Ready,
            _ if !self.may_wait => Readiness::InOrder,
            Effort::Last => Readiness::Late,
            Effort::Usual if excess <= GROWTH_BEFORE_WAITS => Readiness::InOrder,
            Effort::Usual | Effort::Tight => Readiness::Prompt,
        }
    }
}

/// Whether other streams would gain enough from a freed block of `len` to pay for an event.
#[inline]
pub fn is_worth_a_fence(len: u64, len_of_hole: impl FnOnce() -> u64) -> bool {
    len >= FENCED_BLOCK || (SizeClass::of(len) == SizeClass::Large && len_of_hole() >= FENCED_HOLE)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::{GIB, MIB};

    #[test]
    fn late_fences_are_waited_for_only_in_the_last_attempt() {
        let waiter = Waiter { is_in_order: true, may_wait: true };
        assert_eq!(waiter.tolerance(Effort::Usual, 0), Readiness::InOrder);
        assert_eq!(waiter.tolerance(Effort::Usual, GIB), Readiness::Prompt);
        assert_eq!(waiter.tolerance(Effort::Tight, 0), Readiness::Prompt);
        assert_eq!(waiter.tolerance(Effort::Last, 0), Readiness::Late);
    }

    #[test]
    fn a_stream_that_cannot_or_may_not_wait_never_does() {
        let capturing = Waiter { is_in_order: false, may_wait: true };
        let forbidden = Waiter { is_in_order: true, may_wait: false };
        assert_eq!(capturing.tolerance(Effort::Last, GIB), Readiness::Ready);
        assert_eq!(forbidden.tolerance(Effort::Last, GIB), Readiness::InOrder);
    }

    #[test]
    fn a_small_free_is_not_fenced_whatever_lies_beside_it() {
        assert!(!is_worth_a_fence(MIB, || GIB));
        assert!(is_worth_a_fence(2 * MIB, || GIB) && !is_worth_a_fence(2 * MIB, || 2 * MIB));
    }
}
