//! The one door to a vendor. Nothing above this layer knows which driver it runs on.

pub mod cuda;
pub mod hip;
pub mod host;
pub(crate) mod host_memory;
mod huge_pages;
pub mod loader;
pub mod queue;
pub(crate) mod sanitizer;
pub mod sim;
pub(crate) mod system;
mod vendor;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use crate::error::{Error, Result};
use crate::units::{Address, Kind, Span, StreamHandle};

/// A driver context. Events and plain allocations die with it; pages do not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContextHandle {
    pub raw: usize,
    /// Never zero, and never reused in the process: a reset context has a new one.
    pub id: u64,
    pub device: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EventHandle(pub usize);

/// Physical memory that can be mapped at any number of addresses, whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PageHandle(pub u64);

/// What [`Driver::enter`] changed, for [`Driver::leave`] to undo.
#[derive(Clone, Copy, Debug, Default)]
pub struct Entered {
    pub previous: Option<usize>,
    pub capture_mode: u32,
}

/// Where a plain allocation lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// On the entered context's device.
    Device,
    /// In page-locked host memory that every context can use.
    Pinned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CaptureStatus {
    None,
    Active,
    /// Any use of the stream now fails or ruins a capture: its own capture is invalidated, or it
    /// is the legacy stream while a blocking stream captures.
    Untouchable,
}

#[derive(Clone, Debug, Default)]
pub struct Properties {
    pub name: String,
    pub total_bytes: u64,
    /// Major and minor compute capability.
    pub capability: (u32, u32),
    pub multiprocessors: u32,
    /// As the vendor encodes it.
    pub driver_version: u32,
    /// Pages of any multiple of [`crate::units::GRANULE`] can be created and mapped.
    pub has_virtual_memory: bool,
    /// Virtual memory is sound enough to use unasked.
    pub prefers_pages: bool,
    /// The driver is new enough for host pages. It may still refuse them.
    pub knows_host_pages: bool,
    /// The same in every process that uses this device. Zero if the driver does not say.
    pub uuid: u128,
}

/// One copy between memory that the entered context can use.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub from: Address,
    pub to: Address,
    pub len: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryInfo {
    pub free: u64,
    pub total: u64,
}

/// A process that holds memory on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GpuUser {
    /// As the machine numbers it, which a container may not.
    pub process_id: u32,
    pub bytes: u64,
}

/// What [`Driver::pin`] gives. Its contents die with its context.
pub struct Pinned {
    pub span: Span,
    /// Unless the driver has allocated it.
    own: Option<huge_pages::HugePages>,
}

fn pin_by_allocating(driver: &(impl Driver + ?Sized), len: u64) -> Result<Pinned> {
    Ok(Pinned { span: Span { start: driver.allocate(Place::Pinned, len)?, len }, own: None })
}

/// A driver's name for a plain allocation, valid in other processes.
pub type IpcHandle = [u8; 64];

/// Unless a method says otherwise, it is called between [`Driver::enter`] and [`Driver::leave`],
/// does not block the host, and leaves every capture intact. A lack of memory is reported as
/// [`crate::error::ErrorKind::OutOfMemory`]. A failed call changes nothing.
pub trait Driver: Send + Sync {
    // These need no context and create none.

    fn kind(&self) -> Kind;
    fn device_count(&self) -> u32;
    fn properties(&self, device: u32) -> Result<Properties>;
    fn can_access_peer(&self, device: u32, peer: u32) -> Result<bool>;
    /// The device of the thread's context; without one, what `cudaGetDevice` would say.
    fn current_device(&self) -> Result<u32>;
    /// The id of the thread's context, or 0 if it has none that is alive.
    fn current_context_id(&self) -> u64;
    fn is_alive(&self, context: ContextHandle) -> bool;
    /// Whether the process is known to have the primary context of `device`.
    fn has_context(&self, _device: u32) -> bool {
        false
    }
    /// The processes on the GPU with that [`Properties::uuid`], as far as the driver tells.
    fn users(&self, _uuid: u128) -> Vec<GpuUser> {
        Vec::new()
    }
    /// Says why this release of the driver must not be asked for pages, if it must not.
    fn check_pages(&self) -> Result<()> {
        Ok(())
    }
    /// Whether a stream can wait for an event of another, which may be gone or capturing by then.
    fn can_wait_across_streams(&self) -> bool {
        true
    }

    /// Whether work on the legacy stream orders the streams that have default flags.
    fn has_legacy_barrier(&self) -> bool {
        true
    }

    // These need no `enter` when the stream is not a default stream, or its context is current.

    fn capture_status(&self, stream: StreamHandle) -> Result<CaptureStatus>;
    /// An identity that no other stream ever has, or `None` if the driver has no such thing.
    /// It ruins a capture of `stream`.
    fn stream_id(&self, stream: StreamHandle) -> Result<Option<u64>>;
    /// Whether it is certain that `stream` is in no capture.
    fn is_eager(&self, stream: StreamHandle) -> bool {
        matches!(self.capture_status(stream), Ok(CaptureStatus::None))
    }
    fn is_eager_with_id(&self, stream: StreamHandle, id: u64) -> bool {
        self.is_eager(stream) && matches!(self.stream_id(stream), Ok(Some(now)) if now == id)
    }
    /// The context of a stream that is not a default stream. A driver may not say while the
    /// stream's capture is invalidated.
    fn stream_context(&self, stream: StreamHandle) -> Result<Option<ContextHandle>>;
    /// `event` and `stream` share a context. If `stream` is capturing, the capture stays intact, but
    /// the event must be recorded again before it is read.
    fn record(&self, event: EventHandle, stream: StreamHandle) -> Result<()>;

    /// The thread's context if it is on `device`, else the primary one, created if need be.
    /// Needs no `enter`.
    fn context_for(&self, device: u32) -> Result<ContextHandle>;
    /// Makes `context` current and puts the thread in relaxed capture mode. Calls nest.
    fn enter(&self, context: ContextHandle) -> Result<Entered>;
    fn leave(&self, entered: Entered);
    /// Makes `context` the thread's for good if it has none, as the first `cudaMalloc` does.
    fn adopt_unless_bound(&self, _context: ContextHandle) -> Result<()> {
        Ok(())
    }

    /// The id of the active capture of `stream`, unique in the process.
    fn capture_id(&self, stream: StreamHandle) -> Result<u64>;
    /// Sets `gone` once the graph that `stream` is capturing, its copies and their launches end.
    /// A driver that cannot tell never sets it.
    fn watch_graph(&self, stream: StreamHandle, gone: Arc<AtomicBool>) -> Result<()>;

    /// A non-blocking stream, for replays and copies.
    fn open_stream(&self) -> Result<StreamHandle> {
        Err(Error::unsupported("this driver makes no streams"))
    }
    /// A stream whose events follow the legacy stream's work. Recording on the legacy stream itself
    /// would also put each stream that has default flags behind all the others.
    fn open_legacy_follower(&self) -> Result<StreamHandle> {
        Ok(StreamHandle::LEGACY)
    }
    fn close_stream(&self, _stream: StreamHandle) -> Result<()> {
        Ok(())
    }

    fn create_event(&self) -> Result<EventHandle>;
    /// `event` has been recorded. Its stream may be gone or capturing by now.
    fn is_complete(&self, event: EventHandle) -> Result<bool>;
    /// Makes later work on `stream`, which is not capturing, wait for `event`. That was recorded
    /// through the same handle, unless [`Driver::can_wait_across_streams`].
    fn wait_on_device(&self, stream: StreamHandle, event: EventHandle) -> Result<()>;
    /// Records all work of `context`, the entered one. It ruins any capture there, and may be
    /// unsupported.
    fn record_context(&self, event: EventHandle, context: ContextHandle) -> Result<()>;
    /// Blocks the host until all work queued in the entered context is done, even when memory is
    /// full or a stream is capturing.
    fn drain(&self) -> Result<()>;
    /// Lets queued work go on for a while, between two polls. Needs no `enter`.
    fn pause(&self, time: Duration) {
        std::thread::sleep(time);
    }

    fn memory_info(&self) -> Result<MemoryInfo>;
    /// One plain allocation, aligned to at least 256 bytes.
    fn allocate(&self, place: Place, bytes: u64) -> Result<Address>;
    /// May block the host. No queued work uses `span`.
    fn free(&self, place: Place, span: Span) -> Result<()>;
    /// Pinned memory that only copies will use, which can be quicker to make.
    fn pin(&self, len: u64) -> Result<Pinned> {
        pin_by_allocating(self, len)
    }
    /// May block the host. No queued work uses the memory.
    fn unpin(&self, pinned: &Pinned) -> Result<()> {
        self.free(Place::Pinned, pinned.span)
    }
    /// Opens the plain allocations of `owner`, old and future, to the entered context.
    /// Doing so twice is no error.
    fn enable_peer(&self, owner: ContextHandle) -> Result<()>;

    /// Reserves addresses, aligned to a granule, for the life of the process or until
    /// [`Driver::unreserve`].
    fn reserve(&self, bytes: u64) -> Result<Address>;
    fn unreserve(&self, span: Span) -> Result<()>;
    /// Creates a page, exportable where the device allows.
    fn create_page(&self, device: u32, bytes: u64) -> Result<PageHandle>;
    /// Drops an optional feature from the device's future pages. False if they have none left.
    fn make_pages_plainer(&self, _device: u32) -> bool {
        false
    }
    /// The memory returns once the page's last mapping is gone too.
    fn release_page(&self, page: PageHandle, bytes: u64) -> Result<()>;
    /// Maps a whole page, with no access yet.
    fn map(&self, span: Span, page: PageHandle) -> Result<()>;
    /// Lets `devices` read and write `span`: one or more whole mappings within one reservation.
    fn grant_access(&self, span: Span, devices: &[u32]) -> Result<()>;
    /// Removes exactly one mapping, which no queued work uses. On HIP it blocks the host.
    fn unmap(&self, span: Span) -> Result<()>;

    /// Creates a page of locked host memory near `device`, which is then used like any other. The
    /// CPU must get no access to it: CUDA 13.0 would then refuse memsets there, and crash in a copy
    /// that also covers a device page.
    fn create_host_page(&self, _device: u32, _bytes: u64) -> Result<PageHandle> {
        no_host_pages()
    }
    /// How much more host memory may be locked, beside the `held` bytes of host pages. Needs no
    /// `enter`.
    fn host_room(&self, held: u64) -> u64 {
        host_memory::room(held)
    }
    /// Copies between memory that no queued work uses, blocking the host until all is done. Unless
    /// it fails first, it runs `meanwhile` while the copies are under way.
    fn copy_all(&self, _transfers: &[Transfer], _meanwhile: &mut dyn FnMut()) -> Result<()> {
        no_host_pages()
    }

    /// Copies memory that no queued work writes, blocking the host until it is done.
    fn read(&self, from: Address, into: &mut [u8]) -> Result<()>;
    /// Copies to memory that no queued work uses, blocking the host until it is done.
    fn write(&self, to: Address, from: &[u8]) -> Result<()>;
    /// Queues a copy on `stream`, between the GPU and pinned memory.
    fn queue_copy(&self, _transfer: Transfer, _stream: StreamHandle) -> Result<()> {
        Err(Error::unsupported("this driver queues no copies"))
    }
    /// Queues a fill of `span` on `stream`.
    fn fill(&self, span: Span, byte: u8, stream: StreamHandle) -> Result<()>;

    fn export_page(&self, _page: PageHandle) -> Result<OwnedFd> {
        not_shareable()
    }
    fn import_page(&self, _fd: BorrowedFd<'_>, _bytes: u64) -> Result<PageHandle> {
        not_shareable()
    }
    /// `base` is the start of a plain device allocation.
    fn export_allocation(&self, _base: Address) -> Result<IpcHandle> {
        not_shareable()
    }
    fn import_allocation(&self, _handle: &IpcHandle) -> Result<Address> {
        not_shareable()
    }
    fn close_allocation(&self, _base: Address) -> Result<()> {
        not_shareable()
    }
}

fn no_host_pages<T>() -> Result<T> {
    Err(Error::unsupported("vralloc has host pages only for NVIDIA GPUs"))
}

fn not_shareable<T>() -> Result<T> {
    Err(Error::unsupported("only GPU memory can be shared with other processes"))
}
