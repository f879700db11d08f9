//! Keeping memory that no request can use from piling up: frees that only a drain can release,
//! plain allocations of sizes that have gone, and what released pools leave behind.
//!
//! Callers hold no turn. What the driver refuses is offered again at the next trim.

use super::draining;
use super::fencing::{self, Poll};
use super::returning::{Found, ready_in, take_for_driver};
use crate::heap::{Idle, Looker, Order};
use crate::memory::Memory;
use crate::policy::tuning::{DRAIN_BACKLOG, HEAPS_IN_A_SURVEY};
use crate::policy::{Readiness, cache_bound};
use crate::pools::{HeapGuard, HeapId, Pool, Pools};

fn heaps_in(pools: &Pools, pool: &Pool, indices: Vec<usize>) -> Vec<HeapId> {
    let heaps = indices.into_iter().map(|index| pools.heaps().open(index));
    heaps.filter(|heap| heap.pool().id() == pool.id()).map(|heap| heap.id()).collect()
}

/// Follows a free that no stream orders. The driver's own would have waited for the device.
pub fn drain_if_piled_up(pools: &Pools, memory: &Memory, pool: &Pool) {
    if pools.heaps().figures_of(pool).awaiting_drain > DRAIN_BACKLOG {
        let heaps = heaps_in(pools, pool, pools.heaps_of(pool.id()));
        draining::briefly(pools, memory, &heaps);
        heaps.iter().for_each(|id| _ = fencing::poll_pending(pools, id.index, Poll::Quick));
    }
}

/// Frees idle plain allocations, shortest first, while the pool holds far more than it has ever
/// needed. That waits for the device.
pub fn free_outgrown_allocations(pools: &Pools, memory: &Memory, pool: &Pool) {
    if !pool.strategy().is_slow_to_give_back() {
        return;
    }
    let excess = pool.budget().reserved().saturating_sub(cache_bound(pool.growth().peak_live()));
    if excess > 0 {
        // That brings the list of donors up to date.
        pools.heaps().figures_of(pool);
        give_back_finished(pools, memory, &heaps_in(pools, pool, pool.family().donors()), excess);
    }
}

fn is_left_over(heap: &HeapGuard<'_>) -> bool {
    heap.order() == Order::Orphan
        && heap.pool().is_released()
        && heap.pool().options().free_on_release
}

/// Gives back the pages that have come free in those of the heaps whose pools are released, since
/// no request will ever ask for them. It waits for nothing.
pub fn empty_released_pools(pools: &Pools, memory: &Memory, indices: &[usize]) {
    let heaps = indices.iter().map(|&index| pools.heaps().open(index));
    let left = heaps.filter(|heap| is_left_over(heap) && !heap.strategy().is_slow_to_give_back());
    give_back_finished(pools, memory, &left.map(|heap| heap.id()).collect::<Vec<_>>(), u64::MAX);
}

/// Follows the release of `pool`. What earlier pools have left may take a wait for the device, which
/// is made here so that no allocation has to.
pub fn after_release(pools: &Pools, memory: &Memory, pool: &Pool) {
    let may_free = |heap: &HeapGuard<'_>| {
        !heap.strategy().is_slow_to_give_back() || pool.strategy().is_slow_to_give_back()
    };
    let left = pools.heaps().each().filter(|heap| is_left_over(heap) && may_free(heap));
    let left: Vec<HeapId> = left.map(|heap| heap.id()).collect();
    let stuck = left.iter().filter_map(|&id| pools.heaps().reopen(id)).flat_map(|heap| {
        let idle = Idle::find_all(&heap, Looker::Driver);
        let stuck = idle.filter(|idle| idle.readiness == Readiness::NeedsDrain);
        stuck.map(|idle| idle.span.len).reduce(|sum, len| sum + len)
    });
    let stuck: Vec<u64> = stuck.collect();
    if stuck.len() >= HEAPS_IN_A_SURVEY || stuck.iter().sum::<u64>() > DRAIN_BACKLOG {
        draining::briefly(pools, memory, &left);
    }
    give_back_finished(pools, memory, &left, u64::MAX);
}

/// Gives back about `bytes` of the heaps' finished memory, shortest first.
fn give_back_finished(pools: &Pools, memory: &Memory, heaps: &[HeapId], mut bytes: u64) {
    if heaps.is_empty() {
        return;
    }
    let mut ready = Found::new();
    for &id in heaps {
        fencing::poll_pending(pools, id.index, Poll::Quick);
        fencing::fence_from_outside(pools, id);
        fencing::poll_timeline(pools, id.index);
        let Some(heap) = pools.heaps().reopen(id) else { continue };
        if Idle::find_all(&heap, Looker::Driver).next().is_none() {
            heap.unlist_as_donor();
        }
        ready.extend(ready_in(&heap));
    }
    ready.sort_by_key(|(_, idle)| idle.span.len);
    let turn = pools.turn();
    let returns =
        ready.iter().flat_map(|one| take_for_driver(pools, memory, &turn, one, &mut bytes));
    let returns = returns.collect();
    let _ = memory.give_back_after(turn, returns);
    heaps.iter().for_each(|id| pools.vacate(id.index));
}
