//! Rechecking a heap against its own totals, for tests.

use super::state::Heap;
use crate::range::State;

/// Names the rule that is broken, if one is. No call on the heap is in progress.
pub fn validate(heap: &Heap) -> Result<(), &'static str> {
    let check = |holds: bool, rule| if holds { Ok(()) } else { Err(rule) };
    let (ranges, extents, pending) = (heap.ranges(), heap.extents(), heap.pending());
    ranges.validate()?;
    let (mut live, mut held, mut bytes) = (0, 0, 0);
    for (_, id) in ranges.walk() {
        let node = &ranges[id];
        let bare: u64 = extents.bare().starting_in(node.span()).map(|bare| bare.span.len).sum();
        check(bare == 0 || node.state == State::Free, "only holes are bare")?;
        bytes += node.len - bare;
        let under: u64 = extents.under(node.span()).map(|extent| extent.span.len).sum();
        check(under >= node.len - bare, "every range has memory under it")?;
        held += if node.state == State::Aside { node.len } else { 0 };
        if node.state == State::Live {
            live += node.len;
            check(node.marked == heap.notes().contains_key(&id), "marked blocks have notes")?;
        }
    }
    check(bytes == extents.bytes(), "runs and extents cover the same addresses")?;
    check(held == pending.total_bytes(), "held ranges are the pending ones")?;
    let active: u64 = pending.iter().filter(|entry| entry.is_active).map(|entry| entry.len).sum();
    let counted = (heap.counts().live_bytes(), heap.counts().active_bytes());
    check(counted == (live, live + active), "the counts are those of the blocks")
}
