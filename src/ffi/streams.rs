//! What callers promise about their streams and captures.

use std::ffi::c_void;

use super::arguments::{check_flags, handle};
use super::status::{call, let_go};
use super::types::{VRALLOC_STREAM_ANNOUNCES_CAPTURES, vralloc_device, vralloc_status};
use crate::allocator::Allocator;
use crate::device::Device;
use crate::error::{Error, Result, unless_exiting};
use crate::units::Kind;

fn with_streams(allocator: &Allocator, device: vralloc_device) -> Result<&Device> {
    let device = device.find(allocator)?;
    if device.id.kind == Kind::Pinned {
        return Err(Error::invalid_argument(
            "pinned memory has no streams of its own; name the stream's GPU",
        ));
    }
    Ok(device)
}

/// Promises to detach `stream` before destroying it. Its frees then seldom record an event, which is
/// several times faster. Attachments are counted. The legacy stream is always attached.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_stream_attach(
    device: vralloc_device,
    stream: *mut c_void,
    flags: u32,
) -> vralloc_status {
    call(|allocator| {
        check_flags(flags, VRALLOC_STREAM_ANNOUNCES_CAPTURES)?;
        with_streams(allocator, device)?.attach(handle(stream), flags != 0)
    })
}

/// Undoes one attachment. After the last the stream may be destroyed, and its blocks can still be
/// freed. Naming it in a later call makes it an ordinary stream again, which must outlive its blocks.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_stream_detach(
    device: vralloc_device,
    stream: *mut c_void,
) -> vralloc_status {
    let_go(|allocator| {
        let detached =
            with_streams(allocator, device).and_then(|device| device.detach(handle(stream)));
        unless_exiting(detached).map(drop)
    })
}

/// Announces that a capture is about to begin on the device. Announcements nest.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_capture_begin(device: vralloc_device) -> vralloc_status {
    call(|allocator| with_streams(allocator, device).map(Device::begin_capture))
}

/// Announces that a capture has ended, well or not.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_capture_end(device: vralloc_device) -> vralloc_status {
    let_go(|allocator| with_streams(allocator, device)?.end_capture())
}
