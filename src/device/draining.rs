//! Waiting for a whole context, for frees that no fence covers.
//!
//! A drain holds up every launch in the context until the longest kernel has ended. So there is one
//! only where the call that we replace would have made one, or where a request would otherwise fail.
//! Callers hold no turn and visit no heap.

use std::sync::Arc;
use std::time::Instant;

use super::parts::Parts;
use crate::heap::Order;
use crate::order::{Context, Hold, add_contexts};
use crate::policy::tuning::{DRAIN_WAIT, POLL_PAUSE};
use crate::pools::HeapId;

/// Leaves the unfenced frees of `heaps` to the next drain.
pub fn cover_unfenced(parts: &Parts, heaps: &[HeapId]) {
    let heaps = heaps.iter().filter_map(|&id| parts.pools.heaps().reopen(id));
    for mut heap in heaps.filter(|heap| heap.order() != Order::Graph) {
        let drain = Hold::until_drained(&heap.stream().context);
        heap.timeline_mut().close(drain);
    }
}

/// The contexts whose next drain the frees of `heaps` are waiting for.
pub fn awaited(parts: &Parts, heaps: &[HeapId]) -> Vec<Arc<Context>> {
    let mut contexts = Vec::new();
    for heap in heaps.iter().filter_map(|&id| parts.pools.heaps().reopen(id)) {
        let holds = heap.pending().passing_holds().chain(heap.timeline().closing_hold());
        let open = holds.filter(|hold| !hold.is_known_done());
        add_contexts(&mut contexts, open.filter_map(Hold::context_to_drain));
    }
    contexts
}

/// Has those drains begin on another thread, since a stream may be waiting for this one. Returns
/// those that have begun at once.
pub fn aside(parts: &Parts, heaps: &[HeapId]) -> Vec<Hold> {
    let start = |context: &Arc<Context>| {
        Some(Hold::until_drained(context)).filter(|_| parts.drain_aside(context))
    };
    awaited(parts, heaps).iter().filter_map(start).collect()
}

/// Like [`aside`], and gives them the time that they need on an idle device.
pub fn briefly(parts: &Parts, heaps: &[HeapId]) {
    let (drains, start) = (aside(parts, heaps), Instant::now());
    while !drains.iter().all(Hold::is_known_done) && start.elapsed() < DRAIN_WAIT {
        parts.driver.pause(POLL_PAUSE);
    }
}
