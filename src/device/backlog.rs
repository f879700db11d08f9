//! Keeping memory that no request can use from piling up: frees that only a drain can release,
//! plain allocations of sizes that have gone, and what released pools leave behind.
//!
//! Callers hold no turn. What the driver refuses is offered again at the next trim.

use super::draining;
use super::fencing::{self, Poll};
use super::parts::Parts;
use super::returning::take_for_driver;
use crate::heap::{Idle, Looker, Order};
use crate::policy::tuning::{DRAIN_BACKLOG, HEAPS_IN_A_SURVEY};
use crate::policy::{Readiness, cache_bound};
use crate::pools::{HeapGuard, HeapId, Pool};

fn heaps_in(parts: &Parts, pool: &Pool, indices: Vec<usize>) -> Vec<HeapId> {
    let heaps = indices.into_iter().map(|index| parts.pools.heaps().open(index));
    heaps.filter(|heap| heap.pool().id() == pool.id()).map(|heap| heap.id()).collect()
}

/// Follows a free that no stream orders. The driver's own would have waited for the device.
pub fn drain_if_piled_up(parts: &Parts, pool: &Pool) {
    if parts.pools.heaps().figures_of(pool).awaiting_drain > DRAIN_BACKLOG {
        let heaps = heaps_in(parts, pool, parts.pools.heaps_of(pool.id()));
        draining::briefly(parts, &heaps);
        heaps.iter().for_each(|id| _ = fencing::poll_pending(parts, id.index, Poll::Quick));
    }
}

/// Frees idle plain allocations, shortest first, while the pool holds far more than it has ever
/// needed. That waits for the device.
pub fn free_outgrown_allocations(parts: &Parts, pool: &Pool) {
    if pool.strategy().has_pages() {
        return;
    }
    let excess = pool.budget().reserved().saturating_sub(cache_bound(pool.growth().peak_live()));
    if excess > 0 {
        // That brings the list of donors up to date.
        parts.pools.heaps().figures_of(pool);
        give_back_finished(parts, &heaps_in(parts, pool, pool.family().donors()), excess);
    }
}

fn is_left_over(heap: &HeapGuard<'_>) -> bool {
    heap.order() == Order::Orphan
        && heap.pool().is_released()
        && heap.pool().options().free_on_release
}

/// Gives back the pages that have come free in those of the heaps whose pools are released, since
/// no request will ever ask for them. It waits for nothing.
pub fn empty_released_pools(parts: &Parts, indices: &[usize]) {
    let heaps = indices.iter().map(|&index| parts.pools.heaps().open(index));
    let left = heaps.filter(|heap| is_left_over(heap) && heap.strategy().has_pages());
    give_back_finished(parts, &left.map(|heap| heap.id()).collect::<Vec<_>>(), u64::MAX);
}

/// Follows the release of `pool`. What earlier pools have left may take a wait for the device, which
/// is made here so that no allocation has to.
pub fn after_release(parts: &Parts, pool: &Pool) {
    let may_free =
        |heap: &HeapGuard<'_>| heap.strategy().has_pages() || !pool.strategy().has_pages();
    let left = parts.pools.heaps().each().filter(|heap| is_left_over(heap) && may_free(heap));
    let left: Vec<HeapId> = left.map(|heap| heap.id()).collect();
    let stuck = left.iter().filter_map(|&id| parts.pools.heaps().reopen(id)).flat_map(|heap| {
        let idle = Idle::find_all(&heap, Looker::Driver);
        let stuck = idle.filter(|idle| idle.readiness == Readiness::NeedsDrain);
        stuck.map(|idle| idle.span.len).reduce(|sum, len| sum + len)
    });
    let stuck: Vec<u64> = stuck.collect();
    if stuck.len() >= HEAPS_IN_A_SURVEY || stuck.iter().sum::<u64>() > DRAIN_BACKLOG {
        draining::briefly(parts, &left);
    }
    give_back_finished(parts, &left, u64::MAX);
}

/// Gives back about `bytes` of the heaps' finished memory, shortest first.
fn give_back_finished(parts: &Parts, heaps: &[HeapId], bytes: u64) {
    if heaps.is_empty() {
        return;
    }
    let mut ready: Vec<(HeapId, Idle)> = Vec::new();
    for &id in heaps {
        fencing::poll_pending(parts, id.index, Poll::Quick);
        fencing::fence_from_outside(parts, id);
        fencing::poll_timeline(parts, id.index);
        let Some(mut heap) = parts.pools.heaps().reopen(id) else { continue };
        let found: Vec<Idle> = Idle::find_all(&heap, Looker::Driver).collect();
        if found.is_empty() {
            heap.unlist_as_donor();
        }
        let found = found.into_iter().filter(|idle| idle.readiness == Readiness::Ready);
        ready.extend(found.map(|idle| (id, idle)));
    }
    ready.sort_by_key(|(_, idle)| idle.span.len);
    let turn = parts.turns.shared();
    let batch =
        parts.memory.begin_returns(take_for_driver(parts, &turn, &ready, bytes, |_, _, _| ()));
    drop(turn);
    let _ = parts.memory.finish_returns(batch);
    heaps.iter().for_each(|id| parts.pools.vacate(id.index));
}
