//! The process's pools and blocks, from a context's first allocation until it dies.

#![deny(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};

use crate::blocks::{self, Blocks, State};
use crate::pool::{Place, Pool};
use crate::summary::Usage;
use crate::vendor::{Context, SUCCESS, Vendor};
use crate::{buffer_ids, process};

pub type Block = blocks::Block<Arc<Pool>>;

/// Every copy reads it, so it is outside the lock.
static HAS_PAGES_ON_SEVERAL_GPUS: AtomicBool = AtomicBool::new(false);

pub struct Registry {
    pools: Vec<Arc<Pool>>,
    pub blocks: Blocks<Arc<Pool>>,
    /// The driver calls in it are those of pools that are gone.
    pub usage: Usage,
}

pub fn lock() -> MutexGuard<'static, Registry> {
    static REGISTRY: Mutex<Registry> =
        Mutex::new(Registry { pools: Vec::new(), blocks: Blocks::new(), usage: Usage::NONE });
    process::note_use();
    REGISTRY.lock()
}

impl Registry {
    fn find(&self, vendor: &dyn Vendor, context: Context, place: Place) -> Option<Arc<Pool>> {
        let key = (vendor.kind(), context, place);
        let mut pools = self.pools.iter();
        (pools.find(|pool| (pool.vendor.kind(), pool.context, pool.place) == key)).cloned()
    }

    fn has_pages_beyond(&self, device: i32) -> bool {
        self.pools.iter().any(|pool| pool.has_pages && pool.context.device != device)
    }

    pub fn add(&mut self, block: Block) {
        self.usage.allocations += 1;
        self.usage.leaked_bytes += block.requested as u64;
        self.blocks.insert(block);
    }

    /// Has the free of the block around `address` end the driver's allocation too.
    pub fn mark(&mut self, address: usize) {
        if let Some(entry) = self.blocks.around(address).filter(|entry| !entry.pool.is_carved) {
            entry.marked = true;
        }
    }

    /// Comes before the allocator's free, after which another thread may get the address.
    pub fn set_freed(&mut self, block: &Block) {
        if let Some(entry) = self.blocks.around(block.address) {
            entry.state = State::Freed;
        }
        self.usage.frees += 1;
        self.usage.leaked_bytes -= block.requested as u64;
        buffer_ids::forget(block.address);
    }
}

pub fn all() -> Vec<Arc<Pool>> {
    lock().pools.clone()
}

/// The pool for the thread's context, or `None` if the driver should have the call.
pub fn current(vendor: &'static dyn Vendor, place: Place) -> Option<Arc<Pool>> {
    if !process::serves_plain_calls() {
        return None;
    }
    let Some(context) = vendor.current() else {
        // A driver that is too old cannot name its contexts.
        vendor.check().unwrap_or_else(|why| process::give_up(&why));
        return None;
    };
    let known = lock().find(vendor, context, place);
    known.or_else(|| create(vendor, context, place))
}

#[cold]
fn create(vendor: &'static dyn Vendor, context: Context, place: Place) -> Option<Arc<Pool>> {
    forget_destroyed();
    // A context with a lasting error is the driver's to report, and no reason to give up.
    vendor.memory()?;
    let options = process::options().map_err(str::to_owned);
    let pool = options.and_then(|options| Pool::new(vendor, context, place, options));
    let pool = Arc::new(pool.inspect_err(|why| process::give_up(why)).ok()?);
    let mut registry = lock();
    if let Some(other) = registry.find(vendor, context, place) {
        drop(registry);
        pool.release();
        return Some(other);
    }
    if pool.has_pages && registry.has_pages_beyond(context.device) {
        HAS_PAGES_ON_SEVERAL_GPUS.store(true, Relaxed);
    }
    registry.pools.push(pool.clone());
    Some(pool)
}

pub fn has_pages_on_several_gpus() -> bool {
    HAS_PAGES_ON_SEVERAL_GPUS.load(Relaxed)
}

/// A new context may copy from another GPU's pages before it allocates anything. The allocator opens
/// them to a GPU that has a pool, so that is made now.
pub fn open_pages_to(vendor: &'static dyn Vendor, context: Context) {
    if lock().has_pages_beyond(context.device) {
        vendor.within(context, &mut || {
            current(vendor, Place::Device);
            SUCCESS
        });
    }
}

pub fn forget_destroyed() {
    forget(|pool| pool.vendor.is_destroyed(pool.context));
}

/// Frees the blocks of the chosen pools, as the death of their context would. No work uses them.
pub fn forget(choose: impl Fn(&Pool) -> bool) {
    for pool in all().into_iter().filter(|pool| choose(pool)) {
        let stats = pool.stats();
        let mut registry = lock();
        let Some(index) = registry.pools.iter().position(|p| Arc::ptr_eq(p, &pool)) else {
            continue;
        };
        registry.pools.swap_remove(index);
        registry.usage.add_driver_calls(&stats);
        let mut blocks = (registry.blocks).remove_where(|block| Arc::ptr_eq(&block.pool, &pool));
        blocks.retain(|block| block.state == State::Live);
        blocks.iter().for_each(|block| buffer_ids::forget(block.address));
        drop(registry);
        // The address of a block that has died may be another context's by now.
        if pool.has_pages || !pool.vendor.is_destroyed(pool.context) {
            for block in blocks {
                (pool.allocator.free_idle)(block.address);
            }
        }
        pool.release();
    }
}

pub fn usage() -> Usage {
    let mut usage = lock().usage;
    all().iter().for_each(|pool| usage.add_driver_calls(&pool.stats()));
    usage
}

/// The entry around `address`, unless the address has since gone back to the driver.
pub fn block_around(address: usize) -> Option<Block> {
    let block = lock().blocks.around(address)?.clone();
    if block.pool.vendor.is_destroyed(block.pool.context) {
        forget_destroyed();
        return None;
    }
    if block.state == State::Freed && !block.pool.holds(address) {
        lock().blocks.remove_freed(block.address);
        return None;
    }
    Some(block)
}
