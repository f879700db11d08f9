//! The HIP calls that allocate, free, describe or share the memory that we cache.

use std::ffi::c_void;

use super::runtime::Hip;
use crate::cache::{self, Request};
use crate::hook::hooks;
use crate::pool::Place;
use crate::queries;

type Out<'a> = Option<&'a mut usize>;

/// Each of HIP's frees takes both.
const ANY_PLACE: &[Place] = &[Place::Device, Place::Overflow, Place::Pinned];

hooks! { crate::hip::runtime::LIBRARY;
    fn hipMalloc(out: Out, bytes: usize) => |forward| {
        cache::allocate(&Hip, Request::device(out, bytes), forward)
    };
    fn hipMallocHost(out: Out, bytes: usize) => |forward| {
        cache::allocate(&Hip, Request::pinned(out, bytes, 0), forward)
    };
    fn hipHostMalloc(out: Out, bytes: usize, flags: u32) => |forward| {
        let request = Request::pinned(out, bytes, flags);
        cache::allocate(&Hip, request, |out, bytes| forward(out, bytes, flags))
    };
    fn hipHostAlloc(out: Out, bytes: usize, flags: u32) => |forward| {
        let request = Request::pinned(out, bytes, flags);
        cache::allocate(&Hip, request, |out, bytes| forward(out, bytes, flags))
    };

    fn hipFree(address: usize) => |forward| cache::free(&Hip, ANY_PLACE, address, forward);
    fn hipHostFree(address: usize) => |forward| cache::free(&Hip, ANY_PLACE, address, forward);
    fn hipFreeHost(address: usize) => |forward| cache::free(&Hip, ANY_PLACE, address, forward);
    fn hipFreeAsync(address: usize, stream: usize) => |forward| {
        cache::free_on(&Hip, address, stream, |address| forward(address, stream))
    };

    fn hipMemGetInfo(free: Out, total: Out) => |forward| {
        queries::memory_info(&Hip, free, total, forward)
    };
    fn hipMemGetAddressRange(base: Out, size: Out, address: usize) => |forward| {
        queries::address_range(address, base, size, forward)
    };
    fn hipMemPtrGetInfo(address: usize, size: Out) => |forward| {
        queries::address_range(address, None, size, |_, size, address| forward(address, size))
    };
    fn hipHostGetFlags(flags: *mut u32, address: usize) => |forward| {
        // SAFETY: the runtime has just written to it.
        queries::ask(address, |address| forward(flags, address), |block| unsafe {
            *flags = block.flags;
        })
    };
    fn hipPointerGetAttributes(attributes: usize, address: usize) => |forward| {
        queries::ask(address, |address| forward(attributes, address), |_| {})
    };
    fn hipPointerGetAttribute(data: *mut c_void, attribute: u32, address: usize) => |forward| {
        let forward = |address| forward(data, attribute, address);
        // SAFETY: the arguments are those of the call.
        unsafe { queries::ask_attributes(&Hip, 1, &attribute, &data, address, forward) }
    };
    fn hipDrvPointerGetAttributes(
        count: u32, attributes: *const u32, data: *const *mut c_void, address: usize
    ) => |forward| {
        let forward = |address| forward(count, attributes, data, address);
        // SAFETY: the arguments are those of the call.
        unsafe { queries::ask_attributes(&Hip, count, attributes, data, address, forward) }
    };
    fn hipPointerSetAttribute(value: usize, attribute: usize, address: usize) => |forward| {
        queries::export(address, |address| forward(value, attribute, address))
    };

    fn hipIpcGetMemHandle(handle: usize, address: usize) => |forward| {
        queries::export_whole("hipIpcGetMemHandle", address, |address| forward(handle, address))
    };
    fn hipMemRetainAllocationHandle(handle: usize, address: usize) => |forward| {
        queries::retain_page(address, |address| forward(handle, address))
    };
    fn hipMemGetHandleForAddressRange(
        handle: usize, address: usize, size: usize, kind: usize, flags: usize
    ) => |forward| {
        let forward = |address| forward(handle, address, size, kind, flags);
        queries::export(address, forward)
    };
}
