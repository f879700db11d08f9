//! Freeing a block: deciding what must finish before its range is used again.
//!
//! A free fails, leaving its block live, only if the driver cannot say whether a graph is being
//! captured. Work that cannot be fenced now is left to a later fence or drain.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use super::device::Device;
use super::heap::{Fit, Heap, Notes, Order};
use super::inspect::RangeInfo;
use crate::driver::CaptureStatus;
use crate::error::{Result, unless_exiting};
use crate::order::{Attachment, Capture, Hold, Stream};
use crate::range::{NodeId, Stamp};
use crate::units::{Address, MIB, SizeClass, StreamHandle};

/// A free of a block this large, or of a large one that leaves a hole this large, gets a fence
/// that other streams can wait for. Lower figures would slow threads down: eight that record
/// events at once take 3 µs for each.
const PROMPT_BLOCK: u64 = 8 * MIB;
const PROMPT_HOLE: u64 = 64 * MIB;

/// A stream that has used a block, and the capture that it is in.
type User = (Arc<Stream>, Option<Arc<Capture>>);

/// The work that comes before a free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FreeOrder {
    /// That of the allocating stream.
    Allocating,
    On(StreamHandle),
    /// None.
    Idle,
}

impl Device {
    /// Frees the block at `address` in heap `index`. On an attached stream it calls the driver
    /// only to ask about captures.
    #[inline(always)]
    pub fn free(&self, index: usize, address: Address, order: FreeOrder) -> Result<()> {
        let mut heap = self.heaps[index].lock();
        if let Some(node) = heap.ranges.find_block(address)
            && heap.is_usual(node)
            && self.is_in_order(&heap, order)
        {
            heap.free_usual(node);
            return Ok(());
        }
        drop(heap);
        self.free_carefully(index, address, order, None)
    }

    /// Whether the free is on the heap's own stream and needs only a stamp, and on a plain one a
    /// fence.
    #[inline(always)]
    fn is_in_order(&self, heap: &Heap, order: FreeOrder) -> bool {
        let (stream, driver) = (&*heap.stream, &*self.driver);
        let is_named = match order {
            FreeOrder::Allocating => false,
            FreeOrder::On(handle) if handle == stream.handle => true,
            FreeOrder::On(_) | FreeOrder::Idle => return false,
        };
        let is_current = || driver.current_context_id() == stream.context.handle.id;
        match heap.order {
            Order::Attached { .. } if stream.handle == StreamHandle::LEGACY => {
                !is_named || is_current()
            }
            Order::Attached { announces_captures } => {
                (announces_captures && !self.registry.has_announced_capture())
                    || driver.is_eager(stream.handle)
            }
            Order::Plain if !stream.is_reachable() || !is_current() => false,
            // The handle may belong to a newer stream by now.
            Order::Plain if is_named => {
                stream.id.is_some_and(|id| driver.is_eager_with_id(stream.handle, id))
            }
            Order::Plain => driver.is_eager(stream.handle),
            _ => false,
        }
    }

    /// Frees any block in any way. `announce` runs, under no lock, after the block has ended and
    /// before its address can be handed out again.
    #[inline(never)]
    pub fn free_carefully(
        &self,
        index: usize,
        address: Address,
        order: FreeOrder,
        announce: Option<&dyn Fn(&RangeInfo)>,
    ) -> Result<()> {
        let named = match order {
            FreeOrder::On(handle) => unless_exiting(self.identify(handle))?,
            FreeOrder::Allocating | FreeOrder::Idle => None,
        };
        let mut heap = self.heap(index);
        let Some(node) = heap.ranges.find_block(address) else {
            drop(heap);
            return Err(self.bad_pointer(index, address));
        };
        let allocating =
            (order == FreeOrder::Allocating).then(|| heap.stream_of(heap.ranges[node].label));
        let last = named.as_ref().map(|sighting| &sighting.stream).or(allocating);
        let others = heap.notes.get(&node).into_iter().flat_map(|notes| &notes.uses);
        // With no stream named, any that is not attached may be gone. Its context stands in for it.
        let is_unnamed = order == FreeOrder::On(StreamHandle::NONE);
        let (gone, others): (Vec<_>, Vec<_>) = others.partition(|stream| {
            is_unnamed && !matches!(*stream.attachment(), Attachment::Attached { .. })
        });
        let own = is_unnamed.then(|| heap.stream_of(heap.ranges[node].label));
        let covered = last.map(|stream| stream.context.handle.id);
        let contexts = own.into_iter().chain(gone).map(|stream| &stream.context);
        let uncovered = contexts.filter(|context| Some(context.handle.id) != covered);
        let drains: Vec<Hold> = uncovered.map(Hold::until_drained).collect();
        let users = last.into_iter().chain(others).map(|stream| {
            Ok((stream.clone(), unless_exiting(self.streams.capture_on(stream))?.flatten()))
        });
        let users = users.collect::<Result<Vec<User>>>()?;

        let info = announce.map(|_| self.describe_block(&heap, node));
        let mut notes = heap.end_block(node);
        notes.holds.extend(drains);
        if let (Some(announce), Some(info)) = (announce, info) {
            drop(heap);
            announce(&info);
            heap = self.heap(index);
            if !heap.ranges.is_held(node, address) {
                // Its context died meanwhile, and the heap was emptied.
                return Ok(());
            }
        }
        self.release_after(&mut heap, node, users, std::mem::take(&mut notes.holds));
        let is_overfull = heap.cache_excess() > 0;
        drop(heap);
        if is_overfull {
            self.shed(index, address);
        }
        Ok(())
    }

    /// Makes an ended block a hole, or pending if other streams or graphs may still use it.
    fn release_after(&self, heap: &mut Heap, node: NodeId, users: Vec<User>, mut holds: Vec<Hold>) {
        for (stream, capture) in users {
            if heap.order == Order::Graph && heap.follow_graphs(node, &stream, capture.as_ref()) {
                continue;
            }
            holds.extend(capture.map(Hold::Graph));
            if !heap.follow_stream(node, &stream) {
                holds.extend(self.streams.hold_work(&stream, heap.pool.options.no_stream_fence));
            }
        }
        if holds.is_empty() {
            heap.count_inactive(node);
            heap.ranges.release(node, Stamp::default());
        } else {
            heap.defer(node, holds);
        }
    }

    /// Notes that `handle` uses the block too, until it is freed.
    pub fn mark_used(&self, index: usize, address: Address, handle: StreamHandle) -> Result<()> {
        let sighting = self.identify(handle)?;
        let stream = sighting.stream;
        let capture = (sighting.status == CaptureStatus::Active)
            .then(|| self.streams.capture_of(&stream))
            .transpose()?;
        let mut heap = self.heap(index);
        let Some(node) = heap.ranges.find_block(address) else {
            drop(heap);
            return Err(self.bad_pointer(index, address));
        };
        // The heap of a capture already outlasts its graph.
        let capture = capture.filter(|new| heap.captures.iter().all(|own| own.id != new.id));
        let notes = heap.notes_mut(node);
        if let Some(capture) = capture
            && !matches!(notes.holds.last(), Some(Hold::Graph(last)) if last.id == capture.id)
        {
            notes.holds.retain(|hold| !hold.is_done());
            notes.holds.push(Hold::Graph(capture));
        }
        if !notes.uses.iter().any(|used| Arc::ptr_eq(used, &stream)) {
            notes.uses.push(stream);
        }
        Ok(())
    }
}

impl Heap {
    /// Whether freeing the block takes no more than its stream's order.
    #[inline(always)]
    fn is_usual(&self, block: NodeId) -> bool {
        let node = &self.ranges[block];
        !node.marked
            && node.label.stream == self.stream.serial
            && matches!(self.fit, Fit::Pages | Fit::Segments)
    }

    #[inline(always)]
    fn free_usual(&mut self, block: NodeId) {
        let node = &self.ranges[block];
        let (class, requested, len) = (node.class, node.label.requested, node.len);
        let stamp = self.stamp_free(block, class);
        self.ledger.free_and_deactivate(class, requested, len);
        self.pool.count(move |ledger| ledger.free_and_deactivate(class, requested, len));
        if class == SizeClass::Small && matches!(self.fit, Fit::Pages) {
            self.ranges.keep(block, stamp);
        } else {
            self.ranges.free(block, stamp);
        }
    }

    /// Ends a block and counts its free. Its range stays held and active.
    pub(super) fn end_block(&mut self, id: NodeId) -> Notes {
        let node = self.ranges[id];
        self.ranges.end(id);
        self.ledger.free(node.class, node.label.requested, node.len);
        self.pool.count(|ledger| ledger.free(node.class, node.label.requested, node.len));
        if node.label.stream != self.stream.serial
            && let Entry::Occupied(mut guest) = self.guests.entry(node.label.stream)
        {
            guest.get_mut().1 -= 1;
            if guest.get().1 == 0 {
                guest.remove();
            }
        }
        node.marked.then(|| self.notes.remove(&id)).flatten().unwrap_or_default()
    }

    /// Stamps the range if `stream` is the one whose order the heap follows; else false.
    fn follow_stream(&mut self, node: NodeId, stream: &Arc<Stream>) -> bool {
        if !self.is_stream_ordered() || !Arc::ptr_eq(stream, &self.stream) {
            return false;
        }
        let attachment = stream.attachment();
        let is_usable = stream.is_reachable() && stream.context.is_alive();
        if !is_usable || matches!(*attachment, Attachment::Detached(_)) {
            return false;
        }
        let Ok(_entry) = stream.context.enter() else { return false };
        let stamp = match stream.capture_status() {
            CaptureStatus::None => self.stamp_free(node, self.ranges[node].class),
            CaptureStatus::Active | CaptureStatus::Untouchable => self.timeline.stamp(),
        };
        self.ranges.restamp(node, stamp);
        true
    }

    /// Whether a heap of graphs may reuse at once what `stream` has used, stamping it if so.
    fn follow_graphs(
        &mut self,
        node: NodeId,
        stream: &Arc<Stream>,
        capture: Option<&Arc<Capture>>,
    ) -> bool {
        // The per-thread handle names the heap's stream only in that stream's thread and context.
        let is_own = stream.handle == self.stream.handle
            && stream.context.handle.id == self.stream.context.handle.id
            && stream.is_reachable()
            && self.stream.is_reachable();
        match capture {
            _ if !is_own => return false,
            Some(capture) if !self.pool.is_for_graphs => {
                return self.captures.iter().any(|own| own.id == capture.id);
            }
            Some(capture) => self.join_capture(capture.clone()),
            None => {
                let is_attached = matches!(*stream.attachment(), Attachment::Attached { .. });
                if !(self.pool.is_for_graphs && is_attached && Arc::ptr_eq(stream, &self.stream)) {
                    return false;
                }
            }
        }
        let stamp = self.timeline.stamp();
        self.ranges.restamp(node, stamp);
        true
    }

    /// The stamp for a free on the heap's own stream, which is not capturing.
    #[inline(always)]
    fn stamp_free(&mut self, node: NodeId, class: SizeClass) -> Stamp {
        let stamp = self.timeline.stamp();
        let may_be_wanted = self.has_siblings && class == SizeClass::Large;
        if self.order == Order::Plain || may_be_wanted || self.wants_fence {
            self.fence_free(node);
        }
        stamp
    }

    #[inline(never)]
    fn fence_free(&mut self, node: NodeId) {
        let len = self.ranges[node].len;
        let is_prompt = len >= PROMPT_BLOCK
            || (SizeClass::of(len) == SizeClass::Large
                && self.ranges.merged_len(node) >= PROMPT_HOLE);
        if self.order == Order::Plain {
            // With no id, the earlier fences may be those of a dead stream that had this handle.
            let stream = &*self.stream;
            if stream.id.is_some() || self.timeline.precede_with_last(stream.handle).is_ok() {
                self.timeline.fence(stream, is_prompt);
            }
        } else if std::mem::take(&mut self.wants_fence) || is_prompt {
            let stream = &*self.stream;
            // The legacy stream is the current context's, and may not be used beside every capture.
            if stream.handle != StreamHandle::LEGACY {
                self.timeline.fence(stream, true);
            } else if stream.context.is_alive()
                && let Ok(_entry) = stream.context.enter()
                && stream.capture_status() == CaptureStatus::None
            {
                self.timeline.fence(stream, true);
            }
        }
    }

    /// The stamp for memory that the heap's stream has just been made to wait for.
    pub(super) fn stamp_after_wait(&mut self) -> Stamp {
        let stamp = self.timeline.stamp();
        self.timeline.fence(&self.stream, true);
        stamp
    }
}
