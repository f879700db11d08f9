//! Whoever hears of allocations: reporters, pressure callbacks and the tracking log.

use std::collections::HashMap;
use std::io::Write;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use parking_lot::Mutex;

use super::callbacks::Callbacks;
use super::{Allocator, Token};
use crate::device::{Device, RangeInfo};
use crate::error::Result;
use crate::options::Options;
use crate::order::ThreadId;
use crate::units::{DeviceId, Size};

pub struct Event<'a> {
    pub block: &'a RangeInfo,
    pub is_free: bool,
    pub total_allocated: u64,
    pub total_reserved: u64,
}

type Reporter = dyn Fn(&Event<'_>) + Send + Sync;
type PressureCallback = dyn Fn(DeviceId, u64) + Send + Sync;

// In [`Watchers::listening`]. The bits below these count reporters.
const TRACKING: u32 = 1 << 31;
const RECORDING: u32 = 1 << 30;
const CHECKING: u32 = 1 << 29;
const REPORTERS: u32 = CHECKING - 1;

#[derive(Default)]
pub(super) struct Watchers {
    /// Zero if nobody listens, which is all that the cached path reads.
    listening: AtomicU32,
    reporters: Callbacks<Reporter>,
    pub pressure_callbacks: Callbacks<PressureCallback>,
    tracking_step: AtomicU64,
    /// Each GPU's allocated bytes when it was last logged.
    logged: Mutex<HashMap<DeviceId, u64>>,
}

impl Watchers {
    pub fn follow(&self, options: &Options) {
        self.tracking_step.store(options.tracking_step, Ordering::Relaxed);
        for (bit, is_on) in [
            (TRACKING, options.tracking),
            (CHECKING, options.poison || options.pads_blocks()),
            (RECORDING, options.record.is_some()),
        ] {
            if is_on {
                self.listening.fetch_or(bit, Ordering::Relaxed);
            } else {
                self.listening.fetch_and(!bit, Ordering::Relaxed);
            }
        }
    }

    #[inline(always)]
    pub fn are_listening(&self) -> bool {
        self.listening.load(Ordering::Relaxed) != 0
    }

    /// Whether this thread's calls must be announced.
    #[inline(always)]
    pub fn want_events(&self) -> bool {
        let has_reporters = self.listening.load(Ordering::Relaxed) & REPORTERS != 0;
        self.is_tracking() || (has_reporters && self.reporters.has_any_for_this_thread())
    }

    #[inline(always)]
    pub fn are_checking(&self) -> bool {
        self.listening.load(Ordering::Relaxed) & CHECKING != 0
    }

    fn is_tracking(&self) -> bool {
        self.listening.load(Ordering::Relaxed) & TRACKING != 0
    }

    /// Whether usage has moved by a step since the last time that this said so.
    fn is_due_for_log(&self, device: DeviceId, allocated: u64) -> bool {
        let mut logged = self.logged.lock();
        let last = logged.entry(device).or_default();
        let is_due = allocated.abs_diff(*last) >= self.tracking_step.load(Ordering::Relaxed);
        if is_due {
            *last = allocated;
        }
        is_due
    }
}

impl Allocator {
    pub fn add_reporter(&self, report: Box<Reporter>, for_this_thread: bool) -> Token {
        let token = self.watchers.reporters.add(report, for_this_thread.then(ThreadId::current));
        self.watchers.listening.fetch_add(1, Ordering::Relaxed);
        token
    }

    pub fn remove_reporter(&self, token: Token) -> Result<()> {
        self.watchers.reporters.remove(token)?;
        self.watchers.listening.fetch_sub(1, Ordering::Relaxed);
        Ok(())
    }

    /// `relieve` is asked to free memory before an allocation fails.
    pub fn add_pressure_callback(&self, relieve: Box<PressureCallback>) -> Token {
        self.watchers.pressure_callbacks.add(relieve, None)
    }

    pub fn remove_pressure_callback(&self, token: Token) -> Result<()> {
        self.watchers.pressure_callbacks.remove(token)
    }

    /// The caller holds no lock.
    pub(super) fn announce(&self, device: &Device, block: &RangeInfo, is_free: bool) {
        let (total_allocated, total_reserved) = device.usage();
        let event = Event { block, is_free, total_allocated, total_reserved };
        self.watchers.reporters.any(|report| {
            report(&event);
            false
        });
        if self.watchers.is_tracking()
            && device.id.kind.is_gpu()
            && self.watchers.is_due_for_log(device.id, total_allocated)
        {
            self.log_usage();
        }
    }

    fn log_usage(&self) {
        let describe = |device: &Device| {
            let (allocated, reserved) = device.usage();
            format!("{} {} allocated, {} reserved", device.id, Size(allocated), Size(reserved))
        };
        let gpus =
            self.devices().filter(|device| device.id.kind.is_gpu() && device.is_initialized());
        let line = format!("vralloc: {}\n", gpus.map(describe).collect::<Vec<_>>().join("; "));
        // A closed standard error is no reason to fail an allocation.
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
}
