//! When a stream may be made to wait for memory.

use crate::options::{Preference, Values};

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
    InGraph,
}

/// How much an attempt to allocate gives up in order to succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effort {
    Usual,
    /// No slack and no rounding.
    Tight,
    /// It also makes the stream wait for fences that were recorded at frees.
    Waiting,
    /// It also waits for late fences, and uses other heaps' partly used pages.
    Last,
}

/// The stream that wants memory.
#[derive(Clone, Copy)]
pub struct Waiter {
    /// It can be fenced and made to wait during this call: it is a real stream, and not capturing.
    pub is_in_order: bool,
    /// The driver lets one stream wait for another.
    pub can_wait: bool,
}

impl Waiter {
    /// The most that it will do for freed memory, where growing would take the pool `excess` bytes
    /// past its allowance. A wait deadlocks streams that wait for each other, so unless the options
    /// ask for waits, only a request that would otherwise fail gets one.
    pub fn tolerance(self, effort: Effort, excess: u64, options: &Values) -> Readiness {
        let slack = options.wait_slack.or((options.prefer == Preference::Memory).then_some(0));
        let is_asked_for = slack.is_some_and(|slack| excess > slack);
        match effort {
            _ if !self.is_in_order => Readiness::Ready,
            _ if !(self.can_wait && options.stream_waits) => Readiness::InOrder,
            Effort::Usual | Effort::Tight if !is_asked_for => Readiness::InOrder,
            Effort::Usual | Effort::Tight | Effort::Waiting => Readiness::Prompt,
            Effort::Last => Readiness::Late,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::{Options, Origin};
    use crate::units::GIB;

    fn tolerances(is_in_order: bool, options: &str) -> [Readiness; 4] {
        let options = Options::default().with(options, Origin::Program).unwrap();
        [Effort::Usual, Effort::Tight, Effort::Waiting, Effort::Last]
            .map(|effort| Waiter { is_in_order, can_wait: true }.tolerance(effort, GIB, &options))
    }

    #[test]
    fn a_stream_waits_only_in_the_last_attempts_unless_the_options_ask_for_more() {
        use Readiness::{InOrder, Late, Prompt};
        for options in ["", "growth_slack:0", "wait_slack:1GiB", "prefer:memory,wait_slack:none"] {
            assert_eq!(tolerances(true, options), [InOrder, InOrder, Prompt, Late], "{options}");
        }
        for options in ["prefer:memory", "wait_slack:0"] {
            assert_eq!(tolerances(true, options), [Prompt, Prompt, Prompt, Late], "{options}");
        }
    }

    #[test]
    fn a_stream_that_cannot_or_may_not_wait_never_does() {
        assert_eq!(tolerances(false, ""), [Readiness::Ready; 4]);
        assert_eq!(tolerances(true, "stream_waits:false"), [Readiness::InOrder; 4]);
    }
}
