//! The figures of one replay.

use std::time::Duration;

use vralloc::options::Strategy;
use vralloc::stats::{Counter, HostFigure, Stats};

use crate::input::Tag;

pub struct Outcome {
    pub strategy: Strategy,
    pub limit_bytes: Option<u64>,
    pub streams: u64,
    /// As requested, before rounding.
    pub peak_live_bytes: u64,
    pub peak_held_bytes: u64,
    pub failure: Option<Failure>,
    /// From the trace's first call to the last one replayed, by the recorded job's clock.
    pub recorded_time: Option<Duration>,
    /// These three cover the last pass.
    pub calls: u64,
    pub elapsed: Duration,
    pub stats: Stats,
}

/// The request that ran out of memory.
#[derive(Clone)]
pub struct Failure {
    pub call: u64,
    pub message: String,
    pub bytes: u64,
    pub tag: Tag,
    pub live_bytes: u64,
}

impl Outcome {
    pub fn peak_overflow_bytes(&self) -> u64 {
        self.stats[HostFigure::PeakOverflowBytes]
    }

    /// `None` unless the device held all of the trace.
    pub fn efficiency(&self) -> Option<f64> {
        let is_known =
            self.failure.is_none() && self.peak_held_bytes > 0 && self.peak_overflow_bytes() == 0;
        is_known.then(|| self.peak_live_bytes as f64 / self.peak_held_bytes as f64)
    }

    pub fn nanoseconds_per_call(&self) -> f64 {
        self.elapsed.as_nanos() as f64 / self.calls.max(1) as f64
    }

    /// The time in the allocator over the time that the recorded job took for the same calls.
    pub fn time_share(&self) -> Option<f64> {
        self.recorded_time.map(|recorded| self.elapsed.div_duration_f64(recorded))
    }

    pub fn count(&self, counter: Counter) -> u64 {
        self.stats[counter]
    }
}
