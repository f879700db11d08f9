//! The table of a device's pools, their routes and their heaps.
//!
//! Its lock is never held over a driver call, and nothing under it visits more than the heaps that
//! the call is about.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use crossbeam_utils::CachePadded;

use super::heaps::{HeapGuard, HeapId, Heaps, Visit};
use super::pool::{Pool, PoolChoice, PoolId, PoolKind};
use super::slot::{HeapKey, Slot};
use crate::error::{Error, Result};
use crate::heap::{Counts, Heap, Order};
use crate::options::Options;
use crate::order::{Context, Stream, add_contexts};
use crate::policy::Strategy;
use crate::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use crate::sync::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use crate::units::{DeviceId, StreamHandle};

pub struct Pools {
    device: DeviceId,
    device_number: usize,
    epoch: AtomicU64,
    has_default: AtomicBool,
    heaps: Heaps,
    turns: RwLock<()>,
    table: CachePadded<Mutex<Table>>,
}

/// Whoever moves memory into or out of a heap has one, until that memory is in another heap or in
/// the queue of returns. A thread has one at most, and does not wait for the device meanwhile.
pub struct Turn<'a> {
    _shared: Option<RwLockReadGuard<'a, ()>>,
    _alone: Option<RwLockWriteGuard<'a, ()>>,
}

#[derive(Default)]
struct Table {
    pools: BTreeMap<PoolId, Entry>,
    private_pools_made: u64,
    stream_routes: HashMap<StreamHandle, PoolId>,
    vacant_slots: Vec<usize>,
    /// Every heap under its stream's handle, until that is detached.
    by_handle: BTreeSet<(usize, usize)>,
    /// Those that heaps' streams have, so that a reset is noticed without a look at each heap.
    contexts: Vec<Arc<Context>>,
}

struct Entry {
    pool: Arc<Pool>,
    references: u64,
    is_asleep: bool,
    /// The pool that it sleeps and wakes with.
    leader: Option<PoolId>,
    heaps: BTreeSet<usize>,
    by_key: HashMap<HeapKey, usize>,
}

/// The heap that a request needs in a pool.
pub struct HeapWanted {
    pub key: HeapKey,
    pub order: Order,
    pub stream: Arc<Stream>,
}

fn new_epoch() -> u64 {
    static NEXT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Table {
    fn live(&mut self, id: PoolId) -> Result<&mut Entry> {
        self.pools.get_mut(&id).filter(|entry| entry.references > 0).ok_or_else(|| {
            Error::invalid_argument(format!("pool {} is released, or not this device's", id.0))
        })
    }

    fn drop_if_finished(&mut self, id: PoolId) {
        if self.pools.get(&id).is_some_and(|entry| entry.references == 0 && entry.heaps.is_empty())
        {
            self.pools.remove(&id);
        }
    }
}

impl Pools {
    pub fn new(device: DeviceId, device_number: usize) -> Pools {
        Pools {
            device,
            turns: RwLock::default(),
            device_number,
            epoch: AtomicU64::new(new_epoch()),
            has_default: AtomicBool::new(false),
            heaps: Heaps::default(),
            table: CachePadded::default(),
        }
    }

    #[inline(always)]
    pub fn heaps(&self) -> &Heaps {
        &self.heaps
    }

    /// It is shared, so threads grow side by side.
    pub fn turn(&self) -> Turn<'_> {
        Turn { _shared: Some(self.turns.read()), _alone: None }
    }

    /// While this lasts no memory is between owners, so what cannot be found is really not there.
    pub fn turn_alone(&self) -> Turn<'_> {
        Turn { _shared: None, _alone: Some(self.turns.write()) }
    }

    #[inline(always)]
    pub fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::Acquire)
    }

    /// Voids every thread's shortcuts to this device.
    pub fn reroute(&self) {
        self.epoch.store(new_epoch(), Ordering::Release);
    }

    pub fn has_default(&self) -> bool {
        self.has_default.load(Ordering::Acquire)
    }

    pub fn default_id(&self) -> PoolId {
        PoolId::new(1, self.device_number)
    }

    /// Adding the default pool a second time changes nothing.
    pub fn add(&self, kind: PoolKind, options: Options, strategy: Strategy, limit: u64) -> PoolId {
        let mut table = self.table.lock();
        let id = match kind {
            PoolKind::Default => self.default_id(),
            PoolKind::Private | PoolKind::ForGraphs => {
                table.private_pools_made += 1;
                PoolId::new(table.private_pools_made + 1, self.device_number)
            }
        };
        table.pools.entry(id).or_insert_with(|| Entry {
            pool: Arc::new(Pool::new(id, self.device, kind, options, strategy, limit)),
            references: 1,
            is_asleep: false,
            leader: None,
            heaps: BTreeSet::new(),
            by_key: HashMap::new(),
        });
        if kind == PoolKind::Default {
            self.has_default.store(true, Ordering::Release);
        }
        id
    }

    /// A pool that has not been released.
    pub fn get(&self, id: PoolId) -> Result<Arc<Pool>> {
        Ok(self.table.lock().live(id)?.pool.clone())
    }

    /// Released ones too, while they have heaps.
    pub fn all(&self) -> Vec<Arc<Pool>> {
        self.table.lock().pools.values().map(|entry| entry.pool.clone()).collect()
    }

    pub fn retain(&self, id: PoolId) -> Result<()> {
        self.table.lock().live(id).map(|entry| entry.references += 1)
    }

    /// Gives the pool if that was its last reference. Its routes are then gone.
    pub fn release(&self, id: PoolId) -> Result<Option<Arc<Pool>>> {
        let mut table = self.table.lock();
        let entry = table.live(id)?;
        if entry.references == 1 && id == self.default_id() {
            return Err(Error::invalid_argument("the default pool cannot be released"));
        }
        entry.references -= 1;
        if entry.references > 0 {
            return Ok(None);
        }
        let pool = entry.pool.clone();
        pool.mark_released();
        table.stream_routes.retain(|_, routed| *routed != id);
        table.drop_if_finished(id);
        self.reroute();
        Ok(Some(pool))
    }

    pub fn set_leader(&self, id: PoolId, leader: Option<PoolId>) -> Result<()> {
        if leader == Some(id) {
            return Err(Error::invalid_argument("a pool cannot sleep with itself"));
        }
        let mut table = self.table.lock();
        leader.map(|leader| table.live(leader).map(drop)).transpose()?;
        table.live(id).map(|entry| entry.leader = leader)
    }

    /// Released ones too, since their blocks live on.
    pub fn followers_of(&self, leader: PoolId) -> Vec<Arc<Pool>> {
        let table = self.table.lock();
        let followers = table.pools.values().filter(|entry| entry.leader == Some(leader));
        followers.map(|entry| entry.pool.clone()).collect()
    }

    pub fn route_stream(&self, stream: StreamHandle, pool: Option<PoolId>) -> Result<()> {
        let mut table = self.table.lock();
        match pool {
            Some(id) => {
                table.live(id).map(drop).map(|()| table.stream_routes.insert(stream, id))?
            }
            None => table.stream_routes.remove(&stream),
        };
        self.reroute();
        Ok(())
    }

    /// The pool that serves a request. The default pool exists.
    pub fn choose(&self, choice: PoolChoice, stream: StreamHandle) -> Result<Arc<Pool>> {
        let mut table = self.table.lock();
        let by_stream =
            table.stream_routes.get(&stream).copied().filter(|_| choice != PoolChoice::DEFAULT);
        let named =
            choice.id().filter(|&id| choice != PoolChoice::by_thread(id) || table.live(id).is_ok());
        let entry = table.live(named.or(by_stream).unwrap_or(self.default_id()))?;
        if entry.is_asleep {
            return Err(Error::invalid_state("the pool is asleep: wake it before allocating"));
        }
        Ok(entry.pool.clone())
    }

    /// Visits the heap, which is made if the pool has none. `None` if the pool has just been
    /// released or put to sleep, so that another must be chosen.
    pub fn visit(
        &self,
        pool: &Arc<Pool>,
        wanted: HeapWanted,
    ) -> Option<(Visit<'_>, HeapGuard<'_>)> {
        let mut table = self.table.lock();
        let entry = table.live(pool.id()).ok().filter(|entry| !entry.is_asleep)?;
        let known = entry.by_key.get(&wanted.key).map(|&index| self.heaps.open(index));
        let known = known.filter(|heap| heap.is_reachable());
        let mut heap = known.unwrap_or_else(|| self.add_heap(&mut table, pool, wanted));
        Some((heap.visit(), heap))
    }

    fn add_heap(&self, table: &mut Table, pool: &Arc<Pool>, wanted: HeapWanted) -> HeapGuard<'_> {
        let HeapWanted { key, order, stream } = wanted;
        // An attach or detach that is too late for this reading will find the heap in the table.
        let order = if order.follows_a_stream() { Order::of(&stream) } else { order };
        let vacant = table.vacant_slots.pop();
        let index = vacant.unwrap_or(self.heaps.count());
        table.by_handle.insert((stream.handle.0, index));
        add_contexts(&mut table.contexts, [&stream.context]);
        table.pools.entry(pool.id()).and_modify(|entry| {
            entry.heaps.insert(index);
            entry.by_key.insert(key, index);
        });
        let counts = Counts::new(index, self.heaps.account().clone(), pool.account().cloned());
        let heap = Heap::new(stream, order, pool.strategy().clone(), counts);
        let slot = Slot::new(index, pool.clone(), key, heap);
        if vacant.is_none() {
            self.heaps.push(slot);
            return self.heaps.open(index);
        }
        let mut heap = self.heaps.open(index);
        heap.refill(slot);
        heap
    }

    /// Frees the heap's slot if it [`Slot::is_spent`]. A released pool goes with its last heap.
    pub fn vacate(&self, index: usize) {
        let mut table = self.table.lock();
        let mut heap = self.heaps.open(index);
        if !heap.is_spent() {
            return;
        }
        heap.close(Order::Vacant);
        heap.abandon_work();
        heap.unlist_as_donor();
        heap.members().for_each(|member| member.give_up_ledger());
        table.pools.entry(heap.pool().id()).and_modify(|entry| {
            entry.heaps.remove(&index);
            if entry.by_key.get(&heap.key()) == Some(&index) {
                entry.by_key.remove(&heap.key());
            }
        });
        table.drop_if_finished(heap.pool().id());
        table.by_handle.remove(&(heap.stream().handle.0, index));
        table.vacant_slots.push(index);
    }

    /// In rising order. By the time that they are locked, some may be other pools'.
    pub fn heaps_of(&self, id: PoolId) -> Vec<usize> {
        self.table
            .lock()
            .pools
            .get(&id)
            .map_or(Vec::new(), |entry| entry.heaps.iter().copied().collect())
    }

    /// Those of `pool`, or of the whole device.
    pub fn heaps_in(&self, pool: Option<&Pool>) -> Vec<usize> {
        pool.map_or_else(|| (0..self.heaps.count()).collect(), |pool| self.heaps_of(pool.id()))
    }

    /// The heaps whose streams have `handle`.
    pub fn heaps_on(&self, handle: StreamHandle) -> Vec<HeapId> {
        let table = self.table.lock();
        let heaps = table.by_handle.range((handle.0, 0)..=(handle.0, usize::MAX));
        heaps.map(|&(_, index)| self.heaps.open(index).id()).collect()
    }

    /// Takes a closed heap out of [`Pools::heaps_on`], since drivers reuse handles without end.
    pub fn forget_handle(&self, id: HeapId) {
        let mut table = self.table.lock();
        if let Some(heap) = self.heaps.reopen(id) {
            table.by_handle.remove(&(heap.stream().handle.0, id.index));
        }
    }

    pub fn contexts(&self) -> Vec<Arc<Context>> {
        self.table.lock().contexts.clone()
    }

    pub fn forget_contexts(&self, dead: &[Arc<Context>]) {
        self.table
            .lock()
            .contexts
            .retain(|known| !dead.iter().any(|dead| Arc::ptr_eq(known, dead)));
    }

    /// Runs `act` on the pool's state of sleep and on all its heaps, locked at once. A released pool
    /// that has gone has neither.
    pub fn with_all_heaps<T>(
        &self,
        pool: &Pool,
        act: impl FnOnce(&mut bool, &mut [HeapGuard<'_>]) -> T,
    ) -> T {
        let mut table = self.table.lock();
        let Some(entry) = table.pools.get_mut(&pool.id()) else { return act(&mut false, &mut []) };
        let mut heaps: Vec<_> = entry.heaps.iter().map(|&index| self.heaps.open(index)).collect();
        act(&mut entry.is_asleep, &mut heaps)
    }

    pub fn is_asleep(&self, id: PoolId) -> bool {
        self.with_sleep_state(id, |is_asleep| is_asleep)
    }

    /// Runs `act` with whether the pool is asleep, which cannot change meanwhile.
    pub fn with_sleep_state<T>(&self, id: PoolId, act: impl FnOnce(bool) -> T) -> T {
        let table = self.table.lock();
        act(table.pools.get(&id).is_some_and(|entry| entry.is_asleep))
    }
}
