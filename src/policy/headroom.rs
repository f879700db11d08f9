//! How much of the device a pool that may overflow leaves to libraries and kernels' code, which cannot.
//!
//! They take most of it when they start. Once they have, a job that fits should get nearly all the rest.

use super::tuning::{DEVICE_PER_HEADROOM, HEADROOM_AT_FIRST, LEAST_HEADROOM};

#[derive(Default)]
pub struct Headroom {
    /// What others held on the device at the last look.
    outside: Option<u64>,
    /// How far that has risen in steps that a library could make, and the most that this has been.
    rise: i64,
    taken: u64,
}

impl Headroom {
    pub fn note_outside(&mut self, bytes: u64) {
        let step = self.outside.replace(bytes).map_or(0, |last| bytes.wrapping_sub(last) as i64);
        // A larger step is another process.
        self.rise += if step.unsigned_abs() < HEADROOM_AT_FIRST { step } else { 0 };
        self.taken = self.taken.max(self.rise.max(0) as u64);
    }

    pub fn bytes(&self, device_bytes: u64) -> u64 {
        let yet_to_take = HEADROOM_AT_FIRST.saturating_sub(self.taken);
        yet_to_take.max(LEAST_HEADROOM).min(device_bytes / DEVICE_PER_HEADROOM)
    }
}
