//! AMD GPUs, through the HIP runtime of ROCm 6 or 7. A device is its own one context.
//!
//! A HIP event keeps a bare pointer to the stream that it was recorded on, and `hipEventQuery` and
//! `hipStreamWaitEvent` follow it. If that stream has been destroyed they use freed memory. If it is
//! capturing, the query ruins the capture and the wait is refused. We never know the state of a
//! stream that the caller has not just named, so neither call is made on another stream's event.
#![allow(unsafe_code)]

mod api;
mod pages;
mod release;
mod runtime;

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Once};

use self::api::{Api, IpcMemHandle};
use self::pages::Mappings;
pub use self::release::Release;
pub(super) use self::runtime::NAMES;
use self::runtime::Runtime;
use super::system::warn;
use super::vendor::{self, GraphWatch, Library, no_device};
use super::{
    CaptureStatus, ContextHandle, Driver, Entered, EventHandle, IpcHandle, MemoryInfo, PageHandle,
    Place, Properties, Transfer,
};
use crate::error::{Error, Result};
use crate::units::{Address, GRANULE, Kind, Span, StreamHandle};

pub struct HipDriver {
    hip: Runtime,
    device_count: u32,
    mappings: Mappings,
}

pub(super) fn is_loaded() -> bool {
    Library::loaded(runtime::NAMES).is_some()
}

/// Initialises the runtime. It fails with `NoDevice` if there is no GPU or ROCm is too old.
pub fn load() -> Result<HipDriver> {
    let hip = Runtime::load()?;
    let count = hip.get(|api, out| api.hipGetDeviceCount(out));
    let device_count = count.map_err(no_device)?;
    if device_count == 0 {
        return Err(no_device("the runtime sees no device"));
    }
    vendor::stop_at_exit_and_fork();
    Ok(HipDriver { hip, device_count, mappings: Mappings::default() })
}

impl HipDriver {
    fn capture(&self, stream: StreamHandle) -> Result<(u64, usize)> {
        let (mut status, mut id, mut graph, none) = (0, 0, 0, null_mut());
        self.hip.call(|api| {
            api.hipStreamGetCaptureInfo_v2(stream.0, &mut status, &mut id, &mut graph, none, none)
        })?;
        match status {
            api::CAPTURING => Ok((id, graph)),
            _ => Err(Error::invalid_state("the stream has no active capture")),
        }
    }

    /// On a stream of its own: the null stream would wait for other work and ruin captures.
    fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        let (hip, direction) = (&self.hip, api::COPY_DIRECTION_INFERRED);
        let stream =
            hip.get(|api, out| api.hipStreamCreateWithFlags(out, api::STREAM_NON_BLOCKING))?;
        let copied = hip
            .call(|api| api.hipMemcpyAsync(to, from, bytes as u64, direction, stream))
            .and_then(|()| hip.call(|api| api.hipStreamSynchronize(stream)));
        copied.and(hip.call(|api| api.hipStreamDestroy(stream)))
    }
}

impl Driver for HipDriver {
    fn kind(&self) -> Kind {
        Kind::Hip
    }

    fn device_count(&self) -> u32 {
        self.device_count
    }

    fn properties(&self, device: u32) -> Result<Properties> {
        let hip = &self.hip;
        let mut name = [0; 256];
        hip.call(|api| api.hipDeviceGetName(name.as_mut_ptr(), name.len() as i32, device))?;
        Ok(Properties {
            name: vendor::device_name(&name),
            total_bytes: hip.get(|api, out| api.hipDeviceTotalMem(out, device))?,
            capability: hip
                .get(|api, (major, minor)| api.hipDeviceComputeCapability(major, minor, device))?,
            multiprocessors: hip.get(|api, out| {
                api.hipDeviceGetAttribute(out, api::ATTRIBUTE_MULTIPROCESSORS, device)
            })?,
            driver_version: hip.release.encoded(),
            has_virtual_memory: pages::is_supported(hip, device),
            prefers_pages: false,
            knows_host_pages: false,
            uuid: hip
                .get(|api, out| api.hipDeviceGetUuid(out, device))
                .map_or(0, u128::from_be_bytes),
        })
    }

    fn can_access_peer(&self, device: u32, peer: u32) -> Result<bool> {
        let hip = &self.hip;
        Ok(device == peer
            || hip.get(|api, can| api.hipDeviceCanAccessPeer(can, device, peer))? != 0)
    }

    fn current_device(&self) -> Result<u32> {
        let mut device = 0;
        self.hip.check(self.hip.api.hipGetDevice(&mut device))?;
        Ok(device)
    }

    fn current_context_id(&self) -> u64 {
        let mut device = 0;
        match self.hip.api.hipGetDevice(&mut device).code {
            0 => u64::from(device) + 1,
            _ => 0,
        }
    }

    /// HIP gives no sign of a `hipDeviceReset`.
    fn is_alive(&self, _context: ContextHandle) -> bool {
        true
    }

    fn check_pages(&self) -> Result<()> {
        pages::check_release(&self.hip)
    }

    fn can_wait_across_streams(&self) -> bool {
        false
    }

    fn capture_status(&self, stream: StreamHandle) -> Result<CaptureStatus> {
        let mut state = 0;
        let mut ask = |api: &Api| api.hipStreamIsCapturing(stream.0, &mut state);
        // Only the null stream is refused in the ordinary course, so the others are spared a call.
        let is_null = stream == StreamHandle::LEGACY;
        let status = if is_null { self.hip.quietly(ask) } else { ask(&self.hip.api) };
        match (status.code, state) {
            (0, api::NOT_CAPTURING) => Ok(CaptureStatus::None),
            (0, api::CAPTURING) => Ok(CaptureStatus::Active),
            (0 | api::STREAM_CAPTURE_IMPLICIT, _) => Ok(CaptureStatus::Untouchable),
            _ => Err(self.hip.error(status)),
        }
    }

    fn stream_id(&self, stream: StreamHandle) -> Result<Option<u64>> {
        let mut id = 0;
        let status = self.hip.api.hipStreamGetId(stream.0, &mut id);
        match status.code {
            // Before ROCm 7.1.
            vendor::MISSING => Ok(None),
            _ => self.hip.check(status).map(|()| Some(id)),
        }
    }

    fn stream_context(&self, stream: StreamHandle) -> Result<Option<ContextHandle>> {
        let mut device = 0;
        let status = self.hip.quietly(|api| api.hipStreamGetDevice(stream.0, &mut device));
        match status.code {
            api::STREAM_CAPTURE_INVALIDATED => Ok(None),
            _ => self.hip.check(status).and_then(|()| self.context_for(device)).map(Some),
        }
    }

    fn record(&self, event: EventHandle, stream: StreamHandle) -> Result<()> {
        self.hip.call(|api| api.hipEventRecord(event.0, stream.0))?;
        // If another thread has just begun a capture, the event went into that. It would still
        // show the time of its last record, and so seem complete.
        if stream != StreamHandle::LEGACY && !self.is_eager(stream) {
            return Err(Error::invalid_state("a capture began while an event was recorded"));
        }
        Ok(())
    }

    fn context_for(&self, device: u32) -> Result<ContextHandle> {
        if device >= self.device_count {
            return Err(Error::invalid_argument(format!("there is no gpu:{device}")));
        }
        Ok(ContextHandle { raw: device as usize + 1, id: u64::from(device) + 1, device })
    }

    fn enter(&self, context: ContextHandle) -> Result<Entered> {
        let current = self.current_device()?;
        let mut entered = Entered { previous: None, capture_mode: api::CAPTURE_MODE_RELAXED };
        self.hip.call(|api| api.hipThreadExchangeStreamCaptureMode(&mut entered.capture_mode))?;
        if current != context.device {
            self.hip
                .call(|api| api.hipSetDevice(context.device))
                .inspect_err(|_| self.leave(entered))?;
            entered.previous = Some(current as usize);
        }
        Ok(entered)
    }

    /// The calls fail only when the process is exiting.
    fn leave(&self, mut entered: Entered) {
        let api = &self.hip.api;
        if let Some(device) = entered.previous {
            let _ = api.hipSetDevice(device as u32);
        }
        let _ = api.hipThreadExchangeStreamCaptureMode(&mut entered.capture_mode);
    }

    fn capture_id(&self, stream: StreamHandle) -> Result<u64> {
        Ok(self.capture(stream)?.0)
    }

    fn watch_graph(&self, stream: StreamHandle, gone: Arc<AtomicBool>) -> Result<()> {
        let (_, graph) = self.capture(stream)?;
        let (found, needed) = (self.hip.release, Release::FIRST_TO_REPORT_GRAPHS);
        if found < needed {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                warn(format!(
                    "{found} does not say when a graph is gone, so the memory of graphs is kept \
                     until the process ends; {needed} or later gives it back"
                ));
            });
            return Ok(());
        }
        let (payload, flags) = (GraphWatch::payload(gone), api::USER_OBJECT_NO_DESTRUCTOR_SYNC);
        let hip = &self.hip;
        let object =
            hip.get(|api, out| api.hipUserObjectCreate(out, payload, GraphWatch::fire, 1, flags))?;
        // If this fails the object is leaked, since releasing it would say that the graph is gone.
        hip.call(|api| api.hipGraphRetainUserObject(graph, object, 1, api::USER_OBJECT_MOVE))
    }

    fn open_stream(&self) -> Result<StreamHandle> {
        let flags = api::STREAM_NON_BLOCKING;
        self.hip.get(|api, out| api.hipStreamCreateWithFlags(out, flags)).map(StreamHandle)
    }

    fn close_stream(&self, stream: StreamHandle) -> Result<()> {
        self.hip.call(|api| api.hipStreamDestroy(stream.0))
    }

    fn create_event(&self) -> Result<EventHandle> {
        self.hip.get(|api, out| api.hipEventCreateWithFlags(out, api::EVENT_TIMED)).map(EventHandle)
    }

    /// The time from an event to itself is known once it is complete, and asking touches no stream.
    fn is_complete(&self, event: EventHandle) -> Result<bool> {
        let status = self.hip.quietly(|api| api.hipEventElapsedTime(&mut 0.0, event.0, event.0));
        match status.code {
            api::NOT_READY => Ok(false),
            _ => self.hip.check(status).map(|()| true),
        }
    }

    fn wait_on_device(&self, stream: StreamHandle, event: EventHandle) -> Result<()> {
        self.hip.call(|api| api.hipStreamWaitEvent(stream.0, event.0, 0))
    }

    fn record_context(&self, _event: EventHandle, _context: ContextHandle) -> Result<()> {
        Err(Error::unsupported("HIP has no event that covers a whole device"))
    }

    fn drain(&self) -> Result<()> {
        vendor::drain_by_freeing(self)
    }

    fn memory_info(&self) -> Result<MemoryInfo> {
        self.hip
            .get(|api, info: &mut MemoryInfo| api.hipMemGetInfo(&mut info.free, &mut info.total))
    }

    fn allocate(&self, place: Place, bytes: u64) -> Result<Address> {
        self.hip.get(|api, Address(out)| match place {
            Place::Device => api.hipMalloc(out, bytes),
            Place::Pinned => api.hipHostMalloc(out, bytes, api::HOST_PORTABLE_AND_MAPPED),
        })
    }

    fn free(&self, place: Place, span: Span) -> Result<()> {
        self.hip.call(|api| match place {
            Place::Device => api.hipFree(span.start.0),
            Place::Pinned => api.hipHostFree(span.start.0),
        })
    }

    fn enable_peer(&self, owner: ContextHandle) -> Result<()> {
        let hip = &self.hip;
        let status = hip.quietly(|api| api.hipDeviceEnablePeerAccess(owner.device, 0));
        match status.code {
            api::PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            _ => hip.check(status),
        }
    }

    fn reserve(&self, bytes: u64) -> Result<Address> {
        let hip = &self.hip;
        let start = hip.get(|api, out| api.hipMemAddressReserve(out, bytes, GRANULE, 0, 0))?;
        if !start.is_multiple_of(GRANULE) {
            hip.call(|api| api.hipMemAddressFree(start, bytes))?;
            return Err(Error::unsupported(
                "hipMemAddressReserve ignores the alignment it is given",
            ));
        }
        Ok(Address(start))
    }

    fn unreserve(&self, span: Span) -> Result<()> {
        self.hip.call(|api| api.hipMemAddressFree(span.start.0, span.len))
    }

    fn create_page(&self, device: u32, bytes: u64) -> Result<PageHandle> {
        pages::create(&self.hip, device, bytes)
    }

    fn release_page(&self, page: PageHandle, _bytes: u64) -> Result<()> {
        self.mappings.release(&self.hip, page)
    }

    fn map(&self, span: Span, page: PageHandle) -> Result<()> {
        self.mappings.map(&self.hip, span, page)
    }

    fn grant_access(&self, span: Span, devices: &[u32]) -> Result<()> {
        let reaches = |peer, &device: &u32| self.can_access_peer(peer, device).unwrap_or(false);
        let others = (0..self.device_count).filter(|other| !devices.contains(other));
        let peers: Vec<u32> =
            others.filter(|&peer| devices.iter().all(|device| reaches(peer, device))).collect();
        self.mappings.grant_access(&self.hip, span, devices, &peers)
    }

    fn unmap(&self, span: Span) -> Result<()> {
        self.mappings.unmap(&self.hip, span)
    }

    fn read(&self, from: Address, into: &mut [u8]) -> Result<()> {
        self.copy(into.as_mut_ptr() as u64, from.0, into.len())
    }

    fn write(&self, to: Address, from: &[u8]) -> Result<()> {
        self.copy(to.0, from.as_ptr() as u64, from.len())
    }

    fn queue_copy(&self, Transfer { from, to, len }: Transfer, stream: StreamHandle) -> Result<()> {
        let direction = api::COPY_DIRECTION_INFERRED;
        self.hip.call(|api| api.hipMemcpyAsync(to.0, from.0, len, direction, stream.0))
    }

    fn fill(&self, span: Span, byte: u8, stream: StreamHandle) -> Result<()> {
        self.hip.call(|api| api.hipMemsetAsync(span.start.0, byte.into(), span.len, stream.0))
    }

    fn export_page(&self, page: PageHandle) -> Result<OwnedFd> {
        let fd = self.hip.get(|api, fd| {
            api.hipMemExportToShareableHandle(fd, page.0, api::HANDLE_DESCRIPTOR, 0)
        })?;
        // SAFETY: the runtime opened the descriptor for us.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }

    fn import_page(&self, fd: BorrowedFd<'_>, _bytes: u64) -> Result<PageHandle> {
        self.check_pages()?;
        let handle = fd.as_raw_fd() as usize;
        self.hip
            .get(|api, out| {
                api.hipMemImportFromShareableHandle(out, handle, api::HANDLE_DESCRIPTOR)
            })
            .map(PageHandle)
    }

    fn export_allocation(&self, base: Address) -> Result<IpcHandle> {
        let mut handle = IpcMemHandle([0; _]);
        self.hip.call(|api| api.hipIpcGetMemHandle(&mut handle, base.0))?;
        Ok(handle.0)
    }

    fn import_allocation(&self, handle: &IpcHandle) -> Result<Address> {
        self.hip.get(|api, Address(out)| {
            api.hipIpcOpenMemHandle(out, IpcMemHandle(*handle), api::IPC_LAZY_PEER_ACCESS)
        })
    }

    fn close_allocation(&self, base: Address) -> Result<()> {
        self.hip.call(|api| api.hipIpcCloseMemHandle(base.0))
    }
}
