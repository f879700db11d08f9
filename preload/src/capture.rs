//! Knows whether any stream is being captured, since a device-wide wait or fence would ruin that.
//!
//! A capture whose stream is destroyed before it ends stays counted. Frees are slower from then on,
//! and stream-ordered pools give back less.

#![deny(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use parking_lot::RwLock;

use crate::allocator::{self, Allocator, Device};
use crate::process;
use crate::vendor::{Context, SUCCESS, Status, Vendor};

static CAPTURES: AtomicUsize = AtomicUsize::new(0);
/// Read-locked by each call that must not overlap a capture. Each device has its own, since the
/// work that a free waits for may itself wait for what another device is about to capture.
static EXCLUSIONS: [RwLock<()>; 64] = [const { RwLock::new(()) }; _];

fn exclusion(device: i32) -> &'static RwLock<()> {
    &EXCLUSIONS[device as usize % EXCLUSIONS.len()]
}

#[inline]
pub fn is_under_way() -> bool {
    CAPTURES.load(SeqCst) != 0
}

/// Runs `action` unless a capture is under way, and lets none begin on the device meanwhile.
pub fn excluding<T>(context: Context, action: impl FnOnce() -> T) -> Option<T> {
    // Only a capture that is beginning takes the lock for writing.
    let _held = exclusion(context.device).try_read()?;
    (!is_under_way()).then(action)
}

pub fn begin(vendor: &dyn Vendor, stream: usize, begin: impl FnOnce() -> Status) -> Status {
    process::note_use();
    CAPTURES.fetch_add(1, SeqCst);
    match vendor.stream_device(stream) {
        Some(device) => drop(exclusion(device).write()),
        None => EXCLUSIONS.iter().for_each(|lock| drop(lock.write())),
    }
    announce(vendor, |allocator, gpu| (allocator.capture_begin)(gpu));
    let status = begin();
    if status != SUCCESS {
        count_end(vendor);
    }
    status
}

/// Tells the allocator, which does not ask attached streams otherwise. Any GPU's may join a capture.
fn announce(vendor: &dyn Vendor, call: impl Fn(&Allocator, Device) -> i32) {
    if process::options().is_ok_and(|options| !options.passes_ordered_calls)
        && let Ok(allocator) = allocator::load()
    {
        for index in 0..allocator.gpu_count() {
            call(allocator, Device { kind: vendor.kind(), index });
        }
    }
}

fn count_end(vendor: &dyn Vendor) {
    if CAPTURES.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1)).is_ok() {
        announce(vendor, |allocator, gpu| (allocator.capture_end)(gpu));
    }
}

/// The stream is asked, because some failures end a capture and others do not.
pub fn end(vendor: &dyn Vendor, stream: usize, end: impl FnOnce() -> Status) -> Status {
    let is_capturing = || vendor.capture_status(stream) == Some(true);
    let was_capturing = is_capturing();
    let status = end();
    if was_capturing && !is_capturing() {
        count_end(vendor);
    }
    status
}
