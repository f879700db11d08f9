//! The opt-in checks on blocks: guard zones, poison, and what compute-sanitizer is told.
//!
//! A graph reuses its heaps' memory at every replay, unseen by us, so their blocks get none. The
//! pool's contents are locked while a block's memory is touched, which keeps it from sleeping.

use std::sync::{Arc, Once};

use parking_lot::MutexGuard;

use super::describe::{RangeInfo, describe_block};
use super::draining;
use super::request::Block;
use crate::driver::sanitizer::Sanitizer;
use crate::driver::system::warn;
use crate::driver::{CaptureStatus, Place};
use crate::error::Result;
use crate::heap::FreeOrder;
use crate::memory::Memory;
use crate::order::{Attachment, Stream, Streams, add_contexts};
use crate::policy::BlockSpec;
use crate::pools::{Pool, Pools};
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

/// Where a method takes a heap's `index`, the directory has given that for the block's address.
pub struct Checks<'a> {
    streams: &'a Streams,
    pools: &'a Pools,
    memory: &'a Memory,
}

impl<'a> Checks<'a> {
    pub(super) fn new(streams: &'a Streams, pools: &'a Pools, memory: &'a Memory) -> Checks<'a> {
        Checks { streams, pools, memory }
    }

    fn pool_of(&self, index: usize) -> Arc<Pool> {
        self.pools.heaps().lock(index).pool().clone()
    }

    /// Readies a block that has just been placed, and returns the part that may be used.
    pub fn start(&self, index: usize, block: Block) -> Result<Block> {
        let pool = self.pool_of(index);
        let _contents = pool.lock_contents();
        let heap = self.pools.heaps().open(index);
        let Some(node) = heap.ranges().find_block(block.start) else { return Ok(block) };
        let (info, stream) = (describe_block(&heap, node), heap.stream_of(node).clone());
        let is_checked = !heap.is_for_graphs() && !heap.extents().is_asleep_under(block);
        let is_finished = heap.timeline().has_passed(heap.ranges()[node].stamp);
        let mut is_guarded = is_checked && pool.options().guards;
        drop(heap);

        let _entry = stream.context.enter()?;
        if let Some(mut sanitizer) = self.sanitizer(&pool) {
            // The tool watches the padding, and would report our own visits.
            is_guarded = false;
            // A block that a graph used has stayed since its free.
            sanitizer.remove_blocks(info.run, info.span);
            sanitizer.add_block(info.run, contents(&info));
            if is_checked { sanitizer.fence_in(info.run) } else { sanitizer.open_up(info.run) }
        }
        // Where the stream takes no fill, its earlier work may still be using the memory.
        let is_poisoned = is_checked && pool.options().poison;
        if is_poisoned && !self.fill_on(&stream, contents(&info), POISON_NEW)? && is_finished {
            self.paint(contents(&info), POISON_NEW)?;
        }
        if is_guarded {
            // No queued work uses it, since with guards every free waits for the device.
            self.paint(guard_zone(&info), GUARD)?;
            self.pools.heaps().open(index).notes_mut(node).is_guarded = true;
        }
        Ok(if pool.options().pads_blocks() { contents(&info) } else { block })
    }

    /// Comes before a block's free, which reports a bad pointer or stream. It may wait for the device.
    pub fn end(&self, index: usize, address: Address, order: FreeOrder) -> Result<Option<Overrun>> {
        let named = match order {
            FreeOrder::On(handle) => Some(self.streams.resolve(handle)?.stream),
            FreeOrder::Allocating | FreeOrder::Cached | FreeOrder::Idle => None,
        };
        let heap = self.pools.heaps().open(index);
        let node = heap
            .ranges()
            .find_block(address)
            .filter(|&node| !heap.is_for_graphs() && heap.parked_as(node).is_none());
        let Some(node) = node else { return Ok(None) };
        let (block, pool) = (describe_block(&heap, node), heap.pool().clone());
        let own = heap.stream_of(node).clone();
        let last = named
            .or((order.follows_allocating_stream() && !order.spares(&own)).then(|| own.clone()));
        let notes = heap.notes().get(&node);
        let mut users = notes.map_or(Vec::new(), |notes| notes.uses.clone());
        let mut graph_uses_it = notes.is_some_and(|notes| !notes.holds.is_empty());
        drop(heap);
        let is_shared = !users.is_empty();
        users.extend(last.clone());
        for stream in &users {
            graph_uses_it |= self.streams.capture_on(stream)?.is_some();
        }
        if !own.context.is_alive() {
            return Ok(None);
        }
        let mut contexts = self.memory.all_contexts();
        add_contexts(&mut contexts, users.iter().chain([&own]).map(|stream| &stream.context));

        if pool.options().poison && !graph_uses_it {
            // In stream order where that is enough, so that a missing wait still shows.
            let poison = |stream| {
                let _contents = pool.lock_contents();
                if self.pools.heaps().lock(index).extents().is_asleep_under(block.span) {
                    return Ok(true);
                }
                match stream {
                    Some(stream) => self.fill_on(stream, contents(&block), POISON_FREED),
                    None => own.context.enter().and_then(|_entry| {
                        self.paint(contents(&block), POISON_FREED).map(|()| true)
                    }),
                }
            };
            if is_shared || last.is_none() || !poison(last.as_deref())? {
                draining::contexts(self.memory, &contexts)?;
                poison(None)?;
            }
        }
        if !pool.options().pads_blocks() {
            return Ok(None);
        }
        draining::contexts(self.memory, &contexts)?;
        if let Some(mut sanitizer) = self.sanitizer(&pool).filter(|_| !graph_uses_it) {
            sanitizer.remove_blocks(block.run, block.span);
        }
        self.check_guard(index, address, true)
    }

    /// Checks every live block's guard. The caller has waited for the devices.
    pub fn all_guards(&self) -> Result<Vec<Overrun>> {
        let mut guarded = Vec::new();
        for heap in self.pools.heaps().each() {
            let notes = heap.notes().iter().filter(|(_, notes)| notes.is_guarded);
            guarded.extend(notes.map(|(&node, _)| (heap.ranges()[node].start, heap.index())));
        }
        guarded.sort_unstable();
        let checked =
            guarded.into_iter().map(|(start, index)| self.check_guard(index, start, false));
        checked.filter_map(Result::transpose).collect()
    }

    /// A damaged guard that stays in use is mended, so that each overrun is found once.
    fn check_guard(&self, index: usize, start: Address, is_last: bool) -> Result<Option<Overrun>> {
        let pool = self.pool_of(index);
        let _contents = pool.lock_contents();
        let mut heap = self.pools.heaps().open(index);
        let is_guarded = |node: &_| heap.notes().get(node).is_some_and(|notes| notes.is_guarded);
        let Some(node) = heap.ranges().find_block(start).filter(is_guarded) else {
            return Ok(None);
        };
        heap.notes_mut(node).is_guarded = !is_last;
        let (block, context) = (describe_block(&heap, node), heap.stream().context.clone());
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
            self.memory.driver().read(guard.start, &mut bytes)?;
            let mut changed = (0..).zip(bytes).filter(|&(_, byte)| byte != GUARD).map(|(at, _)| at);
            let Some(first) = changed.next() else { return Ok(None) };
            let damage = Span {
                start: guard.start + first,
                len: changed.last().unwrap_or(first) - first + 1,
            };
            self.paint(guard, GUARD)?;
            Ok(Some(Overrun { block, damage }))
        })
    }

    /// Fills `span` at once. A context is entered.
    fn paint(&self, span: Span, byte: u8) -> Result<()> {
        let bytes = vec![byte; span.len.min(LARGEST_COPY) as usize];
        (0..span.len).step_by(LARGEST_COPY as usize).try_for_each(|offset| {
            let len = (span.len - offset).min(LARGEST_COPY);
            self.memory.driver().write(span.start + offset, &bytes[..len as usize])
        })
    }

    /// False if the stream cannot take the work now, or does not order the memory's use.
    fn fill_on(&self, stream: &Stream, span: Span, byte: u8) -> Result<bool> {
        let attachment = stream.attachment();
        let is_here = self.memory.place() == Place::Device
            && stream.context.handle.device == self.memory.device().index;
        let is_gone = matches!(*attachment, Attachment::Detached(_)) || !stream.context.is_alive();
        if !is_here || is_gone || !stream.is_reachable() {
            return Ok(false);
        }
        let _entry = stream.context.enter()?;
        if stream.capture_status() != CaptureStatus::None {
            return Ok(false);
        }
        self.memory.driver().fill(span, byte, stream.handle).map(|()| true)
    }

    fn sanitizer(&self, pool: &Pool) -> Option<MutexGuard<'static, Sanitizer>> {
        static TOLD_OF_PAGES: Once = Once::new();
        if !pool.options().sanitizer || self.memory.device().kind != Kind::Cuda {
            return None;
        }
        if pool.strategy().has_pages() {
            TOLD_OF_PAGES.call_once(|| {
                warn("compute-sanitizer cannot see the blocks of the strategy pages")
            });
            return None;
        }
        Sanitizer::attached(|| {
            warn("the option sanitizer is set, but compute-sanitizer is not attached")
        })
    }
}
