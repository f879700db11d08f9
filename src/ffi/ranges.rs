//! Looking at blocks and holes, and keeping pages in place.

use std::ffi::c_void;

use super::arguments::{address, null, pointer, write_sized};
use super::callbacks::tag_pointer;
use super::pools::pool_number;
use super::status::{call, let_go};
use super::types::{
    VRALLOC_RANGE_FREE, VRALLOC_RANGE_LIVE, VRALLOC_RANGE_PENDING, vralloc_device, vralloc_range,
    vralloc_status,
};
use crate::allocator::Allocator;
use crate::device::{Device, RangeInfo, RangeState};
use crate::units::{SizeClass, Span};

fn describe(allocator: &Allocator, range: &RangeInfo) -> vralloc_range {
    vralloc_range {
        struct_size: size_of::<vralloc_range>(),
        ptr: pointer(range.span.start),
        size: range.span.len as usize,
        requested_size: range.requested as usize,
        state: match range.state {
            RangeState::Live => VRALLOC_RANGE_LIVE,
            RangeState::Pending => VRALLOC_RANGE_PENDING,
            RangeState::Free => VRALLOC_RANGE_FREE,
        },
        device: range.device.into(),
        pool: pool_number(range.pool),
        stream: range.stream.0 as *mut c_void,
        tag: tag_pointer(allocator.tag_name(range.tag)),
        segment: pointer(range.run.start),
        segment_size: range.run.len as usize,
        small_pool: range.class == SizeClass::Small,
        on_pages: range.is_on_pages,
    }
}

/// Describes the live block around any address. For a block's start that takes constant time;
/// for an address inside it, a scan of the blocks of one stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_pointer_query(
    ptr: *const c_void,
    out: *mut vralloc_range,
) -> vralloc_status {
    call(|allocator| {
        let query = || Ok(describe(allocator, &allocator.block_around(address(ptr))?));
        // SAFETY: the header's contract.
        unsafe { write_sized(out, query) }
    })
}

/// Calls `visit` with a copy of every range of the device, in address order and under no lock.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_ranges_visit(
    device: vralloc_device,
    visit: Option<unsafe extern "C" fn(range: *const vralloc_range, user: *mut c_void)>,
    user: *mut c_void,
) -> vralloc_status {
    call(|allocator| {
        let visit = visit.ok_or_else(|| null("visit"))?;
        for range in device.known(allocator)?.into_iter().flat_map(Device::ranges) {
            // SAFETY: the header's contract.
            unsafe { visit(&describe(allocator, &range), user) };
        }
        Ok(())
    })
}

/// Keeps the memory under a part of a live block from being moved or given back, even after the
/// block is freed. Anchor what you register for RDMA or NCCL.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_anchor_add(ptr: *mut c_void, bytes: usize) -> vralloc_status {
    let span = Span { start: address(ptr), len: bytes as u64 };
    call(|allocator| {
        allocator
            .owner(span.start)
            .and_then(|(device, heap)| device.sharing().add_anchor(heap, span))
    })
}

/// Undoes one vralloc_anchor_add with the same arguments.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_anchor_remove(ptr: *mut c_void, bytes: usize) -> vralloc_status {
    let span = Span { start: address(ptr), len: bytes as u64 };
    let_go(|allocator| {
        allocator
            .owner(span.start)
            .and_then(|(device, heap)| device.sharing().remove_anchor(heap, span))
    })
}
