//! Waiting for a whole context, for frees that no fence covers.
//!
//! A drain holds up every launch in the context until the longest kernel has ended. So there is one
//! only where the call that we replace would have made one, or where a request would otherwise fail.
//! Callers hold no turn and visit no heap.

use std::sync::Arc;
use std::time::Instant;

use crate::error::Result;
use crate::memory::Memory;
use crate::order::{Context, Hold, add_contexts};
use crate::policy::tuning::{DRAIN_WAIT, POLL_PAUSE};
use crate::pools::{HeapId, Pools};
use crate::stats::Counter;

/// Blocks the host until the work queued in `contexts` is done.
pub fn contexts(memory: &Memory, contexts: &[Arc<Context>]) -> Result<()> {
    for context in contexts {
        context.drain()?;
        memory.budget().in_book(|book| {
            book.count(Counter::Drains, 1);
            book.count(Counter::HostWaits, 1);
        });
    }
    Ok(())
}

/// The same for all work that could use the memory.
pub fn everything(memory: &Memory) -> Result<()> {
    contexts(memory, &memory.all_contexts())
}

/// Leaves the unfenced frees of `heaps` to the next drain.
pub fn cover_unfenced(pools: &Pools, heaps: &[HeapId]) {
    let heaps = heaps.iter().filter_map(|&id| pools.heaps().reopen(id));
    for mut heap in heaps.filter(|heap| !heap.is_for_graphs()) {
        let drain = Hold::until_drained(&heap.stream().context);
        heap.timeline_mut().close(drain);
    }
}

/// The contexts whose next drain the frees of `heaps` are waiting for.
pub fn awaited(pools: &Pools, heaps: &[HeapId]) -> Vec<Arc<Context>> {
    let mut contexts = Vec::new();
    for heap in heaps.iter().filter_map(|&id| pools.heaps().reopen(id)) {
        let holds = heap.pending().passing_holds().chain(heap.timeline().closing_hold());
        let open = holds.filter(|hold| !hold.is_known_done());
        add_contexts(&mut contexts, open.filter_map(Hold::context_to_drain));
    }
    contexts
}

/// Has those drains begin on another thread, since a stream may be waiting for this one. Returns
/// those that have begun at once.
pub fn aside(pools: &Pools, memory: &Memory, heaps: &[HeapId]) -> Vec<Hold> {
    let start = |context: &Arc<Context>| {
        memory.budget().in_book(|book| book.count(Counter::Drains, 1));
        Some(Hold::until_drained(context)).filter(|_| context.drain_aside())
    };
    awaited(pools, heaps).iter().filter_map(start).collect()
}

/// Like [`aside`], and gives them the time that they need on an idle device.
pub fn briefly(pools: &Pools, memory: &Memory, heaps: &[HeapId]) {
    let (drains, start) = (aside(pools, memory, heaps), Instant::now());
    while !drains.iter().all(Hold::is_known_done) && start.elapsed() < DRAIN_WAIT {
        memory.driver().pause(POLL_PAUSE);
    }
}
