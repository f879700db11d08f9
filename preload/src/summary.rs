//! The line that a process writes at exit when asked to.

use std::fs::{File, OpenOptions};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::allocator::{self, Device, Stats};
use crate::options::Destination;
use crate::process;

/// The GPUs on which anything was served.
static GPUS: Mutex<Vec<Device>> = Mutex::new(Vec::new());
/// Allocations for which the driver was asked for memory.
static MISSES: AtomicU64 = AtomicU64::new(0);

pub fn note_gpu(device: Device) {
    let mut gpus = GPUS.lock();
    if gpus.iter().all(|known| known.index != device.index) {
        gpus.push(device);
    }
}

pub fn count_miss() {
    MISSES.fetch_add(1, Relaxed);
}

#[derive(Clone, Copy)]
pub struct Usage {
    pub allocations: u64,
    pub frees: u64,
    /// Allocations that were seen and left to the driver.
    pub passed: u64,
    /// The allocator's, to take and give back memory.
    pub driver_calls: u64,
    pub leaked_bytes: u64,
}

impl Usage {
    pub const NONE: Self =
        Self { allocations: 0, frees: 0, passed: 0, driver_calls: 0, leaked_bytes: 0 };

    pub fn add_driver_calls(&mut self, pool: &Stats) {
        self.driver_calls += pool.num_device_alloc + pool.num_device_free;
    }

    /// For a pool that serves stream-ordered calls.
    pub fn add_pool(&mut self, pool: &Stats) {
        self.allocations += pool.allocation.allocated;
        self.frees += pool.allocation.freed;
        self.leaked_bytes += pool.requested_bytes.current;
        self.add_driver_calls(pool);
    }

    /// We will not hear of its last frees, so they are taken for granted.
    pub fn add_released_pool(&mut self, mut pool: Stats) {
        (pool.allocation.freed, pool.requested_bytes.current) = (pool.allocation.allocated, 0);
        self.add_pool(&pool);
    }

    pub fn add(&mut self, other: &Usage) {
        self.allocations += other.allocations;
        self.frees += other.frees;
        self.driver_calls += other.driver_calls;
        self.leaked_bytes += other.leaked_bytes;
    }

    fn describe(&self) -> String {
        if self.allocations + self.passed == 0 {
            return "nothing was intercepted".to_owned();
        }
        let gpus = GPUS.lock().clone();
        let stats_of = |gpu| allocator::load().ok().map(|allocator| allocator.device_stats(gpu));
        let gpus: Vec<Stats> = gpus.into_iter().filter_map(stats_of).collect();
        let highest = |figure: fn(&Stats) -> u64| gpus.iter().map(figure).max().unwrap_or(0);
        let calls = self.allocations + self.frees;
        let fields = [
            ("allocations", self.allocations),
            ("from_cache", self.allocations.saturating_sub(MISSES.load(Relaxed))),
            ("passed_through", self.passed),
            ("driver_calls_saved", calls.saturating_sub(self.driver_calls)),
            ("peak_live_bytes", highest(|gpu| gpu.requested_bytes.peak)),
            ("peak_held_bytes", highest(|gpu| gpu.reserved_bytes.peak)),
            ("leaked_blocks", self.allocations - self.frees),
            ("leaked_bytes", self.leaked_bytes),
            ("peak_overflow_bytes", highest(|gpu| gpu.peak_overflow_bytes)),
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
