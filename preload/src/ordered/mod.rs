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
use crate::allocator::{Allocator, Device, NO_STREAM, Range, VRALLOC_OK, VRALLOC_OUT_OF_MEMORY};
use crate::summary::Usage;
use crate::vendor::{STRAY_ADDRESS, SUCCESS, Status, Vendor, is_default_stream};
use crate::{blocks, capture, process};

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

    fn has_lasting_stream(&self) -> bool {
        let stream = self.range.stream as usize;
        is_default_stream(stream) || table::lock().is_attached(stream)
    }

    pub fn anchor(&self) {
        self.pool.iter().for_each(|(_, pool)| pool.anchor(&self.range));
    }
}

/// A graph's allocations and frees are nodes of it, which only the driver can make.
#[inline]
fn may_be_captured(vendor: &dyn Vendor, stream: usize) -> bool {
    capture::is_under_way() && vendor.capture_status(stream) != Some(false)
}

#[inline]
pub fn allocate(
    vendor: &dyn Vendor,
    bytes: usize,
    pool: Option<usize>,
    stream: usize,
) -> Result<usize, Refusal> {
    if bytes == 0 || may_be_captured(vendor, stream) || process::given_up().is_some() {
        return Err(Refusal::NotOurs);
    }
    let (route, allocator) =
        route::find(vendor, pool, stream).zip(table::allocator()).ok_or(Refusal::NotOurs)?;
    match allocator.allocate(route.device, route.pool, bytes, stream) {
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
            && (allocator.free_on)(address, stream) == VRALLOC_OK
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
    let freed = match stream {
        Some(stream) if is_another_gpus_default(allocator, vendor, address, stream) => {
            match vendor.synchronize_relaxed(stream) {
                SUCCESS => (allocator.free_idle)(address),
                status => return status,
            }
        }
        Some(stream) => (allocator.free_on)(address, stream),
        // The block's own stream may still be using the memory for an earlier block.
        None if block.has_lasting_stream() => (allocator.free)(address),
        None => (allocator.free_on)(address, NO_STREAM),
    };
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

/// Follows a wait for a stream, an event or the device, which is when pools give memory back.
pub fn after_wait(status: Status) -> Status {
    for (pool, threshold) in pools().iter().filter(|_| status == SUCCESS) {
        match threshold {
            Some(bytes) => pool.trim(*bytes as usize),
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

/// What we keep on that GPU and the driver would have given back.
pub fn reclaimable_bytes(device: i32) -> usize {
    let pools = pools().into_iter();
    let ours = pools.filter(|(pool, threshold)| pool.device.index == device && threshold.is_none());
    ours.map(|(pool, _)| pool.allocator.reclaimable_bytes(pool.id)).sum()
}

pub fn add_usage(usage: &mut Usage) {
    table::lock().add_usage(usage);
}
