//! Supplying a request under the strategies that have plain allocations, which cannot move or join.

use super::attempt::Attempt;
use super::{holes, takeover};
use crate::device::request::Block;
use crate::driver::Place;
use crate::error::Result;
use crate::heap::Idle;
use crate::policy::{Readiness, Reuse, pinned_segment_size, segment_size, shared_pinned_size};
use crate::pools::HeapId;
use crate::range::Stamp;

pub fn in_order_of_cost(attempt: &mut Attempt<'_>) -> Result<Block> {
    let (need, pool, memory) = (attempt.need(), attempt.pool(), attempt.memory());
    let reuse = pool.strategy().reuse();
    let is_pinned_segment = reuse == Reuse::Split && memory.place() == Place::Pinned;
    if reuse != Reuse::Never {
        // The quick search spares long idle segments, but a new pinned one could be as long.
        let longest = match is_pinned_segment {
            _ if attempt.is_tight() => u64::MAX,
            true => shared_pinned_size(pool.budget().reserved()),
            false => 0,
        };
        if let Some(block) = holes::in_own_heap(attempt, longest) {
            return Ok(block);
        }
        if reuse == Reuse::Split
            && let Some(block) = holes::behind_a_wait(attempt)?
        {
            return Ok(block);
        }
        if let Some(block) = takeover::idle_extents(attempt, best_allocation)? {
            return Ok(block);
        }
    }
    let (len, is_tight) = (need.hole_len, attempt.is_tight());
    let len = match reuse {
        _ if is_pinned_segment => {
            pinned_segment_size(len, pool.budget().reserved(), attempt.family().live, is_tight)
        }
        Reuse::Split => segment_size(len, is_tight),
        Reuse::Whole | Reuse::Never => len,
    };
    let extent = memory.allocate_plain(pool.budget(), need.class, len);
    let extent = extent.inspect_err(|_| attempt.note_lack(len))?;
    let mut heap = attempt.heap();
    let hole = attempt.add_extents(&mut heap, vec![extent], Stamp::default());
    Ok(attempt.place(heap, hole))
}

/// The shortest that will do among the least trouble, since it cannot be split between heaps.
fn best_allocation<'a>(attempt: &Attempt<'_>, found: &'a [(HeapId, Idle)]) -> &'a [(HeapId, Idle)] {
    let len = attempt.need().hole_len;
    let fits = |(heap, idle): &&(HeapId, Idle)| match attempt.pool().strategy().reuse() {
        Reuse::Split => idle.span.len >= len && heap.index != attempt.route().index(),
        Reuse::Whole | Reuse::Never => idle.span.len == len,
    };
    let trouble =
        |(_, idle): &&(HeapId, Idle)| (idle.readiness.max(Readiness::InOrder), idle.span.len);
    found.iter().filter(fits).min_by_key(trouble).map_or(&[], std::slice::from_ref)
}
