//! The CUDA calls that allocate in stream order, manage memory pools, or let those give memory back.

use super::driver::Cuda;
use crate::hook::hooks;
use crate::ordered::settings::{self, Access, PoolProperties};
use crate::ordered::{self, after_device_wait, after_wait, arguments};
use crate::vendor::or_per_thread;
use crate::{cache, capture};

type Out<'a> = Option<&'a mut usize>;

hooks! { crate::cuda::driver::LIBRARY;
    fn cuMemAllocAsync(out: Out, bytes: usize, stream: usize) since 11020 => |forward| {
        let forward = |out: Out, bytes| forward(out, bytes, stream);
        cache::allocate_on(&Cuda, out, bytes, None, stream, forward)
    };
    fn cuMemAllocAsync_ptsz(out: Out, bytes: usize, stream: usize) since 11020 => |forward| {
        let forward = |out: Out, bytes| forward(out, bytes, stream);
        cache::allocate_on(&Cuda, out, bytes, None, or_per_thread(stream), forward)
    };
    fn cuMemAllocFromPoolAsync(out: Out, bytes: usize, pool: usize, stream: usize) since 11020
    => |forward| {
        let forward = |out: Out, bytes| forward(out, bytes, pool, stream);
        cache::allocate_on(&Cuda, out, bytes, Some(pool), stream, forward)
    };
    fn cuMemAllocFromPoolAsync_ptsz(out: Out, bytes: usize, pool: usize, stream: usize) since 11020
    => |forward| {
        let forward = |out: Out, bytes| forward(out, bytes, pool, stream);
        cache::allocate_on(&Cuda, out, bytes, Some(pool), or_per_thread(stream), forward)
    };

    fn cuMemPoolCreate(out: Out, properties: Option<&PoolProperties>) since 11020
        => |forward| settings::create(out, properties, |out| forward(out, properties));
    fn cuMemPoolDestroy(pool: usize) since 11020
        => |forward| settings::destroy(pool, || forward(pool));
    fn cuDeviceSetMemPool(device: usize, pool: usize) since 11020
        => |forward| settings::chosen(forward(device, pool));
    fn cuMemSetMemPool(location: usize, kind: usize, pool: usize) since 13000
        => |forward| settings::chosen(forward(location, kind, pool));
    fn cuMemPoolTrimTo(pool: usize, keep: usize) since 11020
        => |forward| settings::trim(pool, keep, forward(pool, keep));
    fn cuMemPoolSetAttribute(pool: usize, attribute: u32, value: *mut u64) since 11020 => |forward| {
        // SAFETY: the arguments are those of the call that gave the status.
        unsafe { arguments::follow_setting(forward(pool, attribute, value), pool, attribute, value) }
    };
    fn cuMemPoolGetAttribute(pool: usize, attribute: u32, value: *mut u64) since 11020 => |forward| {
        // SAFETY: the arguments are those of the call that gave the status.
        unsafe { arguments::correct_figure(forward(pool, attribute, value), pool, attribute, value) }
    };
    fn cuMemPoolSetAccess(pool: usize, grants: *const Access, count: usize) since 11020 => |forward| {
        // SAFETY: the arguments are those of the call that gave the status.
        unsafe { arguments::follow_access(&Cuda, forward(pool, grants, count), grants, count) }
    };

    fn cuStreamDestroy_v2(stream: usize) since 4000 => |forward| {
        ordered::forget_streams(Some(stream));
        capture::destroy_stream(&Cuda, stream, || forward(stream))
    };
    fn cuStreamSynchronize(stream: usize) since 2000 => |forward| after_wait(forward(stream));
    fn cuStreamSynchronize_ptsz(stream: usize) since 7000 => |forward| after_wait(forward(stream));
    fn cuEventSynchronize(event: usize) since 2000 => |forward| after_wait(forward(event));
    fn cuCtxSynchronize() since 2000 => |forward| after_device_wait(forward());
    fn cuCtxSynchronize_v2(context: usize) since 13000 => |forward| after_device_wait(forward(context));
}
