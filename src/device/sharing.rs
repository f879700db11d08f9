//! Letting others use a device's memory: peers, other processes, and libraries that register it.

use std::sync::Arc;

use super::describe::{block_around, find_block};
use crate::driver::Driver;
use crate::driver::system::has_ended;
use crate::error::{Error, Result};
use crate::heap::Heap;
use crate::memory::{Extent, Memory, OnHost, Page};
use crate::order::{Context, Streams, add_contexts};
use crate::pools::Pools;
use crate::range::NodeId;
use crate::units::{Address, Span};

/// The contexts on other GPUs whose work may use this device's pages.
pub fn peer_contexts(streams: &Streams, memory: &Memory) -> Result<Vec<Arc<Context>>> {
    let mut contexts = Vec::new();
    for gpu in memory.access().other_gpus() {
        if memory.driver().has_context(gpu) {
            contexts.push(streams.context_for(gpu)?);
        }
        add_contexts(&mut contexts, &streams.registry_of(gpu).contexts());
    }
    Ok(contexts)
}

/// Host pages leave when their block is freed, and change when its pool wakes.
fn refuse_overflowed(heap: &Heap, block: Span, use_of_it: &str) -> Result<()> {
    if heap.extents().has_overflow_under(block) {
        return Err(Error::invalid_state(format!(
            "the block has overflowed to the host, so it cannot be {use_of_it} until its pool is woken"
        )));
    }
    Ok(())
}

/// What another process needs in order to open a block. It holds while the block is live.
pub struct Export {
    /// The usable bytes, without any guard.
    pub block: Span,
    /// The plain allocation, or the whole pages, around it.
    pub memory: Span,
    /// Side by side, in address order. A plain allocation has none.
    pub pages: Vec<Page>,
    heap: usize,
    key: u128,
}

impl Export {
    pub fn gone() -> Error {
        Error::invalid_argument("the shared block has been freed")
    }
}

fn asleep() -> Error {
    Error::invalid_state("the block's pool is asleep")
}

fn find_exported(heap: &Heap, address: Address, key: u128) -> Result<NodeId> {
    let has_key =
        |node: &NodeId| heap.notes().get(node).is_some_and(|notes| notes.export == Some(key));
    heap.ranges().find_block(address).filter(has_key).ok_or_else(Export::gone)
}

/// Where a method takes a heap's `index`, the directory has given that for the block's address.
pub struct Sharing<'a> {
    pools: &'a Pools,
    memory: &'a Memory,
}

impl<'a> Sharing<'a> {
    pub(super) fn new(pools: &'a Pools, memory: &'a Memory) -> Sharing<'a> {
        Sharing { pools, memory }
    }

    /// Lets `peer` use this device's memory, old and future.
    pub(super) fn open_to(&self, peer: &Memory) -> Result<()> {
        if !self.memory.driver().can_access_peer(peer.device().index, self.memory.device().index)? {
            return Err(Error::unsupported(format!(
                "{} cannot access {}",
                peer.device(),
                self.memory.device()
            )));
        }
        let peer_context = peer.context()?;
        self.open_mapped_pages(peer.device().index)?;
        self.memory.open_allocations_to(peer_context)
    }

    /// Lets `gpu` use this device's pages, old and future, if the hardware allows. The driver's own peer
    /// access stays off, or the program's call to enable it would fail.
    pub fn open_pages_to(&self, gpu: u32) -> Result<()> {
        if !self.memory.driver().can_access_peer(gpu, self.memory.device().index)? {
            return Ok(());
        }
        self.open_mapped_pages(gpu)
    }

    fn open_mapped_pages(&self, gpu: u32) -> Result<()> {
        // No page is mapped meanwhile, by a wake or for a request.
        let all = self.pools.all();
        let _contents: Vec<_> = all.iter().map(|pool| pool.lock_contents()).collect();
        let _turn = self.pools.turn_alone();
        let mut mapped = Vec::new();
        for heap in self.pools.heaps().each() {
            mapped.extend(
                heap.extents()
                    .iter()
                    .filter(|extent| {
                        extent.page().is_some()
                            || extent.backing.on_host().is_some_and(OnHost::is_mapped)
                    })
                    .map(|extent| extent.span),
            );
        }
        self.memory.open_pages_to(gpu, &mapped)
    }

    /// Keeps the memory under `span`, which lies in one live block of heap `index`, in place.
    pub fn add_anchor(&self, index: usize, span: Span) -> Result<()> {
        let mut heap = self.pools.heaps().open(index);
        let block = block_around(&heap, span.start)?.span;
        if span.len == 0 || span.len > block.end() - span.start {
            return Err(Error::invalid_argument("an anchor must be a part of one live block"));
        }
        refuse_overflowed(&heap, block, "anchored")?;
        heap.add_anchor(span);
        Ok(())
    }

    pub fn remove_anchor(&self, index: usize, span: Span) -> Result<()> {
        if !self.pools.heaps().open(index).unanchor(span) {
            return Err(Error::invalid_argument(format!(
                "no anchor of that size is at {}",
                span.start
            )));
        }
        Ok(())
    }

    /// The pool of heap `index` cannot go to sleep meanwhile.
    fn while_awake<T>(&self, index: usize, action: impl FnOnce() -> Result<T>) -> Result<T> {
        let pool = self.pools.heaps().lock(index).pool().id();
        self.pools
            .with_sleep_state(pool, |is_asleep| if is_asleep { Err(asleep()) } else { action() })
    }

    /// Until [`Sharing::remove_importer`], or the end of `process`, the block's pool cannot sleep.
    pub fn add_importer(&self, export: &Export, process: i32) -> Result<()> {
        self.while_awake(export.heap, || {
            let mut heap = self.pools.heaps().open(export.heap);
            let node = find_exported(&heap, export.block.start, export.key)?;
            // It may have slept and woken since its pages were listed.
            let pages = heap.extents().under(export.block).filter_map(Extent::page);
            pages.eq(export.pages.iter().copied()).then_some(()).ok_or_else(asleep)?;
            let importers = &mut heap.notes_mut(node).importers;
            importers.retain(|&known| !has_ended(known));
            importers.push(process);
            Ok(())
        })
    }

    pub fn remove_importer(&self, export: &Export, process: i32) -> Result<()> {
        let mut heap = self.pools.heaps().open(export.heap);
        let node = find_exported(&heap, export.block.start, export.key)?;
        let importers = &mut heap.notes_mut(node).importers;
        importers.iter().position(|&known| known == process).map(|at| importers.swap_remove(at));
        Ok(())
    }

    /// Gives the block at `address` in heap `index` this key unless it has one. Returns its key.
    pub fn export(&self, index: usize, address: Address, key: u128) -> Result<u128> {
        self.while_awake(index, || {
            let (mut heap, node) = find_block(self.pools, index, address)?;
            refuse_overflowed(&heap, heap.ranges()[node].span(), "shared")?;
            Ok(*heap.notes_mut(node).export.get_or_insert(key))
        })
    }

    pub fn find_export(&self, index: usize, address: Address, key: u128) -> Result<Export> {
        let heap = self.pools.heaps().open(index);
        let node = &heap.ranges()[find_exported(&heap, address, key)?];
        let len = if heap.pool().options().pads_blocks() { node.label.requested } else { node.len };
        let block = Span { start: address, len };
        if heap.extents().is_asleep_under(block) {
            return Err(asleep());
        }
        let under = || heap.extents().under(block);
        let memory = under().fold(block, |all, Extent { span, .. }| {
            Span::between(all.start.min(span.start), all.end().max(span.end()))
        });
        Ok(Export {
            block,
            memory,
            pages: under().filter_map(Extent::page).collect(),
            heap: index,
            key,
        })
    }

    /// Runs `action` in the block's context if the block is still live. Its memory stays meanwhile,
    /// even if it is freed.
    pub fn while_exported<T>(
        &self,
        export: &Export,
        action: impl FnOnce(&dyn Driver) -> Result<T>,
    ) -> Result<T> {
        let heap = self.pools.heaps().open(export.heap);
        find_exported(&heap, export.block.start, export.key)?;
        let context = heap.stream().context.clone();
        heap.while_anchored(export.block, || {
            self.memory
                .context_like(&context)?
                .enter()
                .and_then(|_entry| action(self.memory.driver()))
        })
    }
}
