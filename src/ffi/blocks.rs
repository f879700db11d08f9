//! Allocating, freeing and trimming.

use std::ffi::c_void;

use super::arguments::{Output, address, check_flags, handle, pointer, read_sized};
use super::pools::{pool_id, trim_pool};
use super::status::{cached_or, call, let_go};
use super::types::{
    VRALLOC_REQUEST_NO_OVERFLOW, VRALLOC_REQUEST_UNROUTED, VRALLOC_TRIM_AT_LEAST,
    VRALLOC_TRIM_KEEP_HOST_PAGES, VRALLOC_TRIM_NO_WAIT, VRALLOC_TRIM_WAIT, vralloc_block,
    vralloc_device, vralloc_pool, vralloc_request, vralloc_status,
};
use crate::allocator::Placement;
use crate::device::{Block, Device, FreeOrder, Keep, Occasion, PoolChoice, Trim};
use crate::error::{Error, Result, unless_exiting};

#[inline(always)]
pub(super) fn describe(block: Block, device: &Device) -> vralloc_block {
    vralloc_block { ptr: pointer(block.start), size: block.len as usize, device: device.id.into() }
}

/// Each caller's closure gets it a copy of the cached path, with the order known.
#[inline(always)]
fn free(ptr: *mut c_void, order: impl Fn() -> FreeOrder) -> vralloc_status {
    #[cold]
    #[inline(never)]
    fn slowly(ptr: *mut c_void, order: FreeOrder) -> vralloc_status {
        let_go(|allocator| allocator.free_slowly(address(ptr), order))
    }
    cached_or(
        #[inline(always)]
        |allocator| allocator.free_cached(address(ptr), order()),
        #[inline(always)]
        || slowly(ptr, order()),
    )
}

/// Allocates a block for work queued on `stream` from now on. Its contents are not cleared.
///
/// Zero bytes give a null pointer and the concrete device, with no context created and no
/// statistic moved.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_allocate(
    device: vralloc_device,
    bytes: usize,
    stream: *mut c_void,
    out: *mut vralloc_block,
) -> vralloc_status {
    // SAFETY: the header's contract.
    unsafe { allocate(device, bytes, stream, std::ptr::null, out) }
}

/// Like vralloc_allocate, with a pool, an alignment or flags. `request` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_allocate_with(
    device: vralloc_device,
    bytes: usize,
    stream: *mut c_void,
    request: *const vralloc_request,
    out: *mut vralloc_block,
) -> vralloc_status {
    // SAFETY: the header's contract.
    unsafe { allocate(device, bytes, stream, || request, out) }
}

/// Each caller's closure gets it a copy of the cached path.
///
/// # Safety
/// As for [`vralloc_allocate_with`].
#[inline(always)]
unsafe fn allocate(
    device: vralloc_device,
    bytes: usize,
    stream: *mut c_void,
    request: impl Fn() -> *const vralloc_request,
    out: *mut vralloc_block,
) -> vralloc_status {
    cached_or(
        #[inline(always)]
        |allocator| {
            // SAFETY: the caller's promise.
            let (out, placement) =
                unsafe { (Output::optional(out)?, read_placement(request()).ok()?) };
            let device = device.known_gpu(allocator)?;
            let block =
                allocator.allocate_cached(device, bytes as u64, handle(stream), placement)?;
            out.set(describe(block, device)).ok()
        },
        #[inline(always)]
        // SAFETY: the caller's promise.
        || unsafe { allocate_slowly(device, bytes, stream, request(), out) },
    )
}

/// # Safety
/// As for [`vralloc_allocate_with`].
#[cold]
#[inline(never)]
unsafe fn allocate_slowly(
    device: vralloc_device,
    bytes: usize,
    stream: *mut c_void,
    request: *const vralloc_request,
    out: *mut vralloc_block,
) -> vralloc_status {
    call(|allocator| {
        // SAFETY: the caller's promise.
        let (out, placement) = unsafe { (Output::new(out, "out")?, read_placement(request)?) };
        let device = device.known_gpu(allocator).map_or_else(|| device.find(allocator), Ok)?;
        let block = allocator.allocate_with(device, bytes as u64, handle(stream), placement)?;
        out.set(describe(block, device))
    })
}

/// # Safety
/// `request` is null, or as for [`read_sized`].
#[inline(always)]
unsafe fn read_placement(request: *const vralloc_request) -> Result<Placement> {
    if request.is_null() {
        return Ok(Placement::USUAL);
    }
    // SAFETY: the caller's promise.
    let vralloc_request { pool, alignment, flags, .. } = unsafe { read_sized(request, "request") }?;
    check_flags(flags, VRALLOC_REQUEST_UNROUTED | VRALLOC_REQUEST_NO_OVERFLOW)?;
    let unrouted = (flags & VRALLOC_REQUEST_UNROUTED != 0).then_some(PoolChoice::DEFAULT);
    let placement =
        Placement::new(pool_id(pool).map(PoolChoice::exactly).or(unrouted), alignment as u64)?;
    let may_overflow = flags & VRALLOC_REQUEST_NO_OVERFLOW == 0;
    Ok(if may_overflow { placement } else { placement.without_overflow() })
}

/// Frees a block once the work queued so far on its allocating stream is done. That stream must
/// still exist, or have been detached. Freeing NULL does nothing.
///
/// Like cudaFreeAsync, a free on the legacy stream is a barrier for all streams with default flags.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_free(ptr: *mut c_void) -> vralloc_status {
    free(ptr, || FreeOrder::Allocating)
}

/// Like vralloc_free, with the contract of PyTorch's and CuPy's caches. It makes no barrier, and an
/// ordinary stream is not touched, so it may be gone. A later stream that has its handle may then
/// get the memory at once, and others get it in a shortage or from VRALLOC_TRIM_WAIT.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_free_cached(ptr: *mut c_void) -> vralloc_status {
    free(ptr, || FreeOrder::Cached)
}

/// Frees a block once the work queued so far on `stream` is done. Order the allocating stream's
/// uses before that yourself: its handle is not touched, and it may be gone.
///
/// With VRALLOC_NO_STREAM the streams given to vralloc_block_use may be gone too: the free waits
/// for all work in their contexts, in the allocating stream's, and in the caller's.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_free_on(ptr: *mut c_void, stream: *mut c_void) -> vralloc_status {
    free(ptr, || FreeOrder::On(handle(stream)))
}

/// Frees a block that no queued work on its allocating stream uses any more. That stream is not
/// touched.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_free_idle(ptr: *mut c_void) -> vralloc_status {
    let_go(|allocator| allocator.free_slowly(address(ptr), FreeOrder::Idle))
}

/// Says that `stream` uses the block too, so that its free waits for that stream as well. Until
/// the free, `stream` must exist or have been detached. NULL is the default stream of the block's
/// own GPU.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_block_use(ptr: *mut c_void, stream: *mut c_void) -> vralloc_status {
    call(|allocator| allocator.mark_used(address(ptr), handle(stream)))
}

/// Gives idle memory of all pools back to the driver, until at most `keep_bytes` are reserved.
/// It may wait for pending frees.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_trim(device: vralloc_device, keep_bytes: usize) -> vralloc_status {
    vralloc_trim_with(device, 0, keep_bytes, 0)
}

/// Like vralloc_trim, with the VRALLOC_TRIM_ flags. Unless `pool` is 0 it trims only that pool, and
/// `device` is not read.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_trim_with(
    device: vralloc_device,
    pool: vralloc_pool,
    keep_bytes: usize,
    flags: u32,
) -> vralloc_status {
    let_go(|allocator| {
        let trim = read_trim(keep_bytes as u64, flags)?;
        if pool_id(pool).is_some() {
            return trim_pool(allocator, pool, trim);
        }
        let trimmed =
            device.known(allocator)?.map_or(Ok(()), |device| allocator.trim(device, trim));
        unless_exiting(trimmed).map(drop)
    })
}

fn read_trim(keep_bytes: u64, flags: u32) -> Result<Trim> {
    let waits = VRALLOC_TRIM_WAIT | VRALLOC_TRIM_NO_WAIT;
    check_flags(flags, waits | VRALLOC_TRIM_KEEP_HOST_PAGES | VRALLOC_TRIM_AT_LEAST)?;
    let occasion = match flags & waits {
        0 => Occasion::Asked,
        VRALLOC_TRIM_WAIT => Occasion::AskedToWait,
        VRALLOC_TRIM_NO_WAIT => Occasion::WorkFinished,
        _ => return Err(Error::invalid_argument("a trim cannot both wait and not wait")),
    };
    let keep = if flags & VRALLOC_TRIM_AT_LEAST == 0 { Keep::AtMost } else { Keep::AtLeast };
    let keeps_host_pages = flags & VRALLOC_TRIM_KEEP_HOST_PAGES != 0;
    Ok(Trim { keep: keep(keep_bytes), occasion, keeps_host_pages })
}
