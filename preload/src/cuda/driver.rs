//! The calls that we make to the CUDA driver.

use crate::linker::Library;
use crate::vendor::{
    Context, Memory, SUCCESS, Status, StreamCalls, Vendor, imports, is_default_stream,
};
use crate::{allocator, capture, wait};

pub static LIBRARY: Library = Library::new("libcuda.so");

/// The first with `cuCtxGetId`.
const OLDEST_VERSION: i32 = 12000;
/// The latest whose ways to begin a capture are all hooked.
const NEWEST_VERSION: i32 = 13050;
const INVALID_CONTEXT: Status = 201;
const CONTEXT_IS_DESTROYED: Status = 709;
const EVENT_DISABLE_TIMING: u32 = 2;
const TEXTURE_ALIGNMENT: u32 = 14;
const NEAREST_HOST_NODE: u32 = 134;

imports! { LIBRARY;
    fn cuDriverGetVersion(version: &mut i32);
    fn cuDevicePrimaryCtxGetState(device: i32, flags: &mut u32, active: &mut i32);
    fn cuDevicePrimaryCtxRetain(context: &mut usize, device: i32);
    fn cuDevicePrimaryCtxRelease_v2(device: i32);
    fn cuCtxGetCurrent(context: &mut usize);
    fn cuCtxGetId(context: usize, id: &mut u64);
    fn cuCtxGetDevice(device: &mut i32);
    fn cuCtxPushCurrent_v2(context: usize);
    fn cuCtxPopCurrent_v2(context: &mut usize);
    fn cuCtxSynchronize();
    fn cuCtxRecordEvent(context: usize, event: usize);
    fn cuEventCreate(event: &mut usize, flags: u32);
    fn cuEventQuery(event: usize);
    fn cuEventDestroy_v2(event: usize);
    fn cuStreamGetCtx(stream: usize, context: &mut usize);
    fn cuEventRecord(event: usize, stream: usize);
    fn cuStreamCreate(stream: &mut usize, flags: u32);
    fn cuStreamDestroy_v2(stream: usize);
    fn cuStreamWaitEvent(stream: usize, event: usize, flags: u32);
    fn cuStreamIsCapturing(stream: usize, status: &mut u32);
    fn cuThreadExchangeStreamCaptureMode(mode: &mut u32);
    fn cuDeviceCanAccessPeer(can: &mut i32, device: i32, peer: i32);
    fn cuMemcpyPeerAsync(
        to: usize, to_context: usize, from: usize, from_context: usize, bytes: usize, stream: usize
    );
    fn cuDeviceGetAttribute(value: &mut i32, attribute: u32, device: i32);
    fn cuDeviceGetDefaultMemPool(pool: &mut usize, device: i32);
    fn cuDeviceGetMemPool(pool: &mut usize, device: i32);
    fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize);
    fn cuMemAlloc_v2(address: &mut usize, bytes: usize);
    fn cuMemFree_v2(address: usize);
    fn cuMemAllocHost_v2(address: &mut usize, bytes: usize);
    fn cuMemFreeHost(address: usize);
}

pub struct Cuda;

fn within(handle: usize, action: &mut dyn FnMut() -> Status) -> Status {
    let mut current = 0;
    if cuCtxGetCurrent(&mut current) == SUCCESS && current == handle {
        return action();
    }
    match cuCtxPushCurrent_v2(handle) {
        SUCCESS => {
            let status = action();
            cuCtxPopCurrent_v2(&mut current);
            status
        }
        status => status,
    }
}

pub fn describe(handle: usize) -> Option<Context> {
    let mut context = None;
    within(handle, &mut || {
        context = Cuda.current();
        SUCCESS
    });
    context
}

/// The handle of the device's primary context, if that exists.
pub fn primary(device: i32) -> Option<usize> {
    let (mut active, mut handle) = (0, 0);
    let exists = cuDevicePrimaryCtxGetState(device, &mut 0, &mut active) == SUCCESS
        && active != 0
        && cuDevicePrimaryCtxRetain(&mut handle, device) == SUCCESS
        && cuDevicePrimaryCtxRelease_v2(device) == SUCCESS;
    exists.then_some(handle)
}

/// The host's memory node that is nearest to the device.
pub fn host_node(device: i32) -> i32 {
    let mut node = 0;
    cuDeviceGetAttribute(&mut node, NEAREST_HOST_NODE, device);
    node.max(0)
}

/// What the driver rounds the rows of a pitched allocation up to, on the thread's device.
pub fn row_alignment() -> Option<usize> {
    let (mut device, mut alignment) = (0, 0);
    let works = cuCtxGetDevice(&mut device) == SUCCESS
        && cuDeviceGetAttribute(&mut alignment, TEXTURE_ALIGNMENT, device) == SUCCESS;
    (works && alignment > 0).then_some(alignment as usize)
}

pub fn are_peers(device: i32, other: i32) -> bool {
    let mut can = 0;
    cuDeviceCanAccessPeer(&mut can, device, other) == SUCCESS && can != 0
}

/// Each end is an address and its context.
pub fn copy_peer(
    to: (usize, Context),
    from: (usize, Context),
    bytes: usize,
    stream: usize,
) -> Status {
    cuMemcpyPeerAsync(to.0, to.1.handle, from.0, from.1.handle, bytes, stream)
}

impl Vendor for Cuda {
    fn kind(&self) -> i32 {
        allocator::VRALLOC_CUDA
    }

    fn check(&self) -> Result<(), String> {
        let mut version = 0;
        if cuDriverGetVersion(&mut version) == SUCCESS && version < OLDEST_VERSION {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            return Err(format!("the driver is for CUDA {major}.{minor}, and 12.0 is needed"));
        }
        if version > NEWEST_VERSION {
            capture::note_unseen_ways(self);
        }
        Ok(())
    }

    fn current(&self) -> Option<Context> {
        let (mut handle, mut id, mut device) = (0, 0, 0);
        let works = cuCtxGetCurrent(&mut handle) == SUCCESS
            && handle != 0
            && cuCtxGetId(handle, &mut id) == SUCCESS
            && cuCtxGetDevice(&mut device) == SUCCESS;
        works.then_some(Context { handle, id, device })
    }

    fn context_handle(&self) -> usize {
        let mut handle = 0;
        cuCtxGetCurrent(&mut handle);
        handle
    }

    fn has_context(&self, device: i32) -> bool {
        primary(device).is_some() || wait::has_seen_context_on(device)
    }

    fn is_destroyed(&self, context: Context) -> bool {
        let mut id = 0;
        match cuCtxGetId(context.handle, &mut id) {
            SUCCESS => id != context.id,
            status => matches!(status, INVALID_CONTEXT | CONTEXT_IS_DESTROYED),
        }
    }

    fn within(&self, context: Context, action: &mut dyn FnMut() -> Status) -> Status {
        within(context.handle, action)
    }

    fn synchronize(&self) -> Status {
        cuCtxSynchronize()
    }

    fn with_stream_behind(&self, stream: usize, action: &mut dyn FnMut(usize)) -> Status {
        let calls = StreamCalls {
            create_stream: cuStreamCreate,
            destroy_stream: cuStreamDestroy_v2,
            create_event: cuEventCreate,
            destroy_event: cuEventDestroy_v2,
            record: cuEventRecord,
            wait: cuStreamWaitEvent,
        };
        calls.with_stream_behind(stream, action)
    }

    fn is_idle(&self, context: Context) -> Option<bool> {
        let mut event = 0;
        (cuEventCreate(&mut event, EVENT_DISABLE_TIMING) == SUCCESS).then_some(())?;
        let is_recorded = cuCtxRecordEvent(context.handle, event) == SUCCESS;
        let is_idle = is_recorded.then(|| cuEventQuery(event) == SUCCESS);
        cuEventDestroy_v2(event);
        is_idle
    }

    fn capture_status(&self, stream: usize) -> Option<bool> {
        let mut status = 0;
        (cuStreamIsCapturing(stream, &mut status) == SUCCESS).then_some(status != 0)
    }

    fn exchange_capture_mode(&self, mode: &mut u32) {
        cuThreadExchangeStreamCaptureMode(mode);
    }

    fn stream_device(&self, stream: usize) -> Option<i32> {
        if is_default_stream(stream) {
            return self.current().map(|context| context.device);
        }
        let mut handle = 0;
        (cuStreamGetCtx(stream, &mut handle) == SUCCESS).then_some(())?;
        describe(handle).map(|context| context.device)
    }

    fn default_pool(&self, device: i32) -> Option<usize> {
        let mut pool = 0;
        (cuDeviceGetDefaultMemPool(&mut pool, device) == SUCCESS).then_some(pool)
    }

    fn current_pool(&self, device: i32) -> Option<usize> {
        let mut pool = 0;
        (cuDeviceGetMemPool(&mut pool, device) == SUCCESS).then_some(pool)
    }

    fn memory(&self) -> Option<Memory> {
        let mut memory = Memory::default();
        (cuMemGetInfo_v2(&mut memory.free, &mut memory.total) == SUCCESS).then_some(memory)
    }

    fn allocate(&self, bytes: usize, is_pinned: bool) -> Result<usize, Status> {
        let mut address = 0;
        let allocate = if is_pinned { cuMemAllocHost_v2 } else { cuMemAlloc_v2 };
        match allocate(&mut address, bytes) {
            SUCCESS => Ok(address),
            status => Err(status),
        }
    }

    fn free(&self, address: usize, is_pinned: bool) -> Status {
        if is_pinned { cuMemFreeHost(address) } else { cuMemFree_v2(address) }
    }
}
