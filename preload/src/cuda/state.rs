//! The CUDA calls that begin and end captures and contexts, and open peers.

use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use super::driver::{self, Cuda};
use crate::hook::hooks;
use crate::vendor::{SUCCESS, Status, or_per_thread};
use crate::{cache, capture, ordered, pools, wait};

/// Runs `end`, which is sure to destroy the context `doomed`, and may destroy another: only the last
/// release ends a primary context.
fn end_context(doomed: impl Fn() -> Option<usize>, end: impl FnOnce() -> Status) -> Status {
    // Pages outlive their context, and giving them back after it would create another.
    for pool in pools::all().iter().filter(|pool| pool.is_carved) {
        if Some(pool.context.handle) == doomed() {
            wait::for_users(pool);
            pools::forget(|other| other.context == pool.context);
        } else {
            pool.give_back();
        }
    }
    let status = end();
    pools::forget_destroyed();
    status
}

/// The retains of each primary context that we have seen, less the releases.
static RETAINS: [AtomicI32; 64] = [const { AtomicI32::new(0) }; _];

fn count_retain(device: i32, change: i32) -> i32 {
    RETAINS.get(device as usize).map_or(0, |count| count.fetch_add(change, Relaxed) + change)
}

/// The context's streams end with it, and a cache could not be given back afterwards.
fn end_for_certain(doomed: impl Fn() -> Option<usize>, end: impl FnOnce() -> Status) -> Status {
    ordered::before_context_ends();
    end_context(doomed, end)
}

/// Libraries retain and release all the time, which must not cost them their caches.
fn release(device: i32, end: impl FnOnce() -> Status) -> Status {
    if count_retain(device, -1) <= 0 {
        ordered::before_context_ends();
    }
    end_context(|| None, end)
}

type Out<'a> = Option<&'a mut usize>;

fn begin_context(mut out: Out, mut forward: impl FnMut(Out) -> Status) -> Status {
    let status = cache::with_room(&Cuda, || forward(out.as_deref_mut()));
    if status == SUCCESS
        && let Some(context) = out.and_then(|handle| driver::describe(*handle))
    {
        wait::note_user(&Cuda, context, None);
        pools::open_pages_to(&Cuda, context);
        ordered::open_to(&Cuda, context.device);
    }
    status
}

hooks! { crate::cuda::driver::LIBRARY;
    fn cuStreamBeginCapture(stream: usize) since 10000 => |forward| {
        capture::begin(&Cuda, stream, || forward(stream))
    };
    fn cuStreamBeginCapture_ptsz(stream: usize) since 10000 => |forward| {
        capture::begin(&Cuda, or_per_thread(stream), || forward(stream))
    };
    fn cuStreamBeginCapture_v2(stream: usize, mode: usize) since 10010 => |forward| {
        capture::begin(&Cuda, stream, || forward(stream, mode))
    };
    fn cuStreamBeginCapture_v2_ptsz(stream: usize, mode: usize) since 10010 => |forward| {
        capture::begin(&Cuda, or_per_thread(stream), || forward(stream, mode))
    };
    fn cuStreamBeginCaptureToGraph(
        stream: usize, graph: usize, nodes: usize, edges: usize, count: usize, mode: usize
    ) since 12030 => |forward| {
        capture::begin(&Cuda, stream, || forward(stream, graph, nodes, edges, count, mode))
    };
    fn cuStreamBeginCaptureToGraph_ptsz(
        stream: usize, graph: usize, nodes: usize, edges: usize, count: usize, mode: usize
    ) since 12030 => |forward| {
        capture::begin(&Cuda, or_per_thread(stream), || forward(stream, graph, nodes, edges, count, mode))
    };
    fn cuStreamBeginRecaptureToGraph(
        stream: usize, mode: usize, graph: usize, callback: usize, data: usize
    ) since 13030 => |forward| {
        capture::begin(&Cuda, stream, || forward(stream, mode, graph, callback, data))
    };
    fn cuStreamBeginCaptureToCig(stream: usize, parameters: usize) since 13020 => |forward| {
        capture::begin(&Cuda, stream, || forward(stream, parameters))
    };
    fn cuStreamEndCaptureToCig(stream: usize) since 13020 => |forward| {
        capture::end(&Cuda, stream, || forward(stream))
    };
    fn cuStreamBeginRecaptureToGraph_ptsz(
        stream: usize, mode: usize, graph: usize, callback: usize, data: usize
    ) since 13030 => |forward| {
        capture::begin(&Cuda, or_per_thread(stream), || forward(stream, mode, graph, callback, data))
    };
    fn cuStreamBeginCaptureToCig_ptsz(stream: usize, parameters: usize) since 13020 => |forward| {
        capture::begin(&Cuda, or_per_thread(stream), || forward(stream, parameters))
    };
    fn cuStreamEndCaptureToCig_ptsz(stream: usize) since 13020 => |forward| {
        capture::end(&Cuda, or_per_thread(stream), || forward(stream))
    };
    fn cuStreamEndCapture(stream: usize, graph: usize) since 10000 => |forward| {
        capture::end(&Cuda, stream, || forward(stream, graph))
    };
    fn cuStreamEndCapture_ptsz(stream: usize, graph: usize) since 10000 => |forward| {
        capture::end(&Cuda, or_per_thread(stream), || forward(stream, graph))
    };

    fn cuCtxEnablePeerAccess(owner: usize, flags: usize) since 4000 => |forward| {
        let status = cache::with_room(&Cuda, || forward(owner, flags));
        if wait::has_peer_access(status) && let Some(owner) = driver::describe(owner) {
            wait::note_peer(&Cuda, owner.device);
        }
        status
    };
    fn cuGreenCtxCreate(out: usize, resources: usize, device: usize, flags: usize) since 12040
    => |forward| {
        // A green context shares its memory with the primary one, but waits only for itself.
        wait::note_hidden_contexts();
        cache::with_room(&Cuda, || forward(out, resources, device, flags))
    };

    fn cuDevicePrimaryCtxRetain(out: Out, device: i32) since 7000 => |forward| {
        let status = begin_context(out, |out| forward(out, device));
        count_retain(device, (status == SUCCESS).into());
        status
    };
    fn cuCtxCreate_v2(out: Out, flags: usize, device: usize) since 3020
        => |forward| begin_context(out, |out| forward(out, flags, device));
    fn cuCtxCreate_v3(out: Out, shares: usize, count: usize, flags: usize, device: usize)
        since 11040 => |forward| begin_context(out, |out| forward(out, shares, count, flags, device));
    fn cuCtxCreate_v4(out: Out, parameters: usize, flags: usize, device: usize) since 12050
        => |forward| begin_context(out, |out| forward(out, parameters, flags, device));

    fn cuDevicePrimaryCtxReset(device: i32) since 7000
        => |forward| end_for_certain(|| driver::primary(device), || forward(device));
    fn cuDevicePrimaryCtxReset_v2(device: i32) since 11000
        => |forward| end_for_certain(|| driver::primary(device), || forward(device));
    fn cuDevicePrimaryCtxRelease(device: i32) since 7000
        => |forward| release(device, || forward(device));
    fn cuDevicePrimaryCtxRelease_v2(device: i32) since 11000
        => |forward| release(device, || forward(device));
    fn cuCtxDestroy_v2(context: usize) since 4000
        => |forward| end_for_certain(|| Some(context), || forward(context));
}
