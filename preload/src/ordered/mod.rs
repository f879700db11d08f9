//! The stream-ordered calls, whose contract is the allocator's own.
//!
//! Their blocks are not in the registry of plain ones, which has one lock. The allocator is asked
//! about them instead.

#![deny(unsafe_code)]

pub mod arguments;
mod looks;
mod pool;
mod route;
pub mod settings;
mod table;

use std::sync::Arc;

use self::pool::OrderedPool;
use crate::allocator::{Allocator, Block, Device, Range, VRALLOC_OK, VRALLOC_OUT_OF_MEMORY};
use crate::footprint::Cache;
use crate::summary::Usage;
use crate::vendor::{STRAY_ADDRESS, SUCCESS, Status, Vendor, is_default_stream};
use crate::{blocks, buffer_ids, process};

pub enum Refusal {
    OutOfMemory,
    /// The driver should have the call.
    NotOurs,
}

/// A live block, with its pool and the driver's handle for that unless it has been destroyed.
pub struct OrderedBlock {
    pub range: Range,
    pool: Option<(usize, Arc<OrderedPool>)>,
}

impl OrderedBlock {
    pub fn start(&self) -> usize {
        self.range.ptr as usize
    }

    pub fn pool_handle(&self) -> usize {
        self.pool.as_ref().map_or(0, |&(handle, _)| handle)
    }
}

/// A graph's allocations and frees are nodes of it, which only the driver can make. The stream is
/// asked, since a capture may have begun in a way that we do not see.
#[inline]
fn may_be_captured(vendor: &dyn Vendor, stream: usize) -> bool {
    vendor.capture_status(stream) != Some(false)
}

/// `serve` is given the GPU, the allocator's pool, and the call that allocates.
#[inline]
pub fn allocate(
    vendor: &dyn Vendor,
    bytes: usize,
    pool: Option<usize>,
    stream: usize,
    serve: impl FnOnce(i32, u64, &dyn Fn() -> Result<Block, i32>) -> Result<Block, i32>,
) -> Result<usize, Refusal> {
    if bytes == 0 || may_be_captured(vendor, stream) || process::given_up().is_some() {
        return Err(Refusal::NotOurs);
    }
    let (route, allocator) =
        route::find(vendor, pool, stream).zip(table::allocator()).ok_or(Refusal::NotOurs)?;
    let allocate = || allocator.allocate(route.device, route.pool, bytes, stream);
    match serve(route.device.index, route.pool, &allocate) {
        Ok(block) => Ok(block.ptr as usize),
        Err(VRALLOC_OUT_OF_MEMORY) => Err(Refusal::OutOfMemory),
        Err(_) => Err(Refusal::NotOurs),
    }
}

/// The usual free. If this gives false, nothing has happened.
#[inline]
pub fn free_quickly(vendor: &dyn Vendor, address: usize, stream: usize) -> bool {
    table::allocator().is_some_and(|allocator| {
        address != 0
            && !blocks::may_be_plain(address)
            && !may_be_captured(vendor, stream)
            && !is_another_gpus_default(allocator, vendor, address, stream)
            && {
                buffer_ids::forget(address);
                (allocator.free_on)(address, stream) == VRALLOC_OK
            }
    })
}

/// The allocator would take such a stream for the default stream of the block's GPU.
#[inline]
fn is_another_gpus_default(
    allocator: &Allocator,
    vendor: &dyn Vendor,
    address: usize,
    stream: usize,
) -> bool {
    is_default_stream(stream)
        && allocator.gpu_count() > 1
        && allocator.block_around(address).map(|block| block.device.index)
            != vendor.stream_device(stream)
}

/// With no stream, the program has promised that nothing uses the block any more.
/// `forward` takes the address to free, and is called only to have the driver report a mistake.
pub fn free(
    vendor: &dyn Vendor,
    block: &OrderedBlock,
    address: usize,
    stream: Option<usize>,
    forward: impl FnOnce(usize) -> Status,
) -> Status {
    let is_valid = address == block.start()
        && stream.is_none_or(|stream| vendor.capture_status(stream) == Some(false));
    let Some(allocator) = table::allocator().filter(|_| is_valid) else {
        return forward(STRAY_ADDRESS);
    };
    buffer_ids::forget(address);
    let mut freed = VRALLOC_OK;
    match stream {
        Some(stream) if is_another_gpus_default(allocator, vendor, address, stream) => {
            let mut free = |behind| freed = (allocator.free_on)(address, behind);
            match vendor.with_stream_behind(stream, &mut free) {
                SUCCESS => {}
                status => return status,
            }
        }
        Some(stream) => freed = (allocator.free_on)(address, stream),
        None => freed = (allocator.free_cached)(address),
    }
    if freed == VRALLOC_OK { SUCCESS } else { forward(STRAY_ADDRESS) }
}

/// For an address inside a block, this scans the blocks of one stream.
pub fn block_around(address: usize) -> Option<OrderedBlock> {
    let range = table::allocator()?.block_around(address)?;
    let table = table::lock();
    let found = table.serving().find(|(_, pool, _)| pool.id == range.pool);
    let pool = found.map(|(handle, pool, _)| (handle, pool.clone()));
    (pool.is_some() || table.was_released(range.pool)).then_some(OrderedBlock { range, pool })
}

/// Each with the release threshold that the program has set.
fn pools() -> Vec<(Arc<OrderedPool>, Option<u64>)> {
    if table::allocator().is_none() {
        return Vec::new();
    }
    table::lock().serving().map(|(_, pool, threshold)| (pool.clone(), threshold)).collect()
}

/// Whether `address` lies in a plain allocation that a pool has carved up. The driver would take a
/// second free of a block there for the free of the whole.
pub fn is_in_segment(address: usize) -> bool {
    pools().iter().any(|(pool, _)| pool.has_segment_under(address))
}

/// Follows a wait for a stream or an event, which is when pools give memory back. Those without pages
/// do not, since that would be a wait for the whole device.
pub fn after_wait(status: Status) -> Status {
    release_after(status, OrderedPool::has_pages)
}

pub fn after_device_wait(status: Status) -> Status {
    release_after(status, |_| true)
}

fn release_after(status: Status, may_release: impl Fn(&OrderedPool) -> bool) -> Status {
    for (pool, threshold) in
        pools().iter().filter(|(pool, _)| status == SUCCESS && may_release(pool))
    {
        match threshold {
            Some(bytes) => pool.allocator.trim_below(pool.id, *bytes as usize),
            None => pool.trim_to_cache(),
        }
    }
    status
}

/// Comes before the end of that stream, or with `None` before anything that may end any.
pub fn forget_streams(only: Option<usize>) {
    if let Some(allocator) = table::allocator() {
        table::lock().detach(allocator, only);
    }
}

pub fn before_context_ends() {
    forget_streams(None);
    give_back_all();
}

/// The allocator opens all its pages to each GPU that has had a pool. That GPU has a context.
pub fn open_to(vendor: &dyn Vendor, index: i32) {
    if let Some(allocator) = table::allocator()
        && pools().iter().any(|(pool, _)| pool.device.index != index)
        && let Ok(pool) = allocator.create_pool(Device { kind: vendor.kind(), index }, "")
    {
        (allocator.pool_release)(pool);
    }
}

/// Comes before a reset that ends the pools of an idle GPU, and that the allocator cannot notice.
pub fn abandon(device: i32) {
    forget_streams(None);
    let pools = table::lock().abandon(device);
    for pool in pools {
        pool.free_all_blocks();
        pool.give_back();
        pool.release();
    }
}

/// Empties every cache, and says whether there was anything in one.
pub fn give_back_all() -> bool {
    pools().iter().filter(|(pool, _)| pool.give_back()).count() > 0
}

/// The pools of that GPU that keep what the driver would have given back.
pub fn caches(device: i32) -> impl Iterator<Item = Arc<dyn Cache>> {
    let pools = pools().into_iter();
    pools.filter_map(move |(pool, threshold)| {
        (pool.device.index == device && threshold.is_none()).then_some(pool as Arc<dyn Cache>)
    })
}

pub fn reclaimable_bytes(device: i32) -> usize {
    let of = |allocator: &Allocator| {
        caches(device).map(|pool| allocator.reclaimable_bytes(pool.id())).sum()
    };
    table::allocator().map_or(0, of)
}

pub fn add_usage(usage: &mut Usage) {
    table::lock().add_usage(usage);
}
