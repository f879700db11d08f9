//! Giving idle memory back to the driver: trims, full caches, and making room.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use super::fencing::Poll;
use super::outstanding::{Drains, Outstanding, has_nothing_to_give};
use super::parts::Parts;
use super::returning::{limit_to, passed_leftovers, returned, take_for_driver};
use super::{backlog, bare, cache_cap, tidy};
use crate::error::Result;
use crate::heap::{Idle, Looker};
use crate::memory::{Budget, IdleHostPages};
use crate::order::Hold;
use crate::policy::Readiness;
use crate::policy::tuning::{
    GRAPH_NOTICE, NEW_FENCE_WAIT, PLAIN_FREE_WAIT, RELEASE_WAIT, TRIM_WAIT,
};
use crate::pools::{HeapId, Pool, PoolId, Slot};
use crate::units::Address;

/// How long to wait for frees that the device has not passed yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Patience {
    /// With zero, nothing is fenced or drained either.
    wait: Duration,
    drains: Drains,
}

impl Patience {
    pub const NONE: Patience = Patience::harmless(Duration::ZERO);
    /// Enough for an idle stream to pass a new fence.
    pub const FOR_FINISHED_WORK: Patience = Patience::harmless(NEW_FENCE_WAIT);
    /// For a thread that works behind the program's back.
    pub const IN_BACKGROUND: Patience = Patience::harmless(RELEASE_WAIT);
    pub const USUAL: Patience = Patience { wait: TRIM_WAIT, drains: Drains::Awaited };
    pub const OF_A_SHORTAGE: Patience = Patience::in_shortage(TRIM_WAIT);
    pub const ENDLESS: Patience = Patience { wait: TRIM_WAIT, drains: Drains::UntilDone };

    /// It holds up none of the program's work.
    const fn harmless(wait: Duration) -> Patience {
        Patience { wait, drains: Drains::None }
    }

    pub const fn in_shortage(wait: Duration) -> Patience {
        Patience { wait, drains: Drains::ForUnfenced }
    }
}

/// What a trim leaves reserved. Memory goes in whole extents, so it cannot be exact.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    AtMost(u64),
    AtLeast(u64),
}

#[derive(Clone, Copy, Debug)]
pub struct Trim {
    pub keep: Keep,
    pub patience: Patience,
    /// Otherwise a trim to nothing releases the idle ones.
    pub keeps_host_pages: bool,
}

impl Trim {
    pub fn to(keep_bytes: u64) -> Trim {
        Trim { keep: Keep::AtMost(keep_bytes), patience: Patience::USUAL, keeps_host_pages: false }
    }

    /// All of the device's own idle memory, for something that needs the room.
    pub const FOR_ROOM: Trim =
        Trim { keep: Keep::AtMost(0), patience: Patience::OF_A_SHORTAGE, keeps_host_pages: true };
}

/// What to give back.
#[derive(Clone, Copy)]
enum Goal<'a> {
    Device {
        keep: Keep,
    },
    Pool {
        pool: &'a Pool,
        keep: Keep,
    },
    /// All that is idle in one heap.
    Heap(usize),
    /// What one heap has cached beyond its strategy's rule; the block at `newest` last.
    Cache {
        heap: usize,
        newest: Address,
    },
}

/// Gives back idle memory of `pool`, or of the whole device.
pub fn trim(parts: &Parts, pool: Option<&Pool>, trim: Trim) -> Result<()> {
    let Trim { keep, patience, keeps_host_pages } = trim;
    let goal = pool.map_or(Goal::Device { keep }, |pool| Goal::Pool { pool, keep });
    let may_block = patience.drains != Drains::None;
    if goal.excess(parts) > 0 {
        let (heaps, may_have_lost_a_graph) = worth_a_look(parts, goal.heaps(parts));
        if may_block && may_have_lost_a_graph {
            parts.driver.pause(GRAPH_NOTICE);
        }
        // Only the program's own trims say anything about its job. Those of finished work come all the time.
        let is_deliberate = matches!(patience.drains, Drains::Awaited | Drains::UntilDone);
        let going_on = if is_deliberate { pools_going_on(parts, &heaps) } else { Vec::new() };
        let before = parts.memory.budget().reserved();
        reclaim_in(parts, goal, &heaps, patience, &going_on)?;
        if patience == Patience::FOR_FINISHED_WORK && parts.memory.budget().reserved() < before {
            pools_of(parts, &heaps).values().for_each(|pool| pool.growth().note_trim_at_a_wait());
        }
    }
    if may_block && goal.excess(parts) > 0 {
        // Another thread may have got to some of the memory first.
        drop(parts.turns.alone());
        parts.memory.wait_for_returns();
    }
    if keeps_host_pages || !matches!(keep, Keep::AtMost(0) | Keep::AtLeast(0)) {
        return Ok(());
    }
    let which = pool.map_or(IdleHostPages::All, |pool| IdleHostPages::OfPool(pool.budget()));
    parts.memory.release_idle_host_pages(which)
}

pub fn everything(parts: &Parts, patience: Patience) -> Result<()> {
    reclaim(parts, Goal::Device { keep: Keep::AtMost(0) }, patience)
}

fn whole_pool(parts: &Parts, pool: &Pool, patience: Patience) -> Result<()> {
    reclaim(parts, Goal::Pool { pool, keep: Keep::AtMost(0) }, patience)
}

/// Gives back the idle memory of all pools but `own`.
pub fn other_pools(parts: &Parts, own: &Pool) -> Result<()> {
    let others = parts.pools.all().into_iter().filter(|pool| pool.id() != own.id());
    let mut holding = others.filter(|pool| pool.budget().reserved() > 0);
    let wait = TRIM_WAIT.min(Duration::from_millis(own.options().oom_wait_ms));
    holding.try_for_each(|pool| whole_pool(parts, &pool, Patience::in_shortage(wait)))
}

/// Gives back what idle streams have finished with. The rest goes as later calls find it finished.
pub fn released_pool(parts: &Parts, pool: &Pool) -> Result<()> {
    pool.budget().retire();
    parts.memory.release_idle_host_pages(IdleHostPages::OfPool(pool.budget()))?;
    if !pool.options().free_on_release {
        return Ok(());
    }
    whole_pool(parts, pool, Patience::IN_BACKGROUND).map(|()| backlog::after_release(parts, pool))
}

/// The same for one heap: of a released pool, once it has lost its last block, or one that pins too much.
pub fn whole_heap(parts: &Parts, heap: usize) -> Result<()> {
    reclaim(parts, Goal::Heap(heap), Patience::IN_BACKGROUND)
}

/// Follows a free of the block at `newest` that has left the heap with a [`cache_cap::excess`].
pub fn cache(parts: &Parts, heap: usize, newest: Address) -> Result<()> {
    reclaim(parts, Goal::Cache { heap, newest }, Patience::in_shortage(PLAIN_FREE_WAIT))
}

/// Waits for the device, then gives back all memory and addresses, under live blocks too.
pub fn dismantle(parts: &Parts) -> Result<()> {
    parts.drain(&parts.pools.contexts())?;
    let turn = parts.turns.alone();
    let mut returns = Vec::new();
    for mut heap in parts.pools.heaps().each() {
        heap.abandon_work();
        returns.extend(passed_leftovers(parts, &turn, &mut heap));
        let extents = heap.remove_everything();
        returns.extend(extents.into_iter().map(|extent| returned(parts, &heap, extent)));
    }
    drop(turn);
    parts.memory.retry_refused()?;
    parts.memory.finish_returns(parts.memory.begin_returns(returns))?;
    parts.memory.close()
}

/// Leaves out the heaps that a pool for graphs pins, of which a server has hundreds. It also says
/// whether the others await a graph that may just have been destroyed, which those pools' have not.
fn worth_a_look(parts: &Parts, mut heaps: Vec<usize>) -> (Vec<usize>, bool) {
    let (mut awaited, mut pinning) = (HashSet::new(), Vec::new());
    heaps.retain(|&index| {
        let mut heap = parts.pools.heaps().lock(index);
        heap.drop_ended_captures();
        let is_pinned = heap.is_pinned_by_its_pool();
        let own = heap.captures().iter().map(|capture| capture.id);
        if is_pinned {
            pinning.extend(own)
        } else {
            awaited.extend(own)
        }
        awaited
            .extend(heap.pending().iter().flat_map(|entry| &entry.holds).filter_map(Hold::graph));
        !is_pinned || !heap.pending().is_empty()
    });
    if !awaited.is_empty() {
        pinning.iter().for_each(|id| _ = awaited.remove(id));
    }
    (heaps, !awaited.is_empty())
}

fn pools_of(parts: &Parts, heaps: &[usize]) -> BTreeMap<PoolId, Arc<Pool>> {
    let pools = heaps.iter().map(|&index| parts.pools.heaps().lock(index).pool().clone());
    pools.map(|pool| (pool.id(), pool)).collect()
}

fn pools_going_on(parts: &Parts, heaps: &[usize]) -> Vec<PoolId> {
    let mut pools = pools_of(parts, heaps);
    pools.retain(|_, pool| {
        let live = parts.pools.heaps().figures_of(pool).live;
        pool.growth().note_trim(live)
    });
    pools.into_keys().collect()
}

fn reclaim(parts: &Parts, goal: Goal<'_>, patience: Patience) -> Result<()> {
    reclaim_in(parts, goal, &goal.heaps(parts), patience, &[])
}

/// The heaps of the pools in `going_on` keep their addresses.
fn reclaim_in(
    parts: &Parts,
    goal: Goal<'_>,
    heaps: &[usize],
    patience: Patience,
    going_on: &[PoolId],
) -> Result<()> {
    let mut keepers = HashSet::new();
    for heap in heaps.iter().map(|&index| parts.pools.heaps().open(index)) {
        if going_on.contains(&heap.pool().id()) && bare::may_keep(&heap) {
            keepers.insert(heap.index());
        } else {
            bare::give_up(parts, heap, |_| true);
        }
    }
    // What the driver refuses again stays listed, and must not hold up the rest.
    let _ = parts.memory.retry_refused();
    release_ready(parts, goal, heaps, &keepers)?;
    if patience.wait.is_zero() || goal.excess(parts) == 0 {
        return Ok(());
    }
    Outstanding::fence(parts, heaps, patience.drains)?.wait(parts, patience.wait)?;
    release_ready(parts, goal, heaps, &keepers)
}

impl Goal<'_> {
    fn excess(self, parts: &Parts) -> u64 {
        let above = |budget: &Budget, keep| match keep {
            Keep::AtMost(0) | Keep::AtLeast(0) => {
                budget.in_book(|book| book.reserved() + book.host_bytes())
            }
            Keep::AtMost(bytes) | Keep::AtLeast(bytes) => budget.reserved().saturating_sub(bytes),
        };
        match self {
            Goal::Device { keep } => above(parts.memory.budget(), keep),
            Goal::Pool { pool, keep } => above(pool.budget(), keep),
            Goal::Heap(heap) => {
                let heap = parts.pools.heaps().lock(heap);
                heap.extents().bytes() + heap.leftovers().bytes()
            }
            Goal::Cache { heap, .. } => cache_cap::excess(&parts.pools.heaps().open(heap)),
        }
    }

    fn heaps(self, parts: &Parts) -> Vec<usize> {
        match self {
            Goal::Device { .. } => (0..parts.pools.heaps().count()).collect(),
            Goal::Pool { pool, .. } => parts.pools.heaps_of(pool.id()),
            Goal::Heap(heap) | Goal::Cache { heap, .. } => vec![heap],
        }
    }
}

fn release_ready(
    parts: &Parts,
    goal: Goal<'_>,
    heaps: &[usize],
    keepers: &HashSet<usize>,
) -> Result<()> {
    tidy::bury_dead_contexts(parts);
    // An old mapping that the driver refuses to remove is offered again, and holds up nothing.
    let _ = tidy::heaps(parts, heaps, Poll::Thorough);
    loop {
        let turn = parts.turns.shared();
        let mut found: Vec<(HeapId, Idle)> = Vec::new();
        let mut largest_cached = u64::MAX;
        for heap in heaps.iter().map(|&index| parts.pools.heaps().open(index)) {
            let ready = Idle::find_all(&heap, Looker::Driver)
                .filter(|idle| idle.readiness == Readiness::Ready);
            found.extend(ready.map(|idle| (heap.id(), idle)));
            largest_cached = heap.pool().options().bin_largest;
        }
        found.sort_by_key(|(_, idle)| std::cmp::Reverse(idle.span.len));
        if let Goal::Cache { newest, .. } = goal {
            found.sort_by_key(|(_, idle)| {
                (idle.span.len <= largest_cached, idle.span.contains(newest))
            });
        }
        if let Goal::Device { keep: Keep::AtLeast(_) } | Goal::Pool { keep: Keep::AtLeast(_), .. } =
            goal
        {
            limit_to(parts, &mut found, goal.excess(parts));
        }
        let mut lost = Vec::new();
        let returns =
            take_for_driver(parts, &turn, &found, goal.excess(parts), |id, span, class| {
                lost.extend(keepers.contains(&id.index).then_some((id, span, class)));
            });
        let may_find_more = !returns.is_empty() && found.iter().any(|(_, idle)| idle.is_partial);
        let batch = parts.memory.begin_returns(returns);
        drop(turn);
        parts.memory.finish_returns(batch)?;
        if !lost.is_empty() {
            bare::keep(parts, &lost);
        }
        if !may_find_more {
            break;
        }
    }
    heaps
        .iter()
        .copied()
        .filter(|&index| parts.pools.heaps().lock(index).is_spent())
        .for_each(|index| parts.pools.vacate(index));
    Ok(())
}

pub fn has_anything_to_give(parts: &Parts) -> bool {
    let is_worth_a_look = |heap: &Slot| !has_nothing_to_give(heap) || !heap.captures().is_empty();
    parts.pools.heaps().each().any(|heap| is_worth_a_look(&heap))
        || parts.memory.host_pages().has_idle()
}
