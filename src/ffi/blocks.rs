//! Allocating, freeing and trimming.

use std::ffi::c_void;

use super::arguments::{Output, address, check_flags, handle, pointer, read_sized};
use super::pools::pool_id;
use super::status::{call, let_go};
use super::types::{
    VRALLOC_REQUEST_NO_OVERFLOW, VRALLOC_REQUEST_UNROUTED, vralloc_block, vralloc_device,
    vralloc_request, vralloc_status,
};
use crate::allocator::{Allocator, Placement};
use crate::device::{FreeOrder, PoolChoice};
use crate::error::{Result, unless_exiting};

#[inline(always)]
fn allocate(
    allocator: &Allocator,
    device: vralloc_device,
    bytes: usize,
    stream: *mut c_void,
    placement: Placement,
    out: Output<'_, vralloc_block>,
) -> Result<()> {
    let device = device.find(allocator)?;
    let block = allocator.allocate_with(device, bytes as u64, handle(stream), placement)?;
    out.set(vralloc_block {
        ptr: pointer(block.start),
        size: block.len as usize,
        device: device.id.into(),
    })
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
    call(
        #[inline(always)]
        |allocator| {
            // SAFETY: the header's contract.
            let out = unsafe { Output::new(out, "out") }?;
            allocate(allocator, device, bytes, stream, Placement::USUAL, out)
        },
    )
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
    call(|allocator| {
        // SAFETY: the header's contract.
        let (out, request) = unsafe {
            (Output::new(out, "out")?, (!request.is_null()).then(|| read_sized(request, "request")))
        };
        let placement = request.map_or(Ok(Placement::USUAL), |request| request?.placement())?;
        allocate(allocator, device, bytes, stream, placement, out)
    })
}

impl vralloc_request {
    fn placement(&self) -> Result<Placement> {
        check_flags(self.flags, VRALLOC_REQUEST_UNROUTED | VRALLOC_REQUEST_NO_OVERFLOW)?;
        let unrouted = (self.flags & VRALLOC_REQUEST_UNROUTED != 0).then_some(PoolChoice::DEFAULT);
        let placement = Placement::new(
            pool_id(self.pool).map(PoolChoice::exactly).or(unrouted),
            self.alignment as u64,
        )?;
        let may_overflow = self.flags & VRALLOC_REQUEST_NO_OVERFLOW == 0;
        Ok(if may_overflow { placement } else { placement.without_overflow() })
    }
}

/// Frees a block once the work queued so far on its allocating stream is done. That stream must
/// still exist, or have been detached. Freeing NULL does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_free(ptr: *mut c_void) -> vralloc_status {
    let_go(
        #[inline(always)]
        |allocator| allocator.free(address(ptr), FreeOrder::Allocating),
    )
}

/// Frees a block once the work queued so far on `stream` is done. Order the allocating stream's
/// uses before that yourself: its handle is not touched, and it may be gone.
///
/// With VRALLOC_NO_STREAM the streams given to vralloc_block_use may be gone too: the free waits
/// for all work in their contexts, in the allocating stream's, and in the caller's.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_free_on(ptr: *mut c_void, stream: *mut c_void) -> vralloc_status {
    let_go(
        #[inline(always)]
        |allocator| allocator.free(address(ptr), FreeOrder::On(handle(stream))),
    )
}

/// Frees a block that no queued work on its allocating stream uses any more. That stream is not
/// touched.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_free_idle(ptr: *mut c_void) -> vralloc_status {
    let_go(|allocator| allocator.free(address(ptr), FreeOrder::Idle))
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
    let_go(|allocator| {
        let trim = |device| unless_exiting(allocator.trim(device, keep_bytes as u64)).map(drop);
        device.known(allocator)?.map_or(Ok(()), trim)
    })
}
