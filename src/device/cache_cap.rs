//! How much freed memory a heap may keep, by its strategy and the option `cache`.

use std::collections::BTreeSet;

use crate::policy::Reuse;
use crate::policy::tuning::{FEWEST_FREES_PER_AUDIT, MOST_BLOCKS_AUDITED};
use crate::pools::Slot;
use crate::range::State;
use crate::units::{GRANULE, MAX_REQUEST, SizeClass};

/// Those that queued work may still use included.
fn freed_bytes(heap: &Slot) -> u64 {
    heap.extents().bytes() - heap.counts().live_bytes()
}

/// How much more the heap has cached than it may.
pub fn excess(heap: &Slot) -> u64 {
    let options = heap.pool().options();
    let above_cap = freed_bytes(heap).saturating_sub(options.cache);
    match heap.strategy().reuse() {
        _ if heap.is_for_graphs() => 0,
        Reuse::Split if above_cap == 0 => 0,
        Reuse::Split => reclaimable(heap).saturating_sub(options.cache),
        Reuse::Never => freed_bytes(heap),
        Reuse::Whole => {
            let longer =
                |class| heap.ranges().holes(class, options.bin_largest.min(MAX_REQUEST) + 1);
            let too_large =
                SizeClass::BOTH.into_iter().flat_map(longer).map(|hole| heap.ranges()[hole].len);
            let finished = heap.extents().bytes() - heap.counts().active_bytes();
            finished.saturating_sub(options.bin_cache).max(too_large.sum()).max(above_cap)
        }
    }
}

/// The driver packs small allocations into granules, so a few cached ones can pin more than the cap.
pub fn is_audited(heap: &Slot) -> bool {
    heap.strategy().reuse() == Reuse::Whole && heap.pool().options().cache != u64::MAX
}

/// Follows a small free. It looks only after a number of those in proportion to the cost.
pub fn pins_too_much(heap: &Slot) -> bool {
    heap.pool().is_audit_due((heap.extents().count() / 4).max(FEWEST_FREES_PER_AUDIT))
        && in_granules(heap) > heap.pool().options().cache
}

/// About what the driver would get back from a trim of the heap.
pub fn reclaimable(heap: &Slot) -> u64 {
    match heap.strategy().reuse() {
        _ if freed_bytes(heap) == 0 || heap.is_for_graphs() => 0,
        Reuse::Split => in_whole_extents(heap),
        _ if heap.extents().count() > MOST_BLOCKS_AUDITED => freed_bytes(heap),
        _ => in_granules(heap),
    }
}

/// The extents that no live block and no anchor holds.
fn in_whole_extents(heap: &Slot) -> u64 {
    let (ranges, extents) = (heap.ranges(), heap.extents());
    let holes = SizeClass::BOTH
        .into_iter()
        .flat_map(|class| ranges.holes(class, heap.strategy().shortest_extent()));
    let freed = holes.chain(heap.pending().iter().map(|entry| entry.node));
    let mapped = freed.flat_map(|node| extents.bare().split(ranges[node].span()));
    let whole = mapped.filter_map(|span| extents.whole_part(span));
    whole.filter(|&span| extents.can_give(span)).map(|span| span.len).sum()
}

/// The cached allocations, with the small ones as the granules that no live one shares.
fn in_granules(heap: &Slot) -> u64 {
    let (mut live, mut cached, mut large_bytes) = (BTreeSet::new(), BTreeSet::new(), 0);
    for node in heap.ranges().walk().map(|(_, id)| &heap.ranges()[id]) {
        match (node.state == State::Live, node.len < GRANULE) {
            (true, true) => _ = live.insert(node.start.0 / GRANULE),
            (false, true) => _ = cached.insert(node.start.0 / GRANULE),
            (false, false) => large_bytes += node.len,
            (true, false) => {}
        }
    }
    large_bytes + cached.difference(&live).count() as u64 * GRANULE
}
