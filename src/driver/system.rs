//! What the allocator needs from the operating system.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant, SystemTime};

use rustix::io::Errno;
use rustix::process::{Pid, Resource, Rlimit, geteuid, getrlimit, setrlimit, test_kill_process};

/// Writes a message to standard error, in one piece. If that is closed, the program goes on.
pub fn warn(message: impl Display) {
    let _ = io::stderr().write_all(format!("vralloc: {message}\n").as_bytes());
}

/// Adds `entry`, a `NAME=value`, to the environment unless that name is set. `setenv` would free the
/// list under other threads that are reading it, so the list is replaced and the old one stays.
pub fn set_default_variable(entry: &'static CStr) {
    unsafe extern "C" {
        static environ: AtomicPtr<*const c_char>;
    }
    let name = entry.to_str().ok().and_then(|entry| entry.split_once('='));
    if name.is_none_or(|(name, _)| std::env::var_os(name).is_some()) {
        return;
    }
    // SAFETY: the list is null or ends in a null, and so does its replacement, which is never freed.
    unsafe {
        let old = environ.load(SeqCst);
        let entries = (0..).map_while(|at| (!old.is_null()).then(|| *old.add(at)));
        let entries = entries.take_while(|entry| !entry.is_null());
        let new: Vec<_> = entries.chain([entry.as_ptr(), std::ptr::null()]).collect();
        environ.store(new.leak().as_mut_ptr(), SeqCst);
    }
}

/// The id of the process at the other end of a Unix socket, if it is this user's. It is 0 for one
/// in another container, which rustix's own call cannot express.
pub fn peer_of_same_user(socket: BorrowedFd<'_>) -> Option<i32> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (fd, mut len) = (socket.as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
    // SAFETY: `peer` is the struct of that option, and has `len` bytes.
    let status = unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    (status == 0 && peer.uid == geteuid().as_raw()).then_some(peer.pid)
}

/// Whether that process is known to have ended.
pub fn has_ended(process: i32) -> bool {
    Pid::from_raw(process).is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH))
}

static BACKGROUND_WORKERS: AtomicU32 = AtomicU32::new(0);

/// One of our own threads may be inside the driver, which must not be taken apart under it.
pub struct BackgroundWork(());

impl BackgroundWork {
    pub fn begin() -> BackgroundWork {
        BACKGROUND_WORKERS.fetch_add(1, SeqCst);
        BackgroundWork(())
    }

    /// For the exit handler. It gives up in the end, since a drain may be stuck behind a kernel.
    pub(super) fn wait_for_all() {
        let start = Instant::now();
        while BACKGROUND_WORKERS.load(SeqCst) > 0 && start.elapsed() < Duration::from_secs(1) {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

impl Drop for BackgroundWork {
    fn drop(&mut self) {
        BACKGROUND_WORKERS.fetch_sub(1, SeqCst);
    }
}

const UNUSED: i32 = -1;
static PRIVATE_SOCKETS: [AtomicI32; 256] = [const { AtomicI32::new(UNUSED) }; _];

/// A socket of one of our own threads. A forked child has no such thread, so it closes its copy,
/// which would otherwise keep callers waiting for an answer.
pub struct PrivateSocket(OwnedFd, Option<&'static AtomicI32>);

impl From<OwnedFd> for PrivateSocket {
    fn from(socket: OwnedFd) -> PrivateSocket {
        extern "C" fn in_child() {
            let sockets = PRIVATE_SOCKETS.iter().map(|slot| slot.swap(UNUSED, SeqCst));
            // SAFETY: the child never uses or drops their owners.
            sockets.filter(|&fd| fd != UNUSED).for_each(|fd| _ = unsafe { libc::close(fd) });
        }
        static REGISTER: Once = Once::new();
        // SAFETY: the handler only uses atomics and `close`, and the library is never unloaded.
        REGISTER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        let fd = socket.as_raw_fd();
        let claim = |slot: &&AtomicI32| slot.compare_exchange(UNUSED, fd, SeqCst, SeqCst).is_ok();
        PrivateSocket(socket, PRIVATE_SOCKETS.iter().find(claim))
    }
}

impl AsFd for PrivateSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for PrivateSocket {
    fn drop(&mut self) {
        self.1.inspect(|slot| slot.store(UNUSED, SeqCst));
    }
}

pub fn host_name() -> String {
    let mut name = [0; 256];
    // SAFETY: the buffer is longer than the length given, so it keeps its last zero.
    unsafe {
        libc::gethostname(name.as_mut_ptr(), name.len() - 1);
        super::vendor::text(name.as_ptr())
    }
}

#[inline(always)]
fn read_clock(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the output is a reference.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// A monotonic clock, without the arithmetic that `Instant` adds to every reading.
#[inline(always)]
pub fn nanoseconds() -> u64 {
    read_clock(libc::CLOCK_MONOTONIC)
}

/// When this process was forked, rounded up to the kernel's tick.
pub fn process_start() -> Option<SystemTime> {
    const START_AFTER_NAME: usize = 19;
    let stat = std::fs::read("/proc/self/stat").ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    let ticks: u64 = fields.nth(START_AFTER_NAME)?.parse().ok()?;
    // SAFETY: it takes no pointer.
    let ticks_a_second = unsafe { libc::sysconf(libc::_SC_CLK_TCK) };
    let uptime = Duration::from_nanos(read_clock(libc::CLOCK_BOOTTIME));
    let start = Duration::from_secs(ticks + 1).checked_div(ticks_a_second as u32)?;
    SystemTime::now().checked_sub(uptime)?.checked_add(start)
}

/// Writing a file beyond this size would kill the process with `SIGXFSZ`.
pub fn largest_file() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the output is a reference.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    limit.rlim_cur
}

/// Once, as far as the process is allowed.
pub fn raise_descriptor_limit() {
    static RAISE: Once = Once::new();
    RAISE.call_once(|| {
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    });
}

/// Lets the programs that this process starts inherit `file`, and with it the file's lock.
pub fn keep_across_exec(file: &File) {
    // SAFETY: the descriptor is open.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETFD, 0) };
}

/// Maps `bytes` of `file` for good, so that no thread has to say when it has finished with them.
/// A word beyond the end of the file raises `SIGBUS` when it is used.
pub fn map_for_good(file: &File, offset: u64, bytes: usize) -> io::Result<&'static [AtomicU64]> {
    let (access, fd) = (libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd());
    // SAFETY: the kernel picks unused, aligned addresses, which are never unmapped. Atomics may
    // be changed by anyone at any time.
    unsafe {
        match libc::mmap(std::ptr::null_mut(), bytes, access, libc::MAP_SHARED, fd, offset as _) {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(std::slice::from_raw_parts(start.cast(), bytes / size_of::<u64>())),
        }
    }
}

/// Makes a part of a result of [`map_for_good`] writable at once, rather than by a fault for each
/// page. Kernels before 5.14 refuse, and take the faults.
pub fn page_in(words: &'static [AtomicU64]) {
    let start = words.as_ptr().cast_mut().cast();
    // SAFETY: it changes no contents.
    unsafe { libc::madvise(start, size_of_val(words), libc::MADV_POPULATE_WRITE) };
}

/// Stops a result of [`map_for_good`] from counting as resident. It keeps its contents.
pub fn page_out(words: &'static [AtomicU64]) {
    let start = words.as_ptr().cast_mut().cast();
    // SAFETY: the pages of a shared mapping come back from its file when they are next used.
    unsafe { libc::madvise(start, size_of_val(words), libc::MADV_DONTNEED) };
}
