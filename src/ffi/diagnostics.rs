//! Where the memory went: the out-of-memory report, holders by tag, snapshots and overruns.

use std::ffi::{OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;

use super::arguments::{null, optional_text, write_sized};
use super::callbacks::tag_pointer;
use super::pools::pool_number;
use super::process;
use super::status::{call, guarded};
use super::types::{vralloc_device, vralloc_pool, vralloc_status};
use crate::allocator::Allocator;
use crate::device::{Device, Holder};
use crate::diagnostics::{Cause, Shortage};
use crate::error::Error;

/// The live blocks and the request are more than the device has, or nearly so.
pub const VRALLOC_OOM_LIVE_BLOCKS: i32 = 1;
/// They would fit on the device, but reach the limit.
pub const VRALLOC_OOM_LIMIT: i32 = 2;
/// The unused memory shares pages or segments with live blocks.
pub const VRALLOC_OOM_FRAGMENTATION: i32 = 3;
/// Queued work may still use the memory that was freed.
pub const VRALLOC_OOM_PENDING_FREES: i32 = 4;
/// The unused memory is in other pools.
pub const VRALLOC_OOM_POOLS: i32 = 5;
/// The unused memory is kept in place for graphs.
pub const VRALLOC_OOM_GRAPHS: i32 = 6;
/// Other processes have the memory, or libraries of this one that do not use vralloc.
pub const VRALLOC_OOM_OTHER_USERS: i32 = 7;
/// The driver refused although it reports enough free memory.
pub const VRALLOC_OOM_DRIVER: i32 = 8;

/// The live blocks that have one tag. It never changes.
#[repr(C)]
pub struct vralloc_holder {
    /// NULL for the blocks with no tag, or valid for good.
    pub tag: *const c_char,
    pub blocks: usize,
    pub bytes: usize,
    /// The size of its largest block.
    pub largest_bytes: usize,
}

/// The figures of an out-of-memory message.
#[repr(C)]
pub struct vralloc_oom {
    pub struct_size: usize,
    /// One of the VRALLOC_OOM_ values. Later releases may add more.
    pub cause: i32,
    pub device: vralloc_device,
    /// 0, or the pool whose own limit was in the way. Then the limit, the reserved bytes, their
    /// five parts and the holders are that pool's.
    pub pool: vralloc_pool,
    pub requested_bytes: usize,
    /// SIZE_MAX if there is none.
    pub limit_bytes: usize,
    /// The sum of the next five.
    pub reserved_bytes: usize,
    pub live_bytes: usize,
    pub fragmented_bytes: usize,
    pub pending_bytes: usize,
    pub other_pools_bytes: usize,
    pub graph_bytes: usize,
    /// The device's memory, and what the driver calls free.
    pub total_bytes: usize,
    pub free_bytes: usize,
    /// What is neither free nor vralloc's, this process's own context included.
    pub outside_bytes: usize,
    /// The largest holders first. One with no blocks is unused.
    pub holders: [vralloc_holder; 3],
}

fn describe_holder(allocator: &Allocator, holder: Holder) -> vralloc_holder {
    vralloc_holder {
        tag: tag_pointer(allocator.tag_name(holder.tag)),
        blocks: holder.blocks as usize,
        bytes: holder.bytes as usize,
        largest_bytes: holder.largest as usize,
    }
}

fn describe_shortage(allocator: &Allocator, shortage: &Shortage) -> vralloc_oom {
    let census = &shortage.census;
    vralloc_oom {
        struct_size: 0,
        cause: match shortage.cause {
            Cause::LiveBlocks => VRALLOC_OOM_LIVE_BLOCKS,
            Cause::Limit => VRALLOC_OOM_LIMIT,
            Cause::Fragmentation => VRALLOC_OOM_FRAGMENTATION,
            Cause::PendingFrees => VRALLOC_OOM_PENDING_FREES,
            Cause::Pools => VRALLOC_OOM_POOLS,
            Cause::Graphs => VRALLOC_OOM_GRAPHS,
            Cause::OtherUsers => VRALLOC_OOM_OTHER_USERS,
            Cause::Driver => VRALLOC_OOM_DRIVER,
        },
        device: shortage.device.into(),
        pool: pool_number(census.pool),
        requested_bytes: shortage.requested as usize,
        limit_bytes: census.limit as usize,
        reserved_bytes: census.reserved as usize,
        live_bytes: census.live as usize,
        fragmented_bytes: census.fragmented as usize,
        pending_bytes: census.pending as usize,
        other_pools_bytes: census.in_pools as usize,
        graph_bytes: census.in_graphs as usize,
        total_bytes: shortage.total as usize,
        free_bytes: shortage.free as usize,
        outside_bytes: shortage.outside as usize,
        holders: shortage.holders.map(|holder| describe_holder(allocator, holder)),
    }
}

/// Describes the latest of this thread's allocations to fail with VRALLOC_OUT_OF_MEMORY, as things
/// stood then. If there was none, the status is VRALLOC_INVALID_STATE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_oom_get(out: *mut vralloc_oom) -> vralloc_status {
    call(|allocator| {
        let describe = || {
            let none =
                || Error::invalid_state("no allocation of this thread has run out of memory");
            Ok(describe_shortage(allocator, &allocator.last_shortage().ok_or_else(none)?))
        };
        // SAFETY: the header's contract.
        unsafe { write_sized(out, describe) }
    })
}

/// Calls `visit` once for each tag that has live blocks on the device, the largest first and under
/// no lock. Once everything should have been freed, these are the leaks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_holders_visit(
    device: vralloc_device,
    visit: Option<unsafe extern "C" fn(holder: *const vralloc_holder, user: *mut c_void)>,
    user: *mut c_void,
) -> vralloc_status {
    call(|allocator| {
        let visit = visit.ok_or_else(|| null("visit"))?;
        for holder in device.known(allocator)?.into_iter().flat_map(Device::holders) {
            // SAFETY: the header's contract.
            unsafe { visit(&describe_holder(allocator, holder), user) };
        }
        Ok(())
    })
}

/// Writes every heap, block and page of every device to the file at `path`, as JSON. It calls no
/// driver, so it is safe during a capture.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_snapshot_write(path: *const c_char) -> vralloc_status {
    call(|allocator| {
        // SAFETY: the header's contract.
        let path = unsafe { optional_text(path) }.ok_or_else(|| null("path"))?;
        let path = OsStr::from_bytes(path.to_bytes());
        std::fs::write(path, allocator.snapshot()).map_err(|error| {
            Error::invalid_argument(format!("cannot write a snapshot to {path:?}: {error}"))
        })
    })
}

/// With the option guards: waits for every device, then checks the guard zone of every live block.
/// The status is VRALLOC_OVERRUN if that finds an overrun, or if a free has since the last call.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_guards_check() -> vralloc_status {
    call(Allocator::check_guards)
}

/// Unlike an `atexit` handler, it runs after all of the program's static destructors, however the
/// library was linked.
#[used]
#[unsafe(link_section = ".fini_array.00099")]
static AT_EXIT: extern "C" fn() = {
    extern "C" fn finish() {
        guarded(|| {
            process::started().into_iter().for_each(Allocator::finish);
            Ok(())
        });
    }
    finish
};
