//! One device. Its state has three owners: its streams, its pools and its memory. Each file here is one
//! job, and takes those that it uses. An allocation starts in [`cached`].
//!
//! # Lock order
//!
//! 1. The allocator's list of GPUs in use; then pools' contents, by rising id; then a [turn](crate::pools::Turn); then
//!    the device's imports.
//! 2. A stream's attachment, then the capture announcements. These may be held over a driver call.
//! 3. The table of pools, then heaps by rising index. These are not, but for asking what a handle names.
//! 4. The leaves: shared ledgers, budgets, the directory and the lists of heaps. The lock between
//!    moves and the removal of old mappings is one too, though it is held over driver calls.
//!
//! No lock or turn is held over a wait for the device, a plain free or a callback. The exceptions are
//! a pool's contents, over the copies of its own sleep and wake, and HIP's unmap, which waits for the
//! device and is among the reasons why pages are opt-in there.

mod allocate;
mod attach;
mod backlog;
mod bare;
mod cache_cap;
mod cached;
mod census;
mod checkpoint;
mod describe;
mod draining;
mod fencing;
mod free;
mod graphs;
mod guards;
mod last_resort;
mod new_pool;
mod outstanding;
mod overflow;
mod parking;
mod reclaim;
mod request;
mod returning;
mod route;
mod sharing;
mod sleep;
mod statistics;
mod supply;
mod tidy;
mod trim;
mod validate;
mod wake;

use std::sync::Arc;

pub use census::{Census, DeviceMap, HeapMap, Holder};
pub use checkpoint::SavedBlock;
pub use describe::{RangeInfo, RangeState};
pub use guards::{Checks, Overrun};
use new_pool::{OptionSource, PoolMaker};
pub use reclaim::Keep;
pub use request::{Block, Request};
pub use sharing::{Export, Sharing};
use statistics::Statistics;
pub use trim::{Occasion, Trim};

use crate::driver::{Driver, GpuUser, MemoryInfo, Properties};
use crate::error::{Error, Result};
pub use crate::heap::FreeOrder;
use crate::memory::{Access, Directory, Memory};
use crate::options::Limit;
use crate::order::{Context, Streams};
pub use crate::policy::BlockSpec;
use crate::pools::{Pool, PoolKind, Pools};
pub use crate::pools::{PoolChoice, PoolId, Shortcut, ShortcutKey, Shortcuts};
use crate::stats::{Counter, Foreign, HostFigure, Stats};
use crate::units::{Address, DeviceId, MAX_REQUEST, StreamHandle};

/// Where a method takes a heap's `index`, the directory has given that for the block's address.
pub struct Device {
    pub id: DeviceId,
    pub properties: Properties,
    pub driver: Arc<dyn Driver>,
    streams: Arc<Streams>,
    pools: Pools,
    memory: Memory,
    maker: PoolMaker,
}

impl Device {
    /// Calls no driver. `number` is its place among the allocator's devices.
    pub fn new(
        number: usize,
        properties: Properties,
        streams: Streams,
        directory: Arc<Directory>,
        options: OptionSource,
    ) -> Device {
        let (id, driver, streams) = (streams.device(), streams.driver().clone(), Arc::new(streams));
        let memory = Memory::new(number, properties.total_bytes, streams.clone(), directory);
        let (pools, maker) = (Pools::new(id, number), PoolMaker::new(options, &properties));
        Device { id, properties, driver, streams, pools, memory, maker }
    }

    pub fn is_initialized(&self) -> bool {
        self.pools.has_default()
    }

    /// The caller's context if it is on this device, else the primary one.
    pub fn context(&self) -> Result<Arc<Context>> {
        self.memory.context()
    }

    pub fn memory_info(&self) -> Result<MemoryInfo> {
        self.memory.info()
    }

    /// Memory already held above the limit stays until it is trimmed.
    pub fn set_limit(&self, limit: Limit) -> u64 {
        let bytes = limit.bytes(self.properties.total_bytes);
        self.memory.budget().set_limit(bytes);
        bytes
    }

    /// Says why the default pool could not overflow, if it exists and could not.
    pub fn check_overflow(&self) -> Result<()> {
        match self.pools.get(self.pools.default_id()) {
            Ok(pool) if self.id.kind.is_gpu() => {
                overflow::check_support(&self.memory, pool.strategy())
            }
            _ => Ok(()),
        }
    }

    /// For the pools that have no cap of their own. What has overflowed already stays.
    pub fn set_overflow_cap(&self, cap: Limit) {
        if self.id.kind.is_gpu() {
            self.memory.budget().set_overflow_cap(overflow::cap_in_bytes(cap));
        }
    }

    // Blocks.

    #[inline(always)]
    pub fn shortcut_key(&self, stream: StreamHandle, pool: PoolChoice) -> ShortcutKey {
        ShortcutKey { epoch: self.pools.epoch(), stream, pool }
    }

    #[inline(always)]
    pub fn allocate_cached(&self, shortcut: Shortcut, spec: BlockSpec) -> Option<Block> {
        cached::allocate(&self.streams, &self.pools, shortcut, spec)
    }

    pub fn allocate_slowly(&self, shortcuts: &Shortcuts, request: &Request) -> Result<Block> {
        self.default_pool()?;
        allocate::slowly(&self.streams, &self.pools, &self.memory, shortcuts, request)
    }

    pub fn may_overflow(&self, request: &Request) -> bool {
        let pool = self.pools.choose(request.pool, request.stream);
        pool.is_ok_and(|pool| overflow::is_allowed(&self.memory, &pool, request))
    }

    /// Whether more free memory on the card could help `request`, which no limit forbids then.
    pub fn is_short_of_free_memory(&self, request: &Request) -> bool {
        let pool = self.pools.choose(request.pool, request.stream);
        let room = pool.map_or(u64::MAX, |pool| self.memory.room(pool.budget()));
        let free = || self.memory_info().map_or(0, |memory| memory.free);
        request.block.bytes <= self.properties.total_bytes
            && room > free().saturating_sub(self.memory.headroom())
    }

    /// The bytes that have overflowed, and whether the device has room for them now.
    pub fn overflow_and_room(&self) -> (u64, bool) {
        let stats = self.stats();
        let on_host = stats[HostFigure::OverflowBytes];
        let has_room = |room| room >= on_host;
        (
            on_host,
            on_host == 0 || overflow::room_to_return(&self.memory, &stats).is_some_and(has_room),
        )
    }

    /// For a request that [`Device::may_overflow`], once every other step has failed.
    pub fn allocate_overflowing(&self, request: &Request) -> Result<Block> {
        overflow::allocate(&self.streams, &self.pools, &self.memory, request)
    }

    #[inline(always)]
    pub fn free_cached(&self, index: usize, address: Address, order: FreeOrder) -> Option<()> {
        cached::free(&self.streams, &self.pools, index, address, order)
    }

    /// `announce` runs after the block has ended, and before its address can be handed out again.
    pub fn free(
        &self,
        index: usize,
        address: Address,
        order: FreeOrder,
        announce: Option<&dyn Fn(&RangeInfo)>,
    ) -> Result<()> {
        free::carefully(&self.streams, &self.pools, &self.memory, index, address, order, announce)
    }

    pub fn mark_used(&self, index: usize, address: Address, stream: StreamHandle) -> Result<()> {
        free::mark_used(&self.streams, &self.pools, index, address, stream)
    }

    /// Gives back idle memory of `pool`, or of the whole device.
    pub fn trim(&self, pool: Option<PoolId>, trim: Trim) -> Result<()> {
        let pool = pool.map(|id| self.pools.get(id)).transpose()?;
        trim::trim(&self.pools, &self.memory, pool.as_deref(), trim)
    }

    /// About what a trim of the pool would give the driver.
    pub fn reclaimable_bytes(&self, pool: PoolId) -> Result<u64> {
        self.check_pool(pool)?;
        let heaps = self.pools.heaps_of(pool).into_iter();
        Ok(heaps.map(|index| cache_cap::reclaimable(&self.pools.heaps().lock(index))).sum())
    }

    /// Whether a trim could give anything back, given time.
    pub fn has_idle_pages(&self) -> bool {
        trim::has_anything_to_give(&self.pools, &self.memory)
    }

    /// For an allocator that is dropped. The process's own never is.
    pub fn dismantle(&self) -> Result<()> {
        if self.is_initialized() { tidy::dismantle(&self.pools, &self.memory) } else { Ok(()) }
    }

    // Streams.

    pub fn attach(&self, stream: StreamHandle, announces_captures: bool) -> Result<()> {
        attach::attach(&self.streams, &self.pools, stream, announces_captures)
    }

    pub fn detach(&self, stream: StreamHandle) -> Result<()> {
        attach::detach(&self.streams, &self.pools, stream)
    }

    pub fn begin_capture(&self) {
        self.streams.registry().begin_capture();
    }

    pub fn end_capture(&self) -> Result<()> {
        self.streams.registry().end_capture()
    }

    /// Waits for all work that could use this device's memory.
    pub fn wait_for_work(&self) -> Result<()> {
        draining::everything(&self.memory)
    }

    // Pools.

    /// The first call initialises the device.
    pub fn default_pool(&self) -> Result<PoolId> {
        self.maker.default_pool(&self.pools, &self.memory)
    }

    pub fn create_pool(&self, options: &str, is_for_graphs: bool) -> Result<PoolId> {
        let kind = if is_for_graphs { PoolKind::ForGraphs } else { PoolKind::Private };
        self.maker.private_pool(&self.pools, &self.memory, options, kind)
    }

    pub fn check_pool(&self, id: PoolId) -> Result<()> {
        self.pools.get(id).map(drop)
    }

    pub fn retain_pool(&self, id: PoolId) -> Result<()> {
        self.pools.retain(id)
    }

    pub fn release_pool(&self, id: PoolId) -> Result<()> {
        if let Some(pool) = self.pools.release(id)? {
            // The reference is gone either way; what the driver refuses is offered again later.
            let _ = trim::released_pool(&self.pools, &self.memory, &pool);
            // Nothing else would wake those that it put to sleep.
            let mut followers = self.pools.followers_of(id);
            followers.retain(|pool| self.pools.is_asleep(pool.id()));
            let _ = wake::wake_pools(&self.pools, &self.memory, &followers);
        }
        Ok(())
    }

    pub fn route_stream(&self, stream: StreamHandle, pool: Option<PoolId>) -> Result<()> {
        self.pools.route_stream(stream, pool)
    }

    pub fn save_pool(&self, id: PoolId) -> Result<Vec<SavedBlock>> {
        checkpoint::save(&self.pools, id)
    }

    /// Returns the blocks that it freed, then those that it made.
    pub fn restore_pool(&self, id: PoolId, saved: &[SavedBlock]) -> Result<[Vec<RangeInfo>; 2]> {
        checkpoint::restore(&self.pools, &self.memory, id, saved)
    }

    pub fn sleep(&self, id: PoolId, keeps_contents: bool) -> Result<()> {
        sleep::sleep(&self.pools, &self.memory, id, keeps_contents)
    }

    pub fn wake(&self, id: PoolId) -> Result<()> {
        wake::wake(&self.pools, &self.memory, id)
    }

    pub fn sleep_with(&self, id: PoolId, leader: Option<PoolId>) -> Result<()> {
        self.pools.set_leader(id, leader)
    }

    // Sharing, and the opt-in checks.

    pub fn sharing(&self) -> Sharing<'_> {
        Sharing::new(&self.pools, &self.memory)
    }

    pub fn open_to(&self, peer: &Device) -> Result<()> {
        self.sharing().open_to(&peer.memory)
    }

    pub fn access(&self) -> &Arc<Access> {
        self.memory.access()
    }

    pub fn peer_contexts(&self) -> Result<Vec<Arc<Context>>> {
        sharing::peer_contexts(&self.streams, &self.memory)
    }

    pub fn checks(&self) -> Checks<'_> {
        Checks::new(&self.streams, &self.pools, &self.memory)
    }

    // Figures.

    pub fn reserved_bytes(&self) -> u64 {
        self.memory.budget().reserved()
    }

    fn statistics<'a>(&'a self, pool: Option<&'a Pool>) -> Statistics<'a> {
        Statistics::of(&self.pools, &self.memory, pool)
    }

    /// The bytes allocated and reserved now.
    pub fn usage(&self) -> (u64, u64) {
        self.statistics(None).usage()
    }

    pub fn stats(&self) -> Stats {
        self.pool_stats(self.pools.default_id()).unwrap_or_default()
    }

    pub fn pool_stats(&self, id: PoolId) -> Result<Stats> {
        let mut stats = self.statistics(Some(&*self.pools.get(id)?)).read();
        stats.strategy_fallback = self.maker.has_fallen_back();
        Ok(stats)
    }

    /// Counts what another allocator holds now, in place of what it held before.
    pub fn set_foreign(&self, held: &Stats) -> Result<()> {
        let held = Foreign::of(held, MAX_REQUEST)
            .ok_or_else(|| Error::invalid_argument("a figure is more than any device can hold"))?;
        self.default_pool().map(|_| self.statistics(None).set_foreign(held))
    }

    pub fn reset_stats(&self, peaks: bool, sums: bool) {
        self.statistics(None).reset(peaks, sums);
    }

    pub fn reset_pool_stats(&self, id: PoolId, peaks: bool, sums: bool) -> Result<()> {
        self.pools.get(id).map(|pool| self.statistics(Some(&pool)).reset(peaks, sums))
    }

    pub fn count_foreign_overflow(&self, change: i64) -> Result<()> {
        overflow::count_foreign(
            &self.pools,
            &self.memory,
            &*self.pools.get(self.default_pool()?)?,
            change,
        )
    }

    /// Counts a request that has failed for good.
    pub fn count_out_of_memory(&self, request: &Request) {
        let memory = &self.memory;
        match self.pools.choose(request.pool, request.stream) {
            Ok(pool) => memory.count(pool.budget(), Counter::Ooms, 1),
            Err(_) => memory.budget().in_book(|book| book.count(Counter::Ooms, 1)),
        }
    }

    pub fn block_around(&self, index: usize, address: Address) -> Result<RangeInfo> {
        describe::block_around(&self.pools.heaps().lock(index), address)
    }

    pub fn ranges(&self) -> Vec<RangeInfo> {
        describe::ranges(&self.pools)
    }

    pub fn holders(&self) -> Vec<Holder> {
        census::holders(&self.pools)
    }

    pub fn census(&self, request: &Request) -> (Census, Vec<Holder>) {
        census::census(&self.pools, &self.memory, request)
    }

    /// The processes that hold memory here, this one included, as far as the driver tells.
    pub fn users(&self) -> Vec<GpuUser> {
        self.memory.driver().users(self.properties.uuid)
    }

    /// How much host memory overflow could have.
    pub fn host_room(&self) -> u64 {
        if self.properties.knows_host_pages { self.memory.driver().host_room(0) } else { 0 }
    }

    pub fn map(&self) -> DeviceMap {
        census::map(&self.pools, &self.memory)
    }

    /// The most heaps that it has had at once.
    pub fn heap_slots(&self) -> usize {
        self.pools.heaps().count()
    }

    /// Names the rule that is broken, if one is. No other call may be in progress.
    pub fn validate(&self) -> std::result::Result<(), &'static str> {
        validate::validate(&self.pools, &self.memory)
    }
}
