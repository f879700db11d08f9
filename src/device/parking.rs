//! What the layer of parked blocks asks of a device.

use super::{Device, PoolId, Request};
use crate::error::Result;
use crate::order::ResolvedStream;
use crate::pools::HeapGuard;
use crate::units::StreamHandle;

impl Device {
    pub fn resolve(&self, stream: StreamHandle) -> Result<ResolvedStream> {
        self.streams.resolve(stream)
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
        let elsewhere =
            |heap: HeapGuard<'_>| heap.extents().overflow_bytes() + heap.extents().asleep_bytes();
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
