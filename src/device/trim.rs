//! Trims: what each occasion gives back, and how long it may wait. [`super::reclaim`] does the work.

use std::collections::BTreeMap;
use std::time::Duration;

use super::outstanding::{Drains, has_nothing_to_give};
use super::reclaim::{Goal, Keep, reclaim};
use super::{backlog, graphs};
use crate::error::Result;
use crate::memory::{IdleHostPages, Memory};
use crate::policy::tuning::{GRAPH_NOTICE, NEW_FENCE_WAIT, RELEASE_WAIT, TRIM_WAIT};
use crate::pools::{Pool, Pools, Slot};
use crate::units::Address;

/// Why memory is given back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    /// The program has asked, which says something about its job.
    Asked,
    /// It has also asked to wait for as long as that takes.
    AskedToWait,
    /// The program has just waited for its work, as it may do all the time.
    WorkFinished,
    /// It must hold up none of the program's work.
    Background,
    /// Something needs the room, and can wait this long.
    Shortage(Duration),
}

impl Occasion {
    /// How long to wait for frees that the device has not passed yet, and which to drain for.
    pub(super) fn patience(self) -> (Duration, Drains) {
        match self {
            Occasion::Asked => (TRIM_WAIT, Drains::Awaited),
            Occasion::AskedToWait => (TRIM_WAIT, Drains::UntilDone),
            Occasion::WorkFinished => (NEW_FENCE_WAIT, Drains::None),
            Occasion::Background => (RELEASE_WAIT, Drains::None),
            Occasion::Shortage(wait) => (wait, Drains::ForUnfenced),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Trim {
    pub keep: Keep,
    pub occasion: Occasion,
    /// Otherwise a trim to nothing releases the idle ones.
    pub keeps_host_pages: bool,
}

impl Trim {
    pub fn to(keep_bytes: u64) -> Trim {
        Trim { keep: Keep::AtMost(keep_bytes), occasion: Occasion::Asked, keeps_host_pages: false }
    }

    /// All of the device's own idle memory, for something that needs the room.
    pub const FOR_ROOM: Trim = Trim {
        keep: Keep::NOTHING,
        occasion: Occasion::Shortage(TRIM_WAIT),
        keeps_host_pages: true,
    };
}

/// Gives back idle memory of `pool`, or of the whole device.
pub fn trim(pools: &Pools, memory: &Memory, pool: Option<&Pool>, trim: Trim) -> Result<()> {
    let Trim { keep, occasion, keeps_host_pages } = trim;
    let goal = Goal::Reserved(pool.map_or(memory.budget(), |pool| pool.budget()), keep);
    let may_block = occasion.patience().1 != Drains::None;
    if goal.excess(pools) > 0 {
        let (heaps, may_have_lost_a_graph) = graphs::worth_a_look(pools, pools.heaps_in(pool));
        if may_block && may_have_lost_a_graph {
            memory.driver().pause(GRAPH_NOTICE);
        }
        let trimmed = heaps.iter().map(|&index| pools.heaps().lock(index).pool().clone());
        let trimmed: BTreeMap<_, _> = trimmed.map(|pool| (pool.id(), pool)).collect();
        let goes_on = |pool: &Pool| {
            let live = pools.heaps().figures_of(pool).live;
            pool.growth().note_trim(live)
        };
        let is_asked = matches!(occasion, Occasion::Asked | Occasion::AskedToWait);
        let going_on = trimmed.values().filter(|pool| is_asked && goes_on(pool));
        let going_on: Vec<_> = going_on.map(|pool| pool.id()).collect();
        let before = memory.budget().reserved();
        reclaim(pools, memory, goal, &heaps, occasion, &going_on)?;
        if occasion == Occasion::WorkFinished && memory.budget().reserved() < before {
            trimmed.values().for_each(|pool| pool.growth().note_trim_at_a_wait());
        }
    }
    if may_block && goal.excess(pools) > 0 {
        // Another thread may have got to some of the memory first.
        drop(pools.turn_alone());
        memory.wait_for_returns();
    }
    if keeps_host_pages || keep.bytes() > 0 {
        return Ok(());
    }
    let which = pool.map_or(IdleHostPages::All, |pool| IdleHostPages::OfPool(pool.budget()));
    memory.release_idle_host_pages(which)
}

/// For a request that has found no room: all idle memory of `pool`, or of the whole device.
pub fn in_shortage(
    pools: &Pools,
    memory: &Memory,
    pool: Option<&Pool>,
    wait: Duration,
) -> Result<()> {
    let goal = Goal::Reserved(pool.map_or(memory.budget(), |pool| pool.budget()), Keep::NOTHING);
    reclaim(pools, memory, goal, &pools.heaps_in(pool), Occasion::Shortage(wait), &[])
}

/// Gives back what idle streams have finished with. The rest goes as later calls find it finished.
pub fn released_pool(pools: &Pools, memory: &Memory, pool: &Pool) -> Result<()> {
    pool.budget().retire();
    memory.release_idle_host_pages(IdleHostPages::OfPool(pool.budget()))?;
    if pool.options().free_on_release {
        let (goal, heaps) =
            (Goal::Reserved(pool.budget(), Keep::NOTHING), pools.heaps_of(pool.id()));
        reclaim(pools, memory, goal, &heaps, Occasion::Background, &[])?;
        backlog::after_release(pools, memory, pool);
    }
    Ok(())
}

/// The same for one heap: of a released pool, once it has lost its last block, or one that pins too much.
pub fn whole_heap(pools: &Pools, memory: &Memory, heap: usize) -> Result<()> {
    reclaim(pools, memory, Goal::Heap(heap), &[heap], Occasion::Background, &[])
}

/// Follows a free of the block at `newest` that has left the heap with too much in its cache. The
/// driver's own free would wait too.
pub fn cache(pools: &Pools, memory: &Memory, heap: usize, newest: Address) -> Result<()> {
    reclaim(pools, memory, Goal::Cache { heap, newest }, &[heap], Trim::FOR_ROOM.occasion, &[])
}

pub fn has_anything_to_give(pools: &Pools, memory: &Memory) -> bool {
    let is_worth_a_look = |heap: &Slot| !has_nothing_to_give(heap) || !heap.captures().is_empty();
    pools.heaps().each().any(|heap| is_worth_a_look(&heap)) || memory.host_pages().has_idle()
}
