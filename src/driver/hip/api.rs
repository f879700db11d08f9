//! The calls, layouts and constants of libamdhip64 that we use, the same in ROCm 6 and 7.
//! Streams, events, graphs and pages are pointers there, and integers of that size here.
#![allow(non_snake_case)]

use std::ffi::{c_char, c_void};

use crate::driver::IpcHandle;
use crate::driver::vendor::{Library, Status, function_table};

pub const OUT_OF_MEMORY: u32 = 2;
pub const NOT_READY: u32 = 600;
pub const PEER_ACCESS_ALREADY_ENABLED: u32 = 704;
pub const NOT_SUPPORTED: u32 = 801;
pub const STREAM_CAPTURE_INVALIDATED: u32 = 901;
pub const STREAM_CAPTURE_IMPLICIT: u32 = 906;

pub const ATTRIBUTE_MULTIPROCESSORS: u32 = 63;
pub const ATTRIBUTE_VIRTUAL_MEMORY: u32 = 89;
pub const NOT_CAPTURING: u32 = 0;
pub const CAPTURING: u32 = 1;
pub const CAPTURE_MODE_RELAXED: u32 = 2;
pub const EVENT_TIMED: u32 = 0;
pub const STREAM_NON_BLOCKING: u32 = 1;
pub const HOST_PORTABLE_AND_MAPPED: u32 = 1 | 2;
pub const COPY_DIRECTION_INFERRED: u32 = 4;
pub const GRANULARITY_MINIMUM: u32 = 0;
pub const HANDLE_NONE: u32 = 0;
pub const HANDLE_DESCRIPTOR: u32 = 1;
pub const IPC_LAZY_PEER_ACCESS: u32 = 1;
pub const USER_OBJECT_NO_DESTRUCTOR_SYNC: u32 = 1;
pub const USER_OBJECT_MOVE: u32 = 1;
const ALLOCATION_PINNED: u32 = 1;
const LOCATION_DEVICE: u32 = 1;
const ACCESS_READ_WRITE: u32 = 3;

/// `hipMemAllocationProp`
#[repr(C)]
#[derive(Default)]
pub struct PageKind {
    allocation_type: u32,
    handle_type: u32,
    location_type: u32,
    device: u32,
    win32_metadata: usize,
    flags: [u8; 8],
}

impl PageKind {
    pub fn new(device: u32, handle_type: u32) -> PageKind {
        PageKind {
            allocation_type: ALLOCATION_PINNED,
            handle_type,
            location_type: LOCATION_DEVICE,
            device,
            ..PageKind::default()
        }
    }
}

/// `hipMemAccessDesc`
#[repr(C)]
pub struct Access {
    location_type: u32,
    device: u32,
    flags: u32,
}

impl Access {
    pub fn read_write(device: u32) -> Access {
        Access { location_type: LOCATION_DEVICE, device, flags: ACCESS_READ_WRITE }
    }
}

/// `hipIpcMemHandle_t`, which is passed by value.
#[repr(C)]
pub struct IpcMemHandle(pub IpcHandle);

pub type ErrorName = unsafe extern "C" fn(code: u32) -> *const c_char;

function_table! {
    required {
        fn hipInit(flags: u32);
        fn hipRuntimeGetVersion(version: &mut u32);
        fn hipGetLastError();
        fn hipPeekAtLastError();
        fn hipGetDeviceCount(count: &mut u32);
        fn hipGetDevice(device: &mut u32);
        fn hipSetDevice(device: u32);
        fn hipDeviceGetName(name: *mut u8, len: i32, device: u32);
        fn hipDeviceTotalMem(bytes: &mut u64, device: u32);
        fn hipDeviceGetAttribute(value: &mut u32, which: u32, device: u32);
        fn hipDeviceComputeCapability(major: &mut u32, minor: &mut u32, device: u32);
        fn hipStreamIsCapturing(stream: usize, status: &mut u32);
        fn hipStreamWaitEvent(stream: usize, event: usize, flags: u32);
        fn hipEventCreateWithFlags(event: &mut usize, flags: u32);
        fn hipEventRecord(event: usize, stream: usize);
        fn hipEventElapsedTime(milliseconds: &mut f32, start: usize, end: usize);
        fn hipMemGetInfo(free: &mut u64, total: &mut u64);
        fn hipMalloc(address: &mut u64, bytes: u64);
        fn hipFree(address: u64);
        fn hipHostMalloc(address: &mut u64, bytes: u64, flags: u32);
        fn hipHostFree(address: u64);
    }
    optional {
        fn hipThreadExchangeStreamCaptureMode(mode: &mut u32);
        fn hipDeviceGetUuid(uuid: &mut [u8; 16], device: u32);
        fn hipDeviceCanAccessPeer(can: &mut u32, device: u32, peer: u32);
        fn hipDeviceEnablePeerAccess(owner: u32, flags: u32);
        fn hipStreamGetId(stream: usize, id: &mut u64);
        fn hipStreamGetDevice(stream: usize, device: &mut u32);
        fn hipStreamCreateWithFlags(stream: &mut usize, flags: u32);
        fn hipStreamDestroy(stream: usize);
        fn hipStreamSynchronize(stream: usize);
        fn hipStreamGetCaptureInfo_v2(stream: usize, status: &mut u32, id: &mut u64,
            graph: &mut usize, dependencies: *mut c_void, count: *mut c_void);
        fn hipUserObjectCreate(object: &mut usize, payload: *mut c_void,
            destroy: unsafe extern "C" fn(*mut c_void), references: u32, flags: u32);
        fn hipGraphRetainUserObject(graph: usize, object: usize, count: u32, flags: u32);
        fn hipMemcpyAsync(to: u64, from: u64, bytes: u64, direction: u32, stream: usize);
        fn hipMemsetAsync(to: u64, byte: i32, bytes: u64, stream: usize);
        fn hipMemGetAllocationGranularity(bytes: &mut u64, page: &PageKind, which: u32);
        fn hipMemAddressReserve(address: &mut u64, bytes: u64, alignment: u64, hint: u64,
            flags: u64);
        fn hipMemAddressFree(address: u64, bytes: u64);
        fn hipMemCreate(page: &mut u64, bytes: u64, kind: &PageKind, flags: u64);
        fn hipMemRelease(page: u64);
        fn hipMemMap(address: u64, bytes: u64, offset: u64, page: u64, flags: u64);
        fn hipMemUnmap(address: u64, bytes: u64);
        fn hipMemSetAccess(address: u64, bytes: u64, access: *const Access, count: usize);
        fn hipMemExportToShareableHandle(fd: &mut i32, page: u64, handle_type: u32, flags: u64);
        fn hipMemImportFromShareableHandle(page: &mut u64, fd: usize, handle_type: u32);
        fn hipIpcGetMemHandle(handle: &mut IpcMemHandle, base: u64);
        fn hipIpcOpenMemHandle(base: &mut u64, handle: IpcMemHandle, flags: u32);
        fn hipIpcCloseMemHandle(base: u64);
    }
}
