//! Keeping memory that no request can use from piling up: frees that only a drain can release,
//! plain allocations of sizes that have gone, and what released pools leave behind.
//!
//! All of these may block the host, so their callers hold no turn.

use std::sync::Arc;

use super::fencing::{self, Poll};
use super::parts::Parts;
use super::returning::take_for_driver;
use crate::error::Result;
use crate::heap::{Idle, Looker, Order};
use crate::memory::Batch;
use crate::order::{Context, Hold, add_contexts};
use crate::policy::tuning::{DRAIN_BACKLOG, HEAPS_IN_A_SURVEY};
use crate::policy::{Readiness, cache_bound};
use crate::pools::{HeapId, Pool};

fn heaps_in(parts: &Parts, pool: &Pool, indices: Vec<usize>) -> Vec<HeapId> {
    let heaps = indices.into_iter().map(|index| parts.pools.heaps().open(index));
    heaps.filter(|heap| heap.pool().id() == pool.id()).map(|heap| heap.id()).collect()
}

pub fn drain_if_piled_up(parts: &Parts, pool: &Pool) -> Result<()> {
    let total = parts.pools.heaps().figures_of(pool);
    let peak_live = pool.growth().peak_live().max(total.live);
    let mut stuck = Stuck::default();
    if total.awaiting_drain > DRAIN_BACKLOG {
        stuck = Stuck {
            heaps: heaps_in(parts, pool, parts.pools.heaps_of(pool.id())),
            bytes: total.awaiting_drain,
        };
        stuck.heaps.retain(|id| {
            parts.pools.heaps().lock(id.index).pending().bytes(Readiness::NeedsDrain) > 0
        });
    } else if total.held > cache_bound(peak_live) + DRAIN_BACKLOG {
        heaps_in(parts, pool, pool.family().donors())
            .into_iter()
            .for_each(|id| drop(stuck.examine(parts, id)));
    }
    if stuck.bytes > DRAIN_BACKLOG {
        parts.drain(&cover_with_drain(parts, &stuck.heaps))?;
        stuck.heaps.iter().for_each(|id| _ = fencing::poll_pending(parts, id.index, Poll::Quick));
    }
    Ok(())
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
/// will ever ask for it. If much of it can be proved finished only by a drain, it drains.
pub fn empty_released_pools(parts: &Parts, indices: &[usize]) -> Result<()> {
    let left = indices.iter().map(|&index| parts.pools.heaps().open(index));
    let left: Vec<HeapId> = left
        .filter(|heap| heap.order() == Order::Orphan && heap.pool().is_released())
        .map(|heap| heap.id())
        .collect();
    if left.is_empty() {
        return Ok(());
    }
    let (batch, stuck) = take_ready(parts, &left, u64::MAX);
    parts.memory.finish_returns(batch)?;
    if stuck.bytes > DRAIN_BACKLOG || stuck.heaps.len() >= HEAPS_IN_A_SURVEY {
        parts.drain(&cover_with_drain(parts, &stuck.heaps))?;
        parts.memory.finish_returns(take_ready(parts, &stuck.heaps, u64::MAX).0)?;
    }
    Ok(())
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

/// Leaves the unfenced frees of `heaps` to the next drain. Returns the contexts to drain.
pub fn cover_with_drain(parts: &Parts, heaps: &[HeapId]) -> Vec<Arc<Context>> {
    let mut contexts = Vec::new();
    for mut heap in heaps.iter().filter_map(|&id| parts.pools.heaps().reopen(id)) {
        if heap.order() != Order::Graph {
            let drain = Hold::until_drained(&heap.stream().context);
            heap.timeline_mut().close(drain);
        }
        let holds = heap.pending().passing_holds().chain(heap.timeline().closing_hold());
        add_contexts(
            &mut contexts,
            holds.filter(|hold| !hold.is_known_done()).filter_map(Hold::context_to_drain),
        );
    }
    contexts
}
