//! The cached path: an allocation from a hole of its stream's heap, and a free in that stream's order.
//!
//! Each takes the heap's lock, which no other stream shares, and never blocks. Whatever is unusual
//! makes them give up with nothing changed, and [`super::allocate`] or [`super::free`] takes over.

use super::fencing;
use super::parts::{Block, Parts};
use crate::heap::{FreeOrder, StreamCheck};
use crate::order::Barrier;
use crate::policy::BlockSpec;
use crate::pools::{Shortcut, ShortcutCheck, Slot};
use crate::range::NodeId;
use crate::sync::SpinGuard;
use crate::units::{Address, StreamHandle};

#[inline(always)]
pub fn allocate(parts: &Parts, shortcut: Shortcut, spec: BlockSpec) -> Option<Block> {
    let is_known_good = matches!(shortcut.check, ShortcutCheck::NoAnnouncedCapture)
        && !parts.registry.has_announced_capture();
    if !is_known_good && !is_still_good(parts, shortcut.check, shortcut.key.stream, shortcut.heap) {
        return None;
    }
    let mut heap = parts.pools.heaps().slot(shortcut.heap as usize).lock();
    if heap.generation() != shortcut.generation {
        return None;
    }
    heap.note_change();
    let placed = heap.place(spec)?;
    if placed.is_overdrawn {
        parts.pools.heaps().cover_overdraft(heap);
    }
    Some(placed.block)
}

/// Asks the driver.
#[inline(always)]
fn is_still_good(parts: &Parts, check: ShortcutCheck, stream: StreamHandle, heap: u32) -> bool {
    match check {
        ShortcutCheck::NoAnnouncedCapture => parts.driver.is_eager(stream),
        ShortcutCheck::Stream(check) => check.passes(&*parts.driver, stream),
        ShortcutCheck::OtherContext(id) => {
            parts.driver.current_context_id() == id && has_live_context(parts, heap)
        }
    }
}

#[inline(never)]
fn has_live_context(parts: &Parts, heap: u32) -> bool {
    let context = parts.pools.heaps().lock(heap as usize).stream().context.clone();
    context.is_alive()
}

/// Frees the block at `address` in heap `index`, if only that heap's own stream has used it.
#[inline(always)]
pub fn free(parts: &Parts, index: usize, address: Address, order: FreeOrder) -> Option<()> {
    let slot = parts.pools.heaps().slot(index);
    let mut heap = slot.lock();
    let block = heap.usual_block(address)?;
    let is_announced = || parts.registry.has_announced_capture();
    let check = heap.order_of_frees().check_for_free(heap.stream(), order, is_announced)?;
    if needs_fence(parts, &heap, block, order.barrier()) {
        return free_with_fence(parts, heap, block, check, order.barrier());
    }
    if !matches!(check, StreamCheck::None) {
        // Only now is the stream known to exist, and no driver is called under the lock.
        let (handle, generation) = (heap.stream().handle, heap.generation());
        heap.begin_visit();
        drop(heap);
        let has_passed = check.passes(&*parts.driver, handle);
        heap = slot.lock();
        heap.end_visit();
        if !has_passed || heap.generation() != generation || !heap.is_still_usual(block, address) {
            return None;
        }
    }
    heap.note_change();
    heap.free_usual(block, None);
    Some(())
}

#[inline(always)]
pub fn needs_fence(parts: &Parts, heap: &Slot, block: NodeId, barrier: Barrier) -> bool {
    (barrier == Barrier::Make && heap.stream().is_barrier)
        || heap.needs_fence(block, || {
            heap.pool().family().has_several_serving() || parts.registry.attached_count() > 1
        })
}

/// The block stays live until its fence is recorded, so nobody is offered it too early.
#[inline(never)]
fn free_with_fence(
    parts: &Parts,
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
    let is_in_order = parts.driver.current_context_id() == stream.context.handle.id
        && check.passes(&*parts.driver, stream.handle)
        && !(is_default
            && matches!(check, StreamCheck::None | StreamCheck::SameContext(_))
            && !parts.driver.is_eager(stream.handle));
    let recorded = is_in_order.then(|| planned.record(&stream, barrier)).flatten();

    let mut heap = parts.pools.heaps().lock(index);
    heap.end_visit();
    if recorded.is_none() || heap.generation() != generation || !heap.is_still_usual(block, address)
    {
        heap.ask_for_fence();
        return None;
    }
    let is_poll_due = recorded.is_some_and(|fence| heap.timeline_mut().add_fence(fence));
    heap.note_change();
    heap.free_usual(block, Some(stamp));
    drop(heap);
    if is_poll_due {
        fencing::poll_timeline(parts, index);
    }
    Some(())
}
