//! Taking memory out of heaps, as returns for the driver.

use crate::heap::{Idle, Looker};
use crate::memory::{Extent, Memory, Return};
use crate::policy::Readiness;
use crate::pools::{HeapGuard, HeapId, Pools, Turn};

/// The old mappings that the heap's stream had passed at the last poll.
pub fn passed_mappings(_turn: &Turn<'_>, heap: &mut HeapGuard<'_>) -> Vec<Return> {
    let (leftovers, timeline) = heap.leftovers_mut();
    let spans = leftovers.take_passed_mappings(timeline);
    let (pool, context) = (heap.pool().budget(), &heap.stream().context);
    let unmap = |span| Return {
        span,
        memory: None,
        is_mapped: true,
        pool: pool.clone(),
        context: context.clone(),
    };
    spans.into_iter().map(unmap).collect()
}

/// Those, and likewise the host pages of freed blocks.
pub fn passed_leftovers(memory: &Memory, turn: &Turn<'_>, heap: &mut HeapGuard<'_>) -> Vec<Return> {
    let mut returns = passed_mappings(turn, heap);
    let (leftovers, timeline) = heap.leftovers_mut();
    let extents = leftovers.take_passed_host_pages(timeline);
    returns.extend(extents.into_iter().map(|extent| returned(memory, heap, extent)));
    returns
}

/// `extent` has just left `heap`, for the driver.
fn returned(memory: &Memory, heap: &HeapGuard<'_>, extent: Extent) -> Return {
    memory.unassign(extent.span, heap.index());
    let (pool, context) = (heap.pool().budget().clone(), heap.stream().context.clone());
    let Extent { span, class, backing, .. } = extent;
    Return { span, memory: Some((backing, class)), is_mapped: true, pool, context }
}

pub type Found = Vec<(HeapId, Idle)>;

/// What the driver could have of the heap at once, as of the last poll.
pub fn ready_in(heap: &HeapGuard<'_>) -> Found {
    let ready =
        Idle::find_all(heap, Looker::Driver).filter(|idle| idle.readiness == Readiness::Ready);
    ready.map(|idle| (heap.id(), idle)).collect()
}

/// Takes extents that are ready, side by side, until they come to `bytes`, which it lowers.
pub fn take_for_driver(
    pools: &Pools,
    memory: &Memory,
    _turn: &Turn<'_>,
    (id, idle): &(HeapId, Idle),
    bytes: &mut u64,
) -> Vec<Return> {
    let Some(mut heap) = pools.heaps().reopen(*id) else { return Vec::new() };
    // Sleeping pages hold no device memory, so they all go, and count for nothing.
    let bytes = if heap.extents().is_asleep_under(idle.span) { &mut { u64::MAX } } else { bytes };
    let span = (*bytes > 0).then(|| heap.extents().end_of(idle.span, *bytes, true));
    let Some(taken) = span.and_then(|span| idle.take(&mut heap, span)) else { return Vec::new() };
    *bytes = bytes.saturating_sub(taken.len());
    taken.extents.into_iter().map(|extent| returned(memory, &heap, extent)).collect()
}

/// Ends the heap's blocks, and takes all of its extents.
pub fn take_everything(memory: &Memory, heap: &mut HeapGuard<'_>) -> Vec<Return> {
    let extents = heap.remove_everything();
    extents.into_iter().map(|extent| returned(memory, heap, extent)).collect()
}
