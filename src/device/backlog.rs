//! Keeping memory that no request can use from piling up: frees that only a drain can release,
//! plain allocations of sizes that have gone, and what released pools leave behind.
//!
//! All of these may block the host, so their callers hold no turn.

use super::draining;
use super::fencing::{self, Poll};
use super::parts::Parts;
use super::returning::take_for_driver;
use crate::error::Result;
use crate::heap::{Idle, Looker, Order};
use crate::memory::Batch;
use crate::policy::tuning::{DRAIN_BACKLOG, HEAPS_IN_A_SURVEY};
use crate::policy::{Readiness, cache_bound};
use crate::pools::{HeapId, Pool};

fn heaps_in(parts: &Parts, pool: &Pool, indices: Vec<usize>) -> Vec<HeapId> {
    let heaps = indices.into_iter().map(|index| parts.pools.heaps().open(index));
    heaps.filter(|heap| heap.pool().id() == pool.id()).map(|heap| heap.id()).collect()
}

/// The heaps of the pool to [`drain`] for, if they have much that nothing else can release.
pub fn piled_up(parts: &Parts, pool: &Pool) -> Vec<HeapId> {
    let total = parts.pools.heaps().figures_of(pool);
    if total.awaiting_drain > DRAIN_BACKLOG {
        let mut heaps = heaps_in(parts, pool, parts.pools.heaps_of(pool.id()));
        heaps.retain(|id| {
            parts.pools.heaps().lock(id.index).pending().bytes(Readiness::NeedsDrain) > 0
        });
        return heaps;
    }
    let mut stuck = Stuck::default();
    if total.held > cache_bound(pool.growth().peak_live().max(total.live)) + DRAIN_BACKLOG {
        for id in heaps_in(parts, pool, pool.family().donors()) {
            stuck.examine(parts, id);
        }
    }
    if stuck.bytes > DRAIN_BACKLOG { stuck.heaps } else { Vec::new() }
}

/// Drains for heaps that have piled up, and empties those of released pools.
pub fn drain(parts: &Parts, piled_up: &[HeapId], released: &[HeapId]) -> Result<()> {
    draining::briefly(parts, &[piled_up, released].concat())?;
    piled_up.iter().for_each(|id| _ = fencing::poll_pending(parts, id.index, Poll::Quick));
    parts.memory.finish_returns(take_ready(parts, released, u64::MAX).0)
}

/// Frees idle plain allocations, shortest first, while the pool holds far more than it has ever
/// needed. What the driver refuses is offered again at the next trim.
pub fn free_outgrown_allocations(parts: &Parts, pool: &Pool) {
    if pool.strategy().has_pages() {
        return;
    }
    let total = parts.pools.heaps().figures_of(pool);
    let excess = total.held.saturating_sub(cache_bound(pool.growth().peak_live().max(total.live)));
    if excess > 0 {
        let donors = heaps_in(parts, pool, pool.family().donors());
        let _ = parts.memory.finish_returns(take_ready(parts, &donors, excess).0);
    }
}

/// Gives back what has come free in those of the heaps whose pools are released, since no request
/// will ever ask for it. Returns the heaps to [`drain`] for, if much is left that needs it.
pub fn empty_released_pools(parts: &Parts, indices: &[usize]) -> Result<Vec<HeapId>> {
    let left = indices.iter().map(|&index| parts.pools.heaps().open(index));
    let left: Vec<HeapId> = left
        .filter(|heap| heap.order() == Order::Orphan && heap.pool().is_released())
        .filter(|heap| heap.pool().options().free_on_release)
        .map(|heap| heap.id())
        .collect();
    if left.is_empty() {
        return Ok(left);
    }
    let (batch, stuck) = take_ready(parts, &left, u64::MAX);
    parts.memory.finish_returns(batch)?;
    let is_much = stuck.bytes > DRAIN_BACKLOG || stuck.heaps.len() >= HEAPS_IN_A_SURVEY;
    Ok(if is_much { stuck.heaps } else { Vec::new() })
}

/// Idle memory that only a drain can release.
#[derive(Default)]
struct Stuck {
    heaps: Vec<HeapId>,
    bytes: u64,
}

impl Stuck {
    /// Fences and polls the heap, notes what stays stuck there, and returns all its idle memory.
    fn examine(&mut self, parts: &Parts, id: HeapId) -> Vec<Idle> {
        fencing::fence_from_outside(parts, id, false);
        fencing::poll_timeline(parts, id.index);
        let Some(mut heap) = parts.pools.heaps().reopen(id) else { return Vec::new() };
        let found: Vec<Idle> = Idle::find_all(&heap, Looker::Driver).collect();
        if found.is_empty() {
            heap.unlist_as_donor();
        }
        let is_stuck =
            |idle: &&Idle| matches!(idle.readiness, Readiness::Unfenced | Readiness::NeedsDrain);
        let bytes: u64 = found.iter().filter(is_stuck).map(|idle| idle.span.len).sum();
        self.bytes += bytes;
        self.heaps.extend((bytes > 0).then_some(id));
        found
    }
}

/// Begins to give back about `bytes` of the heaps' finished memory, shortest first.
fn take_ready(parts: &Parts, heaps: &[HeapId], bytes: u64) -> (Batch, Stuck) {
    let (mut ready, mut stuck) = (Vec::new(), Stuck::default());
    for &id in heaps {
        fencing::poll_pending(parts, id.index, Poll::Quick);
        let found = stuck.examine(parts, id).into_iter();
        ready
            .extend(found.filter(|idle| idle.readiness == Readiness::Ready).map(|idle| (id, idle)));
    }
    ready.sort_by_key(|(_, idle): &(HeapId, Idle)| idle.span.len);
    let turn = parts.turns.shared();
    (parts.memory.begin_returns(take_for_driver(parts, &turn, &ready, bytes)), stuck)
}
