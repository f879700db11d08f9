//! Calls that ask about memory or share it. They must not reveal the cache or its rounding.
//!
//! Ranges around carved plain blocks stay the driver's, since callers find a block's offset in a shared
//! page from them.
//!
//! `forward` makes the program's call with the address given to it.

use std::ffi::c_void;
use std::sync::Once;

use crate::ordered::{self, OrderedBlock};
use crate::pools::{self, Block};
use crate::vendor::{NOT_SUPPORTED, STRAY_ADDRESS, SUCCESS, Status, Vendor};
use crate::{allocator, buffer_ids, process};

// Pointer attributes, which CUDA and HIP number alike.
const HOST_POINTER: u32 = 4;
const P2P_TOKENS: u32 = 5;
const BUFFER_ID: u32 = 7;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;
const POOL_HANDLE: u32 = 17;

/// The address to ask the driver about, and the live block there if it is ours.
fn resolve(address: usize) -> (usize, Option<Block>) {
    match pools::block_around(address) {
        Some(block) if block.serves(address) => (address, Some(block)),
        Some(block) if !block.pool.is_carved => (STRAY_ADDRESS, None),
        _ => (address, None),
    }
}

/// Forwards a query, then lets `correct` mend a successful answer about one of our blocks.
pub fn ask(
    address: usize,
    forward: impl FnOnce(usize) -> Status,
    correct: impl FnOnce(&Block),
) -> Status {
    let (address, block) = resolve(address);
    let status = forward(address);
    block.filter(|_| status == SUCCESS).inspect(correct);
    status
}

/// Someone may now hold a registration of the block, which is good until it is freed.
fn mark(block: &Block) {
    pools::lock().mark(block.address);
}

/// For calls that give out a handle for the memory at an address, or alter that memory.
pub fn export(address: usize, forward: impl FnOnce(usize) -> Status) -> Status {
    ask(address, forward, mark)
}

/// The driver gives out no page of its memory pools.
pub fn retain_page(address: usize, forward: impl FnOnce(usize) -> Status) -> Status {
    export(if ordered::block_around(address).is_some() { STRAY_ADDRESS } else { address }, forward)
}

/// An IPC handle has no room for the offset of a carved block.
pub fn export_whole(call: &str, address: usize, forward: impl FnOnce(usize) -> Status) -> Status {
    if ordered::block_around(address).is_some() {
        return forward(STRAY_ADDRESS);
    }
    if pools::block_around(address).is_some_and(|block| block.pool.is_carved) {
        static WARNING: Once = Once::new();
        WARNING.call_once(|| {
            process::say(format_args!(
                "{call} needs the default strategy, bins, and a block that has not overflowed: remove \
                 strategy or overflow from VRALLOC_CONF"
            ));
        });
        return NOT_SUPPORTED;
    }
    export(address, forward)
}

/// Finding a stream-ordered block can be slow, and most questions do not need it.
fn is_about_the_block(attribute: u32) -> bool {
    matches!(attribute, BUFFER_ID | RANGE_START | RANGE_SIZE | POOL_HANDLE)
}

/// # Safety
/// The driver has just written `attribute` to `data`.
unsafe fn correct_attribute(vendor: &dyn Vendor, block: &Block, attribute: u32, data: *mut c_void) {
    match attribute {
        // SAFETY: the caller's promise; an id has 64 bits.
        BUFFER_ID if block.pool.is_carved => unsafe {
            data.cast::<u64>().write_unaligned(buffer_ids::of(block.address));
        },
        P2P_TOKENS | BUFFER_ID => mark(block),
        _ if block.pool.is_carved => {}
        // SAFETY: the caller's promise.
        _ => unsafe { correct_range(vendor, (block.address, block.requested), attribute, data) },
    }
}

/// # Safety
/// As for [`correct_attribute`].
unsafe fn correct_ordered_attribute(
    vendor: &dyn Vendor,
    block: &OrderedBlock,
    attribute: u32,
    data: *mut c_void,
) {
    let range = (block.start(), block.range.requested_size);
    match attribute {
        // SAFETY: the caller's promise; an id has 64 bits.
        BUFFER_ID => unsafe { data.cast::<u64>().write_unaligned(buffer_ids::of(block.start())) },
        // SAFETY: the caller's promise; the attribute is the size of a pointer.
        POOL_HANDLE => unsafe { data.cast::<usize>().write_unaligned(block.pool_handle()) },
        // SAFETY: the caller's promise.
        _ => unsafe { correct_range(vendor, range, attribute, data) },
    }
}

/// # Safety
/// As for [`correct_attribute`].
unsafe fn correct_range(
    vendor: &dyn Vendor,
    (start, bytes): (usize, usize),
    attribute: u32,
    data: *mut c_void,
) {
    // SAFETY: the caller's promise. Both are the size of a pointer, but of the size HIP may write no
    // more than the low half.
    unsafe {
        match attribute {
            RANGE_START => data.cast::<usize>().write_unaligned(start),
            RANGE_SIZE if vendor.kind() == allocator::VRALLOC_HIP => {
                data.cast::<u32>().write_unaligned(bytes as u32);
            }
            RANGE_SIZE => data.cast::<usize>().write_unaligned(bytes),
            _ => {}
        }
    }
}

/// # Safety
/// If `forward` succeeds, it has written `count` `attributes` to the places in `data`.
pub unsafe fn ask_attributes(
    vendor: &dyn Vendor,
    count: u32,
    attributes: *const u32,
    data: *const *mut c_void,
    address: usize,
    forward: impl FnOnce(usize) -> Status,
) -> Status {
    let (asked, block) = resolve(address);
    let status = forward(asked);
    for index in (0..count as usize).filter(|_| status == SUCCESS) {
        // SAFETY: the caller's promise; a host pointer is the size of a pointer.
        unsafe {
            let (attribute, data) = (*attributes.add(index), *data.add(index));
            if let Some(block) = &block {
                correct_attribute(vendor, block, attribute, data);
            } else if is_about_the_block(attribute)
                && let Some(block) = ordered::block_around(address)
            {
                correct_ordered_attribute(vendor, &block, attribute, data);
            } else if asked != address
                && attribute == HOST_POINTER
                && data.cast::<usize>().read_unaligned() == asked
            {
                // The driver takes an address that it does not know for the host's.
                data.cast::<usize>().write_unaligned(address);
            }
        }
    }
    status
}

pub fn address_range(
    address: usize,
    mut base: Option<&mut usize>,
    mut size: Option<&mut usize>,
    forward: impl FnOnce(Option<&mut usize>, Option<&mut usize>, usize) -> Status,
) -> Status {
    let (address, block) = resolve(address);
    let status = forward(base.as_deref_mut(), size.as_deref_mut(), address);
    let range = match block {
        Some(block) => (!block.pool.is_carved).then_some((block.address, block.requested)),
        None => {
            ordered::block_around(address).map(|block| (block.start(), block.range.requested_size))
        }
    };
    if let Some((start, bytes)) = range.filter(|_| status == SUCCESS) {
        base.into_iter().for_each(|base| *base = start);
        size.into_iter().for_each(|size| *size = bytes);
    }
    status
}

/// Counts as free what the caches on the thread's device would give back.
pub fn memory_info(
    vendor: &dyn Vendor,
    mut free: Option<&mut usize>,
    mut total: Option<&mut usize>,
    forward: impl FnOnce(Option<&mut usize>, Option<&mut usize>) -> Status,
) -> Status {
    let status = forward(free.as_deref_mut(), total.as_deref_mut());
    if let (SUCCESS, Some(free), Some(context)) = (status, free, vendor.current()) {
        pools::forget_destroyed();
        let key = (vendor.kind(), context.device, true);
        let mut pools = pools::all();
        pools.retain(|pool| (pool.vendor.kind(), pool.context.device, pool.is_on_gpu()) == key);
        let cached: usize = pools.iter().map(|pool| pool.reclaimable_bytes()).sum();
        let cached = cached + ordered::reclaimable_bytes(context.device);
        // Another thread may have cached more since the driver answered.
        *free = (*free + cached).min(total.map_or(usize::MAX, |total| *total));
    }
    status
}
