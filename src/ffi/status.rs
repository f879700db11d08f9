//! Statuses, the per-thread message, and the wrapper that every entry point runs in.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::process;
use crate::allocator::Allocator;
use crate::error::{Error, ErrorKind, Result};

/// The outcome of a call. A call that fails writes no output and leaves live blocks intact.
pub type vralloc_status = i32;

pub const VRALLOC_OK: vralloc_status = 0;
pub const VRALLOC_OUT_OF_MEMORY: vralloc_status = 1;
/// A null output, a bad device kind or index, a mistyped option, and the like.
pub const VRALLOC_INVALID_ARGUMENT: vralloc_status = 2;
/// The pointer is not the start of a live block.
pub const VRALLOC_INVALID_POINTER: vralloc_status = 3;
/// The machine has no usable GPU of that kind.
pub const VRALLOC_NO_DEVICE: vralloc_status = 4;
/// The call is fine, but not now: too late for an option, a sleeping pool, a forked child.
pub const VRALLOC_INVALID_STATE: vralloc_status = 5;
pub const VRALLOC_UNSUPPORTED: vralloc_status = 6;
pub const VRALLOC_DRIVER_ERROR: vralloc_status = 7;
/// A fault in vralloc. Live blocks stay usable, but every later call fails.
pub const VRALLOC_INTERNAL_ERROR: vralloc_status = 8;
/// The program wrote past the end of a block. Only vralloc_guards_check returns this.
pub const VRALLOC_OVERRUN: vralloc_status = 9;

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
