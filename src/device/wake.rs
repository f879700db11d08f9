//! Putting device pages back under a pool's blocks, whether they sleep or have overflowed.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::draining;
use super::sleep::Swapper;
use super::trim::{self, Trim};
use crate::driver::Transfer;
use crate::error::{Error, ErrorKind, Result};
use crate::heap::Order;
use crate::memory::{Backing, Extent, Memory, Saved};
use crate::pools::{HeapGuard, HeapId, Pool, PoolId, Pools};
use crate::units::{Address, GRANULE, Size, Span};

/// What one pass over a pool swaps.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pass {
    /// Sleeping pages, but for those whose blocks have all been freed meanwhile.
    UsedAsleep,
    /// All sleeping pages, after which the pool is awake.
    AllAsleep,
    Overflowed,
}

pub fn wake(pools: &Pools, memory: &Memory, id: PoolId) -> Result<()> {
    let leader = pools.get(id)?;
    wake_pools(pools, memory, &[vec![leader], pools.followers_of(id)].concat())
}

/// What sleeps comes first, since a pool serves no request until all of that is back.
pub fn wake_pools(pools: &Pools, memory: &Memory, woken: &[Arc<Pool>]) -> Result<()> {
    let is_on_host = |extent: &Extent| extent.backing.on_host().is_some();
    // Kernels may be using host pages.
    if woken.iter().any(|pool| has_extent(pools, pool, is_on_host)) {
        draining::everything(memory)?;
    }
    for pool in woken {
        swap_making_room(pools, memory, pool, Pass::UsedAsleep)?;
        if has_extent(pools, pool, Extent::is_asleep) {
            trim::trim(pools, memory, Some(pool), Trim::FOR_ROOM)?;
        }
        swap_making_room(pools, memory, pool, Pass::AllAsleep)?;
    }
    woken.iter().try_for_each(|pool| swap_making_room(pools, memory, pool, Pass::Overflowed))
}

fn has_extent(pools: &Pools, pool: &Pool, is_wanted: impl Fn(&Extent) -> bool) -> bool {
    pools.with_all_heaps(pool, |_, heaps| {
        heaps.iter().any(|heap| heap.extents().iter().any(&is_wanted))
    })
}

fn swap_making_room(pools: &Pools, memory: &Memory, pool: &Pool, pass: Pass) -> Result<()> {
    match swap_all(pools, memory, pool, pass) {
        Err(error) if error.is_out_of_memory() => {
            trim::trim(pools, memory, None, Trim::FOR_ROOM)?;
            swap_all(pools, memory, pool, pass)
        }
        outcome => outcome,
    }
}

fn swap_all(pools: &Pools, memory: &Memory, pool: &Pool, pass: Pass) -> Result<()> {
    let context = memory.context()?;
    let _entry = context.enter()?;
    let _contents = pool.lock_contents();
    let find = if pass == Pass::Overflowed { overflowed_in } else { asleep_in };
    let (mut extents, mut left) = (Vec::new(), 0);
    pools.with_all_heaps(pool, |_, heaps| {
        for (heap, span) in
            heaps.iter().flat_map(|heap| find(heap).into_iter().map(move |span| (heap, span)))
        {
            let used = heap.extents().within(span).flat_map(|old| sort_pages(heap, old, pass).1);
            let len: u64 = used.map(|page| page.len).sum();
            extents.push((heap.id(), span, len));
            left += len;
        }
    });
    let swapper = Swapper { pools, memory, pool, context: &context };
    // A pool that cannot wake must not take memory from whatever runs in its place.
    if pass == Pass::UsedAsleep && left > 0 {
        check_room(memory, pool, left, 0).map_err(|cause| explained(&cause, pass, Size(left)))?;
    }
    for (heap, span, len) in extents {
        let headroom = (pass == Pass::Overflowed).then(|| memory.headroom());
        let checked = headroom.map_or(Ok(()), |headroom| check_room(memory, pool, len, headroom));
        let swapped = checked.and_then(|()| swap(&swapper, heap, span, pass));
        swapped.map_err(|cause| explained(&cause, pass, Size(left)))?;
        left -= len;
    }
    if pass == Pass::AllAsleep {
        pools.with_all_heaps(pool, |is_asleep, _| *is_asleep = false);
    }
    Ok(())
}

/// Whether `bytes` of pages fit, and leave `headroom` on the device. A context is entered.
fn check_room(memory: &Memory, pool: &Pool, bytes: u64, headroom: u64) -> Result<()> {
    let (room, free) = (memory.room(pool.budget()), memory.info()?.free.saturating_sub(headroom));
    // Some systems count memory as used that they would give up when asked.
    if bytes <= room && (bytes <= free || (headroom == 0 && memory.could_create(bytes))) {
        return Ok(());
    }
    let (place, left) = if bytes > room { ("the limit", room) } else { ("the device", free) };
    Err(Error::new(ErrorKind::OutOfMemory, format!("{place} has only {} to spare", Size(left))))
}

fn explained(cause: &Error, pass: Pass, left: Size) -> Error {
    let state = match pass {
        Pass::Overflowed => {
            format!("the pool is awake, but {left} of its blocks stays on the host")
        }
        _ => format!("the pool needs {left} more to wake, and can be woken again"),
    };
    Error::new(cause.kind(), format!("{state}: {cause}"))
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
    let pages = pages.filter(|page| page.is_overflow());
    let pages: BTreeSet<(Address, u64)> =
        pages.map(|page| (page.span.start, page.span.len)).collect();
    pages.into_iter().map(|(start, len)| Span { start, len }).collect()
}

/// Swaps the extent at `span`, unless a trim has taken it already. It waits for a copy, so it has no
/// turn: the anchor keeps the extent in its heap, and the lock on the contents keeps peers out.
fn swap(swapper: &Swapper<'_>, id: HeapId, span: Span, pass: Pass) -> Result<()> {
    let heaps = swapper.pools.heaps();
    let Some(heap) = heaps.reopen(id) else { return Ok(()) };
    let found = heap.extents().within(span).find(|extent| !extent.backing.is_on_device());
    let Some(mut old) = found.filter(|extent| extent.span == span).cloned() else { return Ok(()) };
    let (unused, used) = sort_pages(&heap, &old, pass);
    if used.is_empty() {
        return Ok(());
    }
    let _anchor = heap.anchor(span);
    match refill(swapper, &mut old, &used) {
        Ok(awake) => {
            let empty = unused.into_iter().map(|span| Extent {
                span,
                class: old.class,
                backing: Backing::Asleep(Saved::Nowhere, vec![span.len]),
                has_moved: false,
            });
            heaps.open(id.index).replace_extents(span, awake.into_iter().chain(empty));
            old.backing.on_host().into_iter().for_each(|pages| swapper.keep_idle(pages));
            Ok(())
        }
        Err(error) => {
            // Which of its host pages are mapped may have changed.
            heaps.open(id.index).replace_extents(span, [old]);
            Err(error)
        }
    }
}

/// The pages of `old` that the pass can leave out, and the others.
fn sort_pages(heap: &HeapGuard<'_>, old: &Extent, pass: Pass) -> (Vec<Span>, Vec<Span>) {
    let may_skip = pass == Pass::UsedAsleep && !heap.is_for_graphs();
    let holes = heap.ranges().holes(old.class, GRANULE).map(|hole| heap.ranges()[hole].span());
    let holes: Vec<Span> = holes.filter(|hole| may_skip && hole.overlaps(old.span)).collect();
    pages_of(old).into_iter().partition(|&page| {
        holes.iter().any(|hole| hole.covers(page)) && !heap.extents().is_anchored(page)
    })
}

/// The device pages that `extent` stands for.
fn pages_of(extent: &Extent) -> Vec<Span> {
    match &extent.backing {
        Backing::Asleep(_, sizes) => Span::side_by_side(extent.span.start, sizes.clone()).collect(),
        _ => vec![extent.span],
    }
}

/// Device pages at `pages`, with the contents that `old` has there. If it fails, `old` is mapped
/// again.
fn refill(swapper: &Swapper<'_>, old: &mut Extent, pages: &[Span]) -> Result<Vec<Extent>> {
    let (memory, pool, mut awake) = (swapper.memory, swapper.pool.budget(), Vec::new());
    let filled = pages.chunk_by(|below, above| below.end() == above.start).try_for_each(|run| {
        let sizes: Vec<u64> = run.iter().map(|page| page.len).collect();
        awake.extend(memory.map_pages_over(pool, old, run[0].start, &sizes)?);
        copy_back(swapper.memory, old, Span { start: run[0].start, len: sizes.iter().sum() })
    });
    let Err(error) = filled else { return Ok(awake) };
    // The first failure is the one to report.
    awake.chunks(1).for_each(|page| _ = memory.unmap_in_place(pool, page));
    let _ = swapper.release(awake);
    if let Some(on_host) = old.backing.on_host_mut() {
        memory.map_host_pages(old.span, on_host);
    }
    Err(error)
}

/// Fills `span`, a part of `old` that has device pages now.
fn copy_back(memory: &Memory, old: &Extent, span: Span) -> Result<()> {
    if let Backing::Asleep(Saved::Copied(bytes), _) = &old.backing {
        let offset = (span.start - old.span.start) as usize;
        return memory.driver().write(span.start, &bytes[offset..][..span.len as usize]);
    }
    let Some(on_host) = old.backing.on_host() else { return Ok(()) };
    let back = |Transfer { from, to, len }| {
        let (start, end) = (from.max(span.start), (from + len).min(span.end()));
        (start < end).then(|| Transfer { from: to + (start - from), to: start, len: end - start })
    };
    let transfers: Vec<Transfer> =
        on_host.transfers_from(old.span.start).filter_map(back).collect();
    memory.driver().copy_all(&transfers, &mut || ())
}
