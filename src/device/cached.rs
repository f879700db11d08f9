//! The cached path: an allocation from a hole of its stream's heap, and a free in that stream's order.
//!
//! Each takes the heap's lock, which no other stream shares, and never blocks. Whatever is unusual
//! makes them give up with nothing changed, and [`super::allocate`] or [`super::free`] takes over.

use super::fencing;
use super::request::Block;
use crate::heap::{FreeOrder, StreamCheck};
use crate::order::{Barrier, Streams};
use crate::policy::BlockSpec;
use crate::pools::{Pools, Shortcut, ShortcutCheck, Slot};
use crate::range::NodeId;
use crate::sync::SpinGuard;
use crate::units::{Address, StreamHandle};

#[inline(always)]
pub fn allocate(
    streams: &Streams,
    pools: &Pools,
    shortcut: Shortcut,
    spec: BlockSpec,
) -> Option<Block> {
    let is_known_good = matches!(shortcut.check, ShortcutCheck::NoAnnouncedCapture)
        && !streams.registry().has_announced_capture();
    if !is_known_good
        && !is_still_good(streams, pools, shortcut.check, shortcut.key.stream, shortcut.heap)
    {
        return None;
    }
    let mut heap = pools.heaps().lock(shortcut.heap as usize);
    if heap.generation() != shortcut.generation {
        return None;
    }
    heap.note_change();
    let placed = heap.place(spec)?;
    if placed.is_overdrawn {
        pools.heaps().cover_overdraft(heap);
    }
    Some(placed.block)
}

/// Asks the driver.
#[inline(always)]
fn is_still_good(
    streams: &Streams,
    pools: &Pools,
    check: ShortcutCheck,
    stream: StreamHandle,
    heap: u32,
) -> bool {
    match check {
        ShortcutCheck::NoAnnouncedCapture => streams.driver().is_eager(stream),
        ShortcutCheck::Stream(check) => check.passes(&**streams.driver(), stream),
        ShortcutCheck::OtherContext(id) => {
            streams.driver().current_context_id() == id && has_live_context(pools, heap)
        }
    }
}

#[inline(never)]
fn has_live_context(pools: &Pools, heap: u32) -> bool {
    let context = pools.heaps().lock(heap as usize).stream().context.clone();
    context.is_alive()
}

/// Frees the block at `address` in heap `index`, if only that heap's own stream has used it.
#[inline(always)]
pub fn free(
    streams: &Streams,
    pools: &Pools,
    index: usize,
    address: Address,
    order: FreeOrder,
) -> Option<()> {
    let mut heap = pools.heaps().lock(index);
    let block = heap.usual_block(address)?;
    let is_announced = || streams.registry().has_announced_capture();
    let check = heap.order_of_frees().check_for_free(heap.stream(), order, is_announced)?;
    if needs_fence(streams, &heap, block, order.barrier()) {
        return free_with_fence(streams, pools, heap, block, check, order.barrier());
    }
    // Only now is the stream known to exist, and the lock keeps it from being detached.
    check.passes(&**streams.driver(), heap.stream().handle).then_some(())?;
    heap.note_change();
    heap.free_usual(block, None);
    Some(())
}

#[inline(always)]
pub fn needs_fence(streams: &Streams, heap: &Slot, block: NodeId, barrier: Barrier) -> bool {
    (barrier == Barrier::Make && heap.stream().is_barrier)
        || heap.needs_fence(block, || {
            heap.pool().family().has_several_serving() || streams.registry().attached_count() > 1
        })
}

/// The block stays live until its fence is recorded, so nobody is offered it too early.
#[inline(never)]
fn free_with_fence(
    streams: &Streams,
    pools: &Pools,
    mut heap: SpinGuard<'_, Slot>,
    block: NodeId,
    check: StreamCheck,
    barrier: Barrier,
) -> Option<()> {
    let (index, generation, address) =
        (heap.index(), heap.generation(), heap.ranges()[block].start);
    let (stream, planned) = (heap.stream().clone(), heap.plan_prompt_fence());
    let stamp = planned.stamp();
    heap.begin_visit();
    drop(heap);
    // The default streams are the current context's, and the legacy one may not be used beside
    // every capture.
    let is_default = matches!(stream.handle, StreamHandle::LEGACY | StreamHandle::PER_THREAD);
    let is_in_order = streams.driver().current_context_id() == stream.context.handle.id
        && check.passes(&**streams.driver(), stream.handle)
        && !(is_default
            && matches!(check, StreamCheck::None | StreamCheck::SameContext(_))
            && !streams.driver().is_eager(stream.handle));
    let recorded = is_in_order.then(|| planned.record(&stream, barrier)).flatten();

    let mut heap = pools.heaps().lock(index);
    heap.end_visit();
    if recorded.is_none()
        || heap.generation() != generation
        || heap.usual_block(address) != Some(block)
    {
        heap.ask_for_fence();
        return None;
    }
    let is_poll_due = recorded.is_some_and(|fence| heap.timeline_mut().add_fence(fence));
    heap.note_change();
    heap.free_usual(block, Some(stamp));
    drop(heap);
    if is_poll_due {
        fencing::poll_timeline(pools, index);
    }
    Some(())
}
