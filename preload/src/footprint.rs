//! Keeps the caches from raising a program's peak of device memory by more than 10% or 128 MiB.
//!
//! A *spare* byte is one that we keep and the driver would have taken back. Spare memory may fill the
//! room under the program's own peak, and some slack above it. Only an allocation can raise what is
//! held, so that is when the excess goes back.

#![deny(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::allocator::{Allocator, Device};
use crate::vendor::{Context, SUCCESS, Vendor};
use crate::{capture, process};

/// With a look's delay and the 1% by which blocks are rounded, these stay within the promise.
const LEAST_SLACK: usize = 96 << 20;
const PEAK_PER_SLACK: usize = 12;
/// A look reads every pool's statistics, so smaller allocations share one.
pub const BYTES_PER_LOOK: usize = 8 << 20;
/// The driver's free waits for the device. An allocation must not wait without end, since a kernel
/// may be waiting for its thread.
const PATIENCE: Duration = Duration::from_millis(50);

const NO_POOL: u64 = 0;
const SEVERAL_POOLS: u64 = u64::MAX;

/// A pool that may have spare memory.
pub trait Cache {
    fn id(&self) -> u64;
    fn spare_bytes(&self) -> usize;
    /// The context for which giving memory back waits, if it waits.
    fn waits_for(&self, vendor: &dyn Vendor) -> Option<Context>;
    /// Gives back at least `least` bytes, and up to `most` if small pieces allow.
    fn shrink(&self, least: usize, most: usize);
}

/// New memory that a GPU is about to be asked for.
#[derive(Clone, Copy)]
pub enum Growth {
    /// A whole driver allocation.
    Whole(usize),
    /// For a pool that uses up its own idle memory first.
    Of { pool: u64, bytes: usize },
}

/// That of one GPU.
pub struct Footprint {
    /// The most that the program would have held by itself, less what it has since taken outside.
    peak: AtomicUsize,
    unseen_bytes: AtomicUsize,
    /// The pool that may have much to spare. Stream-ordered allocations read it, so it seldom changes.
    hoarder: AtomicU64,
    /// The device was busy when the excess should have gone back.
    is_overdue: AtomicBool,
}

/// `None` if the user has chosen the size of the cache.
#[inline]
pub fn of(device: i32) -> Option<&'static Footprint> {
    static ALL: [Footprint; 64] = [const { Footprint::new() }; _];
    ALL.get(device as usize).filter(|_| process::options().is_ok_and(|o| o.cache_bytes.is_none()))
}

fn slack(peak: usize) -> usize {
    LEAST_SLACK.max(peak / PEAK_PER_SLACK)
}

impl Footprint {
    const fn new() -> Self {
        Self {
            peak: AtomicUsize::new(0),
            unseen_bytes: AtomicUsize::new(0),
            hoarder: AtomicU64::new(NO_POOL),
            is_overdue: AtomicBool::new(false),
        }
    }

    pub fn slack(&self) -> usize {
        slack(self.peak.load(Relaxed))
    }

    pub fn is_overdue(&self) -> bool {
        self.is_overdue.load(Relaxed)
    }

    /// `pool` has just kept memory.
    pub fn note_hoarder(&self, pool: u64) {
        let _ = self.hoarder.fetch_update(Relaxed, Relaxed, |known| match known {
            NO_POOL => Some(pool),
            _ => (known != pool && known != SEVERAL_POOLS).then_some(SEVERAL_POOLS),
        });
    }

    /// Counts an allocation that the driver serves itself, whose end we do not see. It says whether
    /// a cache may now be too large.
    pub fn note_outside(&self, bytes: usize) -> bool {
        self.peak.store(self.peak.load(Relaxed).saturating_sub(bytes), Relaxed);
        self.has_hoarder_besides(NO_POOL) && self.is_look_due(bytes)
    }

    #[inline]
    pub fn has_hoarder_besides(&self, pool: u64) -> bool {
        ![NO_POOL, pool].contains(&self.hoarder.load(Relaxed))
    }

    pub fn is_look_due(&self, new_bytes: usize) -> bool {
        self.unseen_bytes.fetch_add(new_bytes.min(BYTES_PER_LOOK), Relaxed)
            >= BYTES_PER_LOOK.saturating_sub(new_bytes)
    }

    /// Gives back what `caches` have too much, given the `growth` to come.
    #[cold]
    pub fn make_room(
        &self,
        vendor: &dyn Vendor,
        (allocator, device): (&Allocator, Device),
        caches: Vec<Arc<dyn Cache>>,
        growth: Growth,
    ) {
        self.unseen_bytes.store(0, Relaxed);
        self.hoarder.store(NO_POOL, Relaxed);
        let mut spare: Vec<_> = caches.iter().map(|cache| (cache, cache.spare_bytes())).collect();
        for (cache, _) in spare.iter().filter(|&&(_, bytes)| bytes > LEAST_SLACK / 4) {
            self.note_hoarder(cache.id());
        }
        let reserved = allocator.device_stats(device).reserved_bytes;
        // A request that failed never was a peak.
        let mut peak = self.peak.load(Relaxed).min(reserved.peak as usize);
        let mut held = reserved.current as usize;
        match growth {
            Growth::Whole(bytes) => held = held.saturating_add(bytes),
            Growth::Of { pool, bytes } => {
                held = held.saturating_add(bytes);
                spare.retain(|(cache, _)| cache.id() != pool);
            }
        }
        peak = peak.max(held.saturating_sub(spare.iter().map(|(_, bytes)| bytes).sum()));
        self.peak.store(peak, Relaxed);

        let mut excess = (held.saturating_sub(peak)).saturating_sub(slack(peak));
        let deadline = Instant::now() + if self.is_overdue() { Duration::ZERO } else { PATIENCE };
        spare.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
        for (cache, bytes) in spare {
            let least = excess.min(bytes);
            if least == 0 {
                break;
            }
            if cache
                .waits_for(vendor)
                .is_none_or(|context| comes_to_rest(vendor, context, deadline))
            {
                // Some more goes too, or a cache at its bound would shrink at every miss.
                cache.shrink(least, bytes.min(least + slack(peak) / 2));
                excess -= least;
            }
        }
        self.is_overdue.store(excess > 0, Relaxed);
    }

    /// The overdue memory has gone back.
    pub fn note_settled(&self) {
        self.is_overdue.store(false, Relaxed);
    }
}

fn comes_to_rest(vendor: &dyn Vendor, context: Context, deadline: Instant) -> bool {
    loop {
        let mut is_idle = None;
        vendor.within(context, &mut || {
            is_idle = capture::excluding(context, || vendor.is_idle(context)).flatten();
            SUCCESS
        });
        match is_idle {
            Some(false) if Instant::now() < deadline => std::thread::yield_now(),
            answer => return answer == Some(true),
        }
    }
}
