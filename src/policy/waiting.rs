//! When a stream may be made to wait for memory.

use super::tuning::{GROWTH_BEFORE_UNRELATED_WAITS, GROWTH_BEFORE_WAITS, PEAK_PER_WAIT};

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
    /// The option `stream_waits`, where the driver allows such waits.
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

/// How far past its allowance a pool may be, and still grow rather than make a stream wait for
/// unrelated ones. It falls steeply with the number of `busy_streams`, which is at least one: where
/// many have memory to give, all of them would take as much, and the wait for one of them is short.
pub fn growth_before_waiting(peak_live: u64, busy_streams: u64) -> u64 {
    GROWTH_BEFORE_UNRELATED_WAITS.max(peak_live / PEAK_PER_WAIT) / busy_streams.saturating_pow(3)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::GIB;

    #[test]
    fn late_fences_are_waited_for_only_in_the_last_attempt() {
        let waiter = Waiter { is_in_order: true, may_wait: true };
        assert_eq!(waiter.tolerance(Effort::Usual, 0), Readiness::InOrder);
        assert_eq!(waiter.tolerance(Effort::Usual, GIB), Readiness::Prompt);
        assert_eq!(waiter.tolerance(Effort::Tight, 0), Readiness::Prompt);
        assert_eq!(waiter.tolerance(Effort::Last, 0), Readiness::Late);
    }

    #[test]
    fn one_busy_stream_is_worth_far_more_growth_than_a_crowd() {
        assert_eq!(growth_before_waiting(0, 1), GROWTH_BEFORE_UNRELATED_WAITS);
        assert_eq!(growth_before_waiting(64 * GIB, 1), 64 * GIB / PEAK_PER_WAIT);
        assert!(growth_before_waiting(GIB, 4) < GROWTH_BEFORE_WAITS);
        assert_eq!(growth_before_waiting(GIB, u64::MAX), 0);
    }

    #[test]
    fn a_stream_that_cannot_or_may_not_wait_never_does() {
        let capturing = Waiter { is_in_order: false, may_wait: true };
        let forbidden = Waiter { is_in_order: true, may_wait: false };
        assert_eq!(capturing.tolerance(Effort::Last, GIB), Readiness::Ready);
        assert_eq!(forbidden.tolerance(Effort::Last, GIB), Readiness::InOrder);
    }
}
