//! Serving a request from a hole that the cached path could not use.

use super::attempt::Attempt;
use crate::device::fencing::{self, Poll};
use crate::device::request::Block;
use crate::error::Result;
use crate::policy::tuning::{HEAPS_IN_A_CALL, HOLES_PER_SIBLING, POOL_PER_GUEST};
use crate::policy::{Effort, Readiness, Reuse};
use crate::pools::Slot;
use crate::range::NodeId;
use crate::stats::Counter;
use crate::units::{MIN_ALIGNMENT, SizeClass};

/// A hole that the quick search has missed, if it is no longer than `longest`.
pub fn in_own_heap(attempt: &Attempt<'_>, longest: u64) -> Option<Block> {
    if attempt.is_tight() {
        fencing::poll_pending(attempt.pools(), attempt.route().index(), Poll::Thorough);
    }
    let (need, mut heap) = (attempt.need(), attempt.heap());
    if let Some(placed) = heap.place(*attempt.spec()) {
        return Some(attempt.finish(heap, placed));
    }
    let hole = (longest > 0).then(|| heap.search(need.class, need, |_| true))??;
    (heap.ranges()[hole].len <= longest).then(|| attempt.place(heap, hole))
}

/// Makes the stream wait, if it may, for the oldest pending range that is long enough once merged.
pub fn behind_a_wait(attempt: &Attempt<'_>) -> Result<Option<Block>> {
    if attempt.tolerance() < Readiness::Prompt {
        return Ok(None);
    }
    let (heap, need) = (attempt.heap(), attempt.need());
    let Some(entry) = heap.pending().iter().find(|entry| {
        entry.readiness() == Readiness::Prompt
            && heap.ranges()[entry.node].class == need.class
            && heap.ranges().merged_len(entry.node) >= need.hole_len
            && !heap.extents().has_overflow_under(heap.ranges()[entry.node].span())
    }) else {
        return Ok(None);
    };
    let (serial, node, fences) =
        (entry.serial, entry.node, entry.fences().cloned().collect::<Vec<_>>());
    drop(heap);
    fences.iter().try_for_each(|fence| fence.make_stream_wait(attempt.stream().handle))?;
    attempt.count(Counter::StreamWaits);
    let mut heap = attempt.heap();
    let Some((hole, _)) = heap.release_pending(serial, node) else { return Ok(None) };
    let planned = heap.plan_prompt_fence();
    // Another thread on this stream may have used a neighbouring hole meanwhile.
    let fits = heap.ranges()[hole].len >= need.hole_len;
    let block = Some(heap).filter(|_| fits).map(|heap| attempt.place(heap, hole));
    attempt.record(Some(planned));
    Ok(block)
}

/// A hole of either class: in the stream's own heap, or a finished one in any heap of the pool.
pub fn in_any_heap(attempt: &Attempt<'_>) -> Option<Block> {
    let (pools, pool) = (attempt.pools(), attempt.pool());
    let is_frozen = attempt.heap().is_for_graphs();
    if attempt.effort() != Effort::Last || is_frozen || pool.strategy().reuse() == Reuse::Never {
        return None;
    }
    pools.heaps_of(pool.id()).into_iter().find_map(|index| {
        let heap = pools.heaps().open(index);
        if !can_take_guest(attempt, &heap) {
            return None;
        }
        let is_in_order = index == attempt.route().index() && attempt.route().is_in_order();
        let is_usable = |stamp| is_in_order || heap.timeline().has_passed(stamp);
        let search = |class| heap.search(class, attempt.need(), is_usable);
        let hole = SizeClass::BOTH.into_iter().find_map(search)?;
        Some(attempt.place(heap, hole))
    })
}

/// A finished hole in a partly used page of a sibling, for a heap that is a small part of its pool.
/// Such holes cannot move, and with many streams they are most of what is idle.
pub fn as_guest(attempt: &Attempt<'_>) -> Option<Block> {
    let (heaps, need, mut own) = (attempt.pools().heaps(), attempt.need(), attempt.heap());
    let is_minor = own.extents().bytes() < attempt.family().reserved / POOL_PER_GUEST;
    let may_visit = is_minor && !own.is_for_graphs() && own.may_be_a_guest();
    drop(own);
    if !may_visit || attempt.may_grow_by(need.hole_len) {
        return None;
    }
    let (count, first) =
        (heaps.count(), (attempt.family().ever_allocated / MIN_ALIGNMENT) as usize);
    (first..first + count.min(HEAPS_IN_A_CALL)).map(|index| index % count).find_map(|index| {
        let find = |must_be_finished: bool| {
            let sibling = heaps.open(index);
            let is_suitable = |&hole: &NodeId| {
                let node = &sibling.ranges()[hole];
                (!must_be_finished || sibling.timeline().has_passed(node.stamp))
                    && sibling.extents().whole_part(node.span()).is_none()
            };
            let holes = sibling.ranges().holes(need.class, need.hole_len);
            let hole = holes
                .take(HOLES_PER_SIBLING)
                .find(is_suitable)
                .filter(|_| can_take_guest(attempt, &sibling));
            hole.map(|hole| (sibling, hole))
        };
        let sibling = find(false)?.0.id();
        heaps.reopen(sibling)?.ask_for_fence();
        fencing::poll_timeline(attempt.pools(), index);
        find(true).map(|(sibling, hole)| attempt.place(sibling, hole))
    })
}

fn can_take_guest(attempt: &Attempt<'_>, heap: &Slot) -> bool {
    heap.pool().id() == attempt.pool().id()
        && !heap.is_for_graphs()
        && !heap.has_holes_off_device()
        && heap.extents().bare().is_empty()
        && heap.can_serve(attempt.stream())
}
