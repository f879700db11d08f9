//! Giving idle memory back to the driver: trims, full caches, and making room.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_utils::Backoff;

use super::fencing::{self, Poll};
use super::parts::Parts;
use super::returning::{passed_leftovers, returned, take_for_driver};
use super::{cache_cap, draining, tidy};
use crate::error::Result;
use crate::heap::{Idle, Looker, Order};
use crate::memory::{Budget, IdleHostPages};
use crate::order::Hold;
use crate::policy::Readiness;
use crate::policy::tuning::{
    GRAPH_NOTICE, NEW_FENCE_WAIT, PLAIN_FREE_WAIT, POLL_PAUSE, RELEASE_WAIT, TRIM_WAIT,
};
use crate::pools::{HeapId, Pool, Slot};
use crate::range::Stamp;
use crate::stats::Counter;
use crate::units::{Address, StreamHandle};

/// How long to wait for frees that the device has not passed yet.
#[derive(Clone, Copy)]
pub struct Patience {
    /// With zero, nothing is fenced or drained either.
    pub wait: Duration,
    /// Fence attached streams even where that could race with the start of a capture.
    pub accepts_race: bool,
    /// A drain has no bound.
    pub may_drain: bool,
}

impl Patience {
    pub const NONE: Patience = Patience::of(Duration::ZERO);
    const OF_A_RELEASE: Patience = Patience { may_drain: false, ..Patience::of(RELEASE_WAIT) };

    const fn of(wait: Duration) -> Patience {
        Patience { wait, accepts_race: false, may_drain: true }
    }
}

/// What to give back.
#[derive(Clone, Copy)]
enum Goal<'a> {
    Device {
        keep: u64,
    },
    Pool {
        pool: &'a Pool,
        keep: u64,
    },
    /// All that is idle in one heap.
    Heap(usize),
    /// What one heap has cached beyond its strategy's rule; the block at `newest` last.
    Cache {
        heap: usize,
        newest: Address,
    },
}

/// Gives back idle memory until at most `keep` bytes are reserved, by `pool` or by the device. With
/// zero, idle host pages go too.
pub fn trim(parts: &Parts, pool: Option<Arc<Pool>>, keep: u64) -> Result<()> {
    device_memory(parts, pool.clone(), keep)?;
    let which =
        pool.as_deref().map_or(IdleHostPages::All, |pool| IdleHostPages::OfPool(pool.budget()));
    if keep == 0 { parts.memory.release_idle_host_pages(which) } else { Ok(()) }
}

/// Like [`trim`], but idle host pages stay.
pub fn device_memory(parts: &Parts, pool: Option<Arc<Pool>>, keep: u64) -> Result<()> {
    let goal = pool.as_deref().map_or(Goal::Device { keep }, |pool| Goal::Pool { pool, keep });
    if goal.excess(parts) == 0 {
        return Ok(());
    }
    let awaits_graph =
        |heap: &Slot| !heap.captures().is_empty() || heap.pending().bytes(Readiness::Parked) > 0;
    if goal.heaps(parts).into_iter().any(|index| awaits_graph(&parts.pools.heaps().lock(index))) {
        parts.driver.pause(GRAPH_NOTICE);
    }
    for pool in pool.clone().map_or_else(|| parts.pools.all(), |pool| vec![pool]) {
        pool.growth().note_trim();
    }
    reclaim(parts, goal, Patience::of(TRIM_WAIT))
}

pub fn everything(parts: &Parts, patience: Patience) -> Result<()> {
    reclaim(parts, Goal::Device { keep: 0 }, patience)
}

/// Gives back the idle memory of all pools but `own`.
pub fn other_pools(parts: &Parts, own: &Pool) -> Result<()> {
    let others = parts.pools.all().into_iter().filter(|pool| pool.id() != own.id());
    let mut holding = others.filter(|pool| pool.budget().reserved() > 0);
    let patience = Patience::of(TRIM_WAIT.min(Duration::from_millis(own.options().oom_wait_ms)));
    holding.try_for_each(|pool| reclaim(parts, Goal::Pool { pool: &pool, keep: 0 }, patience))
}

/// Like [`device_memory`] for the whole device, but it never waits for the device to drain, which
/// would hold up the program's own launches.
pub fn gently(parts: &Parts, keep: u64) -> Result<()> {
    reclaim(parts, Goal::Device { keep }, Patience::OF_A_RELEASE)
}

/// Gives back what the device has finished with, until `pool` has at most `keep` bytes.
pub fn finished(parts: &Parts, pool: &Pool, keep: u64) -> Result<()> {
    let goal = Goal::Pool { pool, keep };
    if goal.excess(parts) == 0 {
        return Ok(());
    }
    reclaim(parts, goal, Patience { may_drain: false, ..Patience::of(NEW_FENCE_WAIT) })
}

/// Gives back what idle streams have finished with. The rest goes as later calls find it finished.
pub fn released_pool(parts: &Parts, pool: &Pool) -> Result<()> {
    pool.budget().retire();
    parts.memory.release_idle_host_pages(IdleHostPages::OfPool(pool.budget()))?;
    if !pool.options().free_on_release {
        return Ok(());
    }
    reclaim(parts, Goal::Pool { pool, keep: 0 }, Patience::OF_A_RELEASE)
}

/// The same for one heap: of a released pool, once it has lost its last block, or one that pins too much.
pub fn whole_heap(parts: &Parts, heap: usize) -> Result<()> {
    reclaim(parts, Goal::Heap(heap), Patience::OF_A_RELEASE)
}

/// Follows a free of the block at `newest` that has left the heap with a [`cache_cap::excess`].
pub fn cache(parts: &Parts, heap: usize, newest: Address) -> Result<()> {
    reclaim(parts, Goal::Cache { heap, newest }, Patience::of(PLAIN_FREE_WAIT))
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

fn reclaim(parts: &Parts, goal: Goal<'_>, patience: Patience) -> Result<()> {
    // What the driver refuses again stays listed, and must not hold up the rest.
    let _ = parts.memory.retry_refused();
    release_ready(parts, goal)?;
    if patience.wait.is_zero() || goal.excess(parts) == 0 {
        return Ok(());
    }
    let outstanding = Outstanding::fence(parts, goal, patience)?;
    outstanding.wait(parts, patience.wait);
    release_ready(parts, goal)
}

impl Goal<'_> {
    fn excess(self, parts: &Parts) -> u64 {
        let above = |budget: &Budget, keep| match keep {
            0 => budget.in_book(|book| book.reserved() + book.host_bytes()),
            _ => budget.reserved().saturating_sub(keep),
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

fn release_ready(parts: &Parts, goal: Goal<'_>) -> Result<()> {
    tidy::bury_dead_contexts(parts);
    let heaps = goal.heaps(parts);
    // An old mapping that the driver refuses to remove is offered again, and holds up nothing.
    let _ = tidy::heaps(parts, &heaps, Poll::Thorough);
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
        let returns = take_for_driver(parts, &turn, &found, goal.excess(parts));
        let may_find_more = !returns.is_empty() && found.iter().any(|(_, idle)| idle.is_partial);
        let batch = parts.memory.begin_returns(returns);
        drop(turn);
        parts.memory.finish_returns(batch)?;
        if !may_find_more {
            break;
        }
    }
    heaps
        .into_iter()
        .filter(|&index| parts.pools.heaps().lock(index).is_spent())
        .for_each(|index| parts.pools.vacate(index));
    Ok(())
}

/// The frees that a trim waits for: those that came before it.
#[derive(Default)]
struct Outstanding {
    stamps: Vec<(HeapId, Stamp)>,
    holds: Vec<Hold>,
    /// Plain streams' heaps, to drain for once their fences have passed. A drain holds up every
    /// launch in the context, so it is not begun behind work that is known to be unfinished.
    to_drain: Vec<HeapId>,
}

impl Outstanding {
    /// Sees to it that every free so far will be found complete, given time.
    fn fence(parts: &Parts, goal: Goal<'_>, patience: Patience) -> Result<Outstanding> {
        let (mut outstanding, mut heaps) = (Outstanding::default(), Vec::new());
        for index in goal.heaps(parts) {
            let heap = parts.pools.heaps().open(index);
            if !patience.accepts_race && has_nothing_to_give(&heap) {
                continue;
            }
            let (id, latest) = (heap.id(), heap.timeline().latest());
            heaps.push(id);
            outstanding.holds.extend(heap.pending().passing_holds().cloned());
            if heap.order() != Order::Graph && !heap.timeline().is_settled() {
                // No capture can be on the legacy stream, and a drain may block for long.
                let is_legacy = heap.stream().handle == StreamHandle::LEGACY;
                drop(heap);
                fencing::fence_from_outside(parts, id, patience.accepts_race || is_legacy);
                outstanding.stamps.push((id, latest));
            }
        }
        if patience.may_drain {
            // A free that has come since is not ours to drain for.
            let is_later = |id: &HeapId| {
                let heap = parts.pools.heaps().lock(id.index);
                let own = outstanding.stamps.binary_search_by_key(&id.index, |(id, _)| id.index);
                let is_fenced = own.map_or(true, |at| {
                    heap.timeline().readiness(outstanding.stamps[at].1) <= Readiness::Late
                });
                is_fenced && heap.pending().bytes(Readiness::NeedsDrain) == 0
            };
            heaps.retain(|id| !is_later(id));
            let is_plain = |id: &mut HeapId| {
                let heap = parts.pools.heaps().lock(id.index);
                heap.stream().announces_captures().is_none()
                    && heap.pending().bytes(Readiness::NeedsDrain) == 0
            };
            outstanding.to_drain = heaps.extract_if(.., is_plain).collect();
            draining::begin(parts, &heaps)?;
        }
        Ok(outstanding)
    }

    fn drain_behind_passed_fences(&mut self, parts: &Parts) {
        let has_no_fence =
            |id: &mut HeapId| parts.pools.heaps().lock(id.index).timeline().last_fence().is_none();
        let mut due: Vec<HeapId> = self.to_drain.extract_if(.., has_no_fence).collect();
        due.retain(|id| self.stamps.binary_search_by_key(&id.index, |(id, _)| id.index).is_ok());
        // If it fails, what it would have released stays pending.
        let _ = draining::begin(parts, &due);
    }

    /// Polls rather than blocks in the driver, so that it can give up after `wait`.
    fn wait(mut self, parts: &Parts, wait: Duration) {
        let (start, backoff, mut has_waited) = (Instant::now(), Backoff::new(), false);
        loop {
            self.holds.retain(|hold| !hold.query());
            self.stamps.retain(|&(id, stamp)| {
                fencing::poll_timeline(parts, id.index);
                parts
                    .pools
                    .heaps()
                    .reopen(id)
                    .is_some_and(|heap| !heap.timeline().has_passed(stamp))
            });
            self.drain_behind_passed_fences(parts);
            // However slow the first look was, giving up counts as a wait: callers tell it by that.
            let gives_up = has_waited && start.elapsed() > wait;
            if (self.holds.is_empty() && self.stamps.is_empty()) || gives_up {
                return parts
                    .memory
                    .budget()
                    .in_book(|book| book.count(Counter::HostWaits, has_waited.into()));
            }
            has_waited = true;
            if backoff.is_completed() { parts.driver.pause(POLL_PAUSE) } else { backoff.snooze() }
        }
    }
}

pub fn has_anything_to_give(parts: &Parts) -> bool {
    let is_worth_a_look = |heap: &Slot| !has_nothing_to_give(heap) || !heap.captures().is_empty();
    parts.pools.heaps().each().any(|heap| is_worth_a_look(&heap))
        || parts.memory.host_pages().has_idle()
}

/// Whether waiting for the heap's stream could bring the driver nothing.
fn has_nothing_to_give(heap: &Slot) -> bool {
    heap.pending().is_empty()
        && heap.leftovers().is_empty()
        && Idle::find_all(heap, Looker::Driver).next().is_none()
}
