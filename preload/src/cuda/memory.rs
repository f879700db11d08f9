//! The CUDA calls that allocate, free, describe or share the memory that we cache.

use std::ffi::c_void;

use super::driver::{self, Cuda};
use crate::cache::{self, Request};
use crate::hook::hooks;
use crate::pool::Place;
use crate::queries;
use crate::vendor::{SUCCESS, or_per_thread};

type Out<'a> = Option<&'a mut usize>;

const PORTABLE: u32 = 1;

/// The pitch and the whole size, unless the driver may refuse the shape.
fn pitched(width: usize, height: usize, element: u32) -> Option<(usize, usize)> {
    let pitch = width.checked_next_multiple_of(driver::row_alignment()?)?;
    let is_usual = matches!(element, 4 | 8 | 16) && (1..=i32::MAX as usize).contains(&pitch);
    is_usual.then_some((pitch, pitch.checked_mul(height)?))
}

hooks! { crate::cuda::driver::LIBRARY;
    fn cuMemAlloc_v2(out: Out, bytes: usize) since 3020 => |forward| {
        cache::allocate(&Cuda, Request::device(out, bytes), forward)
    };
    fn cuMemAllocPitch_v2(out: Out, pitch: Out, width: usize, height: usize, element: u32)
    since 3020 => |forward| match (out, pitch, pitched(width, height, element)) {
        (out, Some(pitch), Some((ours, bytes))) => {
            let mut granted = ours;
            let status = cache::allocate(&Cuda, Request::device(out, bytes), |out, bytes| {
                forward(out, Some(&mut granted), width, bytes / ours, element)
            });
            if status == SUCCESS {
                *pitch = granted;
            }
            status
        }
        (mut out, mut pitch, _) => cache::pass_allocation(&Cuda, || {
            forward(out.as_deref_mut(), pitch.as_deref_mut(), width, height, element)
        }),
    };
    fn cuMemAllocManaged(out: usize, bytes: usize, flags: usize) since 6000 => |forward| {
        cache::pass_sized(&Cuda, bytes, || forward(out, bytes, flags))
    };
    fn cuMemAllocHost_v2(out: Out, bytes: usize) since 3020 => |forward| {
        cache::allocate(&Cuda, Request::pinned(out, bytes, 0), forward)
    };
    fn cuMemHostAlloc(out: Out, bytes: usize, flags: u32) since 2020 => |forward| {
        let request = Request::pinned(out, bytes, flags);
        cache::allocate(&Cuda, request, |out, bytes| forward(out, bytes, flags))
    };

    fn cuMemFree_v2(address: usize) since 3020 => |forward| {
        cache::free(&Cuda, cache::ON_GPU, address, forward)
    };
    fn cuMemFreeHost(address: usize) since 2000 => |forward| {
        cache::free(&Cuda, &[Place::Pinned], address, forward)
    };
    fn cuMemFreeAsync(address: usize, stream: usize) since 11020 => |forward| {
        cache::free_on(&Cuda, address, stream, |address| forward(address, stream))
    };
    fn cuMemFreeAsync_ptsz(address: usize, stream: usize) since 11020 => |forward| {
        cache::free_on(&Cuda, address, or_per_thread(stream), |address| forward(address, stream))
    };

    fn cuMemGetInfo_v2(free: Out, total: Out) since 3020 => |forward| {
        queries::memory_info(&Cuda, free, total, forward)
    };
    fn cuMemGetAddressRange_v2(base: Out, size: Out, address: usize) since 3020 => |forward| {
        queries::address_range(address, base, size, forward)
    };
    fn cuMemHostGetFlags(flags: *mut u32, address: usize) since 2030 => |forward| {
        queries::ask(address, |address| forward(flags, address), |block| {
            // SAFETY: the driver has just written to it.
            unsafe { *flags = *flags & !PORTABLE | block.flags };
        })
    };
    fn cuPointerGetAttribute(data: *mut c_void, attribute: u32, address: usize) since 4000
    => |forward| {
        let forward = |address| forward(data, attribute, address);
        // SAFETY: the arguments are those of the call.
        unsafe { queries::ask_attributes(&Cuda, 1, &attribute, &data, address, forward) }
    };
    fn cuPointerGetAttributes(
        count: u32, attributes: *const u32, data: *const *mut c_void, address: usize
    ) since 7000 => |forward| {
        let forward = |address| forward(count, attributes, data, address);
        // SAFETY: the arguments are those of the call.
        unsafe { queries::ask_attributes(&Cuda, count, attributes, data, address, forward) }
    };
    fn cuPointerSetAttribute(value: usize, attribute: usize, address: usize) since 6000
    => |forward| {
        queries::export(address, |address| forward(value, attribute, address))
    };

    fn cuIpcGetMemHandle(handle: usize, address: usize) since 4010 => |forward| {
        queries::export_whole("cuIpcGetMemHandle", address, |address| forward(handle, address))
    };
    fn cuMemGetHandleForAddressRange(
        handle: usize, address: usize, size: usize, kind: usize, flags: usize
    ) since 11070 => |forward| {
        let forward = |address| forward(handle, address, size, kind, flags);
        queries::export(address, forward)
    };
}
