//! Mapping pages under a hole that a trim has left [bare](crate::device::bare).

use super::attempt::Attempt;
use crate::device::bare;
use crate::device::request::Block;
use crate::heap::BareSpan;
use crate::memory::Lineup;
use crate::policy::is_roomy;
use crate::range::Stamp;
use crate::units::{GRANULE, Span};

/// Puts the block where it would have gone without the trim. If it cannot, the later steps find no
/// bare span in their way.
pub fn in_place(attempt: &Attempt<'_>) -> Option<Block> {
    let (memory, heap) = (attempt.memory(), attempt.heap());
    if heap.extents().bare().is_empty() {
        return None;
    }
    let (allocations, has_shrunk) = (heap.counts().allocations(), heap.has_overdue_bare());
    bare::give_up(memory, heap, |bare| bare.deadline <= allocations);
    if has_shrunk {
        attempt.pool().growth().forget();
    }
    while !attempt.is_tight() {
        let mut heap = attempt.heap();
        if let Some(placed) = heap.place(*attempt.spec()) {
            return Some(attempt.finish(heap, placed));
        }
        drop(heap);
        if fill_next(attempt).is_none() {
            break;
        }
    }
    let is_in_the_way = |bare: &BareSpan| attempt.is_tight() || bare.class == attempt.need().class;
    bare::give_up(memory, attempt.heap(), is_in_the_way);
    None
}

fn fill_next(attempt: &Attempt<'_>) -> Option<()> {
    let (memory, need) = (attempt.memory(), attempt.need());
    let room = attempt.room_under_limits().min(attempt.free_bytes());
    let request = attempt.page_request(0, room);
    let mut heap = attempt.heap();
    let hole = heap.ranges().good_fit(need.class, need.hole_len)?;
    let bare = heap.bare_under(hole, need)?;
    let missing =
        (heap.ranges()[hole].start + need.hole_len - bare.start).next_multiple_of(GRANULE);
    let new_sizes = &request.sizes_to_refill(missing, bare.len);
    let front = Span { len: new_sizes.iter().sum(), ..bare };
    is_roomy(front.len, attempt.family().reserved, room).then(|| heap.take_bare(hole, front))?;
    drop(heap);
    let (site, pages) = (memory.site_at(front), Lineup { new_sizes, ..Lineup::default() });
    let extents = memory.map_pages(attempt.pool().budget(), Some(site), need.class, pages).ok()?;
    attempt.add_extents(&mut attempt.heap(), extents, Stamp::default());
    Some(())
}
