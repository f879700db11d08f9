//! Saving which blocks of a pool are live, and making exactly those live again.

use std::collections::HashSet;

use super::describe::{RangeInfo, RangeState, describe_block, ranges_of};
use super::draining;
use crate::error::{Error, Result};
use crate::memory::Memory;
use crate::order::Hold;
use crate::policy::BlockSpec;
use crate::pools::{HeapGuard, PoolId, Pools};
use crate::range::{NodeId, State};
use crate::units::{Address, MAX_REQUEST, MIN_ALIGNMENT, Span, StreamHandle};

/// A block's address and the size that was asked for.
pub type SavedBlock = (Address, u64);

pub fn save(pools: &Pools, id: PoolId) -> Result<Vec<SavedBlock>> {
    pools.with_all_heaps(&*pools.get(id)?, |_, heaps| {
        let ranges = heaps.iter().flat_map(|heap| ranges_of(heap));
        let live = ranges.filter(|range| range.state == RangeState::Live);
        Ok(live.map(|range| (range.span.start, range.requested)).collect())
    })
}

/// Returns the blocks that it freed, then those that it made.
pub fn restore(
    pools: &Pools,
    memory: &Memory,
    id: PoolId,
    saved: &[SavedBlock],
) -> Result<[Vec<RangeInfo>; 2]> {
    let pool = pools.get(id)?;
    if !pool.is_for_graphs() {
        return Err(Error::invalid_argument("only a pool shared by graphs can be restored"));
    }
    let has_other_users = |heap: &HeapGuard<'_>| {
        heap.stream().handle == StreamHandle::NONE
            || heap.pending().passing_holds().next().is_some()
            || heap.notes().values().any(|notes| !notes.uses.is_empty())
    };
    if pools.with_all_heaps(&pool, |_, heaps| heaps.iter().any(has_other_users)) {
        draining::everything(memory)?;
    }
    // A heap that is growing has a hole set aside, which a saved block may lie in.
    let turn = pools.turn_alone();
    let changes = pools.with_all_heaps(&pool, |_, heaps| -> Result<_> {
        let mut notes = heaps.iter().flat_map(|heap| heap.notes().values());
        if notes.any(|notes| notes.parked_as.is_some()) {
            return Err(Error::invalid_state("a pool with parked blocks cannot be restored"));
        }
        let targets = locate(heaps, saved)?;
        let kept: HashSet<&SavedBlock> = saved.iter().collect();
        let freed = heaps.iter_mut().flat_map(|heap| free_all_but(heap, &kept)).collect();
        let make = |(position, span, bytes): (usize, Span, u64)| {
            make_block(&mut heaps[position], span, bytes)
        };
        Ok([freed, targets.into_iter().filter_map(make).collect()])
    })?;
    drop(turn);
    let heaps = pools.heaps();
    pool.account()
        .into_iter()
        .chain([heaps.account()])
        .for_each(|account| account.settle(|index| heaps.lock(index)));
    Ok(changes)
}

fn free_all_but(heap: &mut HeapGuard<'_>, kept: &HashSet<&SavedBlock>) -> Vec<RangeInfo> {
    let (mut freed, mut holds) = (Vec::new(), Vec::new());
    for id in heap.ranges().walk().map(|(_, id)| id).collect::<Vec<NodeId>>() {
        let node = heap.ranges()[id];
        if node.state == State::Live && !kept.contains(&(node.start, node.label.requested)) {
            freed.push(describe_block(heap, id));
            holds.extend(heap.end_block(id).holds);
            heap.stamp_ended(id);
            heap.release_ended(id, Vec::new());
        }
    }
    for (serial, node) in
        heap.pending().iter().map(|entry| (entry.serial, entry.node)).collect::<Vec<_>>()
    {
        holds.extend(heap.release_pending(serial, node).into_iter().flat_map(|(_, holds)| holds));
    }
    // The pool may reuse what these graphs hold, but their pages must stay.
    for hold in holds {
        if let Hold::Graph(capture) = hold {
            heap.join_capture(capture);
        }
    }
    freed
}

/// `None` if the block is live already.
fn make_block(heap: &mut HeapGuard<'_>, span: Span, bytes: u64) -> Option<RangeInfo> {
    let ranges = heap.ranges();
    let holds_it =
        |&id: &NodeId| ranges[id].state == State::Free && span.end() <= ranges[id].span().end();
    let hole = ranges.find_around(span.start).filter(holds_it)?;
    let placed = heap.place_at(hole, span, &BlockSpec::of(bytes));
    Some(describe_block(heap, placed.node))
}

/// Each saved block's heap, span and requested size, once all are known to fit.
fn locate(heaps: &[HeapGuard<'_>], saved: &[SavedBlock]) -> Result<Vec<(usize, Span, u64)>> {
    let find = |&(start, bytes): &SavedBlock| {
        let found = heaps.iter().enumerate().find_map(|(position, heap)| {
            let run =
                heap.ranges().run_around(start).filter(|_| (1..=MAX_REQUEST).contains(&bytes))?;
            let len = heap.strategy().need(&BlockSpec::of(bytes), false).block_len;
            let fits =
                len <= run.end() - start && (start - run.start).is_multiple_of(MIN_ALIGNMENT);
            fits.then_some((position, Span { start, len }, bytes))
        });
        found.ok_or_else(|| {
            Error::invalid_argument(format!("the block at {start} is not in this pool"))
        })
    };
    let mut targets = saved.iter().map(find).collect::<Result<Vec<_>>>()?;
    targets.sort_by_key(|(_, span, _)| span.start);
    match targets.windows(2).find(|pair| pair[0].1.overlaps(pair[1].1)) {
        Some(pair) => {
            Err(Error::invalid_argument(format!("blocks overlap at {}", pair[1].1.start)))
        }
        None => Ok(targets),
    }
}
