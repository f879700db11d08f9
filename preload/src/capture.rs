//! Knows whether any stream is being captured, since a device-wide wait or fence would ruin that.

#![deny(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use parking_lot::{Mutex, RwLock};

use crate::allocator::{self, Allocator, Device};
use crate::process;
use crate::vendor::{Context, SUCCESS, Status, Vendor};

static CAPTURES: AtomicUsize = AtomicUsize::new(0);
/// The streams on which those began.
static ORIGINS: Mutex<Vec<usize>> = Mutex::new(Vec::new());
static HAS_UNSEEN_WAYS: AtomicBool = AtomicBool::new(false);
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

/// The driver may have a way to begin a capture that we do not hook. From now on nothing is done
/// that would ruin one.
pub fn note_unseen_ways(vendor: &dyn Vendor) {
    if !HAS_UNSEEN_WAYS.swap(true, SeqCst) {
        announce(vendor, |allocator, gpu| (allocator.capture_begin)(gpu));
    }
}

/// Runs `action` unless a capture may be under way, and lets none begin on the device meanwhile.
pub fn excluding<T>(context: Context, action: impl FnOnce() -> T) -> Option<T> {
    // Only a capture that is beginning takes the lock for writing.
    let _held = exclusion(context.device).try_read()?;
    (!is_under_way() && !HAS_UNSEEN_WAYS.load(SeqCst)).then(action)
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
    match status {
        SUCCESS => ORIGINS.lock().push(stream),
        _ => count_end(vendor),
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
    CAPTURES.fetch_sub(1, SeqCst);
    announce(vendor, |allocator, gpu| (allocator.capture_end)(gpu));
}

/// Ends the count of the capture that began on `stream`, if we saw one begin there.
fn forget_origin(vendor: &dyn Vendor, stream: usize) {
    let mut origins = ORIGINS.lock();
    if let Some(position) = origins.iter().position(|&origin| origin == stream) {
        origins.swap_remove(position);
        drop(origins);
        count_end(vendor);
    }
}

/// Destroying a stream ends its capture.
pub fn destroy_stream(
    vendor: &dyn Vendor,
    stream: usize,
    destroy: impl FnOnce() -> Status,
) -> Status {
    // Asked first, since another thread's new stream may get the handle at once.
    let was_origin = is_under_way() && ORIGINS.lock().contains(&stream);
    let status = destroy();
    if was_origin && status == SUCCESS {
        forget_origin(vendor, stream);
    }
    status
}

/// The stream is asked, because some failures end a capture and others do not.
pub fn end(vendor: &dyn Vendor, stream: usize, end: impl FnOnce() -> Status) -> Status {
    let is_capturing = || vendor.capture_status(stream) == Some(true);
    let was_capturing = is_capturing();
    let status = end();
    if was_capturing && !is_capturing() {
        forget_origin(vendor, stream);
    }
    status
}
