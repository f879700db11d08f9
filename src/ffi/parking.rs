//! Parking blocks, so that they can wait on the host while memory is short.

use std::ffi::c_void;

use super::arguments::{Output, address, check_flags, handle};
use super::blocks::describe;
use super::status::{call, let_go};
use super::types::{vralloc_block, vralloc_status};
use crate::parking::{Order, ParkedId};

/// A parked block. Handles are never zero, and never reused.
pub type vralloc_parked = u64;

/// For vralloc_park: the block is needed after those parked before it, again and again, as a
/// model's layers are. Otherwise it is needed before them, as activations are.
pub const VRALLOC_PARK_IN_TURN: u32 = 1;
/// For vralloc_parked_return: nothing has written to the block, so its copy on the host is valid.
pub const VRALLOC_PARKED_UNCHANGED: u32 = 1;

/// Promises not to touch or free a GPU block until it is asked for. All its uses so far are queued
/// on `stream`, or ordered before it; that stream must not be capturing. A block that
/// vralloc_block_use has given to another stream is refused with VRALLOC_UNSUPPORTED.
///
/// If memory is short, the bytes that were requested go to pinned host memory, within the cap of the
/// option `overflow` if that is set. They may come back at another address, with the usual
/// alignment. With room, nothing is copied. The calls on a parked block lose nothing if they fail,
/// and can be repeated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_park(
    ptr: *mut c_void,
    stream: *mut c_void,
    flags: u32,
    out: *mut vralloc_parked,
) -> vralloc_status {
    call(|allocator| {
        check_flags(flags, VRALLOC_PARK_IN_TURN)?;
        // SAFETY: the header's contract.
        let out = unsafe { Output::new(out, "out") }?;
        let order = if flags == 0 { Order::Stacked } else { Order::InTurn };
        out.set(allocator.park(address(ptr), handle(stream), order)?.0)
    })
}

/// Ends the handle, and gives an ordinary block, as if it had just been allocated on `stream`. The host
/// waits for a copy only if `stream` is capturing. Blocks that are needed next start to come back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_unpark(
    parked: vralloc_parked,
    stream: *mut c_void,
    out: *mut vralloc_block,
) -> vralloc_status {
    call(|allocator| {
        // SAFETY: the header's contract.
        let out = unsafe { Output::new(out, "out") }?;
        let (device, block) = allocator.unpark(ParkedId(parked), handle(stream))?;
        out.set(describe(block, device))
    })
}

/// Like vralloc_unpark, but the handle keeps the block, which stays in place until it is returned.
/// Do not return one that a graph will use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_parked_borrow(
    parked: vralloc_parked,
    stream: *mut c_void,
    out: *mut vralloc_block,
) -> vralloc_status {
    call(|allocator| {
        // SAFETY: the header's contract.
        let out = unsafe { Output::new(out, "out") }?;
        let (device, block) = allocator.borrow_parked(ParkedId(parked), handle(stream))?;
        out.set(describe(block, device))
    })
}

/// Parks a borrowed block again, on the stream that borrowed it or one that is ordered after that.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_parked_return(
    parked: vralloc_parked,
    stream: *mut c_void,
    flags: u32,
) -> vralloc_status {
    let_go(|allocator| {
        check_flags(flags, VRALLOC_PARKED_UNCHANGED)?;
        allocator.return_parked(ParkedId(parked), handle(stream), flags == 0)
    })
}

/// Says that `stream` will soon need a block out of its order. It is fetched if there is room.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_parked_prefetch(
    parked: vralloc_parked,
    stream: *mut c_void,
) -> vralloc_status {
    call(|allocator| allocator.prefetch_parked(ParkedId(parked), handle(stream)))
}

/// Frees a block that is parked and not borrowed, wherever it is. Freeing 0 does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_parked_free(parked: vralloc_parked) -> vralloc_status {
    let_go(|allocator| if parked == 0 { Ok(()) } else { allocator.free_parked(ParkedId(parked)) })
}
