//! Recording a heap's fences and asking about them, with the heap unlocked.

use std::sync::Arc;

use crate::order::{Attachment, Barrier, Fence, Hold, PlannedFence, Stream, add_contexts};
use crate::policy::tuning::{FENCES_IN_A_POLL, POLLS_OF_A_NEW_FENCE};
use crate::pools::{HeapGuard, HeapId, Pools};
use crate::units::StreamHandle;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Poll {
    /// It stops at a run of fences that are not done.
    Quick,
    Thorough,
}

/// Records a fence that the heap has planned. `stream`, the heap's own, is reachable, in the
/// current context and not capturing.
pub fn record(
    pools: &Pools,
    heap: HeapId,
    stream: &Stream,
    planned: PlannedFence,
    barrier: Barrier,
) {
    let Some(recorded) = planned.record(stream, barrier) else { return };
    let add = |mut heap: HeapGuard<'_>| heap.timeline_mut().add_fence(recorded);
    if pools.heaps().reopen(heap).is_some_and(add) {
        poll_timeline(pools, heap.index);
    }
}

/// Asks the driver how far the heap's stream has come. Returns whether it has passed every free.
pub fn poll_timeline(pools: &Pools, index: usize) -> bool {
    let lock = || pools.heaps().lock(index);
    let heap = lock();
    let (last, closing) =
        (heap.timeline().last_fence().cloned(), heap.timeline().closing_hold().cloned());
    if last.is_none() && closing.is_none() {
        return heap.timeline().is_settled();
    }
    drop(heap);
    closing.as_ref().map(Hold::query);
    let mut may_find_more = last.is_some_and(|last| !last.query());
    while may_find_more {
        let mut heap = lock();
        heap.timeline_mut().catch_up();
        let oldest = heap.timeline().oldest_fences();
        drop(heap);
        may_find_more = oldest.iter().take_while(|fence| fence.query()).count() == FENCES_IN_A_POLL;
    }
    let mut heap = lock();
    heap.timeline_mut().catch_up();
    heap.timeline().is_settled()
}

/// Makes holes of the heap's pending ranges that have finished. False if it has none pending.
pub fn poll_pending(pools: &Pools, index: usize, poll: Poll) -> bool {
    let mut batch = if poll == Poll::Quick { FENCES_IN_A_POLL } else { usize::MAX };
    loop {
        let heap = pools.heaps().lock(index);
        if heap.pending().is_empty() {
            return batch > FENCES_IN_A_POLL;
        }
        let unanswered = heap
            .pending()
            .iter()
            .flat_map(|entry| &entry.holds)
            .filter(|hold| !hold.is_known_done());
        let fences: Vec<Arc<Fence>> =
            unanswered.filter_map(Hold::fence).take(batch).cloned().collect();
        let mut contexts = Vec::new();
        if poll == Poll::Thorough {
            add_contexts(
                &mut contexts,
                heap.pending().passing_holds().filter_map(Hold::context_to_drain),
            );
        }
        drop(heap);
        // A dead context needs no drain.
        contexts.iter().for_each(|context| _ = context.is_alive());
        let done = fences.iter().filter(|fence| fence.query()).count();
        pools.heaps().open(index).collect_pending();
        if fences.len() < batch || done == 0 {
            return true;
        }
        batch *= 2;
    }
}

/// Fences the unfenced frees of a heap whose stream the caller did not name, if that is known to be
/// alive. Either way the stream's next frees record fences. If another thread begins to capture it
/// just then, the event is ignored and the graph is unharmed.
pub fn fence_from_outside(pools: &Pools, id: HeapId) {
    let reopen = || pools.heaps().reopen(id);
    let Some(mut heap) = reopen().filter(|heap| heap.timeline().has_unfenced()) else { return };
    heap.ask_for_fence();
    let stream = heap.stream().clone();
    drop(heap);
    let attachment = stream.attachment();
    let is_alive = match *attachment {
        Attachment::Attached { .. } => true,
        Attachment::Ordinary => stream.handle == StreamHandle::PER_THREAD && stream.is_reachable(),
        Attachment::Detached(_) => false,
    };
    if is_alive {
        stream.while_eager(|| fence_late(pools, id, &stream));
    }
}

/// Fences the heap's unfenced frees, under the conditions of [`record`].
pub fn fence_late(pools: &Pools, id: HeapId, stream: &Stream) {
    let planned = pools.heaps().reopen(id).and_then(|mut heap| heap.plan_late_fence());
    if let Some(planned) = planned {
        record(pools, id, stream, planned, Barrier::Avoid);
    }
}

/// Gives those of `heaps` whose streams are idle the time to pass their new fences.
pub fn poll_briefly(pools: &Pools, heaps: &[HeapId]) {
    let mut unsettled: Vec<usize> = heaps.iter().map(|id| id.index).collect();
    unsettled.retain(|&index| !pools.heaps().lock(index).timeline().has_unfenced());
    for _ in 0..POLLS_OF_A_NEW_FENCE {
        unsettled.retain(|&index| !poll_timeline(pools, index));
    }
}
