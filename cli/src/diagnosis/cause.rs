//! Why a request was refused, as far as the file shows.

use super::growth::{Growth, Trend};
use crate::input::Job;

/// PyTorch asks the driver for up to this much more than the request.
const ROUNDING: u64 = 20 << 20;
/// With fewer whole steps, there is no usual one.
const STEPS_OF_A_HABIT: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Leak,
    /// The GPU had room.
    Cap,
    /// The job had less room than the GPU has, or than it had before.
    OtherProcess,
    Fragmentation,
    /// A cache that has levelled off takes the room.
    Cache,
    /// The usual step fits.
    Spike,
    /// One step does not fit.
    TooLarge,
    Unknown,
}

/// What is known of the moment of a failure, in bytes.
#[derive(Clone, Copy, Default)]
pub struct Scene {
    pub request: u64,
    pub live: u64,
    /// The part of `live` that is older than the trace, at most.
    pub inherited: u64,
    pub held: Option<u64>,
    pub device_free: Option<u64>,
    pub device_total: Option<u64>,
    /// The most that was live before.
    pub earlier_peak: u64,
    pub job: Job,
    /// The job went on for long afterwards.
    pub was_survived: bool,
}

impl Scene {
    pub fn needed(&self) -> u64 {
        self.live.saturating_add(self.request)
    }

    pub fn unused(&self) -> u64 {
        self.held.map_or(0, |held| held - self.live)
    }

    pub fn is_capped(&self) -> bool {
        self.device_free.is_some_and(|free| free >= self.request.saturating_add(ROUNDING))
    }

    /// The most that the allocator could have had.
    pub fn room(&self) -> Option<u64> {
        let free = self.device_free.filter(|_| !self.is_capped());
        self.held.map(|held| held.saturating_add(free.unwrap_or(0)))
    }

    /// What the GPU had, or had had, beyond the most that the allocator can have been asked for.
    pub fn taken_elsewhere(&self) -> u64 {
        let asked = self.held.unwrap_or(self.live).saturating_add(self.request);
        let own = self.room().filter(|_| self.device_free.is_some()).unwrap_or(asked);
        let usable = self.device_total.map_or(0, |total| total - total / 8);
        let earlier =
            if self.held.is_some() { self.earlier_peak - self.earlier_peak / 16 } else { 0 };
        usable.max(earlier).saturating_sub(own)
    }

    pub fn cause(&self, growth: &Growth) -> Cause {
        let (peaks, room) = (growth.step_peaks(), self.room().unwrap_or(self.live));
        // What this step needed beyond the last one. A leak is to blame if it took more than that.
        let excess = peaks.last().map_or(self.request, |&last| self.needed().saturating_sub(last));
        let explains = |trend| is_to_blame(growth, trend, excess, self.live);
        let usual = usual_peak(growth);
        let has_habit = usual.is_some();
        // With little unused memory, having it back would only put off the failure of a first step.
        let least_unused = room / if has_habit { 32 } else { 10 };
        let is_within_a_step = !has_habit && (self.job != Job::Unknown || !peaks.is_empty());
        if explains(Trend::Leak) {
            Cause::Leak
        } else if self.is_capped() {
            Cause::Cap
        } else if self.taken_elsewhere() > 0 {
            Cause::OtherProcess
        } else if self.needed() <= room && self.unused() >= least_unused {
            Cause::Fragmentation
        } else if explains(Trend::Levelled) {
            Cause::Cache
        } else if self.request > self.live && !has_habit {
            Cause::TooLarge
        } else if explains(Trend::Unsure) || explains(Trend::Swelling) {
            Cause::Unknown
        } else if usual.is_some_and(|usual| self.needed() > usual + usual / 32)
            || (self.was_survived && self.needed() > self.earlier_peak)
        {
            Cause::Spike
        } else if is_within_a_step && self.inherited <= self.needed() / 2 {
            Cause::TooLarge
        } else {
            Cause::Unknown
        }
    }
}

/// Whether what has grown with `trend` covers the `excess`, and is a fair part of what was `live`.
pub fn is_to_blame(growth: &Growth, trend: Trend, excess: u64, live: u64) -> bool {
    let least = match trend {
        Trend::Leak => live / 20,
        Trend::Unsure | Trend::Swelling => live / 10,
        Trend::Levelled => live / 5,
    };
    bytes_of(growth, trend) >= excess.max(least).max(1)
}

pub fn bytes_of(growth: &Growth, trend: Trend) -> u64 {
    growth.with_trend(trend).map(|grower| grower.bytes).sum()
}

/// The median of the most that each step had live.
pub fn usual_peak(growth: &Growth) -> Option<u64> {
    let mut peaks = growth.step_peaks().to_vec();
    peaks.sort_unstable();
    (peaks.len() >= STEPS_OF_A_HABIT).then(|| peaks[peaks.len() / 2])
}
