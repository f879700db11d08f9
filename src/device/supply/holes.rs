//! Serving a request from a hole that the cached path could not use.

use super::attempt::Attempt;
use crate::device::fencing::{self, Poll};
use crate::device::parts::Block;
use crate::driver::Place;
use crate::error::Result;
use crate::heap::Order;
use crate::policy::tuning::{GROWTH_BEFORE_WAITS, HOLES_PER_HOST, HOSTS_ASKED, POOL_PER_GUEST};
use crate::policy::{Effort, Readiness, Reuse, shared_pinned_size};
use crate::pools::Slot;
use crate::range::NodeId;
use crate::stats::Counter;
use crate::units::{MIN_ALIGNMENT, SizeClass};

/// A hole that the quick search missed, or a pending range behind a device-side wait.
pub fn in_own_heap(attempt: &mut Attempt<'_>) -> Result<Option<Block>> {
    let (need, strategy) = (attempt.need(), attempt.pool().strategy());
    if strategy.reuse() == Reuse::Never {
        return Ok(None);
    }
    if attempt.is_tight() {
        fencing::poll_pending(attempt.parts(), attempt.route().index(), Poll::Thorough);
    }
    let mut heap = attempt.heap();
    if let Some(placed) = heap.place(*attempt.spec()) {
        return Ok(Some(attempt.finish(heap, placed)));
    }
    let may_search = strategy.has_pages() || attempt.is_tight();
    if let Some(hole) = may_search.then(|| heap.search(need.class, need, |_| true)).flatten() {
        return Ok(Some(attempt.place(heap, hole)));
    }
    // The quick search spares long idle segments, but a new pinned one could be as long.
    if attempt.parts().memory.place() == Place::Pinned && strategy.reuse() == Reuse::Split {
        let longest = shared_pinned_size(attempt.pool().budget().reserved());
        let hole = heap.search(need.class, need, |_| true);
        if let Some(hole) = hole.filter(|&hole| heap.ranges()[hole].len <= longest) {
            return Ok(Some(attempt.place(heap, hole)));
        }
    }
    let pending = heap.pending().bytes(Readiness::Prompt);
    drop(heap);
    let may_wait = strategy.reuse() == Reuse::Split
        && attempt.tolerance() >= Readiness::Prompt
        && (attempt.is_tight() || pending >= GROWTH_BEFORE_WAITS);
    if may_wait { wait_for_pending(attempt) } else { Ok(None) }
}

/// Makes the stream wait for the oldest pending range that, once merged, is long enough.
fn wait_for_pending(attempt: &Attempt<'_>) -> Result<Option<Block>> {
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
    let block = match heap.ranges()[hole].len >= need.hole_len {
        true => Some(attempt.place(heap, hole)),
        false => {
            drop(heap);
            None
        }
    };
    attempt.record(Some(planned));
    Ok(block)
}

/// A hole of either class: in the stream's own heap, or a finished one in any heap of the pool.
pub fn in_any_heap(attempt: &Attempt<'_>) -> Option<Block> {
    let (parts, pool) = (attempt.parts(), attempt.pool());
    let is_frozen = attempt.heap().order() == Order::Graph;
    if attempt.effort() != Effort::Last || is_frozen || pool.strategy().reuse() == Reuse::Never {
        return None;
    }
    parts.pools.heaps_of(pool.id()).into_iter().find_map(|index| {
        let heap = parts.pools.heaps().open(index);
        if !may_host(attempt, &heap) {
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
    let (heaps, need, mut own) = (attempt.parts().pools.heaps(), attempt.need(), attempt.heap());
    let is_minor = own.extents().bytes() < attempt.family().held / POOL_PER_GUEST;
    let may_visit = is_minor
        && own.strategy().has_pages()
        && own.order() != Order::Graph
        && own.may_be_a_guest();
    drop(own);
    if !may_visit || attempt.may_grow_by(need.hole_len) {
        return None;
    }
    let (count, first) =
        (heaps.count(), (attempt.family().ever_allocated / MIN_ALIGNMENT) as usize);
    (first..first + count.min(HOSTS_ASKED)).map(|index| index % count).find_map(|index| {
        let find = |must_be_finished: bool| {
            let host = heaps.open(index);
            let is_suitable = |&hole: &NodeId| {
                let node = &host.ranges()[hole];
                (!must_be_finished || host.timeline().has_passed(node.stamp))
                    && host.extents().whole_part(node.span()).is_none()
            };
            let holes = host.ranges().holes(need.class, need.hole_len);
            let hole =
                holes.take(HOLES_PER_HOST).find(is_suitable).filter(|_| may_host(attempt, &host));
            hole.map(|hole| (host, hole))
        };
        let host = find(false)?.0.id();
        heaps.reopen(host)?.ask_for_fence();
        fencing::poll_timeline(attempt.parts(), index);
        find(true).map(|(host, hole)| attempt.place(host, hole))
    })
}

fn may_host(attempt: &Attempt<'_>, heap: &Slot) -> bool {
    heap.pool().id() == attempt.pool().id()
        && heap.order() != Order::Graph
        && !heap.may_have_holes_on_host()
        && heap.extents().bare().is_empty()
        && heap.can_serve(attempt.stream())
}
