//! The calls that we make to the HIP runtime.

use crate::allocator;
use crate::linker::Library;
use crate::vendor::{
    Context, Memory, SUCCESS, Status, StreamCalls, Vendor, imports, is_default_stream,
};

pub static LIBRARY: Library = Library::new("libamdhip64");

imports! { LIBRARY;
    fn hipGetDevice(device: &mut i32);
    fn hipSetDevice(device: i32);
    fn hipDeviceSynchronize();
    fn hipStreamGetDevice(stream: usize, device: &mut i32);
    fn hipStreamCreateWithFlags(stream: &mut usize, flags: u32);
    fn hipStreamDestroy(stream: usize);
    fn hipStreamWaitEvent(stream: usize, event: usize, flags: u32);
    fn hipEventCreateWithFlags(event: &mut usize, flags: u32);
    fn hipEventDestroy(event: usize);
    fn hipEventRecord(event: usize, stream: usize);
    fn hipStreamIsCapturing(stream: usize, status: &mut u32);
    fn hipThreadExchangeStreamCaptureMode(mode: &mut u32);
    fn hipDeviceGetDefaultMemPool(pool: &mut usize, device: i32);
    fn hipDeviceGetMemPool(pool: &mut usize, device: i32);
    fn hipMemGetInfo(free: &mut usize, total: &mut usize);
    fn hipMalloc(address: &mut usize, bytes: usize);
    fn hipFree(address: usize);
    fn hipHostMalloc(address: &mut usize, bytes: usize, flags: u32);
    fn hipHostFree(address: usize);
    fn hipPeekAtLastError();
    fn hipGetLastError();
}

pub struct Hip;

impl Vendor for Hip {
    fn kind(&self) -> i32 {
        allocator::VRALLOC_HIP
    }

    /// The allocator itself refuses a runtime that is too old.
    fn check(&self) -> Result<(), String> {
        Ok(())
    }

    fn current(&self) -> Option<Context> {
        let (handle, id, mut device) = (0, 0, 0);
        (hipGetDevice(&mut device) == SUCCESS).then_some(Context { handle, id, device })
    }

    fn context_handle(&self) -> usize {
        self.current().map_or(usize::MAX, |context| context.device as usize)
    }

    fn has_context(&self, _: i32) -> bool {
        true
    }

    /// A reset leaves no trace, so its hook forgets the device's pools beforehand.
    fn is_destroyed(&self, _: Context) -> bool {
        false
    }

    fn within(&self, context: Context, action: &mut dyn FnMut() -> Status) -> Status {
        let Some(previous) = self.current().filter(|&current| current != context) else {
            return action();
        };
        match hipSetDevice(context.device) {
            SUCCESS => {
                let status = action();
                hipSetDevice(previous.device);
                status
            }
            status => status,
        }
    }

    fn synchronize(&self) -> Status {
        hipDeviceSynchronize()
    }

    fn with_stream_behind(&self, stream: usize, action: &mut dyn FnMut(usize)) -> Status {
        let calls = StreamCalls {
            create_stream: hipStreamCreateWithFlags,
            destroy_stream: hipStreamDestroy,
            create_event: hipEventCreateWithFlags,
            destroy_event: hipEventDestroy,
            record: hipEventRecord,
            wait: hipStreamWaitEvent,
        };
        calls.with_stream_behind(stream, action)
    }

    /// HIP cannot tell without waiting.
    fn is_idle(&self, _: Context) -> Option<bool> {
        None
    }

    fn capture_status(&self, stream: usize) -> Option<bool> {
        let mut status = 0;
        (hipStreamIsCapturing(stream, &mut status) == SUCCESS).then_some(status != 0)
    }

    fn exchange_capture_mode(&self, mode: &mut u32) {
        hipThreadExchangeStreamCaptureMode(mode);
    }

    fn stream_device(&self, stream: usize) -> Option<i32> {
        if is_default_stream(stream) {
            return self.current().map(|context| context.device);
        }
        let mut device = 0;
        (hipStreamGetDevice(stream, &mut device) == SUCCESS).then_some(device)
    }

    fn default_pool(&self, device: i32) -> Option<usize> {
        let mut pool = 0;
        (hipDeviceGetDefaultMemPool(&mut pool, device) == SUCCESS).then_some(pool)
    }

    fn current_pool(&self, device: i32) -> Option<usize> {
        let mut pool = 0;
        (hipDeviceGetMemPool(&mut pool, device) == SUCCESS).then_some(pool)
    }

    fn memory(&self) -> Option<Memory> {
        let mut memory = Memory::default();
        (hipMemGetInfo(&mut memory.free, &mut memory.total) == SUCCESS).then_some(memory)
    }

    fn allocate(&self, bytes: usize, is_pinned: bool) -> Result<usize, Status> {
        let mut address = 0;
        let status = if is_pinned {
            hipHostMalloc(&mut address, bytes, 0)
        } else {
            hipMalloc(&mut address, bytes)
        };
        match status {
            SUCCESS => Ok(address),
            status => Err(status),
        }
    }

    fn free(&self, address: usize, is_pinned: bool) -> Status {
        if is_pinned { hipHostFree(address) } else { hipFree(address) }
    }

    fn has_error(&self) -> bool {
        hipPeekAtLastError() != SUCCESS
    }

    fn clear_error(&self) {
        hipGetLastError();
    }
}
