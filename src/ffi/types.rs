//! The types and constants of the C interface that the preload uses too. It cannot link this crate,
//! so it includes this file, which must therefore name nothing else of the crate.

use std::ffi::{c_char, c_void};

/// The outcome of a call. A call that fails writes no output and leaves live blocks intact.
pub type vralloc_status = i32;

pub const VRALLOC_OK: vralloc_status = 0;
pub const VRALLOC_OUT_OF_MEMORY: vralloc_status = 1;
/// A null output, a bad device kind or index, a mistyped option, and the like.
pub const VRALLOC_INVALID_ARGUMENT: vralloc_status = 2;
/// The pointer is not the start of a live block.
pub const VRALLOC_INVALID_POINTER: vralloc_status = 3;
/// The machine has no usable GPU of that kind.
pub const VRALLOC_NO_DEVICE: vralloc_status = 4;
/// The call is fine, but not now: too late for an option, a sleeping pool, a forked child.
pub const VRALLOC_INVALID_STATE: vralloc_status = 5;
pub const VRALLOC_UNSUPPORTED: vralloc_status = 6;
pub const VRALLOC_DRIVER_ERROR: vralloc_status = 7;
/// A fault in vralloc. Live blocks stay usable, but every later call fails.
pub const VRALLOC_INTERNAL_ERROR: vralloc_status = 8;
/// The program wrote past the end of a block. Only vralloc_guards_check returns this.
pub const VRALLOC_OVERRUN: vralloc_status = 9;

/// CUDA or HIP, whichever is present.
pub const VRALLOC_GPU: i32 = 0;
pub const VRALLOC_CUDA: i32 = 1;
pub const VRALLOC_HIP: i32 = 2;
/// CPU memory, index 0. Any stream handle is accepted, and its work is always complete.
pub const VRALLOC_HOST: i32 = 3;
/// Page-locked CPU memory, index 0. A block is reused only after its streams are done with it.
pub const VRALLOC_PINNED: i32 = 4;
/// As an index: the calling thread's device.
pub const VRALLOC_CURRENT: i32 = -1;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct vralloc_device {
    pub kind: i32,
    pub index: i32,
}

/// Ignore the routes of the thread and the stream.
pub const VRALLOC_REQUEST_UNROUTED: u32 = 1;
/// Fail rather than overflow to the host.
pub const VRALLOC_REQUEST_NO_OVERFLOW: u32 = 2;

#[repr(C)]
#[derive(Default)]
pub struct vralloc_block {
    /// Aligned to at least 256 bytes.
    pub ptr: *mut c_void,
    /// The usable bytes: at least those asked for.
    pub size: usize,
    /// Never VRALLOC_GPU or VRALLOC_CURRENT, for zero bytes too.
    pub device: vralloc_device,
}

/// Zero is the default of every field.
#[repr(C)]
pub struct vralloc_request {
    pub struct_size: usize,
    pub pool: vralloc_pool,
    /// A power of two, up to 2 MiB.
    pub alignment: usize,
    pub flags: u32,
}

/// Every capture of the stream will lie between vralloc_capture_begin and vralloc_capture_end,
/// so that the cached path need not ask the driver.
pub const VRALLOC_STREAM_ANNOUNCES_CAPTURES: u32 = 1;

/// Wait for all pending frees, however long that takes. Like cudaFree, that may hold up the
/// launches of other threads.
pub const VRALLOC_TRIM_WAIT: u32 = 1;
/// Give back only what the device has finished with.
pub const VRALLOC_TRIM_NO_WAIT: u32 = 2;
/// Keep idle host pages, which are slow to make.
pub const VRALLOC_TRIM_KEEP_HOST_PAGES: u32 = 4;
/// Stop before fewer than `keep_bytes` are reserved, rather than after.
pub const VRALLOC_TRIM_AT_LEAST: u32 = 8;

/// Peaks restart from the current values.
pub const VRALLOC_RESET_PEAKS: u32 = 1;
/// Every `allocated`, `freed` and counter restarts from zero.
pub const VRALLOC_RESET_TOTALS: u32 = 2;

/// A quantity now, at its highest, and its rises and falls in all. It never changes.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct vralloc_stat {
    pub current: u64,
    pub peak: u64,
    pub allocated: u64,
    pub freed: u64,
}

/// The quantities of vralloc_stats for one size class. It never changes.
#[repr(C)]
#[derive(Default)]
pub struct vralloc_class_stats {
    pub allocation: vralloc_stat,
    pub requested_bytes: vralloc_stat,
    pub allocated_bytes: vralloc_stat,
    pub reserved_bytes: vralloc_stat,
    pub active: vralloc_stat,
    pub active_bytes: vralloc_stat,
    pub segment: vralloc_stat,
    pub inactive_split: vralloc_stat,
    pub inactive_split_bytes: vralloc_stat,
}

#[repr(C)]
#[derive(Default)]
pub struct vralloc_stats {
    pub struct_size: usize,
    /// False, with all else zero, until the device is first allocated from.
    pub initialized: bool,
    /// The default strategy, pages, could not be had, and segments is used.
    pub strategy_fallback: bool,
    /// Live blocks.
    pub allocation: vralloc_stat,
    /// The bytes that they were asked with.
    pub requested_bytes: vralloc_stat,
    /// Their usable bytes.
    pub allocated_bytes: vralloc_stat,
    /// The device's memory that is held from the driver.
    pub reserved_bytes: vralloc_stat,
    /// Live blocks, and freed ones that another stream or a graph may still use.
    pub active: vralloc_stat,
    pub active_bytes: vralloc_stat,
    /// Pages and plain driver allocations.
    pub segment: vralloc_stat,
    /// Holes that share a page or segment with a block. They are measured when statistics are
    /// read, so their peaks and totals cover only those instants.
    pub inactive_split: vralloc_stat,
    pub inactive_split_bytes: vralloc_stat,
    /// Blocks of up to 1 MiB.
    pub small_pool: vralloc_class_stats,
    pub large_pool: vralloc_class_stats,
    /// Allocations that had to give back the cache and try again.
    pub num_alloc_retries: u64,
    pub num_ooms: u64,
    /// Waits for a whole context.
    pub num_sync_all_streams: u64,
    /// Pages and plain allocations taken from the driver.
    pub num_device_alloc: u64,
    pub num_device_free: u64,
    /// Mappings of new and moved pages.
    pub page_maps: u64,
    pub page_unmaps: u64,
    pub page_moves: u64,
    /// Times that a stream was made to wait, on the device, for freed memory.
    pub stream_waits: u64,
    /// Times that a calling thread waited for the device.
    pub host_waits: u64,
    /// UINT64_MAX for none.
    pub limit_bytes: u64,
    /// Host pages under blocks that did not fit on the device. They count as allocated, but not as
    /// reserved.
    pub overflow_bytes: u64,
    pub peak_overflow_bytes: u64,
    /// What sleeping pools need in order to wake. Their blocks still count as allocated.
    pub asleep_bytes: u64,
    /// All host memory that is held for overflow, sleep and parking, idle or not.
    pub host_bytes: u64,
    /// The pool is asleep, or for a device its default pool.
    pub asleep: bool,
    /// A device's parked blocks, wherever they are.
    pub parked_bytes: u64,
    /// Those of them that have left for the host. They count as neither allocated nor reserved.
    pub parked_host_bytes: u64,
    pub peak_parked_host_bytes: u64,
}

#[repr(C)]
pub struct vralloc_option {
    pub struct_size: usize,
    pub name: *const c_char,
    pub help: *const c_char,
    /// The value in force, as vralloc_configure would take it.
    pub value: [c_char; 256],
    /// Who set it: "default", "VRALLOC_CONF", "vralloc_configure" or "command line".
    pub origin: *const c_char,
}

/// A pool of one device, or 0 for no private pool. Ids are never reused.
pub type vralloc_pool = u64;

pub const VRALLOC_RANGE_LIVE: i32 = 1;
/// Freed, but another stream or a graph may still use it.
pub const VRALLOC_RANGE_PENDING: i32 = 2;
pub const VRALLOC_RANGE_FREE: i32 = 3;

/// A block or a hole.
#[repr(C)]
#[derive(Default)]
pub struct vralloc_range {
    pub struct_size: usize,
    pub ptr: *mut c_void,
    pub size: usize,
    pub requested_size: usize,
    /// One of the VRALLOC_RANGE_ values.
    pub state: i32,
    pub device: vralloc_device,
    pub pool: vralloc_pool,
    pub stream: *mut c_void,
    /// NULL, or valid for good.
    pub tag: *const c_char,
    /// The contiguous mapped addresses, or the plain driver allocation, around it.
    pub segment: *mut c_void,
    pub segment_size: usize,
    /// It lies among the blocks of up to 1 MiB.
    pub small_pool: bool,
    /// It lies on mapped pages, not in a plain driver allocation.
    pub on_pages: bool,
}
