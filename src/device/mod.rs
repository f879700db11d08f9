//! One device. [`Device`] is a front: its state belongs to `memory`, `pools` and the heaps, and
//! each file here is one job written over their verbs. An allocation starts in [`cached`].
//!
//! # Lock order
//!
//! 1. The allocator's list of GPUs in use; then pools' contents, by rising id; then a [turn](parts::Turns); then
//!    the device's imports.
//! 2. A stream's attachment, then the capture announcements. These may be held over a driver call.
//! 3. The table of pools, then heaps by rising index. These never are.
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
mod guards;
mod last_resort;
mod new_pool;
mod outstanding;
mod overflow;
mod parts;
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
pub use guards::Overrun;
use new_pool::{OptionSource, PoolMaker};
pub use parts::{Block, Request};
use parts::{Parts, Turns};
pub use sharing::Export;
pub use trim::{Keep, Patience, Trim};

use crate::driver::{Driver, GpuUser, MemoryInfo, Properties};
use crate::error::{Error, Result};
pub use crate::heap::FreeOrder;
use crate::memory::{Access, Directory, Memory};
use crate::options::Limit;
use crate::order::{Context, Streams};
pub use crate::policy::BlockSpec;
use crate::policy::tuning::HEADROOM;
pub use crate::pools::{PoolChoice, PoolId, Shortcut, ShortcutKey, Shortcuts};
use crate::pools::{PoolKind, Pools};
use crate::stats::{Counter, Foreign, Stats};
use crate::units::{Address, DeviceId, MAX_REQUEST, Span, StreamHandle};

pub struct DeviceSpec {
    pub id: DeviceId,
    /// Its place among the allocator's devices.
    pub slot: usize,
    pub properties: Properties,
    pub driver: Arc<dyn Driver>,
    pub streams: Arc<Streams>,
    pub directory: Arc<Directory>,
    pub options: OptionSource,
}

/// Where a method takes a heap's `index`, the directory has given that for the block's address.
pub struct Device {
    pub id: DeviceId,
    pub properties: Properties,
    pub driver: Arc<dyn Driver>,
    parts: Parts,
    maker: PoolMaker,
}

impl Device {
    /// Calls no driver.
    pub fn new(spec: DeviceSpec) -> Device {
        let DeviceSpec { id, slot, properties, driver, streams, directory, options } = spec;
        let (total_bytes, contexts) = (properties.total_bytes, streams.clone());
        let any_context = Box::new(move || contexts.context_for(id.index));
        let parts = Parts {
            id,
            slot,
            total_bytes,
            driver: driver.clone(),
            registry: streams.registry(id.index).clone(),
            streams,
            memory: Memory::new(id, total_bytes, driver.clone(), directory, any_context),
            pools: Pools::new(slot),
            turns: Turns::default(),
        };
        Device { id, maker: PoolMaker::new(options, &properties), properties, driver, parts }
    }

    pub fn is_initialized(&self) -> bool {
        self.parts.pools.has_default()
    }

    /// The caller's context if it is on this device, else the primary one.
    pub fn context(&self) -> Result<Arc<Context>> {
        self.parts.context()
    }

    pub fn memory_info(&self) -> Result<MemoryInfo> {
        self.parts.memory_info()
    }

    /// Memory already held above the limit stays until it is trimmed.
    pub fn set_limit(&self, limit: Limit) -> u64 {
        let bytes = limit.bytes(self.properties.total_bytes);
        self.parts.memory.budget().set_limit(bytes);
        bytes
    }

    /// Says why the default pool could not overflow, if it exists and could not.
    pub fn check_overflow(&self) -> Result<()> {
        match self.parts.pools.get(self.parts.pools.default_id()) {
            Ok(pool) if self.id.kind.is_gpu() => {
                overflow::check_support(&self.parts, pool.strategy())
            }
            _ => Ok(()),
        }
    }

    /// For the pools that have no cap of their own. What has overflowed already stays.
    pub fn set_overflow_cap(&self, cap: Limit) {
        if self.id.kind.is_gpu() {
            self.parts.memory.budget().set_overflow_cap(overflow::cap_in_bytes(cap));
        }
    }

    // Blocks.

    #[inline(always)]
    pub fn shortcut_key(&self, stream: StreamHandle, pool: PoolChoice) -> ShortcutKey {
        ShortcutKey { epoch: self.parts.pools.epoch(), stream, pool }
    }

    #[inline(always)]
    pub fn allocate_cached(&self, shortcut: Shortcut, spec: BlockSpec) -> Option<Block> {
        cached::allocate(&self.parts, shortcut, spec)
    }

    pub fn allocate_slowly(&self, shortcuts: &Shortcuts, request: &Request) -> Result<Block> {
        self.default_pool()?;
        allocate::slowly(&self.parts, shortcuts, request)
    }

    pub fn may_overflow(&self, request: &Request) -> bool {
        let pool = self.parts.pools.choose(request.pool, request.stream);
        pool.is_ok_and(|pool| self.parts.may_overflow(&pool, request))
    }

    /// Whether more free memory on the card could help `request`, which no limit forbids then.
    pub fn is_short_of_free_memory(&self, request: &Request) -> bool {
        let pool = self.parts.pools.choose(request.pool, request.stream);
        let room = pool.map_or(u64::MAX, |pool| self.parts.memory.room(pool.budget()));
        let free = || self.memory_info().map_or(0, |memory| memory.free);
        request.block.bytes <= self.properties.total_bytes && room > free().saturating_sub(HEADROOM)
    }

    /// For a request that [`Device::may_overflow`], once every other step has failed.
    pub fn allocate_overflowing(&self, request: &Request) -> Result<Block> {
        overflow::allocate(&self.parts, request)
    }

    #[inline(always)]
    pub fn free_cached(&self, index: usize, address: Address, order: FreeOrder) -> Option<()> {
        cached::free(&self.parts, index, address, order)
    }

    /// `announce` runs after the block has ended, and before its address can be handed out again.
    pub fn free(
        &self,
        index: usize,
        address: Address,
        order: FreeOrder,
        announce: Option<&dyn Fn(&RangeInfo)>,
    ) -> Result<()> {
        free::carefully(&self.parts, index, address, order, announce)
    }

    pub fn mark_used(&self, index: usize, address: Address, stream: StreamHandle) -> Result<()> {
        free::mark_used(&self.parts, index, address, stream)
    }

    /// Gives back idle memory of `pool`, or of the whole device.
    pub fn trim(&self, pool: Option<PoolId>, trim: Trim) -> Result<()> {
        let pool = pool.map(|id| self.parts.pools.get(id)).transpose()?;
        trim::trim(&self.parts, pool.as_deref(), trim)
    }

    /// About what a trim of the pool would give the driver.
    pub fn reclaimable_bytes(&self, pool: PoolId) -> Result<u64> {
        self.check_pool(pool)?;
        let heaps = self.parts.pools.heaps_of(pool).into_iter();
        Ok(heaps.map(|index| cache_cap::reclaimable(&self.parts.pools.heaps().lock(index))).sum())
    }

    /// Whether a trim could give anything back, given time.
    pub fn has_idle_pages(&self) -> bool {
        trim::has_anything_to_give(&self.parts)
    }

    /// For an allocator that is dropped. The process's own never is.
    pub fn dismantle(&self) -> Result<()> {
        if self.is_initialized() { trim::dismantle(&self.parts) } else { Ok(()) }
    }

    // Streams.

    pub fn attach(&self, stream: StreamHandle, announces_captures: bool) -> Result<()> {
        attach::attach(&self.parts, stream, announces_captures)
    }

    pub fn detach(&self, stream: StreamHandle) -> Result<()> {
        attach::detach(&self.parts, stream)
    }

    pub fn begin_capture(&self) {
        self.parts.registry.begin_capture();
    }

    pub fn end_capture(&self) -> Result<()> {
        self.parts.registry.end_capture()
    }

    /// Waits for all work that could use this device's memory.
    pub fn wait_for_work(&self) -> Result<()> {
        self.parts.drain(&self.parts.all_contexts())
    }

    // Pools.

    /// The first call initialises the device.
    pub fn default_pool(&self) -> Result<PoolId> {
        self.maker.default_pool(&self.parts)
    }

    pub fn create_pool(&self, options: &str, is_for_graphs: bool) -> Result<PoolId> {
        let kind = if is_for_graphs { PoolKind::ForGraphs } else { PoolKind::Private };
        self.maker.private_pool(&self.parts, options, kind)
    }

    pub fn check_pool(&self, id: PoolId) -> Result<()> {
        self.parts.pools.get(id).map(drop)
    }

    pub fn retain_pool(&self, id: PoolId) -> Result<()> {
        self.parts.pools.retain(id)
    }

    pub fn release_pool(&self, id: PoolId) -> Result<()> {
        if let Some(pool) = self.parts.pools.release(id)? {
            // The reference is gone either way; what the driver refuses is offered again later.
            let _ = trim::released_pool(&self.parts, &pool);
            // Nothing else would wake those that it put to sleep.
            let mut followers = self.parts.pools.followers_of(id);
            followers
                .retain(|pool| self.parts.pools.with_sleep_state(pool.id(), |is_asleep| is_asleep));
            let _ = wake::wake_pools(&self.parts, &followers);
        }
        Ok(())
    }

    pub fn route_stream(&self, stream: StreamHandle, pool: Option<PoolId>) -> Result<()> {
        self.parts.pools.route_stream(stream, pool)
    }

    pub fn save_pool(&self, id: PoolId) -> Result<Vec<SavedBlock>> {
        checkpoint::save(&self.parts, id)
    }

    /// Returns the blocks that it freed, then those that it made.
    pub fn restore_pool(&self, id: PoolId, saved: &[SavedBlock]) -> Result<[Vec<RangeInfo>; 2]> {
        checkpoint::restore(&self.parts, id, saved)
    }

    pub fn sleep(&self, id: PoolId, keeps_contents: bool) -> Result<()> {
        sleep::sleep(&self.parts, id, keeps_contents)
    }

    pub fn wake(&self, id: PoolId) -> Result<()> {
        wake::wake(&self.parts, id)
    }

    pub fn sleep_with(&self, id: PoolId, leader: Option<PoolId>) -> Result<()> {
        self.parts.pools.set_leader(id, leader)
    }

    // Sharing.

    pub fn open_to(&self, peer: &Device) -> Result<()> {
        sharing::open_to(&self.parts, &peer.parts)
    }

    pub fn open_pages_to(&self, gpu: u32) -> Result<()> {
        sharing::open_pages_to(&self.parts, gpu)
    }

    pub fn access(&self) -> &Arc<Access> {
        self.parts.memory.access()
    }

    pub fn peer_contexts(&self) -> Result<Vec<Arc<Context>>> {
        sharing::peer_contexts(&self.parts)
    }

    pub fn add_anchor(&self, index: usize, span: Span) -> Result<()> {
        sharing::add_anchor(&self.parts, index, span)
    }

    pub fn remove_anchor(&self, index: usize, span: Span) -> Result<()> {
        sharing::remove_anchor(&self.parts, index, span)
    }

    pub fn export(&self, index: usize, address: Address, key: u128) -> Result<u128> {
        sharing::export(&self.parts, index, address, key)
    }

    pub fn find_export(&self, index: usize, address: Address, key: u128) -> Result<Export> {
        sharing::find_export(&self.parts, index, address, key)
    }

    pub fn while_exported<T>(
        &self,
        export: &Export,
        action: impl FnOnce(&dyn Driver) -> Result<T>,
    ) -> Result<T> {
        sharing::while_exported(&self.parts, export, action)
    }

    // Guards and poison.

    pub fn start_checks(&self, index: usize, block: Block) -> Result<Block> {
        guards::start_checks(&self.parts, index, block)
    }

    pub fn end_checks(
        &self,
        index: usize,
        address: Address,
        order: FreeOrder,
    ) -> Result<Option<Overrun>> {
        guards::end_checks(&self.parts, index, address, order)
    }

    pub fn check_guards(&self) -> Result<Vec<Overrun>> {
        guards::check_all(&self.parts)
    }

    // Figures.

    pub fn reserved_bytes(&self) -> u64 {
        self.parts.memory.budget().reserved()
    }

    /// The bytes allocated and reserved now.
    pub fn usage(&self) -> (u64, u64) {
        statistics::usage(&self.parts)
    }

    pub fn stats(&self) -> Stats {
        if self.is_initialized() {
            self.with_fallback(statistics::of_device(&self.parts))
        } else {
            Stats::default()
        }
    }

    pub fn pool_stats(&self, id: PoolId) -> Result<Stats> {
        Ok(self.with_fallback(statistics::of_pool(&self.parts, &*self.parts.pools.get(id)?)))
    }

    fn with_fallback(&self, mut stats: Stats) -> Stats {
        stats.strategy_fallback = self.maker.has_fallen_back();
        stats
    }

    /// Counts what another allocator holds now, in place of what it held before.
    pub fn set_foreign(&self, held: &Stats) -> Result<()> {
        let held = Foreign::of(held, MAX_REQUEST)
            .ok_or_else(|| Error::invalid_argument("a figure is more than any device can hold"))?;
        self.default_pool()?;
        statistics::set_foreign(&self.parts, held);
        Ok(())
    }

    pub fn reset_stats(&self, peaks: bool, sums: bool) {
        statistics::reset(&self.parts, peaks, sums);
    }

    pub fn reset_pool_stats(&self, id: PoolId, peaks: bool, sums: bool) -> Result<()> {
        self.parts.pools.get(id).map(|pool| statistics::reset_pool(&self.parts, &pool, peaks, sums))
    }

    pub fn count_foreign_overflow(&self, change: i64) -> Result<()> {
        overflow::count_foreign(&self.parts, &*self.parts.pools.get(self.default_pool()?)?, change)
    }

    /// Counts a request that has failed for good.
    pub fn count_out_of_memory(&self, request: &Request) {
        let memory = &self.parts.memory;
        match self.parts.pools.choose(request.pool, request.stream) {
            Ok(pool) => memory.count(pool.budget(), Counter::Ooms, 1),
            Err(_) => memory.budget().in_book(|book| book.count(Counter::Ooms, 1)),
        }
    }

    pub fn block_around(&self, index: usize, address: Address) -> Result<RangeInfo> {
        describe::block_around(&self.parts, &self.parts.pools.heaps().lock(index), address)
    }

    pub fn ranges(&self) -> Vec<RangeInfo> {
        describe::ranges(&self.parts)
    }

    pub fn holders(&self) -> Vec<Holder> {
        census::holders(&self.parts)
    }

    pub fn census(&self, request: &Request) -> (Census, Vec<Holder>) {
        census::census(&self.parts, request)
    }

    /// The processes that hold memory here, this one included, as far as the driver tells.
    pub fn users(&self) -> Vec<GpuUser> {
        self.parts.driver.users(self.properties.uuid)
    }

    /// How much host memory overflow could have.
    pub fn host_room(&self) -> u64 {
        if self.properties.knows_host_pages { self.parts.driver.host_room(0) } else { 0 }
    }

    pub fn map(&self) -> DeviceMap {
        census::map(&self.parts)
    }

    /// The most heaps that it has had at once.
    pub fn heap_slots(&self) -> usize {
        self.parts.pools.heaps().count()
    }

    /// Names the rule that is broken, if one is. No other call may be in progress.
    pub fn validate(&self) -> std::result::Result<(), &'static str> {
        validate::validate(&self.parts)
    }
}
