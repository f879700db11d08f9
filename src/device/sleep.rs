//! Putting a pool to sleep: its pages go back to the driver and its addresses stay.
//!
//! Both directions work a page at a time, and a page's contents are dropped only once they are
//! safe elsewhere. So either can fail midway and be tried again, or be undone by the other. Other
//! pools go on meanwhile.

use std::sync::Arc;

use super::parts::Parts;
use super::trim;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Backing, Return};
use crate::order::Context;
use crate::pools::{HeapGuard, HeapId, Pool, PoolId};
use crate::units::{Size, SizeClass, Span};

#[derive(Clone, Copy)]
struct PoolPage {
    heap: HeapId,
    span: Span,
    class: SizeClass,
}

pub fn sleep(parts: &Parts, id: PoolId, keeps_contents: bool) -> Result<()> {
    let pool = parts.pools.get(id)?;
    if !pool.strategy().has_pages() {
        return Err(Error::unsupported("only a pool with the strategy pages can sleep"));
    }
    let was_asleep = stop_serving(parts, &pool)?;
    let emptied =
        parts.drain(&parts.all_contexts()).and_then(|()| trim::trim(parts, Some(pool.clone()), 0));
    let _contents = pool.lock_contents();
    let awake = parts.pools.with_all_heaps(id, |is_asleep, heaps| {
        if emptied.is_err() {
            // Another thread may have put pages to sleep, or woken them, meanwhile.
            *is_asleep &= was_asleep || !pages_of(heaps, true).is_empty();
        }
        emptied?;
        if !*is_asleep {
            return Err(Error::invalid_state("another thread has woken the pool"));
        }
        Ok(pages_of(heaps, false))
    })?;
    let context = parts.context()?;
    let _entry = context.enter()?;
    awake.into_iter().try_for_each(|page| sleep_page(parts, &pool, &context, page, keeps_contents))
}

/// Refuses new requests from now on, and waits for those under way. Returns whether the pool was
/// asleep already.
fn stop_serving(parts: &Parts, pool: &Pool) -> Result<bool> {
    let contents = pool.lock_contents();
    let (was_asleep, heaps) = parts.pools.with_all_heaps(pool.id(), |is_asleep, heaps| {
        let is_shared = |heap: &HeapGuard<'_>| {
            heap.extents().has_anchors()
                || heap.notes().values().any(|notes| notes.export.is_some())
        };
        if heaps.iter().any(is_shared) {
            return Err(Error::invalid_state(
                "a pool with exported or anchored blocks cannot sleep",
            ));
        }
        heaps.iter_mut().for_each(|heap| heap.void_shortcuts());
        Ok((
            std::mem::replace(is_asleep, true),
            heaps.iter().map(HeapGuard::id).collect::<Vec<_>>(),
        ))
    })?;
    drop(contents);
    heaps.into_iter().for_each(|heap| parts.pools.heaps().wait_for_visitors(heap));
    Ok(was_asleep)
}

fn pages_of(heaps: &[HeapGuard<'_>], asleep: bool) -> Vec<PoolPage> {
    let mut pages = Vec::new();
    for heap in heaps {
        let wanted = heap.extents().iter().filter(|extent| extent.is_asleep() == asleep);
        pages.extend(wanted.map(|extent| PoolPage {
            heap: heap.id(),
            span: extent.span,
            class: extent.class,
        }));
    }
    pages
}

/// Runs `change` with the page kept in its heap, unless a trim has taken it already.
fn change_page(
    parts: &Parts,
    page: PoolPage,
    change: impl FnOnce(&dyn Fn(Backing) -> Backing) -> Result<()>,
) -> Result<()> {
    let _turn = parts.turns.shared();
    let heaps = parts.pools.heaps();
    let is_there = |heap: &HeapGuard<'_>| heap.extents().whole_part(page.span) == Some(page.span);
    let Some(heap) = heaps.reopen(page.heap).filter(is_there) else { return Ok(()) };
    let swap = |backing| heaps.open(page.heap.index).swap_backing(page.span.start, backing);
    heap.while_anchored(page.span, || change(&swap))
}

fn sleep_page(
    parts: &Parts,
    pool: &Pool,
    context: &Arc<Context>,
    page: PoolPage,
    keeps_contents: bool,
) -> Result<()> {
    change_page(parts, page, |swap| {
        if !keeps_contents {
            parts.pools.heaps().open(page.heap.index).forget_guards();
        }
        let contents = keeps_contents.then(|| read_contents(parts, page.span)).transpose()?;
        parts.memory.unmap_in_place(pool.budget(), page.span)?;
        release(parts, pool, context, page, swap(Backing::Asleep(contents)))
    })
}

fn release(
    parts: &Parts,
    pool: &Pool,
    context: &Arc<Context>,
    page: PoolPage,
    unmapped: Backing,
) -> Result<()> {
    let (pool, context) = (pool.budget().clone(), context.clone());
    let one = Return {
        span: page.span,
        memory: Some((unmapped, page.class)),
        is_mapped: false,
        pool,
        context,
    };
    parts.memory.finish_returns(parts.memory.begin_returns(vec![one]))
}

fn read_contents(parts: &Parts, span: Span) -> Result<Vec<u8>> {
    let mut contents = Vec::new();
    contents.try_reserve_exact(span.len as usize).map_err(|_| {
        Error::new(ErrorKind::OutOfMemory, "out of host memory for the pool's contents")
    })?;
    contents.resize(span.len as usize, 0);
    parts.driver.read(span.start, &mut contents)?;
    Ok(contents)
}

pub fn wake(parts: &Parts, id: PoolId) -> Result<()> {
    match wake_pages(parts, id) {
        Err(error) if error.is_out_of_memory() => {
            trim::trim(parts, None, 0)?;
            parts.memory.wait_for_returns();
            wake_pages(parts, id)
        }
        outcome => outcome,
    }
}

fn wake_pages(parts: &Parts, id: PoolId) -> Result<()> {
    let (pool, context) = (parts.pools.get(id)?, parts.context()?);
    let _entry = context.enter()?;
    let _contents = pool.lock_contents();
    let asleep = parts.pools.with_all_heaps(id, |_, heaps| Ok(pages_of(heaps, true)))?;
    let mut missing: u64 = asleep.iter().map(|page| page.span.len).sum();
    for page in asleep {
        wake_page(parts, &pool, &context, page).map_err(|cause| {
            let missing = Size(missing);
            Error::new(
                cause.kind(),
                format!("the pool needs {missing} more to wake, and can be woken again: {cause}"),
            )
        })?;
        missing -= page.span.len;
    }
    parts.pools.with_all_heaps(id, |is_asleep, _| {
        *is_asleep = false;
        Ok(())
    })
}

fn wake_page(parts: &Parts, pool: &Pool, context: &Arc<Context>, page: PoolPage) -> Result<()> {
    change_page(parts, page, |swap| {
        let asleep = swap(parts.memory.map_page_at(pool.budget(), page.span, page.class)?);
        if let Backing::Asleep(Some(contents)) = &asleep
            && let Err(error) = parts.driver.write(page.span.start, contents)
        {
            // The first failure is the one to report.
            let _ = parts.memory.unmap_in_place(pool.budget(), page.span);
            let _ = release(parts, pool, context, page, swap(asleep));
            return Err(error);
        }
        Ok(())
    })
}
