//! The opt-in checks on blocks: guard zones, poison, and what compute-sanitizer is told.
//!
//! A graph reuses its heaps' memory at every replay, unseen by us, so their blocks get none. The
//! pool's contents are locked while a block's memory is touched, which keeps it from sleeping.

use std::sync::{Arc, Once};

use parking_lot::MutexGuard;

use super::describe::{RangeInfo, describe_block};
use super::parts::{Block, Parts};
use crate::driver::sanitizer::Sanitizer;
use crate::driver::system::warn;
use crate::driver::{CaptureStatus, Place};
use crate::error::Result;
use crate::heap::{FreeOrder, Order};
use crate::order::{Attachment, Stream, add_contexts};
use crate::policy::BlockSpec;
use crate::pools::Pool;
use crate::units::{Address, Kind, MIB, Span};

const GUARD: u8 = 0xa5;
/// A NaN in every floating-point format.
const POISON_NEW: u8 = 0xff;
const POISON_FREED: u8 = 0xfe;
const LARGEST_COPY: u64 = 16 * MIB;

/// A guard zone that was written to.
#[derive(Clone, Copy, Debug)]
pub struct Overrun {
    pub block: RangeInfo,
    /// From the first changed byte to the last.
    pub damage: Span,
}

fn contents(block: &RangeInfo) -> Span {
    Span { start: block.span.start, len: block.requested }
}

/// A bin can be far larger than its block, and overruns start at the near end.
fn guard_zone(block: &RangeInfo) -> Span {
    let len = (block.span.len - block.requested).min(2 * BlockSpec::GUARD_BYTES);
    Span { start: contents(block).end(), len }
}

fn pool_of(parts: &Parts, index: usize) -> Arc<Pool> {
    parts.pools.heaps().lock(index).pool().clone()
}

/// Readies a block that has just been placed, and returns the part that may be used.
pub fn start_checks(parts: &Parts, index: usize, block: Block) -> Result<Block> {
    let pool = pool_of(parts, index);
    let _contents = pool.lock_contents();
    let heap = parts.pools.heaps().open(index);
    let Some(node) = heap.ranges().find_block(block.start) else { return Ok(block) };
    let (info, stream) = (describe_block(parts, &heap, node), heap.stream_of(node).clone());
    let is_checked = heap.order() != Order::Graph && !heap.extents().is_asleep_under(block);
    let mut is_guarded = is_checked && pool.options().guards;
    drop(heap);

    let _entry = stream.context.enter()?;
    if let Some(mut sanitizer) = sanitizer(parts, &pool) {
        // The tool watches the padding, and would report our own visits.
        is_guarded = false;
        // A block that a graph used has stayed since its free.
        sanitizer.remove_blocks(info.run, info.span);
        sanitizer.add_block(info.run, contents(&info));
        if is_checked { sanitizer.fence_in(info.run) } else { sanitizer.open_up(info.run) }
    }
    if is_checked && pool.options().poison {
        paint(parts, contents(&info), POISON_NEW, Some(&stream))?;
    }
    if is_guarded {
        // No queued work uses it, since with guards every free waits for the device.
        paint(parts, guard_zone(&info), GUARD, None)?;
        parts.pools.heaps().open(index).notes_mut(node).is_guarded = true;
    }
    Ok(if pool.options().pads_blocks() { contents(&info) } else { block })
}

/// Comes before a block's free, which reports a bad pointer or stream. It may wait for the device.
pub fn end_checks(
    parts: &Parts,
    index: usize,
    address: Address,
    order: FreeOrder,
) -> Result<Option<Overrun>> {
    let named = match order {
        FreeOrder::On(handle) => Some(parts.resolve(handle)?.stream),
        FreeOrder::Allocating | FreeOrder::Cached | FreeOrder::Idle => None,
    };
    let heap = parts.pools.heaps().open(index);
    let node = heap.ranges().find_block(address).filter(|_| heap.order() != Order::Graph);
    let Some(node) = node else { return Ok(None) };
    let (block, pool) = (describe_block(parts, &heap, node), heap.pool().clone());
    let own = heap.stream_of(node).clone();
    let last =
        named.or((order.follows_allocating_stream() && !order.spares(&own)).then(|| own.clone()));
    let notes = heap.notes().get(&node);
    let mut users = notes.map_or(Vec::new(), |notes| notes.uses.clone());
    let mut graph_uses_it = notes.is_some_and(|notes| !notes.holds.is_empty());
    drop(heap);
    let is_shared = !users.is_empty();
    users.extend(last.clone());
    for stream in &users {
        graph_uses_it |= parts.streams.capture_on(stream)?.is_some();
    }
    if !own.context.is_alive() {
        return Ok(None);
    }
    let mut contexts = parts.all_contexts();
    add_contexts(&mut contexts, users.iter().chain([&own]).map(|stream| &stream.context));

    if pool.options().poison && !graph_uses_it {
        // In stream order where that is enough, so that a missing wait still shows.
        let poison = |stream| {
            let _contents = pool.lock_contents();
            if parts.pools.heaps().lock(index).extents().is_asleep_under(block.span) {
                return Ok(true);
            }
            match stream {
                Some(stream) => fill_on(parts, stream, contents(&block), POISON_FREED),
                None => own.context.enter().and_then(|_entry| {
                    paint(parts, contents(&block), POISON_FREED, None).map(|()| true)
                }),
            }
        };
        if is_shared || last.is_none() || !poison(last.as_deref())? {
            parts.drain(&contexts)?;
            poison(None)?;
        }
    }
    if !pool.options().pads_blocks() {
        return Ok(None);
    }
    parts.drain(&contexts)?;
    if let Some(mut sanitizer) = sanitizer(parts, &pool).filter(|_| !graph_uses_it) {
        sanitizer.remove_blocks(block.run, block.span);
    }
    check_guard(parts, index, address, true)
}

/// Checks every live block's guard. The caller has waited for the devices.
pub fn check_all(parts: &Parts) -> Result<Vec<Overrun>> {
    let mut guarded = Vec::new();
    for heap in parts.pools.heaps().each() {
        let notes = heap.notes().iter().filter(|(_, notes)| notes.is_guarded);
        guarded.extend(notes.map(|(&node, _)| (heap.ranges()[node].start, heap.index())));
    }
    guarded.sort_unstable();
    let checked = guarded.into_iter().map(|(start, index)| check_guard(parts, index, start, false));
    checked.filter_map(Result::transpose).collect()
}

/// A damaged guard that stays in use is mended, so that each overrun is found once.
fn check_guard(
    parts: &Parts,
    index: usize,
    start: Address,
    is_last: bool,
) -> Result<Option<Overrun>> {
    let pool = pool_of(parts, index);
    let _contents = pool.lock_contents();
    let mut heap = parts.pools.heaps().open(index);
    let is_guarded = |node: &_| heap.notes().get(node).is_some_and(|notes| notes.is_guarded);
    let Some(node) = heap.ranges().find_block(start).filter(is_guarded) else { return Ok(None) };
    heap.notes_mut(node).is_guarded = !is_last;
    let (block, context) = (describe_block(parts, &heap, node), heap.stream().context.clone());
    if heap.extents().is_asleep_under(block.span) {
        return Ok(None);
    }
    heap.while_anchored(block.span, || {
        if !context.is_alive() {
            return Ok(None);
        }
        let (_entry, guard) = (context.enter()?, guard_zone(&block));
        // A simulated device has no contents, and leaves this as it is.
        let mut bytes = vec![GUARD; guard.len as usize];
        parts.driver.read(guard.start, &mut bytes)?;
        let mut changed = (0..).zip(bytes).filter(|&(_, byte)| byte != GUARD).map(|(at, _)| at);
        let Some(first) = changed.next() else { return Ok(None) };
        let damage =
            Span { start: guard.start + first, len: changed.last().unwrap_or(first) - first + 1 };
        paint(parts, guard, GUARD, None)?;
        Ok(Some(Overrun { block, damage }))
    })
}

/// Fills `span` in the order of `stream` if it can, else at once. A context is entered.
fn paint(parts: &Parts, span: Span, byte: u8, stream: Option<&Stream>) -> Result<()> {
    if stream.map_or(Ok(false), |stream| fill_on(parts, stream, span, byte))? {
        return Ok(());
    }
    let bytes = vec![byte; span.len.min(LARGEST_COPY) as usize];
    (0..span.len).step_by(LARGEST_COPY as usize).try_for_each(|offset| {
        let len = (span.len - offset).min(LARGEST_COPY);
        parts.driver.write(span.start + offset, &bytes[..len as usize])
    })
}

/// False if the stream cannot take the work now, or does not order the memory's use.
fn fill_on(parts: &Parts, stream: &Stream, span: Span, byte: u8) -> Result<bool> {
    let attachment = stream.attachment();
    let is_here =
        parts.memory.place() == Place::Device && stream.context.handle.device == parts.id.index;
    let is_gone = matches!(*attachment, Attachment::Detached(_)) || !stream.context.is_alive();
    if !is_here || is_gone || !stream.is_reachable() {
        return Ok(false);
    }
    let _entry = stream.context.enter()?;
    if stream.capture_status() != CaptureStatus::None {
        return Ok(false);
    }
    parts.driver.fill(span, byte, stream.handle).map(|()| true)
}

fn sanitizer(parts: &Parts, pool: &Pool) -> Option<MutexGuard<'static, Sanitizer>> {
    static TOLD_OF_PAGES: Once = Once::new();
    if !pool.options().sanitizer || parts.id.kind != Kind::Cuda {
        return None;
    }
    if pool.strategy().has_pages() {
        TOLD_OF_PAGES
            .call_once(|| warn("compute-sanitizer cannot see the blocks of the strategy pages"));
        return None;
    }
    Sanitizer::attached(|| {
        warn("the option sanitizer is set, but compute-sanitizer is not attached")
    })
}
