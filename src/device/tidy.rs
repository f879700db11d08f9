//! What slow paths catch up on: dead contexts and graphs, finished frees, old mappings, and
//! heaps that are no longer needed.

use super::fencing::{self, Poll};
use super::returning::{passed_leftovers, take_everything};
use super::{draining, graphs};
use crate::error::Result;
use crate::heap::Order;
use crate::memory::{Memory, Return};
use crate::policy::tuning::HEAPS_IN_A_CALL;
use crate::pools::{Pools, Turn};
use crate::units::Span;

/// Tidies the few heaps that have waited longest for it, and returns them. The caller holds no turn.
pub fn some_heaps(pools: &Pools, memory: &Memory) -> Vec<usize> {
    bury_dead_contexts(pools, memory);
    let untidy = pools.heaps().take_untidy(HEAPS_IN_A_CALL);
    heaps(pools, memory, &untidy, Poll::Quick);
    untidy
}

/// The caller holds no turn. What the driver refuses is offered again at the next trim.
pub fn heaps(pools: &Pools, memory: &Memory, indices: &[usize], poll: Poll) {
    if !indices.is_empty() {
        let turn = pools.turn();
        let returns = indices.iter().flat_map(|&index| one_heap(pools, memory, &turn, index, poll));
        let returns = returns.collect();
        let _ = memory.give_back_after(turn, returns);
    }
}

fn one_heap(
    pools: &Pools,
    memory: &Memory,
    turn: &Turn<'_>,
    index: usize,
    poll: Poll,
) -> Vec<Return> {
    fencing::poll_pending(pools, index, poll);
    if poll == Poll::Thorough || !pools.heaps().lock(index).leftovers().is_empty() {
        fencing::poll_timeline(pools, index);
    }
    let mut heap = pools.heaps().open(index);
    let is_served = heap.order().follows_a_stream() || heap.order() == Order::Completed;
    if heap.is_for_graphs() {
        graphs::let_go_if_ended(&mut heap);
    } else if is_served && heap.pool().is_released() {
        heap.close(Order::Orphan);
    }
    if heap.order() == Order::Orphan {
        heap.shed_overflow(Span::EVERYTHING);
    }
    let returns = passed_leftovers(memory, turn, &mut heap);
    let is_spent = heap.is_spent();
    drop(heap);
    if is_spent {
        pools.vacate(index);
    }
    returns
}

/// A context that has died took with it all queued work, graphs and plain allocations.
pub fn bury_dead_contexts(pools: &Pools, memory: &Memory) {
    let mut dead = pools.contexts();
    dead.retain(|context| !context.is_alive());
    if dead.is_empty() {
        return;
    }
    pools.forget_contexts(&dead);
    let turn = pools.turn();
    let mut returns = Vec::new();
    for mut heap in pools.heaps().each() {
        if heap.order() != Order::Vacant && heap.stream().context.is_known_dead() {
            heap.abandon_work();
            heap.close(Order::Orphan);
            if heap.strategy().belongs_to_a_context() {
                returns.extend(take_everything(memory, &mut heap));
            }
        }
    }
    // Only the books change, so nothing can be refused.
    let _ = memory.give_back_after(turn, returns);
}

/// Waits for the device, then gives back all memory and addresses, under live blocks too.
pub fn dismantle(pools: &Pools, memory: &Memory) -> Result<()> {
    draining::contexts(memory, &pools.contexts())?;
    let turn = pools.turn_alone();
    let mut returns = Vec::new();
    for mut heap in pools.heaps().each() {
        heap.abandon_work();
        returns.extend(passed_leftovers(memory, &turn, &mut heap));
        returns.extend(take_everything(memory, &mut heap));
    }
    drop(turn);
    memory.retry_refused()?;
    memory.give_back(returns)?;
    memory.close()
}
