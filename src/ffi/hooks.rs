//! Functions for frameworks whose allocator hook passes nothing but a size or an address.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use super::arguments::Output;
use super::blocks::{vralloc_allocate, vralloc_free};
use super::status::{call, vralloc_last_error};
use super::types::{VRALLOC_GPU, VRALLOC_OK, vralloc_block, vralloc_device, vralloc_status};
use crate::driver::system::warn;
use crate::error::Error;

pub type vralloc_malloc_hook = extern "C" fn(bytes: usize) -> *mut c_void;
pub type vralloc_free_hook = extern "C" fn(ptr: *mut c_void);

/// The caller cannot say which GPU it means, so each has a function of its own.
macro_rules! one_for_each_gpu {
    ($($index:literal)*) => { [$(allocate_on::<$index>),*] };
}
const MALLOC_HOOKS: [vralloc_malloc_hook; 32] = one_for_each_gpu!(
    0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31
);

extern "C" fn allocate_on<const INDEX: i32>(bytes: usize) -> *mut c_void {
    allocate(vralloc_device { kind: VRALLOC_GPU, index: INDEX }, bytes)
}

#[inline(never)]
fn allocate(device: vralloc_device, bytes: usize) -> *mut c_void {
    give_thread_a_context(device);
    let no_stream = std::ptr::without_provenance_mut(usize::MAX);
    let mut block = vralloc_block { ptr: null_mut(), size: 0, device };
    // SAFETY: the output is valid.
    print_failure(unsafe { vralloc_allocate(device, bytes, no_stream, &raw mut block) });
    block.ptr
}

/// Libraries that call the driver, such as cuBLAS, count on an earlier `cudaMalloc` for that.
fn give_thread_a_context(device: vralloc_device) {
    thread_local!(static IS_DONE: Cell<bool> = const { Cell::new(false) });
    if !IS_DONE.replace(true) {
        print_failure(call(|allocator| {
            let context = device.find(allocator)?.context()?;
            context.driver.adopt_unless_bound(context.handle)
        }));
    }
}

extern "C" fn free(ptr: *mut c_void) {
    print_failure(vralloc_free(ptr));
}

fn print_failure(status: vralloc_status) {
    if status != VRALLOC_OK {
        // SAFETY: the message lasts until this thread's next call.
        let cause = unsafe { CStr::from_ptr(vralloc_last_error()) };
        warn(cause.to_string_lossy());
    }
}

/// Gives a pair of functions like malloc and free, for a framework that takes no more than those.
/// They serve `device`, one of the first 32 GPUs, on VRALLOC_NO_STREAM and from any thread. Like
/// cudaMalloc, `allocate` gives a context to a thread that has none, even for zero bytes. If either
/// fails, it prints the cause to standard error, and `allocate` returns NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_hooks_get(
    device: vralloc_device,
    allocate: *mut vralloc_malloc_hook,
    deallocate: *mut vralloc_free_hook,
) -> vralloc_status {
    call(|allocator| {
        // SAFETY: the header's contract.
        let (allocate, deallocate) =
            unsafe { (Output::new(allocate, "allocate")?, Output::new(deallocate, "deallocate")?) };
        let id = device.find(allocator)?.id;
        let hook =
            MALLOC_HOOKS.get(id.index as usize).filter(|_| id.kind.is_gpu()).ok_or_else(|| {
                Error::invalid_argument(format!("hooks serve the first 32 GPUs, and not {id}"))
            })?;
        allocate.set(*hook)?;
        deallocate.set(free)
    })
}
