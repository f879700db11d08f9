//! Freeing a block that the [cached path](cached) could not: deciding what must finish before its
//! range is used again.
//!
//! A free fails, leaving its block live, only if it is parked, or the driver cannot say whether a graph is being
//! captured. Work that cannot be fenced now is left to a later fence or drain.

use std::sync::Arc;

use super::describe::{RangeInfo, describe_block, find_block};
use super::fencing::{self, Poll};
use super::{backlog, cache_cap, cached, graphs, trim};
use crate::driver::{CaptureStatus, Place};
use crate::error::{Error, Result, unless_exiting};
use crate::heap::{FreeOrder, Notes, Order};
use crate::memory::Memory;
use crate::order::{Attachment, Barrier, Capture, Hold, Stream, Streams};
use crate::pools::{HeapGuard, HeapId, Pools};
use crate::range::NodeId;
use crate::units::{Address, GRANULE, StreamHandle};

/// A stream that has used a block.
struct User {
    stream: Arc<Stream>,
    capture: Option<Arc<Capture>>,
    /// How its work comes before the free.
    order: FreeOrder,
}

/// Frees any block in any way. `announce` runs, under no lock, after the block has ended and
/// before its address can be handed out again.
#[inline(never)]
pub fn carefully(
    streams: &Streams,
    pools: &Pools,
    memory: &Memory,
    index: usize,
    address: Address,
    order: FreeOrder,
    announce: Option<&dyn Fn(&RangeInfo)>,
) -> Result<()> {
    let (users, mut holds) = users_of(streams, pools, index, address, order)?;
    let (mut heap, node) = find_block(pools, index, address)?;
    let info = announce.map(|_| describe_block(&heap, node));
    let is_small = heap.ranges()[node].len < GRANULE;
    let needs_fence = cached::needs_fence(streams, &heap, node, order.barrier());
    let Notes { holds: of_graphs, has_overflowed, .. } = heap.end_block(node);
    holds.extend(of_graphs);
    let ended = Ended { heap: heap.id(), node, address, has_overflowed, needs_fence };
    let (pool, is_for_graphs) = (heap.pool().clone(), heap.is_for_graphs());
    drop(heap);
    if let (Some(announce), Some(info)) = (announce, info) {
        announce(&info);
    }
    for user in users {
        let User { stream, order, capture } = &user;
        let hold_work = || match order.spares(stream) {
            true => Some(stream.hold_untouched()),
            false => streams.hold_work(stream, order.barrier(), pool.options().no_stream_fence),
        };
        let take_free =
            |mut heap| graphs::take_free(&mut heap, node, stream, capture.as_ref(), *order);
        if is_for_graphs && ended.reopen(pools).is_some_and(take_free) {
            // The heap needs no fence, but the program may count on the barrier.
            (stream.is_barrier && order.barrier() == Barrier::Make).then(hold_work);
            continue;
        }
        holds.extend(user.capture.clone().map(Hold::Graph));
        if !follow_stream(pools, ended, &user) {
            holds.extend(hold_work());
        }
    }
    let awaits_drain = holds.iter().any(|hold| hold.context_to_drain().is_some());
    // A wake may be swapping the pages under it.
    let contents = has_overflowed.then(|| pool.lock_contents());
    let Some(mut heap) = ended.reopen(pools) else { return Ok(()) };
    let is_poll_due = heap.release_ended(node, holds);
    let is_overfull = cache_cap::excess(&heap) > 0;
    let may_pin = memory.place() == Place::Device && is_small && cache_cap::is_audited(&heap);
    let (is_empty, heap_order) = (heap.counts().live_bytes() == 0, heap.order());
    if is_empty
        && heap_order == Order::Ordinary
        && heap.timeline().has_unfenced()
        && order != FreeOrder::Cached
    {
        pool.note_stranded_frees();
    }
    let was_last_of_released = is_empty && pool.is_released() && pool.options().free_on_release;
    drop((heap, contents));
    if is_poll_due {
        fencing::poll_pending(pools, index, Poll::Thorough);
    }
    // The free has succeeded. What the driver refuses is offered again later.
    if is_overfull {
        let _ = trim::cache(pools, memory, index, address);
    }
    if awaits_drain && order != FreeOrder::Cached {
        backlog::drain_if_piled_up(pools, memory, &pool);
    }
    if heap_order == Order::Completed {
        backlog::free_outgrown_allocations(pools, memory, &pool);
    }
    if (was_last_of_released && !pool.strategy().is_slow_to_give_back())
        || (may_pin && cache_cap::pins_too_much(&pools.heaps().lock(index)))
    {
        let _ = trim::whole_heap(pools, memory, index);
    }
    Ok(())
}

/// The streams whose work comes before the free, and drains for those that may be gone.
fn users_of(
    streams: &Streams,
    pools: &Pools,
    index: usize,
    address: Address,
    order: FreeOrder,
) -> Result<(Vec<User>, Vec<Hold>)> {
    let named = match order {
        FreeOrder::On(handle) => {
            unless_exiting(streams.resolve(handle))?.map(|resolved| resolved.stream)
        }
        FreeOrder::Allocating | FreeOrder::Cached | FreeOrder::Idle => None,
    };
    let (heap, node) = find_block(pools, index, address)?;
    if heap.parked_as(node).is_some() {
        return Err(Error::invalid_state(format!("{address} is parked: free it by its handle")));
    }
    let own = heap.stream_of(node).clone();
    let mut others = heap.notes().get(&node).map_or(Vec::new(), |notes| notes.uses.clone());
    drop(heap);
    others.retain(|stream| !(order.follows_allocating_stream() && Arc::ptr_eq(stream, &own)));
    let last = named.or_else(|| order.follows_allocating_stream().then(|| own.clone()));
    // With no stream named, any that is not attached may be gone. Its context stands in for it.
    let is_unnamed = order == FreeOrder::On(StreamHandle::NONE);
    let (gone, others): (Vec<_>, Vec<_>) =
        others.into_iter().partition(|stream| is_unnamed && stream.announces_captures().is_none());
    let covered = last.as_ref().map(|stream| stream.context.handle.id);
    let contexts =
        is_unnamed.then_some(&own).into_iter().chain(&gone).map(|stream| &stream.context);
    let drains = contexts
        .filter(|context| Some(context.handle.id) != covered)
        .map(Hold::until_drained)
        .collect();
    let others = others.into_iter().map(|stream| (FreeOrder::On(stream.handle), stream));
    let users =
        last.map(|stream| (order, stream)).into_iter().chain(others).map(|(order, stream)| {
            let capture = match order.spares(&stream) {
                true => None,
                false => unless_exiting(streams.capture_on(&stream))?.flatten(),
            };
            Ok(User { stream, capture, order })
        });
    Ok((users.collect::<Result<_>>()?, drains))
}

/// A block that has ended, and whose range is neither a hole nor pending yet.
#[derive(Clone, Copy)]
struct Ended {
    heap: HeapId,
    node: NodeId,
    address: Address,
    has_overflowed: bool,
    /// If it is freed on the heap's own stream.
    needs_fence: bool,
}

impl Ended {
    /// `None` if its context has died meanwhile, and the heap was emptied.
    fn reopen(self, pools: &Pools) -> Option<HeapGuard<'_>> {
        pools
            .heaps()
            .reopen(self.heap)
            .filter(|heap| heap.ranges().is_aside(self.node, self.address))
    }
}

/// Stamps the range if the heap still follows the user's stream; else false.
fn follow_stream(pools: &Pools, ended: Ended, User { stream, order, .. }: &User) -> bool {
    let attachment = stream.attachment();
    if !stream.is_reachable()
        || matches!(*attachment, Attachment::Detached(_))
        || !stream.context.is_alive()
    {
        return false;
    }
    let Ok(_entry) = stream.context.enter() else { return false };
    let is_spared = order.spares(stream);
    let may_fence = !is_spared && stream.capture_status() == CaptureStatus::None;
    let follows = |heap: &HeapGuard<'_>| {
        heap.order().follows_a_stream() && Arc::ptr_eq(heap.stream(), stream)
    };
    let Some(mut heap) = ended.reopen(pools).filter(follows) else { return false };
    heap.stamp_ended(ended.node);
    if is_spared {
        heap.note_spared_stream();
    }
    let is_due = ended.has_overflowed || ended.needs_fence;
    let planned = (may_fence && is_due).then(|| heap.plan_prompt_fence());
    drop(heap);
    if let Some(planned) = planned {
        fencing::record(pools, ended.heap, stream, planned, order.barrier());
    }
    true
}

/// Notes that `handle` uses the block too, until it is freed.
pub fn mark_used(
    streams: &Streams,
    pools: &Pools,
    index: usize,
    address: Address,
    handle: StreamHandle,
) -> Result<()> {
    let resolved = streams.resolve(handle)?;
    let is_capturing = resolved.status == CaptureStatus::Active;
    let capture = is_capturing.then(|| streams.capture_of(&resolved.stream)).transpose()?;
    let (mut heap, node) = find_block(pools, index, address)?;
    // The heap of a capture already outlasts its graph.
    let capture = capture.filter(|new| heap.captures().iter().all(|own| own.id != new.id));
    let notes = heap.notes_mut(node);
    if let Some(capture) = capture {
        notes.add_graph(capture);
    }
    notes.add_use(resolved.stream);
    Ok(())
}
