//! Statuses, the per-thread message, and the wrapper that every entry point runs in.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::process;
use super::types::{
    VRALLOC_DRIVER_ERROR, VRALLOC_INTERNAL_ERROR, VRALLOC_INVALID_ARGUMENT,
    VRALLOC_INVALID_POINTER, VRALLOC_INVALID_STATE, VRALLOC_NO_DEVICE, VRALLOC_OK,
    VRALLOC_OUT_OF_MEMORY, VRALLOC_OVERRUN, VRALLOC_UNSUPPORTED, vralloc_status,
};
use crate::allocator::Allocator;
use crate::error::{Error, ErrorKind, Result};

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// The cause of this thread's latest failed call, or "". It is valid until the thread's next.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_last_error() -> *const c_char {
    let message = MESSAGE.try_with(|message| message.borrow().as_ptr());
    message.unwrap_or(c"no message is kept while a thread exits".as_ptr())
}

/// Runs `body` on the process's allocator.
#[inline(always)]
pub(super) fn call(body: impl FnOnce(&'static Allocator) -> Result<()>) -> vralloc_status {
    guarded(
        #[inline(always)]
        || body(process::allocator()?),
    )
}

/// Like [`call`], for letting go of something. In a forked child that is the parent's, so it
/// succeeds and does nothing.
#[inline(always)]
pub(super) fn let_go(body: impl FnOnce(&'static Allocator) -> Result<()>) -> vralloc_status {
    guarded(
        #[inline(always)]
        || match process::allocator() {
            Ok(allocator) => body(allocator),
            Err(_) if process::is_forked() => Ok(()),
            Err(error) => Err(error),
        },
    )
}

/// Runs a cached path, and if that has done nothing, a whole call that is marked cold.
#[inline(always)]
pub(super) fn cached_or(
    cached: impl FnOnce(&'static Allocator) -> Option<()>,
    slowly: impl FnOnce() -> vralloc_status,
) -> vralloc_status {
    let attempt = AssertUnwindSafe(
        #[inline(always)]
        || match process::started() {
            Some(allocator) if cached(allocator).is_some() => VRALLOC_OK,
            _ => slowly(),
        },
    );
    catch_unwind(attempt).unwrap_or_else(|_| fail(&process::poison()))
}

#[inline(always)]
pub(super) fn guarded(body: impl FnOnce() -> Result<()>) -> vralloc_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => VRALLOC_OK,
        Ok(Err(error)) => fail(&error),
        Err(_) => fail(&process::poison()),
    }
}

#[cold]
fn fail(error: &Error) -> vralloc_status {
    let text = CString::new(error.to_string().replace('\0', " ")).unwrap_or_default();
    let _ = MESSAGE.try_with(|message| message.replace(text));
    match error.kind() {
        ErrorKind::OutOfMemory => VRALLOC_OUT_OF_MEMORY,
        ErrorKind::InvalidArgument => VRALLOC_INVALID_ARGUMENT,
        ErrorKind::InvalidPointer => VRALLOC_INVALID_POINTER,
        ErrorKind::NoDevice => VRALLOC_NO_DEVICE,
        ErrorKind::InvalidState => VRALLOC_INVALID_STATE,
        ErrorKind::Unsupported => VRALLOC_UNSUPPORTED,
        ErrorKind::Driver => VRALLOC_DRIVER_ERROR,
        ErrorKind::Internal => VRALLOC_INTERNAL_ERROR,
        ErrorKind::Overrun => VRALLOC_OVERRUN,
    }
}
