//! CPU memory with real page moves: a page is a stretch of one memory file, mapped where it is
//! wanted. The host queues no work, so any stream handle will do and every event is complete.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;

use super::system::largest_file;
use super::{
    CaptureStatus, ContextHandle, Driver, Entered, EventHandle, MemoryInfo, PageHandle, Place,
    Properties,
};
use crate::error::{Error, ErrorKind, Result};
use crate::units::{Address, GRANULE, Kind, Span, StreamHandle};

const CONTEXT: ContextHandle = ContextHandle { raw: 0, id: 1, device: 0 };
const UNBACKED: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

pub struct Host {
    file: File,
    /// Offsets are never reused: the file is sparse, so only its live pages cost anything.
    file_len: Mutex<u64>,
    held: AtomicU64,
}

pub fn physical_memory() -> u64 {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) as u64 * libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

fn failure(call: &str, cause: io::Error) -> Error {
    let is_full = matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::ENOSPC));
    let kind = if is_full { ErrorKind::OutOfMemory } else { ErrorKind::Driver };
    Error::new(kind, format!("{call} failed: {cause}"))
}

fn check(call: &str, result: i32) -> Result<i32> {
    if result < 0 { Err(failure(call, io::Error::last_os_error())) } else { Ok(result) }
}

fn pointer(address: Address) -> *mut c_void {
    address.0 as *mut c_void
}

/// Maps anew if `span` starts at zero, else over `span`.
///
/// # Safety
/// Nothing else in the process owns or uses a `span` that does not start at zero.
unsafe fn mmap(span: Span, access: i32, flags: i32, fd: i32, offset: u64) -> Result<Address> {
    let flags = if span.start.0 == 0 { flags } else { flags | libc::MAP_FIXED };
    let (start, len) = (pointer(span.start), span.len as usize);
    // SAFETY: the caller's promise.
    match unsafe { libc::mmap(start, len, access, flags, fd, offset as i64) } {
        libc::MAP_FAILED => Err(failure("mmap", io::Error::last_os_error())),
        start => Ok(Address(start as u64)),
    }
}

pub(super) fn map_anywhere(len: u64, access: i32) -> Result<Address> {
    // SAFETY: the kernel picks unused addresses.
    unsafe { mmap(Span { start: Address(0), len }, access, UNBACKED, -1, 0) }
}

impl Host {
    pub fn new() -> Result<Host> {
        // SAFETY: the name is a C string, and the descriptor is new and has no other owner.
        let file = unsafe {
            let fd = libc::memfd_create(c"vralloc-host".as_ptr(), libc::MFD_CLOEXEC);
            File::from_raw_fd(check("memfd_create", fd)?)
        };
        Ok(Host { file, file_len: Mutex::new(0), held: AtomicU64::new(0) })
    }

    /// The kernel promises any amount and kills the process later, so the refusal is ours.
    fn charge<T>(&self, bytes: u64, take: impl FnOnce() -> Result<T>) -> Result<T> {
        if bytes > self.memory_info()?.free {
            return Err(Error::new(ErrorKind::OutOfMemory, "the host has too little memory"));
        }
        take().inspect(|_| {
            self.held.fetch_add(bytes, Ordering::Relaxed);
        })
    }
}

impl Driver for Host {
    fn kind(&self) -> Kind {
        Kind::Host
    }

    fn device_count(&self) -> u32 {
        1
    }

    fn properties(&self, _device: u32) -> Result<Properties> {
        Ok(Properties {
            name: "host".into(),
            total_bytes: physical_memory(),
            // The file only grows, so it would reach any limit in the end.
            has_virtual_memory: largest_file() == libc::RLIM_INFINITY,
            prefers_pages: true,
            ..Properties::default()
        })
    }

    fn can_access_peer(&self, _device: u32, _peer: u32) -> Result<bool> {
        Ok(false)
    }

    fn current_device(&self) -> Result<u32> {
        Ok(0)
    }

    fn current_context_id(&self) -> u64 {
        CONTEXT.id
    }

    fn is_alive(&self, _context: ContextHandle) -> bool {
        true
    }

    fn has_legacy_barrier(&self) -> bool {
        false
    }

    fn capture_status(&self, _stream: StreamHandle) -> Result<CaptureStatus> {
        Ok(CaptureStatus::None)
    }

    fn stream_id(&self, stream: StreamHandle) -> Result<Option<u64>> {
        Ok(Some(stream.0 as u64))
    }

    fn stream_context(&self, _stream: StreamHandle) -> Result<Option<ContextHandle>> {
        Ok(Some(CONTEXT))
    }

    fn record(&self, _event: EventHandle, _stream: StreamHandle) -> Result<()> {
        Ok(())
    }

    fn context_for(&self, _device: u32) -> Result<ContextHandle> {
        Ok(CONTEXT)
    }

    fn enter(&self, _context: ContextHandle) -> Result<Entered> {
        Ok(Entered::default())
    }

    fn leave(&self, _entered: Entered) {}

    fn capture_id(&self, _stream: StreamHandle) -> Result<u64> {
        Err(Error::unsupported("the host has no graphs"))
    }

    fn watch_graph(&self, stream: StreamHandle, _gone: Arc<AtomicBool>) -> Result<()> {
        self.capture_id(stream).map(drop)
    }

    fn create_event(&self) -> Result<EventHandle> {
        Ok(EventHandle(0))
    }

    fn is_complete(&self, _event: EventHandle) -> Result<bool> {
        Ok(true)
    }

    fn wait_on_device(&self, _stream: StreamHandle, _event: EventHandle) -> Result<()> {
        Ok(())
    }

    fn record_context(&self, _event: EventHandle, _context: ContextHandle) -> Result<()> {
        Ok(())
    }

    fn drain(&self) -> Result<()> {
        Ok(())
    }

    fn memory_info(&self) -> Result<MemoryInfo> {
        let total = physical_memory();
        Ok(MemoryInfo { free: total.saturating_sub(self.held.load(Ordering::Relaxed)), total })
    }

    fn allocate(&self, _place: Place, bytes: u64) -> Result<Address> {
        self.charge(bytes, || map_anywhere(bytes, READ_WRITE))
    }

    fn free(&self, _place: Place, span: Span) -> Result<()> {
        self.unreserve(span)?;
        self.held.fetch_sub(span.len, Ordering::Relaxed);
        Ok(())
    }

    fn enable_peer(&self, _owner: ContextHandle) -> Result<()> {
        Err(Error::unsupported("the host has no peers"))
    }

    fn reserve(&self, bytes: u64) -> Result<Address> {
        let whole = map_anywhere(bytes + GRANULE, libc::PROT_NONE)?;
        let start = Address(whole.0.next_multiple_of(GRANULE));
        let ends =
            [Span::between(whole, start), Span::between(start + bytes, whole + bytes + GRANULE)];
        ends.into_iter().filter(|end| end.len > 0).try_for_each(|end| self.unreserve(end))?;
        Ok(start)
    }

    fn unreserve(&self, span: Span) -> Result<()> {
        // SAFETY: this driver mapped the span, and the trait says that it is no longer used.
        check("munmap", unsafe { libc::munmap(pointer(span.start), span.len as usize) }).map(drop)
    }

    fn create_page(&self, _device: u32, bytes: u64) -> Result<PageHandle> {
        self.charge(bytes, || {
            let mut len = self.file_len.lock();
            if *len + bytes > largest_file() {
                let message = "the host's pages lie in a file, which `ulimit -f` keeps too small";
                return Err(Error::new(ErrorKind::Driver, message));
            }
            self.file.set_len(*len + bytes).map_err(|cause| failure("ftruncate", cause))?;
            *len += bytes;
            Ok(PageHandle(*len - bytes))
        })
    }

    fn release_page(&self, page: PageHandle, bytes: u64) -> Result<()> {
        let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        // SAFETY: the descriptor is open, and no block lies on a page that is released.
        let punched =
            unsafe { libc::fallocate(self.file.as_raw_fd(), mode, page.0 as i64, bytes as i64) };
        check("fallocate", punched)?;
        self.held.fetch_sub(bytes, Ordering::Relaxed);
        Ok(())
    }

    fn map(&self, span: Span, page: PageHandle) -> Result<()> {
        // SAFETY: the span is an unused part of one of this driver's reservations.
        unsafe { mmap(span, READ_WRITE, libc::MAP_SHARED, self.file.as_raw_fd(), page.0) }.map(drop)
    }

    fn grant_access(&self, _span: Span, _devices: &[u32]) -> Result<()> {
        Ok(())
    }

    fn unmap(&self, span: Span) -> Result<()> {
        // SAFETY: the span is a mapping of this driver's that is no longer used. Mapping over it
        // keeps its addresses reserved.
        unsafe { mmap(span, libc::PROT_NONE, UNBACKED, -1, 0) }.map(drop)
    }

    fn read(&self, from: Address, into: &mut [u8]) -> Result<()> {
        // SAFETY: the trait says that the source is mapped and that nothing writes it.
        unsafe { into.as_mut_ptr().copy_from(pointer(from).cast(), into.len()) };
        Ok(())
    }

    fn write(&self, to: Address, from: &[u8]) -> Result<()> {
        // SAFETY: the trait says that the target is mapped and that nothing uses it.
        unsafe { from.as_ptr().copy_to(pointer(to).cast(), from.len()) };
        Ok(())
    }

    fn fill(&self, span: Span, byte: u8, _stream: StreamHandle) -> Result<()> {
        // SAFETY: as for `write`.
        unsafe { pointer(span.start).write_bytes(byte, span.len as usize) };
        Ok(())
    }
}
