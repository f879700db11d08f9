//! What is known of the driver's memory pools, and which streams are attached to the allocator.
//!
//! An attached stream records no event at a free. We may attach the program's streams because we
//! see them destroyed, and see every capture begin.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard};

use super::pool::OrderedPool;
use crate::allocator::{Allocator, Device, VRALLOC_OK, VRALLOC_STREAM_ANNOUNCES_CAPTURES};
use crate::process;
use crate::summary::Usage;
use crate::vendor::Vendor;

/// Set once a pool serves, so that other programs pay for none of this.
static ALLOCATOR: OnceLock<&'static Allocator> = OnceLock::new();
/// Rises whenever a stream's or a pool's handle may have changed its meaning.
static EPOCH: AtomicU64 = AtomicU64::new(1);

#[inline]
pub fn allocator() -> Option<&'static Allocator> {
    ALLOCATOR.get().copied()
}

#[inline]
pub fn epoch() -> u64 {
    EPOCH.load(Ordering::Acquire)
}

/// One of the driver's pools.
#[derive(Default)]
pub struct Entry {
    /// Its GPU and maximum size, if it is known to be an ordinary pool there.
    pub home: Option<(i32, usize)>,
    /// The program has asked for something that only the driver can do.
    pub is_left_to_driver: bool,
    /// Only if the program has set it.
    pub threshold: Option<u64>,
    /// From its first allocation on.
    pub serving: Option<Arc<OrderedPool>>,
}

pub struct Table {
    entries: BTreeMap<usize, Entry>,
    /// The allocator's pools whose blocks outlive a destroyed pool of the driver's.
    released: BTreeSet<u64>,
    of_released: Usage,
    attached: BTreeMap<usize, Device>,
    abandoned_gpus: BTreeSet<i32>,
}

pub fn lock() -> MutexGuard<'static, Table> {
    static TABLE: Mutex<Table> = Mutex::new(Table {
        entries: BTreeMap::new(),
        released: BTreeSet::new(),
        of_released: Usage::NONE,
        attached: BTreeMap::new(),
        abandoned_gpus: BTreeSet::new(),
    });
    process::note_use();
    TABLE.lock()
}

/// The pool that serves for `handle` on the streams of GPU `device`. It is made outside the lock,
/// since that may load a library, and a library's constructor may be waiting for the lock.
pub fn serve(vendor: &dyn Vendor, handle: usize, device: i32) -> Option<Arc<OrderedPool>> {
    let is_default = vendor.default_pool(device) == Some(handle);
    let mut table = lock();
    if is_default {
        table.entry(handle).home = Some((device, 0));
    }
    let Entry { home, serving, .. } = table.servable(handle, device)?;
    let (None, Some((_, most))) = (&serving, *home) else { return serving.clone() };
    drop(table);
    let options = process::options().map_err(str::to_owned);
    let made = options.and_then(|options| OrderedPool::new(vendor, device, most, options));
    let made = Arc::new(made.inspect_err(|why| process::give_up(why)).ok()?);
    ALLOCATOR.get_or_init(|| made.allocator);
    let kept = lock()
        .servable(handle, device)
        .map(|entry| entry.serving.get_or_insert(made.clone()).clone());
    if !kept.as_ref().is_some_and(|kept| Arc::ptr_eq(kept, &made)) {
        made.release();
    }
    kept
}

impl Table {
    pub fn entry(&mut self, handle: usize) -> &mut Entry {
        self.entries.entry(handle).or_default()
    }

    pub fn void_routes(&mut self) {
        EPOCH.fetch_add(1, Ordering::Release);
    }

    /// The entry of `handle`, if we may serve for that pool on the streams of GPU `device`.
    fn servable(&mut self, handle: usize, device: i32) -> Option<&mut Entry> {
        let is_abandoned = self.abandoned_gpus.contains(&device);
        self.entries.get_mut(&handle).filter(|entry| {
            !is_abandoned
                && !entry.is_left_to_driver
                && entry.home.is_some_and(|(home, _)| home == device)
        })
    }

    /// Each serving pool with the driver's handle and the threshold.
    pub fn serving(&self) -> impl Iterator<Item = (usize, &Arc<OrderedPool>, Option<u64>)> {
        let entries = self.entries.iter();
        entries
            .filter_map(|(&handle, entry)| Some((handle, entry.serving.as_ref()?, entry.threshold)))
    }

    pub fn note_release(&mut self, pool: &OrderedPool) {
        let stats = pool.stats();
        self.released.extend((stats.allocation.current > 0).then_some(pool.id));
        self.of_released.add_released_pool(stats);
    }

    /// Leaves that GPU to the driver, if any pool has served. The caller releases those that it gets.
    pub fn abandon(&mut self, device: i32) -> Vec<Arc<OrderedPool>> {
        self.abandoned_gpus.extend(allocator().map(|_| device));
        self.void_routes();
        let on_it = |pool: &mut Arc<OrderedPool>| pool.device.index == device;
        let pools: Vec<_> =
            self.entries.values_mut().filter_map(|entry| entry.serving.take_if(on_it)).collect();
        pools.iter().for_each(|pool| self.note_release(pool));
        pools
    }

    pub fn was_released(&self, id: u64) -> bool {
        self.released.contains(&id)
    }

    pub fn add_usage(&self, usage: &mut Usage) {
        usage.add(&self.of_released);
        self.serving().for_each(|(_, pool, _)| usage.add_pool(&pool.stats()));
    }

    /// A stream that cannot be attached is served all the same.
    pub fn attach(&mut self, pool: &OrderedPool, stream: usize) {
        let flags = VRALLOC_STREAM_ANNOUNCES_CAPTURES;
        if !self.attached.contains_key(&stream)
            && (pool.allocator.stream_attach)(pool.device, stream, flags) == VRALLOC_OK
        {
            self.attached.insert(stream, pool.device);
        }
    }

    /// Detaches that stream, or all.
    pub fn detach(&mut self, allocator: &Allocator, only: Option<usize>) {
        self.void_routes();
        let chosen = only.map_or(0..=usize::MAX, |stream| stream..=stream);
        for (stream, device) in self.attached.extract_if(chosen, |_, _| true) {
            (allocator.stream_detach)(device, stream);
        }
    }
}
