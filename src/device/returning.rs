//! Taking memory out of heaps, as returns for the driver.

use super::parts::{Parts, Turn};
use crate::heap::Idle;
use crate::memory::{Extent, Return};
use crate::pools::{HeapGuard, HeapId};
use crate::units::{SizeClass, Span};

/// The old mappings that the heap's stream had passed at the last poll.
pub fn passed_mappings(_turn: &Turn<'_>, heap: &mut HeapGuard<'_>) -> Vec<Return> {
    let (leftovers, timeline) = heap.leftovers_mut();
    let spans = leftovers.take_passed_mappings(timeline);
    let (pool, context) = (heap.pool().budget(), &heap.stream().context);
    let unmap = |span| Return {
        span,
        memory: None,
        is_mapped: true,
        pool: pool.clone(),
        context: context.clone(),
    };
    spans.into_iter().map(unmap).collect()
}

/// Those, and likewise the host pages of freed blocks.
pub fn passed_leftovers(parts: &Parts, turn: &Turn<'_>, heap: &mut HeapGuard<'_>) -> Vec<Return> {
    let mut returns = passed_mappings(turn, heap);
    let (leftovers, timeline) = heap.leftovers_mut();
    let extents = leftovers.take_passed_host_pages(timeline);
    returns.extend(extents.into_iter().map(|extent| returned(parts, heap, extent)));
    returns
}

/// `extent` has just left `heap`, for the driver.
pub fn returned(parts: &Parts, heap: &HeapGuard<'_>, extent: Extent) -> Return {
    parts.memory.directory().clear(extent.span, parts.owner(heap.index()));
    let (pool, context) = (heap.pool().budget().clone(), heap.stream().context.clone());
    let Extent { span, class, backing, .. } = extent;
    Return { span, memory: Some((backing, class)), is_mapped: true, pool, context }
}

/// Cuts `found` down to extents that come to `bytes` at most.
pub fn limit_to(parts: &Parts, found: &mut Vec<(HeapId, Idle)>, mut bytes: u64) {
    found.retain_mut(|(id, idle)| {
        let len = idle.span.len.min(bytes);
        let top = Span { start: idle.span.end() - len, len };
        let part = parts.pools.heaps().reopen(*id).and_then(|heap| heap.extents().whole_part(top));
        part.inspect(|&part| (idle.span, bytes) = (part, bytes - part.len)).is_some()
    });
}

/// Takes extents of `found`, which are ready, until they come to `bytes`. It tells `note` of each stretch.
pub fn take_for_driver(
    parts: &Parts,
    _turn: &Turn<'_>,
    found: &[(HeapId, Idle)],
    mut bytes: u64,
    mut note: impl FnMut(HeapId, Span, SizeClass),
) -> Vec<Return> {
    let mut returns = Vec::new();
    for (id, idle) in found {
        let Some(mut heap) = parts.pools.heaps().reopen(*id) else { continue };
        // Sleeping pages hold no device memory, so they all go, and count for nothing.
        let is_asleep = heap.extents().is_asleep_under(idle.span);
        if bytes == 0 && !is_asleep {
            continue;
        }
        let span = heap.extents().end_of(idle.span, if is_asleep { u64::MAX } else { bytes }, true);
        let Some(taken) = idle.take(&mut heap, span) else { continue };
        bytes = bytes.saturating_sub(if is_asleep { 0 } else { span.len });
        note(*id, span, taken.extents[0].class);
        returns.extend(taken.extents.into_iter().map(|extent| returned(parts, &heap, extent)));
    }
    returns
}
