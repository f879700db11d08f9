//! The line that a process writes at exit when asked to.

use std::fs::{File, OpenOptions};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::allocator::Stats;
use crate::options::Destination;
use crate::process;

#[derive(Clone, Copy)]
pub struct Usage {
    pub allocations: u64,
    pub frees: u64,
    /// Allocations that were seen and left to the driver.
    pub passed: u64,
    pub driver_allocations: u64,
    pub driver_frees: u64,
    pub live_bytes: u64,
    pub peak_live_bytes: u64,
    pub peak_held_bytes: u64,
    pub leaked_bytes: u64,
}

impl Usage {
    pub const NONE: Self = Self {
        allocations: 0,
        frees: 0,
        passed: 0,
        driver_allocations: 0,
        driver_frees: 0,
        live_bytes: 0,
        peak_live_bytes: 0,
        peak_held_bytes: 0,
        leaked_bytes: 0,
    };

    /// For pools that serve stream-ordered calls at the same time.
    pub fn add_pools(&mut self, pools: impl Iterator<Item = Stats>) {
        let (mut live, mut held) = (0, 0);
        for stats in pools {
            self.allocations += stats.allocation.allocated;
            self.frees += stats.allocation.freed;
            self.driver_allocations += stats.num_device_alloc;
            self.driver_frees += stats.num_device_free;
            self.leaked_bytes += stats.requested_bytes.current;
            live += stats.requested_bytes.peak;
            held += stats.reserved_bytes.peak;
        }
        self.peak_live_bytes = self.peak_live_bytes.max(live);
        self.peak_held_bytes = self.peak_held_bytes.max(held);
    }

    /// We will not hear of its last frees, so they are taken for granted.
    pub fn add_released_pool(&mut self, mut stats: Stats) {
        (stats.allocation.freed, stats.requested_bytes.current) = (stats.allocation.allocated, 0);
        self.add_pools(std::iter::once(stats));
    }

    pub fn add(&mut self, other: &Usage) {
        self.allocations += other.allocations;
        self.frees += other.frees;
        self.driver_allocations += other.driver_allocations;
        self.driver_frees += other.driver_frees;
        self.peak_live_bytes += other.peak_live_bytes;
        self.peak_held_bytes += other.peak_held_bytes;
        self.leaked_bytes += other.leaked_bytes;
    }

    fn describe(&self) -> String {
        if self.allocations + self.passed == 0 {
            return "nothing was intercepted".to_owned();
        }
        let calls = self.allocations + self.frees;
        let from_cache = self.allocations.saturating_sub(self.driver_allocations);
        let saved = calls.saturating_sub(self.driver_allocations + self.driver_frees);
        let fields = [
            ("allocations", self.allocations),
            ("from_cache", from_cache),
            ("passed_through", self.passed),
            ("driver_calls_saved", saved),
            ("peak_live_bytes", self.peak_live_bytes),
            ("peak_held_bytes", self.peak_held_bytes),
            ("leaked_blocks", self.allocations - self.frees),
            ("leaked_bytes", self.leaked_bytes),
        ];
        (fields.map(|(name, value)| format!("{name}={value}"))).join(" ")
    }
}

/// A copy of standard error, which many programs close as they exit, and the identity of its file.
static STANDARD_ERROR: OnceLock<(File, (u64, u64))> = OnceLock::new();
static CLOSED: AtomicBool = AtomicBool::new(false);
/// The copy goes far above the numbers that programs choose, or else to any that the limit allows.
const LOWEST_DESCRIPTORS: [i32; 2] = [700, 3];

fn destination() -> Option<&'static Destination> {
    (process::options().ok()?.summary.as_ref()).filter(|_| !process::is_off())
}

fn identity(file: &File) -> Option<(u64, u64)> {
    file.metadata().ok().map(|about| (about.dev(), about.ino()))
}

fn copy_standard_error(lowest: i32) -> Option<File> {
    // SAFETY: a descriptor that this call gives is open, and ours alone.
    unsafe {
        let copy = libc::fcntl(libc::STDERR_FILENO, libc::F_DUPFD_CLOEXEC, lowest);
        (copy >= 0).then(|| File::from_raw_fd(copy))
    }
}

pub fn keep_destination() {
    if destination() == Some(&Destination::StandardError)
        && let Some(copy) = LOWEST_DESCRIPTORS.into_iter().find_map(copy_standard_error)
        && let Some(identity) = identity(&copy)
    {
        let _ = STANDARD_ERROR.set((copy, identity));
        // SAFETY: the handler makes only calls that are safe after a fork.
        unsafe { libc::pthread_atfork(None, None, Some(close_in_child)) };
    }
}

/// The program may have closed our copy too, and used its number again, even for the same file.
fn kept_standard_error() -> Option<&'static File> {
    let (copy, original) = STANDARD_ERROR.get().filter(|_| !CLOSED.load(Relaxed))?;
    // SAFETY: it only reads the flags, which `dup2` clears.
    let flags = unsafe { libc::fcntl(copy.as_raw_fd(), libc::F_GETFD) };
    (flags == libc::FD_CLOEXEC && identity(copy) == Some(*original)).then_some(copy)
}

/// A child that goes into the background must not keep its caller's pipe open.
extern "C" fn close_in_child() {
    if let Some(copy) = kept_standard_error() {
        CLOSED.store(true, Relaxed);
        // SAFETY: the descriptor is ours, and is not used again.
        unsafe { libc::close(copy.as_raw_fd()) };
    }
}

fn write_to_standard_error(line: &str) {
    match kept_standard_error() {
        Some(copy) => _ = process::write_line(copy, line),
        None => process::say(line),
    }
}

pub fn write_if_asked(usage: fn() -> Usage) {
    let Some(destination) = destination().filter(|_| !process::is_mere_copy()) else {
        return;
    };
    let host = gethostname::gethostname();
    let (host, id) = (host.to_string_lossy(), std::process::id());
    let rank = vralloc_syntax::path::rank();
    let line = format!("host={host} pid={id} rank={rank} {}", usage().describe());

    let Destination::File(path) = destination else {
        return write_to_standard_error(&line);
    };
    let path = path.expand(&host);
    // One appending write lets many processes share a file.
    let file = OpenOptions::new().create(true).append(true).open(&path);
    if let Err(error) = file.and_then(|file| process::write_line(file, &line)) {
        process::say(format_args!("{line} (not written to {path:?}: {error})"));
    }
}
