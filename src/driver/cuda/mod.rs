//! NVIDIA GPUs, through the driver API of CUDA 12.0 or later.
#![allow(unsafe_code)]

mod api;
mod context;
mod device;
mod processes;

use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use cudarc::driver::sys::{self, CUgraph, CUresult, CUstreamCaptureStatus};

use self::api::Api;
use self::device::Device;
use super::huge_pages::HugePages;
use super::vendor::{self, GraphWatch, Library, no_device};
use super::{
    CaptureStatus, ContextHandle, Driver, Entered, EventHandle, GpuUser, IpcHandle, MemoryInfo,
    PageHandle, Pinned, Place, Properties, Transfer, sanitizer, system,
};
use crate::error::{Error, Result};
use crate::units::{Address, GRANULE, Kind, Span, StreamHandle};

/// Never `libcuda.so`, which is often a toolkit's stub.
pub(super) const NAMES: &[&CStr] = &[c"libcuda.so.1"];
const DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
const NOT_CAPTURING: u32 = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as u32;
const CAPTURING: u32 = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE as u32;

pub struct CudaDriver {
    api: Api,
    devices: Vec<Device>,
}

pub(super) fn is_loaded() -> bool {
    Library::loaded(NAMES).is_some()
}

/// Initialises the driver, but creates no context. It fails with `NoDevice` if there is no GPU.
pub fn load() -> Result<CudaDriver> {
    let api = Api::resolve(&Library::open(NAMES)?).map_err(|missing| {
        no_device(format!("the driver has no {missing}; one for CUDA 12.0 or later is needed"))
    })?;
    api.check(api.cuInit(0)).map_err(no_device)?;
    let count = api.get(|api, out| api.cuDeviceGetCount(out));
    let devices: Vec<_> =
        (0..count.map_err(no_device)? as u32).map(|device| Device::new(&api, device)).collect();
    if devices.is_empty() {
        return Err(no_device("the driver sees no device"));
    }
    vendor::stop_at_exit_and_fork();
    Ok(CudaDriver { api, devices })
}

impl CudaDriver {
    #[inline]
    fn call(&self, call: impl FnOnce(&Api) -> vendor::Status) -> Result<()> {
        self.api.check(call(&self.api))
    }

    fn capture(&self, stream: StreamHandle) -> Result<(u64, CUgraph)> {
        let (mut status, mut id, mut graph) = (0, 0, null_mut());
        let (stream, none) = (stream.0 as _, null_mut());
        self.call(|api| {
            api.cuStreamGetCaptureInfo_v2(stream, &mut status, &mut id, &mut graph, none, none)
        })?;
        match status {
            CAPTURING => Ok((id, graph)),
            _ => Err(Error::invalid_state("the stream has no active capture")),
        }
    }

    fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        let transfer = Transfer { from: Address(from), to: Address(to), len: bytes as u64 };
        self.copy_all(&[transfer], &mut || ())
    }
}

impl Driver for CudaDriver {
    fn kind(&self) -> Kind {
        Kind::Cuda
    }

    fn device_count(&self) -> u32 {
        self.devices.len() as u32
    }

    fn properties(&self, device: u32) -> Result<Properties> {
        self.describe_device(device)
    }

    fn can_access_peer(&self, device: u32, peer: u32) -> Result<bool> {
        let (device, peer) = (device as i32, peer as i32);
        let api = &self.api;
        Ok(device == peer || api.get(|api, can| api.cuDeviceCanAccessPeer(can, device, peer))? != 0)
    }

    fn current_device(&self) -> Result<u32> {
        let mut device = 0;
        let status = self.api.cuCtxGetDevice(&mut device);
        match status.code {
            0 => Ok(device as u32),
            _ => self.device_without_context(status),
        }
    }

    fn current_context_id(&self) -> u64 {
        self.context_id(null_mut())
    }

    fn is_alive(&self, context: ContextHandle) -> bool {
        self.context_id(context.raw as _) == context.id || vendor::stopped() != 0
    }

    fn has_context(&self, device: u32) -> bool {
        let ask =
            |api: &Api, out: &mut _| api.cuDevicePrimaryCtxGetState(device as i32, &mut 0, out);
        self.api.get(ask).is_ok_and(|is_active| is_active != 0)
    }

    fn users(&self, uuid: u128) -> Vec<GpuUser> {
        processes::on_gpu(uuid).unwrap_or_default()
    }

    fn capture_status(&self, stream: StreamHandle) -> Result<CaptureStatus> {
        let mut state = 0;
        let status = self.api.cuStreamIsCapturing(stream.0 as _, &mut state);
        match (status.code, state) {
            (0, NOT_CAPTURING) => Ok(CaptureStatus::None),
            (0, CAPTURING) => Ok(CaptureStatus::Active),
            (0, _) => Ok(CaptureStatus::Untouchable),
            _ if status.is(CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) => {
                Ok(CaptureStatus::Untouchable)
            }
            _ => Err(self.api.error(status)),
        }
    }

    // The cached path asks these two, so they prepare no error.

    #[inline(always)]
    fn is_eager(&self, stream: StreamHandle) -> bool {
        let mut state = 0;
        self.api.cuStreamIsCapturing(stream.0 as _, &mut state).code == 0 && state == NOT_CAPTURING
    }

    fn is_eager_with_id(&self, stream: StreamHandle, id: u64) -> bool {
        let mut now = 0;
        self.is_eager(stream)
            && self.api.cuStreamGetId(stream.0 as _, &mut now).code == 0
            && now == id
    }

    fn stream_id(&self, stream: StreamHandle) -> Result<Option<u64>> {
        let id = self.api.get(|api, id| api.cuStreamGetId(stream.0 as _, id));
        id.map(Some)
    }

    fn stream_context(&self, stream: StreamHandle) -> Result<Option<ContextHandle>> {
        self.context_of_stream(stream.0 as _)
    }

    fn record(&self, event: EventHandle, stream: StreamHandle) -> Result<()> {
        self.call(|api| api.cuEventRecord(event.0 as _, stream.0 as _))
    }

    fn context_for(&self, device: u32) -> Result<ContextHandle> {
        self.current_or_primary(device)
    }

    fn enter(&self, context: ContextHandle) -> Result<Entered> {
        self.push(context.raw as _)
    }

    fn adopt_unless_bound(&self, context: ContextHandle) -> Result<()> {
        match self.current_context_id() {
            0 => self.api.check(self.api.cuCtxSetCurrent(context.raw as _)),
            _ => Ok(()),
        }
    }

    fn leave(&self, entered: Entered) {
        self.pop(entered);
    }

    fn capture_id(&self, stream: StreamHandle) -> Result<u64> {
        Ok(self.capture(stream)?.0)
    }

    fn watch_graph(&self, stream: StreamHandle, gone: Arc<AtomicBool>) -> Result<()> {
        let (_, graph) = self.capture(stream)?;
        let payload = GraphWatch::payload(gone);
        let no_sync = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let object = self.api.get(|api, out| {
            api.cuUserObjectCreate(out, payload, Some(GraphWatch::fire), 1, no_sync)
        })?;
        // If this fails the object is leaked, since releasing it would say that the graph is gone.
        let hand_over = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        self.call(|api| api.cuGraphRetainUserObject(graph, object, 1, hand_over))
    }

    fn open_stream(&self) -> Result<StreamHandle> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        Ok(StreamHandle(self.api.get(|api, out| api.cuStreamCreate(out, flags))? as usize))
    }

    fn open_legacy_follower(&self) -> Result<StreamHandle> {
        let flags = sys::CUstream_flags::CU_STREAM_DEFAULT as u32;
        Ok(StreamHandle(self.api.get(|api, out| api.cuStreamCreate(out, flags))? as usize))
    }

    fn close_stream(&self, stream: StreamHandle) -> Result<()> {
        self.call(|api| api.cuStreamDestroy_v2(stream.0 as _))
    }

    fn create_event(&self) -> Result<EventHandle> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        let event = self.api.get(|api, out| api.cuEventCreate(out, flags))?;
        Ok(EventHandle(event as usize))
    }

    fn is_complete(&self, event: EventHandle) -> Result<bool> {
        let status = self.api.cuEventQuery(event.0 as _);
        if status.is(CUresult::CUDA_ERROR_NOT_READY) {
            return Ok(false);
        }
        self.api.check(status).map(|()| true)
    }

    fn wait_on_device(&self, stream: StreamHandle, event: EventHandle) -> Result<()> {
        self.call(|api| api.cuStreamWaitEvent(stream.0 as _, event.0 as _, 0))
    }

    fn record_context(&self, event: EventHandle, context: ContextHandle) -> Result<()> {
        self.call(|api| api.cuCtxRecordEvent(context.raw as _, event.0 as _))
    }

    fn drain(&self) -> Result<()> {
        vendor::drain_by_freeing(self)
    }

    fn memory_info(&self) -> Result<MemoryInfo> {
        self.api
            .get(|api, info: &mut MemoryInfo| api.cuMemGetInfo_v2(&mut info.free, &mut info.total))
    }

    fn allocate(&self, place: Place, bytes: u64) -> Result<Address> {
        let everywhere = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        self.api.get(|api, Address(out)| match place {
            Place::Device => api.cuMemAlloc_v2(out, bytes),
            Place::Pinned => api.cuMemHostAlloc(out, bytes, everywhere),
        })
    }

    fn free(&self, place: Place, span: Span) -> Result<()> {
        sanitizer::forget(span);
        self.call(|api| match place {
            Place::Device => api.cuMemFree_v2(span.start.0),
            Place::Pinned => api.cuMemFreeHost(span.start.0),
        })
    }

    /// Not every system lets memory be registered.
    fn pin(&self, len: u64) -> Result<Pinned> {
        let pages = HugePages::new(len)?;
        let (span, flags) = (pages.span(), sys::CU_MEMHOSTREGISTER_PORTABLE);
        if self.call(|api| api.cuMemHostRegister_v2(span.start.0, len, flags)).is_ok() {
            return Ok(Pinned { span, own: Some(pages) });
        }
        drop(pages);
        super::pin_by_allocating(self, len)
    }

    fn unpin(&self, pinned: &Pinned) -> Result<()> {
        match pinned.own {
            Some(_) => self.call(|api| api.cuMemHostUnregister(pinned.span.start.0)),
            None => self.free(Place::Pinned, pinned.span),
        }
    }

    fn enable_peer(&self, owner: ContextHandle) -> Result<()> {
        let status = self.api.cuCtxEnablePeerAccess(owner.raw as _, 0);
        if status.is(CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) {
            return Ok(());
        }
        self.api.check(status)
    }

    fn reserve(&self, bytes: u64) -> Result<Address> {
        // NCCL would keep using the pages that were under a buffer when a graph registered it.
        system::set_default_variable(c"NCCL_GRAPH_REGISTER=0");
        self.api.get(|api, Address(out)| api.cuMemAddressReserve(out, bytes, GRANULE, 0, 0))
    }

    fn unreserve(&self, span: Span) -> Result<()> {
        self.call(|api| api.cuMemAddressFree(span.start.0, span.len))
    }

    fn create_page(&self, device: u32, bytes: u64) -> Result<PageHandle> {
        self.create_best_page(device, bytes)
    }

    fn make_pages_plainer(&self, device: u32) -> bool {
        self.device(device).is_ok_and(Device::drop_page_feature)
    }

    fn release_page(&self, page: PageHandle, _bytes: u64) -> Result<()> {
        self.call(|api| api.cuMemRelease(page.0))
    }

    fn map(&self, span: Span, page: PageHandle) -> Result<()> {
        self.call(|api| api.cuMemMap(span.start.0, span.len, 0, page.0, 0))
    }

    fn grant_access(&self, span: Span, devices: &[u32]) -> Result<()> {
        let read_write = |&device: &u32| sys::CUmemAccessDesc {
            location: device::location(device),
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let access: Vec<_> = devices.iter().map(read_write).collect();
        self.call(|api| api.cuMemSetAccess(span.start.0, span.len, access.as_ptr(), access.len()))
    }

    fn unmap(&self, span: Span) -> Result<()> {
        self.call(|api| api.cuMemUnmap(span.start.0, span.len))
    }

    fn create_host_page(&self, device: u32, bytes: u64) -> Result<PageHandle> {
        device::create_host_page(&self.api, device, bytes)
    }

    /// On a stream of its own: the legacy stream would wait for other work and ruin captures.
    fn copy_all(&self, transfers: &[Transfer], meanwhile: &mut dyn FnMut()) -> Result<()> {
        let stream = self.open_stream()?;
        let queued = transfers.iter().try_for_each(|&transfer| self.queue_copy(transfer, stream));
        meanwhile();
        let finished = self.call(|api| api.cuStreamSynchronize(stream.0 as _));
        queued.and(finished).and(self.close_stream(stream))
    }

    fn read(&self, from: Address, into: &mut [u8]) -> Result<()> {
        self.copy(into.as_mut_ptr() as u64, from.0, into.len())
    }

    fn write(&self, to: Address, from: &[u8]) -> Result<()> {
        self.copy(to.0, from.as_ptr() as u64, from.len())
    }

    fn queue_copy(&self, Transfer { from, to, len }: Transfer, stream: StreamHandle) -> Result<()> {
        self.call(|api| api.cuMemcpyAsync(to.0, from.0, len, stream.0 as _))
    }

    fn fill(&self, span: Span, byte: u8, stream: StreamHandle) -> Result<()> {
        self.call(|api| api.cuMemsetD8Async(span.start.0, byte, span.len, stream.0 as _))
    }

    fn export_page(&self, page: PageHandle) -> Result<OwnedFd> {
        let fd =
            self.api.get(|api, fd| api.cuMemExportToShareableHandle(fd, page.0, DESCRIPTOR, 0))?;
        // SAFETY: the driver opened the descriptor for us.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }

    fn import_page(&self, fd: BorrowedFd<'_>, _bytes: u64) -> Result<PageHandle> {
        let fd = fd.as_raw_fd() as usize;
        self.api
            .get(|api, out| api.cuMemImportFromShareableHandle(out, fd, DESCRIPTOR))
            .map(PageHandle)
    }

    fn export_allocation(&self, base: Address) -> Result<IpcHandle> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; _] };
        self.call(|api| api.cuIpcGetMemHandle(&mut handle, base.0))?;
        Ok(handle.reserved.map(|byte| byte as _))
    }

    fn import_allocation(&self, handle: &IpcHandle) -> Result<Address> {
        let reserved = handle.map(|byte| byte as _);
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        self.api.get(|api, Address(out)| {
            api.cuIpcOpenMemHandle_v2(out, sys::CUipcMemHandle { reserved }, flags)
        })
    }

    fn close_allocation(&self, base: Address) -> Result<()> {
        self.call(|api| api.cuIpcCloseMemHandle(base.0))
    }
}
