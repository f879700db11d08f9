//! Private pools: their life, routes, checkpoints and sleep.

use std::ffi::{CStr, c_char, c_void};

use super::arguments::{
    Output, address, array, check_flags, handle, optional_text, pointer, write_array, write_sized,
};
use super::stats::what_to_reset;
use super::status::{call, let_go};
use super::types::{vralloc_device, vralloc_pool, vralloc_stats, vralloc_status};
use crate::allocator::Allocator;
use crate::device::{Device, Keep, Occasion, PoolId, Trim};
use crate::error::{Result, unless_exiting};

/// The pool is shared by graphs that are never replayed at the same time. Its blocks are reused in
/// stream order, within and across captures, and its pages stay put until it is released and its
/// graphs are gone.
pub const VRALLOC_POOL_GRAPHS: u32 = 1;
/// Drop the pool's contents instead of parking them in host memory.
pub const VRALLOC_SLEEP_DISCARD: u32 = 1;

/// One live block of a saved pool. It never changes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct vralloc_saved_block {
    pub ptr: *mut c_void,
    pub requested_size: usize,
}

pub(super) fn pool_id(pool: vralloc_pool) -> Option<PoolId> {
    (pool != 0).then_some(PoolId(pool))
}

pub(super) fn pool_number(pool: Option<PoolId>) -> vralloc_pool {
    pool.map_or(0, |id| id.0)
}

fn on_pool<T>(
    allocator: &Allocator,
    pool: vralloc_pool,
    act: impl FnOnce(&Device, PoolId) -> Result<T>,
) -> Result<T> {
    act(allocator.device_of_pool(PoolId(pool))?, PoolId(pool))
}

/// Makes a pool with one reference. It has the process's options, less the limit, with `options`
/// (which may be NULL) applied. Its memory also counts towards the device's limit. It shares the
/// device's cap on overflow unless `options` gives it one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_pool_create(
    device: vralloc_device,
    options: *const c_char,
    flags: u32,
    out: *mut vralloc_pool,
) -> vralloc_status {
    call(|allocator| {
        check_flags(flags, VRALLOC_POOL_GRAPHS)?;
        // SAFETY: the header's contract.
        let (options, out) = unsafe { (optional_text(options), Output::new(out, "out")?) };
        let options = options.map(CStr::to_string_lossy).unwrap_or_default();
        let device = device.find(allocator)?;
        let pool = device.create_pool(&options, flags != 0)?;
        allocator.open_pages_to_peers(device);
        out.set(pool.0)
    })
}

/// The pool that serves a device's unrouted requests. Its statistics are the whole device's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_pool_default(
    device: vralloc_device,
    out: *mut vralloc_pool,
) -> vralloc_status {
    call(|allocator| {
        // SAFETY: the header's contract.
        unsafe { Output::new(out, "out") }?.set(device.find(allocator)?.default_pool()?.0)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vralloc_pool_retain(pool: vralloc_pool) -> vralloc_status {
    call(|allocator| on_pool(allocator, pool, Device::retain_pool))
}

/// Drops one reference. With the last go the pool's routes and its idle memory; its live blocks
/// stay valid until they are freed.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_pool_release(pool: vralloc_pool) -> vralloc_status {
    let_go(|allocator| on_pool(allocator, pool, Device::release_pool))
}

/// Like vralloc_trim, for one pool.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_pool_trim(pool: vralloc_pool, keep_bytes: usize) -> vralloc_status {
    let_go(|allocator| trim_pool(allocator, pool, Trim::to(keep_bytes as u64)))
}

/// Like vralloc_pool_trim, but it does not wait for queued work, and keeps idle host pages.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_pool_trim_finished(
    pool: vralloc_pool,
    keep_bytes: usize,
) -> vralloc_status {
    let (keep, occasion) = (Keep::AtMost(keep_bytes as u64), Occasion::WorkFinished);
    let_go(|allocator| trim_pool(allocator, pool, Trim { keep, occasion, keeps_host_pages: true }))
}

pub(super) fn trim_pool(allocator: &Allocator, pool: vralloc_pool, trim: Trim) -> Result<()> {
    on_pool(allocator, pool, |device, id| unless_exiting(device.trim(Some(id), trim)).map(drop))
}

/// About how much the driver's free memory would rise if the pool were trimmed to zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_pool_reclaimable_get(
    pool: vralloc_pool,
    bytes: *mut usize,
) -> vralloc_status {
    call(|allocator| {
        // SAFETY: the header's contract.
        let bytes = unsafe { Output::new(bytes, "bytes") }?;
        bytes.set(on_pool(allocator, pool, Device::reclaimable_bytes)? as usize)
    })
}

/// Like vralloc_stats_reset, for one pool.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_pool_stats_reset(pool: vralloc_pool, what: u32) -> vralloc_status {
    call(|allocator| {
        let (peaks, sums) = what_to_reset(what)?;
        on_pool(allocator, pool, |device, id| device.reset_pool_stats(id, peaks, sums))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_pool_stats_get(
    pool: vralloc_pool,
    out: *mut vralloc_stats,
) -> vralloc_status {
    // SAFETY: the header's contract.
    call(|allocator| unsafe {
        write_sized(out, || on_pool(allocator, pool, Device::pool_stats).map(Into::into))
    })
}

/// Sends the allocations on a stream handle to `pool`, or with 0 stops. The route belongs to the
/// handle, so end it before destroying the stream.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_pool_route_stream(
    device: vralloc_device,
    stream: *mut c_void,
    pool: vralloc_pool,
) -> vralloc_status {
    call(|allocator| device.find(allocator)?.route_stream(handle(stream), pool_id(pool)))
}

/// Sends this thread's allocations on the pool's device to `pool`, ahead of any stream's route,
/// or with 0 stops. Unless `previous` is NULL it gets the former pool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_pool_route_thread(
    pool: vralloc_pool,
    previous: *mut vralloc_pool,
) -> vralloc_status {
    call(|allocator| {
        // SAFETY: the header's contract.
        let previous = unsafe { Output::optional(previous) };
        pool_id(pool).map(|id| allocator.device_of_pool(id)).transpose()?;
        let former = pool_number(allocator.route_thread(pool_id(pool)));
        previous.map_or(Ok(()), |previous| previous.set(former))
    })
}

/// The pool that vralloc_pool_route_thread has given this thread: 0 if none, or if it is released.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_pool_of_thread(out: *mut vralloc_pool) -> vralloc_status {
    call(|allocator| {
        // SAFETY: the header's contract.
        unsafe { Output::new(out, "out") }?.set(pool_number(allocator.pool_of_thread()))
    })
}

/// Writes the number of the pool's live blocks, and unless `blocks` is NULL the blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_pool_save(
    pool: vralloc_pool,
    blocks: *mut vralloc_saved_block,
    capacity: usize,
    count: *mut usize,
) -> vralloc_status {
    call(|allocator| {
        // SAFETY: the header's contract.
        let count = unsafe { Output::new(count, "count") }?;
        let saved = on_pool(allocator, pool, Device::save_pool)?.into_iter();
        let saved = saved.map(|(start, bytes)| vralloc_saved_block {
            ptr: pointer(start),
            requested_size: bytes as usize,
        });
        let saved: Vec<_> = saved.collect();
        // SAFETY: the header's contract.
        unsafe { write_array(&saved, blocks, capacity) }?;
        count.set(saved.len())
    })
}

/// Makes exactly these blocks of a VRALLOC_POOL_GRAPHS pool live, at these addresses, and frees
/// its others.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_pool_restore(
    pool: vralloc_pool,
    blocks: *const vralloc_saved_block,
    count: usize,
) -> vralloc_status {
    call(|allocator| {
        // SAFETY: the header's contract.
        let blocks = unsafe { array(blocks, count, "blocks") }?.iter();
        let saved: Vec<_> =
            blocks.map(|block| (address(block.ptr), block.requested_size as u64)).collect();
        allocator.restore_pool(PoolId(pool), &saved)
    })
}

/// Waits for the device, then gives the pool's memory back while its blocks keep their addresses.
/// Nothing may use them during the call. Afterwards they may be freed, and kernels and copies can
/// still use them, slowly, if host pages could be had and the contents were not discarded. The
/// pool's strategy must be pages.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_pool_sleep(pool: vralloc_pool, flags: u32) -> vralloc_status {
    call(|allocator| {
        check_flags(flags, VRALLOC_SLEEP_DISCARD)?;
        allocator.sleep(PoolId(pool), flags == 0)
    })
}

/// Brings the pool's sleeping and overflowed blocks back to the device, at the same addresses. If
/// any is on host pages it first waits for the device. No other thread may use the pool or
/// its blocks during the call. If memory runs out nothing is lost, and it can be called again.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_pool_wake(pool: vralloc_pool) -> vralloc_status {
    call(|allocator| allocator.wake(PoolId(pool)))
}

/// Makes `pool` sleep and wake whenever `leader`, a pool of the same device, is told to; with 0, no
/// longer. It then always keeps its contents, stays awake if it cannot sleep, and is woken if
/// `leader` is released.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_pool_sleep_with(
    pool: vralloc_pool,
    leader: vralloc_pool,
) -> vralloc_status {
    call(|allocator| on_pool(allocator, pool, |device, id| device.sleep_with(id, pool_id(leader))))
}
