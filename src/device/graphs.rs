//! What graphs change: which frees they take, what a trim can expect of them, and when they let go.
//!
//! [`super::route`] decides that a heap is for graphs. Other jobs only leave such a heap alone.

use std::collections::HashSet;
use std::sync::Arc;

use crate::heap::{FreeOrder, Order};
use crate::order::{Capture, Hold, Stream};
use crate::pools::{HeapGuard, Pools};
use crate::range::NodeId;

/// Whether this is a heap of graphs that may reuse at once the ended block that `stream` has used.
///
/// The heap keeps its memory until its graphs' launches are over. In a pool for graphs a block may
/// also have been used before the capture, which takes a stamp.
pub fn take_free(
    heap: &mut HeapGuard<'_>,
    ended: NodeId,
    stream: &Arc<Stream>,
    capture: Option<&Arc<Capture>>,
    order: FreeOrder,
) -> bool {
    // The per-thread handle names the heap's stream only in that stream's thread and context.
    let own = heap.stream();
    let is_own = stream.handle == own.handle
        && stream.context.handle.id == own.context.handle.id
        && stream.is_reachable()
        && own.is_reachable();
    let is_shared = heap.pool().is_for_graphs();
    match capture {
        _ if !(heap.is_for_graphs() && is_own) => return false,
        Some(capture) if !is_shared => {
            return heap.captures().iter().any(|own| own.id == capture.id);
        }
        Some(capture) => heap.join_capture(capture.clone()),
        None if is_shared && Arc::ptr_eq(stream, own) && stream.announces_captures().is_some() => {}
        None if order.spares(stream) => {}
        None => return false,
    }
    if capture.is_none() || heap.has_older_blocks() {
        heap.stamp_ended(ended);
    }
    true
}

/// Leaves the memory of a heap for graphs to others, once neither a graph nor its pool keeps it.
pub fn let_go_if_ended(heap: &mut HeapGuard<'_>) {
    heap.drop_ended_captures();
    if !heap.captures().is_empty() || heap.has_visitors() || heap.is_kept_by_its_pool() {
        return;
    }
    heap.close(Order::Orphan);
    // A capture kept these frees from being fenced, and the stream may be gone by now.
    if heap.stream().announces_captures().is_none() {
        let drain = Hold::until_drained(&heap.stream().context);
        heap.timeline_mut().close(drain);
    }
}

/// Leaves out the heaps that a pool for graphs keeps, of which a server has hundreds. It also says
/// whether the others await a graph that may just have been destroyed, which those pools' have not.
pub fn worth_a_look(pools: &Pools, mut heaps: Vec<usize>) -> (Vec<usize>, bool) {
    let (mut awaited, mut kept) = (Vec::new(), HashSet::new());
    heaps.retain(|&index| {
        let mut heap = pools.heaps().lock(index);
        heap.drop_ended_captures();
        let own = heap.captures().iter().map(|capture| capture.id);
        if heap.is_kept_by_its_pool() {
            kept.extend(own)
        } else {
            awaited.extend(own)
        }
        let holds = heap.pending().iter().flat_map(|entry| &entry.holds);
        awaited.extend(holds.filter_map(Hold::graph));
        !heap.is_kept_by_its_pool() || !heap.pending().is_empty()
    });
    (heaps, awaited.iter().any(|id| !kept.contains(id)))
}
