//! The HIP calls that begin and end captures, open peers, reset devices and look up functions.

use super::runtime::Hip;
use crate::hook::hooks;
use crate::vendor::{SUCCESS, Vendor, or_per_thread};
use crate::{cache, capture, ordered, pools, wait};

hooks! { crate::hip::runtime::LIBRARY;
    fn hipStreamBeginCapture(stream: usize, mode: usize) => |forward| {
        capture::begin(&Hip, stream, || forward(stream, mode))
    };
    fn hipStreamBeginCapture_spt(stream: usize, mode: usize) => |forward| {
        capture::begin(&Hip, or_per_thread(stream), || forward(stream, mode))
    };
    fn hipStreamBeginCaptureToGraph(
        stream: usize, graph: usize, nodes: usize, edges: usize, count: usize, mode: usize
    ) => |forward| {
        capture::begin(&Hip, stream, || forward(stream, graph, nodes, edges, count, mode))
    };
    fn hipStreamEndCapture(stream: usize, graph: usize) => |forward| {
        capture::end(&Hip, stream, || forward(stream, graph))
    };
    fn hipStreamEndCapture_spt(stream: usize, graph: usize) => |forward| {
        capture::end(&Hip, or_per_thread(stream), || forward(stream, graph))
    };

    fn hipDeviceEnablePeerAccess(owner: i32, flags: usize) => |forward| {
        let status = cache::with_room(&Hip, || forward(owner, flags));
        if wait::has_peer_access(status) {
            wait::note_peer(&Hip, owner);
        }
        status
    };

    fn hipMemcpyPeerAsync(
        to: usize, to_device: usize, from: usize, from_device: usize, bytes: usize, stream: usize
    ) => |forward| {
        wait::note_copy(&Hip, [to, from], stream);
        forward(to, to_device, from, from_device, bytes, stream)
    };

    fn hipDeviceReset() => |forward| {
        if let Some(context) = Hip.current() {
            Hip.synchronize();
            pools::forget(|pool| pool.vendor.kind() == Hip.kind() && pool.context == context);
            ordered::abandon(context.device);
        }
        forward()
    };

    fn hipGetProcAddress(name: usize, out: *mut usize, version: usize, flags: usize, result: usize)
    => |forward| {
        let status = forward(name, out, version, flags, result);
        // SAFETY: the runtime has just written to it.
        if status == SUCCESS && let Some(out) = unsafe { out.as_mut() } {
            let hook = crate::hip::hooks().find(|hook| hook.symbol.own() == Some(*out));
            *out = hook.map_or(*out, |hook| (hook.address)());
        }
        status
    };
}
