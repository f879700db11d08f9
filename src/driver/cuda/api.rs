//! The calls of libcuda that we make. cudarc's own loader is not used: it panics on a missing
//! symbol, prefers a toolkit's stub library, and returns an enum that newer drivers outgrow.
#![allow(non_snake_case)]

use std::ffi::{c_char, c_void};

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUgraph, CUhostFn,
    CUipcMemHandle, CUmemAccessDesc, CUmemAllocationGranularity_flags, CUmemAllocationHandleType,
    CUmemAllocationProp, CUmemGenericAllocationHandle as CUpage, CUresult, CUstream, CUuserObject,
};

use crate::driver::vendor::{self, Library, Status, function_table};
use crate::error::{Error, ErrorKind, Result};

function_table! {
    required {
        fn cuInit(flags: u32);
        fn cuDriverGetVersion(version: &mut i32);
        fn cuGetErrorName(code: u32, name: &mut *const c_char);
        fn cuDeviceGetCount(count: &mut i32);
        fn cuDeviceGetName(name: *mut u8, len: i32, device: CUdevice);
        fn cuDeviceTotalMem_v2(bytes: &mut u64, device: CUdevice);
        fn cuDeviceGetAttribute(value: &mut i32, which: CUdevice_attribute, device: CUdevice);
        fn cuDevicePrimaryCtxRetain(context: &mut CUcontext, device: CUdevice);
        fn cuCtxGetCurrent(context: &mut CUcontext);
        fn cuCtxGetDevice(device: &mut CUdevice);
        fn cuCtxGetId(context: CUcontext, id: &mut u64);
        fn cuCtxPushCurrent_v2(context: CUcontext);
        fn cuCtxSetCurrent(context: CUcontext);
        fn cuCtxPopCurrent_v2(context: &mut CUcontext);
        fn cuThreadExchangeStreamCaptureMode(mode: &mut u32);
        fn cuStreamIsCapturing(stream: CUstream, status: &mut u32);
        fn cuStreamGetId(stream: CUstream, id: &mut u64);
        fn cuStreamGetCtx(stream: CUstream, context: &mut CUcontext);
        fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: u32);
        fn cuEventCreate(event: &mut CUevent, flags: u32);
        fn cuEventRecord(event: CUevent, stream: CUstream);
        fn cuEventQuery(event: CUevent);
        fn cuMemGetInfo_v2(free: &mut u64, total: &mut u64);
        fn cuMemAlloc_v2(address: &mut CUdeviceptr, bytes: u64);
        fn cuMemFree_v2(address: CUdeviceptr);
        fn cuMemHostAlloc(address: &mut u64, bytes: u64, flags: u32);
        fn cuMemFreeHost(address: u64);
    }
    optional {
        fn cuDeviceGetUuid_v2(uuid: &mut [u8; 16], device: CUdevice);
        fn cuDeviceCanAccessPeer(can: &mut i32, device: CUdevice, peer: CUdevice);
        fn cuDevicePrimaryCtxGetState(device: CUdevice, flags: &mut u32, is_active: &mut i32);
        fn cuStreamGetCtx_v2(stream: CUstream, context: &mut CUcontext, green: &mut *mut c_void);
        fn cuCtxFromGreenCtx(context: &mut CUcontext, green: *mut c_void);
        fn cuCtxEnablePeerAccess(owner: CUcontext, flags: u32);
        fn cuCtxRecordEvent(context: CUcontext, event: CUevent);
        fn cuStreamCreate(stream: &mut CUstream, flags: u32);
        fn cuStreamDestroy_v2(stream: CUstream);
        fn cuStreamSynchronize(stream: CUstream);
        fn cuStreamGetCaptureInfo_v2(stream: CUstream, status: &mut u32, id: &mut u64,
            graph: &mut CUgraph, dependencies: *mut c_void, count: *mut c_void);
        fn cuUserObjectCreate(object: &mut CUuserObject, payload: *mut c_void, destroy: CUhostFn,
            references: u32, flags: u32);
        fn cuGraphRetainUserObject(graph: CUgraph, object: CUuserObject, count: u32, flags: u32);
        fn cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, bytes: u64, stream: CUstream);
        fn cuMemHostRegister_v2(address: u64, bytes: u64, flags: u32);
        fn cuMemHostUnregister(address: u64);
        fn cuMemsetD8Async(to: CUdeviceptr, byte: u8, bytes: u64, stream: CUstream);
        fn cuMemGetAllocationGranularity(bytes: &mut u64, page: &CUmemAllocationProp,
            which: CUmemAllocationGranularity_flags);
        fn cuMemAddressReserve(address: &mut CUdeviceptr, bytes: u64, alignment: u64,
            hint: CUdeviceptr, flags: u64);
        fn cuMemAddressFree(address: CUdeviceptr, bytes: u64);
        fn cuMemCreate(page: &mut CUpage, bytes: u64, kind: &CUmemAllocationProp, flags: u64);
        fn cuMemRelease(page: CUpage);
        fn cuMemMap(address: CUdeviceptr, bytes: u64, offset: u64, page: CUpage, flags: u64);
        fn cuMemUnmap(address: CUdeviceptr, bytes: u64);
        fn cuMemSetAccess(address: CUdeviceptr, bytes: u64, access: *const CUmemAccessDesc,
            count: usize);
        fn cuMemExportToShareableHandle(fd: &mut i32, page: CUpage,
            kind: CUmemAllocationHandleType, flags: u64);
        fn cuMemImportFromShareableHandle(page: &mut CUpage, fd: usize,
            kind: CUmemAllocationHandleType);
        fn cuIpcGetMemHandle(handle: &mut CUipcMemHandle, base: CUdeviceptr);
        fn cuIpcOpenMemHandle_v2(base: &mut CUdeviceptr, handle: CUipcMemHandle, flags: u32);
        fn cuIpcCloseMemHandle(base: CUdeviceptr);
    }
}

impl Status {
    #[inline]
    pub(super) fn is(self, result: CUresult) -> bool {
        self.code == result as u32
    }
}

impl Api {
    #[inline]
    pub fn check(&self, status: Status) -> Result<()> {
        match status.code {
            0 => Ok(()),
            _ => Err(self.error(status)),
        }
    }

    /// The value that `call` writes.
    #[inline]
    pub fn get<T: Default>(&self, call: impl FnOnce(&Api, &mut T) -> Status) -> Result<T> {
        let mut value = T::default();
        self.check(call(self, &mut value))?;
        Ok(value)
    }

    #[cold]
    pub fn error(&self, status: Status) -> Error {
        let kind = if status.is(CUresult::CUDA_ERROR_OUT_OF_MEMORY) {
            ErrorKind::OutOfMemory
        } else if status.is(CUresult::CUDA_ERROR_NOT_SUPPORTED) {
            ErrorKind::Unsupported
        } else {
            ErrorKind::Driver
        };
        let mut name = std::ptr::null();
        let _ = self.cuGetErrorName(status.code, &mut name);
        // SAFETY: the driver leaves null or a static string.
        status.error(kind, &unsafe { vendor::text(name) })
    }
}
