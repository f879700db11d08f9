//! Opening blocks in other processes.

use std::ffi::c_void;
use std::sync::LazyLock;

use super::arguments::{Output, address, pointer, read_sized, write_sized};
use super::status::{call, let_go};
use super::types::{vralloc_block, vralloc_device, vralloc_status};
use crate::error::unless_exiting;
use crate::sharing::{Sharing, Ticket};

static SHARING: LazyLock<Sharing> = LazyLock::new(Sharing::default);

/// Plain bytes that name an exported block. Copy them to the other process in any way.
#[repr(C)]
pub struct vralloc_share {
    pub struct_size: usize,
    pub opaque: [u8; 184],
}

/// Lets processes of the same user, in the same network namespace, open a GPU block until it is
/// freed or this process exits. Its memory stays in place meanwhile. Free it only when they have
/// finished with it. `ptr` is its start. The first export starts a thread. Host and pinned memory give
/// VRALLOC_UNSUPPORTED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_share_export(
    ptr: *mut c_void,
    out: *mut vralloc_share,
) -> vralloc_status {
    call(|allocator| {
        let export = || {
            let ticket = SHARING.export(allocator, address(ptr))?.to_bytes();
            let mut opaque = [0; _];
            opaque[..ticket.len()].copy_from_slice(&ticket);
            Ok(vralloc_share { struct_size: size_of::<vralloc_share>(), opaque })
        };
        // SAFETY: the header's contract.
        unsafe { write_sized(out, export) }
    })
}

/// Maps an exported block for `device`, which is its GPU or a peer of that. It orders no work and
/// moves no statistic. Opens are counted: undo each with vralloc_share_close, not vralloc_free.
///
/// `device` is as this process numbers it, and its other GPUs can then use the block too. Reopening
/// in one context gives the same address, and a process's own share gives the block's own.
/// vralloc_pointer_query does not know the block.
///
/// A freed block or a damaged share gives VRALLOC_INVALID_ARGUMENT. An exporter that has ended,
/// cannot be reached, is silent for 30 s or has the block asleep gives VRALLOC_INVALID_STATE. Where
/// the driver cannot export pages it is VRALLOC_DRIVER_ERROR: share from a segments pool there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_share_open(
    device: vralloc_device,
    share: *const vralloc_share,
    out: *mut vralloc_block,
) -> vralloc_status {
    call(|allocator| {
        // SAFETY: the header's contract.
        let (share, out) = unsafe { (read_sized(share, "share")?, Output::new(out, "out")?) };
        let (ticket, device) = (Ticket::from_bytes(&share.opaque)?, device.find(allocator)?);
        let block = SHARING.open(allocator, device, &ticket)?;
        out.set(vralloc_block {
            ptr: pointer(block.start),
            size: block.len as usize,
            device: device.id.into(),
        })
    })
}

/// Undoes one vralloc_share_open. Only a mapping's last close waits for the work that this process
/// has queued on the device and its peers, and the blocks of one plain allocation share a mapping.
/// Closing NULL does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_share_close(ptr: *mut c_void) -> vralloc_status {
    let_go(|allocator| match ptr.is_null() {
        true => Ok(()),
        false => unless_exiting(SHARING.close(allocator, address(ptr))).map(drop),
    })
}
