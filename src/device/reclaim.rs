//! Giving heaps' idle memory back to the driver, until a goal is met.

use std::cmp::Reverse;
use std::collections::HashSet;

use super::fencing::Poll;
use super::outstanding::Outstanding;
use super::returning::{Found, ready_in, take_for_driver};
use super::trim::Occasion;
use super::{bare, cache_cap, tidy};
use crate::error::Result;
use crate::memory::{Budget, Memory};
use crate::pools::{PoolId, Pools};
use crate::units::{Address, Span};

/// What a trim leaves reserved. Memory goes in whole extents, so it cannot be exact.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    AtMost(u64),
    AtLeast(u64),
}

impl Keep {
    pub const NOTHING: Keep = Keep::AtMost(0);

    pub fn bytes(self) -> u64 {
        let (Keep::AtMost(bytes) | Keep::AtLeast(bytes)) = self;
        bytes
    }
}

#[derive(Clone, Copy)]
pub enum Goal<'a> {
    /// For a device or a pool.
    Reserved(&'a Budget, Keep),
    /// All that is idle in one heap.
    Heap(usize),
    /// What one heap has cached beyond its strategy's rule; the block at `newest` last.
    Cache { heap: usize, newest: Address },
}

impl Goal<'_> {
    pub fn excess(self, pools: &Pools) -> u64 {
        match self {
            Goal::Reserved(budget, keep) if keep.bytes() == 0 => {
                budget.in_book(|book| book.reserved() + book.host_bytes())
            }
            Goal::Reserved(budget, keep) => budget.reserved().saturating_sub(keep.bytes()),
            Goal::Heap(heap) => {
                let heap = pools.heaps().lock(heap);
                heap.extents().bytes() + heap.leftovers().bytes()
            }
            Goal::Cache { heap, .. } => cache_cap::excess(&pools.heaps().open(heap)),
        }
    }

    /// Puts `found` in the order in which it should go, and leaves out what must not.
    fn choose_from(self, pools: &Pools, found: &mut Found) {
        found.sort_by_key(|(_, idle)| Reverse(idle.span.len));
        if let Goal::Cache { heap, newest } = self {
            let largest = pools.heaps().lock(heap).pool().options().bin_largest;
            found.sort_by_key(|(_, idle)| (idle.span.len <= largest, idle.span.contains(newest)));
        }
        if let Goal::Reserved(_, Keep::AtLeast(_)) = self {
            let mut bytes = self.excess(pools);
            found.retain_mut(|(id, idle)| {
                let len = idle.span.len.min(bytes);
                let top = Span { start: idle.span.end() - len, len };
                let part =
                    pools.heaps().reopen(*id).and_then(|heap| heap.extents().whole_part(top));
                part.inspect(|&part| (idle.span, bytes) = (part, bytes - part.len)).is_some()
            });
        }
    }
}

/// The heaps of the pools in `going_on` keep their addresses.
pub fn reclaim(
    pools: &Pools,
    memory: &Memory,
    goal: Goal<'_>,
    heaps: &[usize],
    occasion: Occasion,
    going_on: &[PoolId],
) -> Result<()> {
    let mut keepers = HashSet::new();
    for heap in heaps.iter().map(|&index| pools.heaps().open(index)) {
        if going_on.contains(&heap.pool().id()) && bare::may_keep(&heap) {
            keepers.insert(heap.index());
        } else {
            bare::give_up(memory, heap, |_| true);
        }
    }
    // What the driver refuses again stays listed, and must not hold up the rest.
    let _ = memory.retry_refused();
    let release_ready = || -> Result<()> {
        tidy::bury_dead_contexts(pools, memory);
        tidy::heaps(pools, memory, heaps, Poll::Thorough);
        while release_some(pools, memory, goal, heaps, &keepers)? {}
        let spent = heaps.iter().filter(|&&index| pools.heaps().lock(index).is_spent());
        spent.for_each(|&index| pools.vacate(index));
        Ok(())
    };
    release_ready()?;
    let (wait, drains) = occasion.patience();
    if wait.is_zero() || goal.excess(pools) == 0 {
        return Ok(());
    }
    Outstanding::fence(pools, memory, heaps, drains)?.wait(pools, memory, wait)?;
    release_ready()
}

/// Returns whether another look may find more.
fn release_some(
    pools: &Pools,
    memory: &Memory,
    goal: Goal<'_>,
    heaps: &[usize],
    keepers: &HashSet<usize>,
) -> Result<bool> {
    let turn = pools.turn();
    let mut found: Found =
        heaps.iter().flat_map(|&index| ready_in(&pools.heaps().open(index))).collect();
    goal.choose_from(pools, &mut found);
    let (mut bytes, mut returns, mut lost) = (goal.excess(pools), Vec::new(), Vec::new());
    for one @ (id, idle) in &found {
        let taken = take_for_driver(pools, memory, &turn, one, &mut bytes);
        if let Some((first, last)) = taken.first().zip(taken.last())
            && keepers.contains(&id.index)
        {
            lost.push((*id, Span::between(first.span.start, last.span.end()), idle.class));
        }
        returns.extend(taken);
    }
    let may_find_more = !returns.is_empty() && found.iter().any(|(_, idle)| idle.is_partial);
    memory.give_back_after(turn, returns)?;
    if !lost.is_empty() {
        bare::keep(pools, memory, &lost);
    }
    Ok(may_find_more)
}
