//! A trim changes what is mapped, not where blocks go: holes keep their addresses, and get pages
//! again when a block needs them. PyTorch trims before each capture, and compilers key their graphs on
//! addresses.

use crate::heap::BareSpan;
use crate::memory::Memory;
use crate::policy::tuning::BARE_FOR_ALLOCATIONS;
use crate::pools::{HeapGuard, HeapId, Pools};
use crate::units::{SizeClass, Span};

/// Gives heaps back the addresses of the pages that they have just lost, if nobody has taken those.
pub fn keep(pools: &Pools, memory: &Memory, lost: &[(HeapId, Span, SizeClass)]) {
    // An attempt in progress counts on finding no new bare spans.
    let _turn = pools.turn_alone();
    for &(id, span, class) in lost {
        let Some(site) = memory.claim_exactly(span) else { continue };
        let heap = pools.heaps().reopen(id).filter(|heap| may_keep(heap));
        if let Some(mut heap) = heap {
            let deadline = heap.counts().allocations() + BARE_FOR_ALLOCATIONS;
            heap.add_bare(BareSpan { span: site.into_span(), class, deadline });
        }
    }
}

pub fn may_keep(heap: &HeapGuard<'_>) -> bool {
    heap.strategy().has_pages()
        && heap.order().follows_a_stream()
        && heap.counts().live_bytes() > 0
        && heap.extents().off_device_bytes() == 0
}

/// It unlocks the heap.
pub fn give_up(memory: &Memory, mut heap: HeapGuard<'_>, is_due: impl Fn(&BareSpan) -> bool) {
    let spans = heap.take_bare_if(is_due);
    drop(heap);
    spans.into_iter().for_each(|span| drop(memory.site_at(span)));
}
