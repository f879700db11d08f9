//! The process's one allocator, and what becomes of it after a fork or a panic.

use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};

use crate::allocator::Allocator;
use crate::error::{Error, ErrorKind, Result};

const SOUND: u8 = 0;
const FORKED: u8 = 1;
const POISONED: u8 = 2;

/// Never dropped, so that frees during exit find it whole.
static ALLOCATOR: OnceLock<Allocator> = OnceLock::new();
static HAS_STARTED: AtomicBool = AtomicBool::new(false);
static HEALTH: AtomicU8 = AtomicU8::new(SOUND);

#[inline(always)]
pub(super) fn allocator() -> Result<&'static Allocator> {
    match ALLOCATOR.get() {
        Some(allocator) if HEALTH.load(Ordering::Relaxed) == SOUND => Ok(allocator),
        _ => start(),
    }
}

#[cold]
fn start() -> Result<&'static Allocator> {
    match HEALTH.load(Ordering::Relaxed) {
        FORKED => Err(Error::invalid_state(
            "this process was forked after its parent had used vralloc; start it with spawn or exec instead",
        )),
        POISONED => Err(poison()),
        _ => {
            HAS_STARTED.store(true, Ordering::SeqCst);
            Ok(ALLOCATOR.get_or_init(|| {
                warn_of_other_copies();
                Allocator::from_environment()
            }))
        }
    }
}

/// The allocator if it is sound and has been used.
#[inline(always)]
pub(super) fn started() -> Option<&'static Allocator> {
    ALLOCATOR.get().filter(|_| HEALTH.load(Ordering::Relaxed) == SOUND)
}

pub(super) fn is_forked() -> bool {
    HEALTH.load(Ordering::Relaxed) == FORKED
}

/// After a panic the allocator's books cannot be trusted.
#[cold]
pub(super) fn poison() -> Error {
    HEALTH.store(POISONED, Ordering::Relaxed);
    Error::new(
        ErrorKind::Internal,
        "vralloc has stopped after a fault of its own; standard error has the details",
    )
}

#[ctor::ctor(unsafe)]
fn watch_for_forks() {
    /// The child's copy may have locks held by threads that no longer exist, and its memory is the
    /// parent's. A parent that only read statistics or set options leaves it usable.
    extern "C" fn in_child() {
        if ALLOCATOR.get().map_or(HAS_STARTED.load(Ordering::SeqCst), Allocator::is_in_use) {
            HEALTH.store(FORKED, Ordering::Relaxed);
        }
    }
    // SAFETY: the handler only reads and writes atomics.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
}

/// Copies of the library share no symbols that they can rely on, so each one that is used leaves a
/// named mapping for later ones to find.
fn warn_of_other_copies() {
    const MARK: &std::ffi::CStr = c"vralloc-allocator";
    // SAFETY: the name is a C string, the kernel picks the address, and the descriptor is ours.
    // If a call fails there is just no mark.
    unsafe {
        let fd = libc::memfd_create(MARK.as_ptr(), libc::MFD_CLOEXEC);
        libc::mmap(std::ptr::null_mut(), 1, libc::PROT_NONE, libc::MAP_SHARED, fd, 0);
        libc::close(fd);
    }
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let mark = format!("memfd:{}", MARK.to_string_lossy());
    if String::from_utf8_lossy(&maps).matches(&mark).count() > 1 {
        let _ = writeln!(
            std::io::stderr(),
            "vralloc: this process uses two copies of the library, which cannot share memory, limits or statistics; link every part to libvralloc.so.1"
        );
    }
}
