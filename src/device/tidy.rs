//! What slow paths catch up on: dead contexts and graphs, finished frees, old mappings, and
//! heaps that are no longer needed.

use super::fencing::{self, Poll};
use super::parts::{Parts, Turn};
use super::returning::{passed_leftovers, returned};
use crate::error::Result;
use crate::heap::Order;
use crate::memory::Return;
use crate::order::Hold;
use crate::policy::tuning::HEAPS_TIDIED;
use crate::units::Span;

/// Tidies the few heaps that have waited longest for it, and returns them. The caller holds no turn.
pub fn some_heaps(parts: &Parts) -> Vec<usize> {
    bury_dead_contexts(parts);
    let untidy = parts.pools.heaps().take_untidy(HEAPS_TIDIED);
    // What the driver refuses is offered again at the next trim.
    let _ = heaps(parts, &untidy, Poll::Quick);
    untidy
}

/// The caller holds no turn.
pub fn heaps(parts: &Parts, indices: &[usize], poll: Poll) -> Result<()> {
    if indices.is_empty() {
        return Ok(());
    }
    let turn = parts.turns.shared();
    let returns = indices.iter().flat_map(|&index| one_heap(parts, &turn, index, poll));
    let batch = parts.memory.begin_returns(returns.collect());
    drop(turn);
    parts.memory.finish_returns(batch)
}

fn one_heap(parts: &Parts, turn: &Turn<'_>, index: usize, poll: Poll) -> Vec<Return> {
    fencing::poll_pending(parts, index, poll);
    if poll == Poll::Thorough || !parts.pools.heaps().lock(index).leftovers().is_empty() {
        fencing::poll_timeline(parts, index);
    }
    let mut heap = parts.pools.heaps().open(index);
    heap.drop_ended_captures();
    let (pool, order) = (heap.pool(), heap.order());
    let has_lost_stream = match order {
        Order::Graph if !heap.captures().is_empty() || heap.has_visitors() => false,
        Order::Graph => !heap.is_pinned_by_its_pool(),
        Order::Orphan | Order::Vacant => false,
        Order::Attached { .. } | Order::Plain | Order::Completed => pool.is_released(),
    };
    if has_lost_stream {
        heap.close(Order::Orphan);
    }
    // A capture kept these frees from being fenced, and the stream may be gone by now.
    if has_lost_stream && order == Order::Graph && heap.stream().announces_captures().is_none() {
        let drain = Hold::until_drained(&heap.stream().context);
        heap.timeline_mut().close(drain);
    }
    if heap.order() == Order::Orphan {
        heap.shed_overflow(Span::EVERYTHING);
    }
    let returns = passed_leftovers(parts, turn, &mut heap);
    let is_spent = heap.is_spent();
    drop(heap);
    if is_spent {
        parts.pools.vacate(index);
    }
    returns
}

/// A context that has died took with it all queued work, graphs and plain allocations.
pub fn bury_dead_contexts(parts: &Parts) {
    let mut dead = parts.pools.contexts();
    dead.retain(|context| !context.is_alive());
    if dead.is_empty() {
        return;
    }
    parts.pools.forget_contexts(&dead);
    let turn = parts.turns.shared();
    let mut returns = Vec::new();
    for mut heap in parts.pools.heaps().each() {
        if heap.order() != Order::Vacant && heap.stream().context.is_known_dead() {
            heap.abandon_work();
            heap.close(Order::Orphan);
            if !heap.strategy().has_pages() {
                let extents = heap.remove_everything();
                returns.extend(extents.into_iter().map(|extent| returned(parts, &heap, extent)));
            }
        }
    }
    let batch = parts.memory.begin_returns(returns);
    drop(turn);
    // Only the books change, so nothing can be refused.
    let _ = parts.memory.finish_returns(batch);
}
