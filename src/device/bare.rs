//! A trim changes what is mapped, not where blocks go: holes keep their addresses, and get pages
//! again when a block needs them. PyTorch trims before each capture, and compilers key their graphs on
//! addresses.

use super::parts::Parts;
use crate::heap::BareSpan;
use crate::policy::tuning::BARE_FOR_ALLOCATIONS;
use crate::pools::{HeapGuard, HeapId};
use crate::units::{SizeClass, Span};

/// Gives heaps back the addresses of the pages that they have just lost, if nobody has taken those.
pub fn keep(parts: &Parts, lost: &[(HeapId, Span, SizeClass)]) {
    // An attempt in progress counts on finding no new bare spans.
    let _turn = parts.turns.alone();
    for &(id, span, class) in lost {
        let Some(site) = parts.memory.claim_exactly(span) else { continue };
        let heap = parts.pools.heaps().reopen(id).filter(|heap| may_keep(heap));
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
        && heap.extents().overflow_bytes() + heap.extents().asleep_bytes() == 0
}

/// It unlocks the heap.
pub fn give_up(parts: &Parts, mut heap: HeapGuard<'_>, is_due: impl Fn(&BareSpan) -> bool) {
    let spans = heap.take_bare_if(is_due);
    drop(heap);
    spans.into_iter().for_each(|span| drop(parts.memory.site_at(span)));
}
