//! The HIP calls that allocate in stream order, manage memory pools, or let those give memory back.

use super::runtime::Hip;
use crate::hook::hooks;
use crate::ordered::settings::{self, Access, PoolProperties};
use crate::ordered::{self, after_device_wait, after_wait, arguments};
use crate::{cache, capture};

type Out<'a> = Option<&'a mut usize>;

hooks! { crate::hip::runtime::LIBRARY;
    fn hipMallocAsync(out: Out, bytes: usize, stream: usize) => |forward| {
        let forward = |out: Out, bytes| forward(out, bytes, stream);
        cache::allocate_on(&Hip, out, bytes, None, stream, forward)
    };
    fn hipMallocFromPoolAsync(out: Out, bytes: usize, pool: usize, stream: usize) => |forward| {
        let forward = |out: Out, bytes| forward(out, bytes, pool, stream);
        cache::allocate_on(&Hip, out, bytes, Some(pool), stream, forward)
    };

    fn hipMemPoolCreate(out: Out, properties: Option<&PoolProperties>)
        => |forward| settings::create(out, properties, |out| forward(out, properties));
    fn hipMemPoolDestroy(pool: usize) => |forward| settings::destroy(pool, || forward(pool));
    fn hipDeviceSetMemPool(device: usize, pool: usize)
        => |forward| settings::chosen(forward(device, pool));
    fn hipMemPoolTrimTo(pool: usize, keep: usize)
        => |forward| settings::trim(pool, keep, forward(pool, keep));
    fn hipMemPoolSetAttribute(pool: usize, attribute: u32, value: *mut u64) => |forward| {
        // SAFETY: the arguments are those of the call that gave the status.
        unsafe { arguments::follow_setting(forward(pool, attribute, value), pool, attribute, value) }
    };
    fn hipMemPoolGetAttribute(pool: usize, attribute: u32, value: *mut u64) => |forward| {
        // SAFETY: the arguments are those of the call that gave the status.
        unsafe { arguments::correct_figure(forward(pool, attribute, value), pool, attribute, value) }
    };
    fn hipMemPoolSetAccess(pool: usize, grants: *const Access, count: usize) => |forward| {
        // SAFETY: the arguments are those of the call that gave the status.
        unsafe { arguments::follow_access(&Hip, forward(pool, grants, count), grants, count) }
    };

    fn hipStreamDestroy(stream: usize) => |forward| {
        ordered::forget_streams(Some(stream));
        capture::destroy_stream(&Hip, stream, || forward(stream))
    };
    fn hipStreamSynchronize(stream: usize) => |forward| after_wait(forward(stream));
    fn hipStreamSynchronize_spt(stream: usize) => |forward| after_wait(forward(stream));
    fn hipEventSynchronize(event: usize) => |forward| after_wait(forward(event));
    fn hipDeviceSynchronize() => |forward| after_device_wait(forward());
}
