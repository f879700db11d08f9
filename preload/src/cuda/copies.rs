//! The CUDA calls that copy a run of bytes.
//!
//! Between GPUs that are not peers, the driver takes a copy of plain allocations through the host by
//! itself. For pages it does so only if the call names both contexts, so we make that call instead.

use super::driver::{self, Cuda};
use crate::hook::hooks;
use crate::vendor::{Context, Status, or_per_thread};
use crate::{pools, wait};

const LEGACY_STREAM: usize = 0;

/// The contexts of two blocks on pages, if their GPUs cannot reach each other.
fn distant_contexts(to: usize, from: usize) -> Option<(Context, Context)> {
    let context = |address| {
        let pool = pools::lock().blocks.around(address)?.pool.clone();
        pool.has_pages.then_some(pool.context)
    };
    let (to, from) = (context(to)?, context(from)?);
    (to.device != from.device && !driver::are_peers(to.device, from.device)).then_some((to, from))
}

fn note_copy(ends: [usize; 2], stream: usize) {
    if wait::has_seen_several_gpus() {
        wait::note_copy(&Cuda, ends, stream);
    }
}

/// A copy between GPUs never blocks the host, so the forms without a stream need no wait.
fn copy(
    (to, from, bytes, stream): (usize, usize, usize, usize),
    forward: impl FnOnce() -> Status,
) -> Status {
    note_copy([to, from], stream);
    match pools::has_pages_on_several_gpus().then(|| distant_contexts(to, from)).flatten() {
        Some((of_to, of_from)) => driver::copy_peer((to, of_to), (from, of_from), bytes, stream),
        None => forward(),
    }
}

hooks! { crate::cuda::driver::LIBRARY;
    fn cuMemcpy(to: usize, from: usize, bytes: usize) since 4000 => |forward| {
        copy((to, from, bytes, LEGACY_STREAM), || forward(to, from, bytes))
    };
    fn cuMemcpy_ptds(to: usize, from: usize, bytes: usize) since 7000 => |forward| {
        copy((to, from, bytes, or_per_thread(0)), || forward(to, from, bytes))
    };
    fn cuMemcpyDtoD_v2(to: usize, from: usize, bytes: usize) since 3020 => |forward| {
        copy((to, from, bytes, LEGACY_STREAM), || forward(to, from, bytes))
    };
    fn cuMemcpyDtoD_v2_ptds(to: usize, from: usize, bytes: usize) since 7000 => |forward| {
        copy((to, from, bytes, or_per_thread(0)), || forward(to, from, bytes))
    };
    fn cuMemcpyAsync(to: usize, from: usize, bytes: usize, stream: usize) since 4000 => |forward| {
        copy((to, from, bytes, stream), || forward(to, from, bytes, stream))
    };
    fn cuMemcpyAsync_ptsz(to: usize, from: usize, bytes: usize, stream: usize) since 7000
    => |forward| {
        copy((to, from, bytes, or_per_thread(stream)), || forward(to, from, bytes, stream))
    };
    fn cuMemcpyDtoDAsync_v2(to: usize, from: usize, bytes: usize, stream: usize) since 3020
    => |forward| {
        copy((to, from, bytes, stream), || forward(to, from, bytes, stream))
    };
    fn cuMemcpyDtoDAsync_v2_ptsz(to: usize, from: usize, bytes: usize, stream: usize) since 7000
    => |forward| {
        copy((to, from, bytes, or_per_thread(stream)), || forward(to, from, bytes, stream))
    };
    fn cuMemcpyPeer(
        to: usize, of_to: usize, from: usize, of_from: usize, bytes: usize
    ) since 4000 => |forward| {
        note_copy([to, from], LEGACY_STREAM);
        forward(to, of_to, from, of_from, bytes)
    };
    fn cuMemcpyPeer_ptds(
        to: usize, of_to: usize, from: usize, of_from: usize, bytes: usize
    ) since 7000 => |forward| {
        note_copy([to, from], or_per_thread(0));
        forward(to, of_to, from, of_from, bytes)
    };
    fn cuMemcpyPeerAsync(
        to: usize, of_to: usize, from: usize, of_from: usize, bytes: usize, stream: usize
    ) since 4000 => |forward| {
        note_copy([to, from], stream);
        forward(to, of_to, from, of_from, bytes, stream)
    };
    fn cuMemcpyPeerAsync_ptsz(
        to: usize, of_to: usize, from: usize, of_from: usize, bytes: usize, stream: usize
    ) since 7000 => |forward| {
        note_copy([to, from], or_per_thread(stream));
        forward(to, of_to, from, of_from, bytes, stream)
    };
}
