//! Reporters, pressure callbacks and tags.

use std::ffi::{CStr, c_char, c_void};

use super::arguments::{Output, User, null, optional_text, pointer};
use super::pools::pool_number;
use super::status::{call, let_go};
use super::types::{vralloc_device, vralloc_pool, vralloc_status};
use crate::allocator::{Event, Token};

#[repr(C)]
pub struct vralloc_event {
    pub struct_size: usize,
    pub ptr: *mut c_void,
    /// The block's usable size; negative on a free.
    pub alloc_size: i64,
    /// The device's, after this event.
    pub total_allocated: usize,
    pub total_reserved: usize,
    pub device: vralloc_device,
    pub requested_size: usize,
    /// The allocating stream.
    pub stream: *mut c_void,
    pub pool: vralloc_pool,
    /// NULL, or valid for good.
    pub tag: *const c_char,
}

pub(super) fn tag_pointer(tag: Option<&CStr>) -> *const c_char {
    tag.map_or(std::ptr::null(), CStr::as_ptr)
}

/// # Safety
/// The header's contract for [`vralloc_reporter_add`].
unsafe fn add_reporter(
    report: Option<unsafe extern "C" fn(*const vralloc_event, *mut c_void)>,
    user: *mut c_void,
    token: *mut u64,
    for_this_thread: bool,
) -> vralloc_status {
    call(|allocator| {
        let (report, user) = (report.ok_or_else(|| null("report"))?, User::new(user));
        // SAFETY: the caller's promise.
        let token = unsafe { Output::new(token, "token") }?;
        let relay = move |&Event { block, is_free, total_allocated, total_reserved }: &Event<
            '_,
        >| {
            let event = vralloc_event {
                struct_size: size_of::<vralloc_event>(),
                ptr: pointer(block.span.start),
                alloc_size: if is_free { -(block.span.len as i64) } else { block.span.len as i64 },
                total_allocated: total_allocated as usize,
                total_reserved: total_reserved as usize,
                device: block.device.into(),
                requested_size: block.requested as usize,
                stream: block.stream.0 as *mut c_void,
                pool: pool_number(block.pool),
                tag: tag_pointer(allocator.tag_name(block.tag)),
            };
            // SAFETY: the caller promised that it can be called on any thread until it is removed.
            unsafe { report(&event, user.get()) };
        };
        token.set(allocator.add_reporter(Box::new(relay), for_this_thread).0)
    })
}

/// Calls `report` for each allocation and free, on the calling thread and before that call
/// returns. It may call the library, and does not hear what it causes itself. It must not throw.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_reporter_add(
    report: Option<unsafe extern "C" fn(event: *const vralloc_event, user: *mut c_void)>,
    user: *mut c_void,
    token: *mut u64,
) -> vralloc_status {
    // SAFETY: the header's contract.
    unsafe { add_reporter(report, user, token, false) }
}

/// Like vralloc_reporter_add, for the calls of this thread only.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_reporter_add_for_thread(
    report: Option<unsafe extern "C" fn(event: *const vralloc_event, user: *mut c_void)>,
    user: *mut c_void,
    token: *mut u64,
) -> vralloc_status {
    // SAFETY: the header's contract.
    unsafe { add_reporter(report, user, token, true) }
}

/// Removes a reporter, and waits until no other thread is inside it. So two must not remove each other.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_reporter_remove(token: u64) -> vralloc_status {
    let_go(|allocator| allocator.remove_reporter(Token(token)))
}

/// Calls `relieve` before an allocation of `bytes` fails for lack of memory, on the allocating
/// thread and under no lock. It should free what it can; the allocation is then tried again.
/// It must not throw.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_pressure_add(
    relieve: Option<unsafe extern "C" fn(device: vralloc_device, bytes: usize, user: *mut c_void)>,
    user: *mut c_void,
    token: *mut u64,
) -> vralloc_status {
    call(|allocator| {
        let (relieve, user) = (relieve.ok_or_else(|| null("relieve"))?, User::new(user));
        // SAFETY: the header's contract.
        let token = unsafe { Output::new(token, "token") }?;
        let added = allocator.add_pressure_callback(Box::new(move |device, bytes| {
            // SAFETY: the caller promised that it can be called on any thread until it is removed.
            unsafe { relieve(device.into(), bytes as usize, user.get()) }
        }));
        token.set(added.0)
    })
}

/// Like vralloc_reporter_remove, for a pressure callback.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_pressure_remove(token: u64) -> vralloc_status {
    let_go(|allocator| allocator.remove_pressure_callback(Token(token)))
}

/// Labels this thread's later allocations, or with NULL stops. Unless `previous` is NULL it gets
/// the former tag, which stays valid for good. A process can have 65,536 tags of 1,024 bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_tag_set(
    tag: *const c_char,
    previous: *mut *const c_char,
) -> vralloc_status {
    call(|allocator| {
        // SAFETY: the header's contract.
        let (tag, previous) = unsafe { (optional_text(tag), Output::optional(previous)) };
        let former = tag_pointer(allocator.set_tag(tag)?);
        previous.map_or(Ok(()), |previous| previous.set(former))
    })
}
