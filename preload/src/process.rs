//! Whether the interposer acts in this process, and its warnings.

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::sync::OnceLock;
use std::sync::atomic::{
    AtomicBool,
    Ordering::{Relaxed, SeqCst},
};

use crate::options::{self, Options};

/// A vendor's library is in use, and our locks may be held.
static USED: AtomicBool = AtomicBool::new(false);
static FORKED: AtomicBool = AtomicBool::new(false);
static FORKED_AFTER_USE: AtomicBool = AtomicBool::new(false);
static IS_SPARE_COPY: AtomicBool = AtomicBool::new(false);
/// The hooks lie under one library alone, so they miss other code's frees, contexts and captures.
static SEES_ONE_LIBRARY: AtomicBool = AtomicBool::new(false);
static GIVEN_UP: OnceLock<String> = OnceLock::new();

pub fn start(is_first_copy: bool) {
    extern "C" fn in_child() {
        FORKED.store(true, Relaxed);
        FORKED_AFTER_USE.store(USED.load(Relaxed), Relaxed);
    }
    let _ = options();
    IS_SPARE_COPY.store(!is_first_copy, Relaxed);
    // SAFETY: the handler only writes atomics.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
}

pub fn options() -> Result<&'static Options, &'static str> {
    static OPTIONS: OnceLock<Result<Options, String>> = OnceLock::new();
    let options = OPTIONS.get_or_init(|| match std::env::var(options::VARIABLE) {
        Ok(text) => Options::parse(&text),
        Err(std::env::VarError::NotPresent) => Ok(Options::default()),
        Err(_) => Err(format!("{} is not UTF-8", options::VARIABLE)),
    });
    options.as_ref().map_err(String::as_str)
}

pub fn is_off() -> bool {
    IS_SPARE_COPY.load(Relaxed) || options().is_ok_and(|options| options.off)
}

pub fn see_only_one_library() {
    SEES_ONE_LIBRARY.store(true, Relaxed);
}

pub fn serves_plain_calls() -> bool {
    given_up().is_none() && !SEES_ONE_LIBRARY.load(Relaxed)
}

/// A bad option does not count yet: it is reported at the first allocation.
pub fn serves_ordered_calls() -> bool {
    given_up().is_none() && !options().is_ok_and(|options| options.passes_ordered_calls)
}

/// Called first by every hook. A child of a process that used the GPU gets the driver's answers.
#[inline]
pub fn intercepts() -> bool {
    !FORKED_AFTER_USE.load(Relaxed) && !is_off()
}

/// Comes before taking any lock.
#[inline]
pub fn note_use() {
    if !USED.load(Relaxed) {
        USED.store(true, SeqCst);
    }
}

/// A copy made by `fork` that has not started to use a GPU of its own accord.
pub fn is_mere_copy() -> bool {
    FORKED_AFTER_USE.load(Relaxed) || (FORKED.load(Relaxed) && !USED.load(Relaxed))
}

/// Leaves all later allocations to the driver. Blocks that were served can still be freed.
#[cold]
pub fn give_up(reason: &str) {
    if GIVEN_UP.set(reason.to_owned()).is_ok() {
        say(format_args!("{reason}; passing everything to the driver"));
    }
}

#[inline]
pub fn given_up() -> Option<&'static str> {
    GIVEN_UP.get().map(String::as_str)
}

/// One write, so that the lines of several processes do not mix. A closed stream is no error.
pub fn say(message: impl Display) {
    let _ = write_line(std::io::stderr(), message);
}

/// A pipe with no reader gives an error, and not the signal that would end the program.
pub fn write_line(mut to: impl Write, message: impl Display) -> std::io::Result<()> {
    let line = format!("vralloc: {message}\n");
    // SAFETY: the sets and the time are plain data, and the thread's mask is put back.
    unsafe {
        let [mut pipe, mut before]: [libc::sigset_t; 2] = std::mem::zeroed();
        libc::sigaddset(&mut pipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &pipe, &mut before);
        let written = to.write_all(line.as_bytes());
        if written.as_ref().is_err_and(|error| error.kind() == ErrorKind::BrokenPipe) {
            libc::sigtimedwait(&pipe, std::ptr::null_mut(), &std::mem::zeroed());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        written
    }
}
