//! What the layer of parked blocks asks of a device.

use std::sync::Arc;

use super::describe::find_block;
use super::{Device, PoolId, Request};
use crate::error::{Error, Result};
use crate::order::{ResolvedStream, Stream};
use crate::pools::HeapGuard;
use crate::range::NodeId;
use crate::units::{Address, StreamHandle};

impl Device {
    pub fn resolve(&self, stream: StreamHandle) -> Result<ResolvedStream> {
        self.streams.resolve(stream)
    }

    /// Marks a live block as parked under `handle`, after the work of `stream` alone.
    pub fn mark_parked(&self, address: Address, handle: u64, stream: &Stream) -> Result<()> {
        let gone = || Error::invalid_state(format!("{address} has just been freed"));
        let index = self.memory.heap_at(address).ok_or_else(gone)?;
        let (mut heap, node) = find_block(&self.pools, index, address)?;
        let notes = heap.notes_mut(node);
        if notes.parked_as.is_some() {
            return Err(Error::invalid_state(format!("{address} is parked already")));
        }
        if notes.uses.iter().any(|user| user.handle != stream.handle) {
            return Err(Error::unsupported("a block that another stream uses cannot be parked"));
        }
        (notes.parked_as, notes.uses) = (Some(handle), Vec::new());
        Ok(())
    }

    fn find_parked(&self, address: Address, handle: u64) -> Option<(HeapGuard<'_>, NodeId)> {
        let found = find_block(&self.pools, self.memory.heap_at(address)?, address).ok();
        found.filter(|(heap, node)| heap.parked_as(*node) == Some(handle))
    }

    pub fn still_has_parked(&self, address: Address, handle: u64) -> bool {
        let mortal = |heap: HeapGuard<'_>| {
            heap.strategy().belongs_to_a_context().then(|| heap.stream().context.clone())
        };
        let found = self.find_parked(address, handle).map(|(heap, _)| mortal(heap));
        found.is_some_and(|context| context.is_none_or(|context| context.is_alive()))
    }

    /// Makes it an ordinary block again, and that of `stream` if there is one. False if it is gone.
    pub fn unmark_parked(
        &self,
        address: Address,
        handle: u64,
        stream: Option<&Arc<Stream>>,
    ) -> bool {
        let Some((mut heap, node)) = self.find_parked(address, handle) else { return false };
        heap.notes_mut(node).parked_as = None;
        if let Some(stream) = stream {
            heap.notes_mut(node).uses.clear();
            heap.assign_stream(node, stream);
        }
        true
    }

    /// The most that it could hold now.
    pub fn capacity(&self) -> u64 {
        let free = self.memory_info().map_or(0, |memory| memory.free);
        let may_overflow = self.memory.host_pages().overflow_cap(self.memory.budget()) > 0;
        let left_free = if may_overflow { self.memory.headroom() } else { 0 };
        self.memory.budget().limit().min(self.reserved_bytes() + free.saturating_sub(left_free))
    }

    /// The bytes of live blocks, but for what has overflowed or is asleep.
    pub fn live_bytes_here(&self) -> u64 {
        let elsewhere = |heap: HeapGuard<'_>| heap.extents().off_device_bytes();
        self.usage().0.saturating_sub(self.pools.heaps().each().map(elsewhere).sum())
    }

    /// The private pool of `request`, if its own limit leaves no room for that.
    pub fn pool_at_its_limit(&self, request: &Request) -> Option<PoolId> {
        let pool = self.pools.choose(request.pool, request.stream).ok()?;
        pool.private_id().filter(|_| pool.budget().room() < request.block.bytes)
    }

    /// `None` is the default pool.
    pub fn is_asleep(&self, pool: Option<PoolId>) -> bool {
        self.pools.is_asleep(pool.unwrap_or(self.pools.default_id()))
    }

    /// Counts pinned memory for parked blocks. For a rise, a context is entered.
    pub fn count_parking_memory(&self, change: i64) -> Result<()> {
        let _turn = (change > 0).then(|| self.pools.turn_alone());
        self.memory.host_pages().count_parking(change)
    }

    pub fn note_parked(&self, in_all: u64, on_host: u64) {
        self.memory.budget().in_book(|book| book.note_parked(in_all, on_host));
    }
}
