//! Letting others use a device's memory: peers, other processes, and libraries that register it.

use std::sync::Arc;

use super::describe::{block_around, find_block};
use super::parts::Parts;
use crate::driver::Driver;
use crate::error::{Error, Result};
use crate::heap::Heap;
use crate::memory::{Extent, OnHost, Page};
use crate::order::{Context, add_contexts};
use crate::range::NodeId;
use crate::units::{Address, Span};

/// Lets `peer` use this device's memory, old and future.
pub fn open_to(parts: &Parts, peer: &Parts) -> Result<()> {
    if !parts.driver.can_access_peer(peer.id.index, parts.id.index)? {
        return Err(Error::unsupported(format!("{} cannot access {}", peer.id, parts.id)));
    }
    let peer_context = peer.context()?;
    open_mapped_pages(parts, peer.id.index)?;
    parts.memory.open_allocations_to(peer_context)
}

/// Lets `gpu` use this device's pages, old and future, if the hardware allows. The driver's own peer
/// access stays off, or the program's call to enable it would fail.
pub fn open_pages_to(parts: &Parts, gpu: u32) -> Result<()> {
    if !parts.driver.can_access_peer(gpu, parts.id.index)? {
        return Ok(());
    }
    open_mapped_pages(parts, gpu)
}

/// The contexts on other GPUs whose work may use this device's pages.
pub fn peer_contexts(parts: &Parts) -> Result<Vec<Arc<Context>>> {
    let mut contexts = Vec::new();
    for gpu in parts.memory.access().other_gpus() {
        if parts.driver.has_context(gpu) {
            contexts.push(parts.streams.context_for(gpu)?);
        }
        add_contexts(&mut contexts, &parts.streams.registry(gpu).contexts());
    }
    Ok(contexts)
}

fn open_mapped_pages(parts: &Parts, gpu: u32) -> Result<()> {
    // No page is mapped meanwhile, by a wake or for a request.
    let pools = parts.pools.all();
    let _contents: Vec<_> = pools.iter().map(|pool| pool.lock_contents()).collect();
    let _turn = parts.turns.alone();
    let mut mapped = Vec::new();
    for heap in parts.pools.heaps().each() {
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
    parts.memory.open_pages_to(gpu, &mapped)
}

/// Keeps the memory under `span`, which lies in one live block of heap `index`, in place.
pub fn add_anchor(parts: &Parts, index: usize, span: Span) -> Result<()> {
    let mut heap = parts.pools.heaps().open(index);
    let block = block_around(parts, &heap, span.start)?.span;
    if span.len == 0 || span.len > block.end() - span.start {
        return Err(Error::invalid_argument("an anchor must be a part of one live block"));
    }
    refuse_overflowed(&heap, block, "anchored")?;
    heap.add_anchor(span);
    Ok(())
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

pub fn remove_anchor(parts: &Parts, index: usize, span: Span) -> Result<()> {
    if !parts.pools.heaps().open(index).unanchor(span) {
        return Err(Error::invalid_argument(format!(
            "no anchor of that size is at {}",
            span.start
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

fn find_exported(heap: &Heap, address: Address, key: u128) -> Result<NodeId> {
    let has_key =
        |node: &NodeId| heap.notes().get(node).is_some_and(|notes| notes.export == Some(key));
    heap.ranges().find_block(address).filter(has_key).ok_or_else(Export::gone)
}

/// Gives the block at `address` in heap `index` this key unless it has one. Returns its key.
pub fn export(parts: &Parts, index: usize, address: Address, key: u128) -> Result<u128> {
    let pool = find_block(parts, index, address)?.0.pool().id();
    parts.pools.with_sleep_state(pool, |is_asleep| {
        if is_asleep {
            return Err(Error::invalid_state("the block's pool is asleep"));
        }
        let (mut heap, node) = find_block(parts, index, address)?;
        refuse_overflowed(&heap, heap.ranges()[node].span(), "shared")?;
        Ok(*heap.notes_mut(node).export.get_or_insert(key))
    })
}

pub fn find_export(parts: &Parts, index: usize, address: Address, key: u128) -> Result<Export> {
    let heap = parts.pools.heaps().open(index);
    let node = &heap.ranges()[find_exported(&heap, address, key)?];
    let len = if heap.pool().options().pads_blocks() { node.label.requested } else { node.len };
    let block = Span { start: address, len };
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
    parts: &Parts,
    export: &Export,
    action: impl FnOnce(&dyn Driver) -> Result<T>,
) -> Result<T> {
    let heap = parts.pools.heaps().open(export.heap);
    find_exported(&heap, export.block.start, export.key)?;
    let context = heap.stream().context.clone();
    heap.while_anchored(export.block, || {
        parts.memory.context_like(&context)?.enter().and_then(|_entry| action(&*parts.driver))
    })
}
