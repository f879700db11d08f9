//! What the CUDA and HIP drivers share: finding a library, calling into it, and its errors.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Once};

use super::system::BackgroundWork;
use super::{Driver, Place};
use crate::error::{Error, ErrorKind, Result};
use crate::units::{MIN_ALIGNMENT, Span};

// Codes of our own, beyond any vendor's.
pub const MISSING: u32 = u32::MAX;
const EXITING: u32 = u32::MAX - 1;
const FORKED: u32 = u32::MAX - 2;

/// Zero, or the code that every call returns instead of entering the vendor's library.
static STOPPED: AtomicU32 = AtomicU32::new(0);

#[inline]
pub fn stopped() -> u32 {
    STOPPED.load(Ordering::Relaxed)
}

/// Call this after the vendor's library is initialised: exit handlers run last first, so ours
/// then runs before the library takes itself apart.
pub fn stop_at_exit_and_fork() {
    extern "C" fn exiting() {
        // A forked child has none of our threads.
        if STOPPED.compare_exchange(0, EXITING, Ordering::SeqCst, Ordering::SeqCst).is_ok() {
            BackgroundWork::wait_for_all();
        }
    }
    extern "C" fn forked() {
        STOPPED.store(FORKED, Ordering::Relaxed);
    }
    static REGISTER: Once = Once::new();
    // SAFETY: the handlers take no lock, and the library is never unloaded.
    REGISTER.call_once(|| unsafe {
        libc::atexit(exiting);
        libc::pthread_atfork(None, None, Some(forked));
    });
}

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// A shared library that stays loaded for good.
pub struct Library {
    handle: NonNull<c_void>,
    dlsym: Dlsym,
}

impl Library {
    /// The first of `names` that the process has loaded already.
    pub fn loaded(names: &[&CStr]) -> Option<Library> {
        names.iter().find_map(|name| Library::dlopen(name, libc::RTLD_NOLOAD).ok())
    }

    /// Prefers a loaded copy, since a framework may bring its own.
    pub fn open(names: &[&CStr]) -> Result<Library> {
        if let Some(library) = Library::loaded(names) {
            return Ok(library);
        }
        let mut first_reason = None;
        for name in names {
            match Library::dlopen(name, 0) {
                Ok(library) => return Ok(library),
                Err(reason) => first_reason = first_reason.or(Some(reason)),
            }
        }
        Err(no_device(first_reason.unwrap_or_default()))
    }

    fn dlopen(name: &CStr, flags: i32) -> std::result::Result<Library, String> {
        // SAFETY: the names are C strings, and `dlerror` gives null or one. The interposer's
        // symbol has the signature of `dlsym`; through it our own calls bypass its hooks.
        unsafe {
            let unhooked = libc::dlsym(libc::RTLD_DEFAULT, c"vralloc_preload_dlsym".as_ptr());
            let dlsym = std::mem::transmute::<*mut c_void, Option<Dlsym>>(unhooked);
            libc::dlerror();
            let handle = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | flags);
            Ok(Library {
                handle: NonNull::new(handle).ok_or_else(|| text(libc::dlerror()))?,
                dlsym: dlsym.unwrap_or(libc::dlsym),
            })
        }
    }

    /// `name` ends in a NUL.
    pub fn symbol(&self, name: &str) -> Option<NonNull<c_void>> {
        let name = CStr::from_bytes_with_nul(name.as_bytes()).ok()?;
        // SAFETY: the handle is open and the name is a C string.
        NonNull::new(unsafe { (self.dlsym)(self.handle.as_ptr(), name.as_ptr()) })
    }
}

/// # Safety
/// `text` is null or a C string.
pub unsafe fn text(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

pub fn device_name(buffer: &[u8]) -> String {
    let name = CStr::from_bytes_until_nul(buffer).unwrap_or_default();
    name.to_string_lossy().into_owned()
}

pub fn no_device(reason: impl ToString) -> Error {
    Error::new(ErrorKind::NoDevice, reason.to_string())
}

/// What a call returned. The code is a plain integer, since a newer library may know more codes
/// than we do.
#[derive(Clone, Copy)]
#[must_use]
pub struct Status {
    pub call: &'static str,
    pub code: u32,
}

impl Status {
    /// The error for a failed call, given what the vendor says of its code.
    pub fn error(self, kind: ErrorKind, vendor_name: &str) -> Error {
        let Status { call, code } = self;
        match code {
            MISSING => Error::unsupported(format!("this GPU driver has no {call}")),
            EXITING => Error::invalid_state("the GPU is closed, since the process is exiting"),
            FORKED => Error::invalid_state("a forked child cannot use its parent's GPU driver"),
            _ => Error::new(kind, format!("{call} failed: {vendor_name} ({code})")),
        }
    }
}

/// Declares a table of a library's functions, with a method for each that returns a [`Status`].
/// A missing optional function returns [`MISSING`]; a missing required one fails `resolve`.
macro_rules! function_table {
    (
        required { $(fn $required:ident $required_args:tt;)* }
        optional { $(fn $optional:ident $optional_args:tt;)* }
    ) => {
        function_table!(@table $($required $required_args true)* $($optional $optional_args false)*);
    };
    (@table $($name:ident ($($arg:ident: $type:ty),*) $is_required:literal)*) => {
        pub struct Api {
            $($name: unsafe extern "C" fn($($type),*) -> u32,)*
        }

        impl Api {
            /// The error is the name of a required function that the library lacks.
            pub fn resolve(library: &Library) -> std::result::Result<Api, &'static str> {
                Ok(Api {$(
                    $name: {
                        type Function = unsafe extern "C" fn($($type),*) -> u32;
                        extern "C" fn missing($(_: $type),*) -> u32 {
                            $crate::driver::vendor::MISSING
                        }
                        match library.symbol(concat!(stringify!($name), "\0")) {
                            // SAFETY: the table declares the vendor's signature.
                            Some(found) => unsafe {
                                std::mem::transmute::<std::ptr::NonNull<c_void>, Function>(found)
                            },
                            None if $is_required => return Err(stringify!($name)),
                            None => missing,
                        }
                    },
                )*})
            }

            $(
                #[inline]
                pub fn $name(&self, $($arg: $type),*) -> Status {
                    let code = match $crate::driver::vendor::stopped() {
                        // SAFETY: outputs are references. Handles and addresses are valid by the
                        // contract of `Driver`, and a raw buffer is as long as the size beside it.
                        0 => unsafe { (self.$name)($($arg),*) },
                        stopped => stopped,
                    };
                    Status { call: stringify!($name), code }
                }
            )*
        }
    };
}
pub(super) use function_table;

/// The payload of a graph's user object, which sets a flag when the driver destroys it.
pub struct GraphWatch;

impl GraphWatch {
    pub fn payload(gone: Arc<AtomicBool>) -> *mut c_void {
        Arc::into_raw(gone).cast_mut().cast()
    }

    /// Runs on a driver thread, where driver calls are forbidden.
    ///
    /// # Safety
    /// `payload` came from [`GraphWatch::payload`], and is passed once.
    pub unsafe extern "C" fn fire(payload: *mut c_void) {
        // SAFETY: the caller's promise.
        unsafe { Arc::from_raw(payload.cast::<AtomicBool>()) }.store(true, Ordering::Release);
    }
}

/// A free waits for the whole context and, unlike a synchronisation, spares its captures.
pub fn drain_by_freeing(driver: &impl Driver) -> Result<()> {
    let len = MIN_ALIGNMENT;
    let cycle = |place| {
        let start = driver.allocate(place, len)?;
        let free = || driver.free(place, Span { start, len });
        // Nobody else knows of this allocation, so a refusal would leak it.
        free().or_else(|_| free())
    };
    match cycle(Place::Device) {
        Err(error) if error.is_out_of_memory() => cycle(Place::Pinned),
        drained => drained,
    }
}
