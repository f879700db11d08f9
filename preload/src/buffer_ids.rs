//! A buffer id for each block that is only a part of the driver's allocation.
//!
//! MPI libraries keep a registration for as long as the id at its address stays the same. The driver's
//! id belongs to the page, which may outlast the block, or move from under its successor.

#![deny(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

/// By the block's address. Only blocks that have been asked about have one.
static IDS: Mutex<BTreeMap<usize, u64>> = Mutex::new(BTreeMap::new());
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// For a live block.
pub fn of(block: usize) -> u64 {
    /// Far above the driver's, which count from one.
    static NEXT: AtomicU64 = AtomicU64::new(1 << 48);
    let mut ids = IDS.lock();
    let id = *ids.entry(block).or_insert_with(|| NEXT.fetch_add(1, Relaxed));
    COUNT.store(ids.len(), Relaxed);
    id
}

/// Comes before the block's free.
#[inline]
pub fn forget(block: usize) {
    if COUNT.load(Relaxed) != 0 {
        let mut ids = IDS.lock();
        ids.remove(&block);
        COUNT.store(ids.len(), Relaxed);
    }
}
