//! Putting a pool to sleep: its device pages go back to the driver, and host pages take their place.
//!
//! Sleep and [`wake`](super::wake) work a stretch of pages at a time, and drop contents only once
//! they are safe elsewhere. So either can fail midway and be tried again, or be undone by the other.
//! Other pools go on meanwhile. Between an unmap and a map a copy at that address fails, which is why
//! live blocks change place only here, where the caller says that they are not in use.

use std::sync::Arc;

use super::draining;
use super::trim::{self, Trim};
use crate::driver::system::has_ended;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Backing, Extent, Memory, OnHost, Purpose, Return, Saved};
use crate::order::Context;
use crate::policy::tuning::SLEEPING_STRETCH;
use crate::pools::{Anchor, HeapGuard, HeapId, Pool, PoolId, Pools};
use crate::units::{Address, Span};

/// What a change of place works with. The context is entered, and the pool's contents are locked.
pub struct Swapper<'a> {
    pub pools: &'a Pools,
    pub memory: &'a Memory,
    pub pool: &'a Pool,
    pub context: &'a Arc<Context>,
}

impl Swapper<'_> {
    pub fn keep_idle(&self, on_host: &OnHost) {
        self.memory.host_pages().keep_idle(self.pool.budget(), self.context, on_host.pages());
    }

    /// Gives back device pages that have been unmapped in place.
    pub fn release(&self, extents: Vec<Extent>) -> Result<()> {
        let returns = extents.into_iter().map(|Extent { span, class, backing, .. }| Return {
            span,
            memory: Some((backing, class)),
            is_mapped: false,
            pool: self.pool.budget().clone(),
            context: self.context.clone(),
        });
        self.memory.give_back(returns.collect())
    }
}

pub fn sleep(pools: &Pools, memory: &Memory, id: PoolId, keeps_contents: bool) -> Result<()> {
    sleep_pool(pools, memory, pools.get(id)?, keeps_contents)?;
    for follower in pools.followers_of(id) {
        // The caller did not name it, so it keeps its contents, and stays awake if it cannot sleep.
        match sleep_pool(pools, memory, follower, true) {
            Err(error) if matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::Driver) => {
                return Err(error);
            }
            _ => {}
        }
    }
    Ok(())
}

fn sleep_pool(pools: &Pools, memory: &Memory, pool: Arc<Pool>, keeps_contents: bool) -> Result<()> {
    if !pool.strategy().has_pages() {
        return Err(Error::unsupported("only a pool with the strategy pages can sleep"));
    }
    let was_asleep = stop_serving(pools, &pool)?;
    let drained = draining::everything(memory);
    let emptied = drained.and_then(|()| trim::trim(pools, memory, Some(&pool), Trim::FOR_ROOM));
    let _contents = pool.lock_contents();
    let heaps = pools.with_all_heaps(&pool, |is_asleep, heaps| {
        if emptied.is_err() {
            // Another thread may have put pages to sleep, or woken them, meanwhile.
            *is_asleep &= was_asleep || heaps.iter().any(|heap| heap.extents().asleep_bytes() > 0);
        }
        emptied?;
        if !*is_asleep {
            return Err(Error::invalid_state("another thread has woken the pool"));
        }
        Ok(heaps.iter().map(HeapGuard::id).collect::<Vec<_>>())
    })?;
    let context = memory.context()?;
    let _entry = context.enter()?;
    let swapper = Swapper { pools, memory, pool: &pool, context: &context };
    heaps.into_iter().try_for_each(|heap| sleep_heap(&swapper, heap, keeps_contents))
}

/// Refuses new requests from now on, and waits for those under way. Returns whether the pool was
/// asleep already.
fn stop_serving(pools: &Pools, pool: &Pool) -> Result<bool> {
    let contents = pool.lock_contents();
    let (was_asleep, heaps) = pools.with_all_heaps(pool, |is_asleep, heaps| {
        let is_shared = |heap: &HeapGuard<'_>| {
            let mut importers = heap.notes().values().flat_map(|notes| &notes.importers);
            heap.extents().has_anchors() || importers.any(|&process| !has_ended(process))
        };
        if heaps.iter().any(is_shared) {
            return Err(Error::invalid_state(
                "a pool cannot sleep while it has an anchor, or an exported block that another process has open",
            ));
        }
        heaps.iter_mut().for_each(|heap| heap.void_shortcuts());
        Ok((
            std::mem::replace(is_asleep, true),
            heaps.iter().map(HeapGuard::id).collect::<Vec<_>>(),
        ))
    })?;
    drop(contents);
    heaps.into_iter().for_each(|heap| pools.heaps().wait_for_visitors(heap));
    Ok(was_asleep)
}

/// Device pages that lie side by side, and sleep as one.
struct Stretch<'a> {
    heap: HeapId,
    span: Span,
    extents: Vec<Extent>,
    _anchor: Anchor<'a>,
}

impl<'a> Stretch<'a> {
    /// The heap's first at or above `from`.
    fn find(heap: HeapGuard<'a>, from: Address) -> Option<Stretch<'a>> {
        let above = heap.extents().within(Span::between(from, Span::EVERYTHING.end()));
        let mut pages = above.filter(|extent| extent.page().is_some());
        let first = pages.next()?;
        let mut span = first.span;
        let following = pages.take_while(|page| {
            let joins = page.span.start == span.end()
                && page.class == first.class
                && span.len + page.span.len <= SLEEPING_STRETCH;
            span.len += if joins { page.span.len } else { 0 };
            joins
        });
        let extents = [first].into_iter().chain(following).cloned().collect();
        Some(Stretch { heap: heap.id(), span, extents, _anchor: heap.anchor(span) })
    }
}

/// Each stretch is given up while the next is being copied, since both take about as long.
fn sleep_heap(swapper: &Swapper<'_>, id: HeapId, keeps_contents: bool) -> Result<()> {
    let reopen = || swapper.pools.heaps().reopen(id);
    if !keeps_contents {
        reopen().into_iter().for_each(|mut heap| heap.forget_guards());
    }
    let (mut from, mut copied, mut outcome) = (Address(0), None, Ok(()));
    loop {
        let next = reopen().filter(|_| outcome.is_ok()).and_then(|heap| Stretch::find(heap, from));
        let mut give_up_copied = || {
            if let Some((stretch, saved)) = copied.take() {
                outcome = outcome.clone().and(give_up(swapper, stretch, saved));
            }
        };
        let saved = next.as_ref().map(|next| match keeps_contents {
            true => save(swapper, next.span, &mut give_up_copied),
            false => Ok(Saved::Nowhere),
        });
        give_up_copied();
        let Some((next, saved)) = next.zip(saved) else { return outcome };
        from = next.span.end();
        copied = Some((next, saved?));
    }
}

/// Copies `span` to host pages if it can get them, else to memory that the host can swap out.
fn save(swapper: &Swapper<'_>, span: Span, meanwhile: &mut dyn FnMut()) -> Result<Saved> {
    let Swapper { memory, pool, context, .. } = swapper;
    let taken = memory.host_pages().take(pool.budget(), context, Purpose::Sleep, span.len);
    if let Ok(on_host) = taken.map(OnHost::unmapped) {
        let transfers: Vec<_> = on_host.transfers_from(span.start).collect();
        memory
            .driver()
            .copy_all(&transfers, meanwhile)
            .inspect_err(|_| swapper.keep_idle(&on_host))?;
        return Ok(Saved::OnHost(on_host));
    }
    let mut contents = Vec::new();
    contents.try_reserve_exact(span.len as usize).map_err(|_| {
        Error::new(ErrorKind::OutOfMemory, "out of host memory for the pool's contents")
    })?;
    contents.resize(span.len as usize, 0);
    memory.driver().read(span.start, &mut contents)?;
    Ok(Saved::Copied(Arc::new(contents)))
}

/// Replaces the stretch's pages with one extent that is asleep.
fn give_up(swapper: &Swapper<'_>, stretch: Stretch<'_>, saved: Saved) -> Result<()> {
    let (Swapper { pools, memory, pool, .. }, Stretch { heap, span, extents, _anchor }) =
        (swapper, stretch);
    let sizes = extents.iter().map(|extent| extent.span.len).collect();
    let mut backing = Backing::Asleep(saved, sizes);
    let _turn = pools.turn();
    let unmapped = memory.unmap_in_place(pool.budget(), &extents);
    unmapped.inspect_err(|_| {
        backing.on_host().into_iter().for_each(|pages| swapper.keep_idle(pages))
    })?;
    if let Some(pages) = backing.on_host_mut() {
        memory.map_host_pages(span, pages);
    }
    let asleep = Extent { span, class: extents[0].class, backing, has_moved: false };
    pools.heaps().open(heap.index).replace_extents(span, [asleep]);
    swapper.release(extents)
}
