//! Putting device pages back under a pool's blocks, whether they sleep or have overflowed.

use std::collections::BTreeSet;

use super::parts::Parts;
use super::sleep::Swapper;
use super::trim;
use crate::driver::Transfer;
use crate::error::{Error, ErrorKind, Result};
use crate::heap::Order;
use crate::memory::{Backing, Extent, Parked};
use crate::pools::{HeapGuard, HeapId, PoolId};
use crate::units::{Address, Size, Span};

pub fn wake(parts: &Parts, id: PoolId) -> Result<()> {
    wake_pool(parts, id)?;
    parts.pools.followers_of(id).into_iter().try_for_each(|follower| {
        match wake_pool(parts, follower) {
            // It has just been released.
            Err(error) if error.kind() == ErrorKind::InvalidArgument => Ok(()),
            outcome => outcome,
        }
    })
}

fn wake_pool(parts: &Parts, id: PoolId) -> Result<()> {
    let has_host_pages = |heap: &HeapGuard<'_>| {
        heap.extents().iter().any(|extent| extent.backing.on_host().is_some())
    };
    // Kernels may be using those.
    if parts.pools.with_all_heaps(id, |_, heaps| Ok(heaps.iter().any(has_host_pages)))? {
        parts.drain(&parts.all_contexts())?;
    }
    match wake_extents(parts, id) {
        Err(error) if error.is_out_of_memory() => {
            trim::device_memory(parts, None, 0)?;
            parts.memory.wait_for_returns();
            wake_extents(parts, id)
        }
        outcome => outcome,
    }
}

fn wake_extents(parts: &Parts, id: PoolId) -> Result<()> {
    let (pool, context) = (parts.pools.get(id)?, parts.context()?);
    let _entry = context.enter()?;
    let _contents = pool.lock_contents();
    let [asleep, overflowed] = parts.pools.with_all_heaps(id, |_, heaps| {
        Ok([asleep_in, overflowed_in].map(|find| {
            let of_heap =
                |heap| find(heap).into_iter().map(move |span| (HeapGuard::id(heap), span));
            heaps.iter().flat_map(of_heap).collect::<Vec<_>>()
        }))
    })?;
    let swapper = Swapper { parts, pool: &pool, context: &context };
    swap_all(&swapper, &asleep, "the pool needs", "more to wake, and can be woken again")?;
    parts.pools.with_all_heaps(id, |is_asleep, _| {
        *is_asleep = false;
        Ok(())
    })?;
    swap_all(&swapper, &overflowed, "the pool is awake, but", "of its blocks stays on the host")
}

fn asleep_in(heap: &HeapGuard<'_>) -> Vec<Span> {
    heap.extents().iter().filter(|extent| extent.is_asleep()).map(|extent| extent.span).collect()
}

/// The pages under live blocks and graphs. Those under pending frees are about to leave.
fn overflowed_in(heap: &HeapGuard<'_>) -> Vec<Span> {
    let used: Vec<Span> = match heap.order() {
        _ if heap.extents().overflow_bytes() == 0 => Vec::new(),
        Order::Graph => vec![Span::EVERYTHING],
        _ => heap.ranges().blocks().map(|block| block.span()).collect(),
    };
    let pages = used.into_iter().flat_map(|span| heap.extents().under(span));
    let pages =
        pages.filter(|page| page.is_overflow()).map(|page| (page.span.start, page.span.len));
    let pages: BTreeSet<(Address, u64)> = pages.collect();
    pages.into_iter().map(|(start, len)| Span { start, len }).collect()
}

/// The error gives what is left to swap, between `before` and `after`.
fn swap_all(
    swapper: &Swapper<'_>,
    extents: &[(HeapId, Span)],
    before: &str,
    after: &str,
) -> Result<()> {
    let mut left: u64 = extents.iter().map(|(_, span)| span.len).sum();
    for &(heap, span) in extents {
        swap(swapper, heap, span).map_err(|cause| {
            Error::new(cause.kind(), format!("{before} {} {after}: {cause}", Size(left)))
        })?;
        left -= span.len;
    }
    Ok(())
}

/// Swaps the extent at `span`, unless a trim has taken it already.
fn swap(swapper: &Swapper<'_>, id: HeapId, span: Span) -> Result<()> {
    let (heaps, _turn) = (swapper.parts.pools.heaps(), swapper.parts.turns.shared());
    let Some(heap) = heaps.reopen(id) else { return Ok(()) };
    let found = heap.extents().within(span).find(|extent| !extent.backing.is_on_device());
    let Some(mut old) = found.filter(|extent| extent.span == span).cloned() else { return Ok(()) };
    heap.while_anchored(span, || match refill(swapper, &mut old) {
        Ok(extents) => {
            heaps.open(id.index).replace_extents(span, extents);
            old.backing.on_host().into_iter().for_each(|pages| swapper.keep_idle(pages));
            Ok(())
        }
        Err(error) => {
            // Which of its host pages are mapped may have changed.
            heaps.open(id.index).replace_extents(span, [old]);
            Err(error)
        }
    })
}

/// Device pages at the addresses of `old`, with its contents.
fn refill(swapper: &Swapper<'_>, old: &mut Extent) -> Result<Vec<Extent>> {
    let (Swapper { parts, pool, .. }, span) = (swapper, old.span);
    let sizes = match &old.backing {
        Backing::Asleep(_, sizes) => sizes.clone(),
        _ => vec![span.len],
    };
    let extents = parts.memory.map_pages_over(pool.budget(), old, &sizes)?;
    let back = |Transfer { from, to, len }| Transfer { from: to, to: from, len };
    let filled = match (&old.backing, old.backing.on_host()) {
        (_, Some(pages)) => {
            let transfers: Vec<_> = pages.transfers_from(span.start).map(back).collect();
            parts.driver.copy_all(&transfers, &mut || ())
        }
        (Backing::Asleep(Parked::Copied(bytes), _), _) => parts.driver.write(span.start, bytes),
        _ => Ok(()),
    };
    let Err(error) = filled else { return Ok(extents) };
    // The first failure is the one to report.
    let _ = parts.memory.unmap_in_place(pool.budget(), &extents);
    let _ = swapper.release(extents);
    old.backing
        .on_host_mut()
        .into_iter()
        .for_each(|pages| parts.memory.map_host_pages(span, pages));
    Err(error)
}
