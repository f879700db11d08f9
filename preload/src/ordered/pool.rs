//! The allocator's pool that serves in place of one of the driver's memory pools.
//!
//! The driver's pool stays. It checks the program's settings, answers questions about them, and
//! serves what we pass on.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use super::looks::Looks;
use crate::allocator::{self, Allocator, Device, Stats, VRALLOC_RESET_PEAKS};
use crate::footprint::{self, Cache};
use crate::fullness::Fullness;
use crate::options::Options;
use crate::summary;
use crate::vendor::{Context, Vendor};

/// The driver rounds a pool's maximum size up to this.
const DRIVER_STEP: usize = 32 << 20;

/// The two quantities that a pool counts, now and at their highest.
#[derive(Clone, Copy)]
pub enum Quantity {
    Reserved,
    Used,
}

pub struct OrderedPool {
    pub allocator: &'static Allocator,
    pub device: Device,
    pub id: u64,
    cache_bytes: usize,
    fullness: Fullness,
    /// The allocator resets both peaks at once, so the other one is kept here.
    earlier_peaks: [AtomicU64; 2],
    has_pages: bool,
    looks: Looks,
    /// What was idle after the last wait, when the driver would have kept nothing.
    kept_bytes: AtomicUsize,
}

impl OrderedPool {
    /// `most` is the pool's maximum size, or zero.
    pub fn new(
        vendor: &dyn Vendor,
        index: i32,
        most: usize,
        options: &Options,
    ) -> Result<Self, String> {
        let (allocator, device) = (vendor.allocator(index)?, Device { kind: vendor.kind(), index });
        let memory = allocator.memory(device).ok_or_else(|| allocator.error())?;
        let fullness = Fullness::new(memory);
        let mut settings = String::from("strategy:auto,cache:none,no_stream_fence:event");
        if (1..memory.total).contains(&most) {
            // The program counts on running out there.
            settings += &format!(",limit:{},overflow:none", most.next_multiple_of(DRIVER_STEP));
        }
        let id = allocator.create_pool(device, &settings)?;
        summary::note_gpu(device);
        Ok(Self {
            allocator,
            device,
            id,
            cache_bytes: options.cache_bytes.map_or(fullness.small_share(), |bytes| bytes as usize),
            fullness,
            earlier_peaks: Default::default(),
            has_pages: vendor.kind() == allocator::VRALLOC_CUDA
                && !allocator.stats(id).strategy_fallback,
            looks: Looks::new(),
            kept_bytes: AtomicUsize::new(0),
        })
    }

    pub fn stats(&self) -> Stats {
        self.allocator.stats(self.id)
    }

    pub fn has_pages(&self) -> bool {
        self.has_pages
    }

    pub fn has_segment_under(&self, address: usize) -> bool {
        !self.has_pages && self.allocator.holds(self.device, self.id, address)
    }

    /// Now, and at its highest.
    pub fn figures(&self, quantity: Quantity) -> (u64, u64) {
        let stats = self.stats();
        let (current, peak) = match quantity {
            // Programs take the one from the other, so overflow must count in both.
            Quantity::Reserved => (
                stats.reserved_bytes.current + stats.overflow_bytes,
                stats.reserved_bytes.peak + stats.peak_overflow_bytes,
            ),
            Quantity::Used => (stats.requested_bytes.current, stats.requested_bytes.peak),
        };
        (current, peak.max(self.earlier_peaks[quantity as usize].load(Relaxed)))
    }

    pub fn reset_peak(&self, quantity: Quantity) {
        for each in [Quantity::Reserved, Quantity::Used] {
            self.earlier_peaks[each as usize].store(self.figures(each).1, Relaxed);
        }
        (self.allocator.pool_stats_reset)(self.id, VRALLOC_RESET_PEAKS);
        self.earlier_peaks[quantity as usize].store(0, Relaxed);
    }

    /// Follows a wait, after which the driver would give back all that is idle, and pay for it at the
    /// next allocation.
    pub fn trim_to_cache(&self) {
        self.looks.run(|| {
            let stats = self.stats();
            let idle = allocator::idle_bytes(&stats);
            self.kept_bytes.store(idle, Relaxed);
            if idle == 0 {
                return stats.num_device_free;
            }
            footprint::of(self.device.index).inspect(|footprint| footprint.note_hoarder(self.id));
            self.fullness.review(0, || self.allocator.memory(self.device));
            let cache = if self.fullness.is_nearly_full() { 0 } else { self.cache_bytes };
            // Holes beside live blocks cannot go back, so they must not use up the cap.
            let excess = if idle > cache {
                self.allocator.reclaimable_bytes(self.id).saturating_sub(cache)
            } else {
                0
            };
            if excess > 0 {
                let keep = (stats.reserved_bytes.current as usize).saturating_sub(excess);
                self.allocator.trim_below(self.id, keep);
            }
            stats.num_device_free
        });
    }

    /// Says whether it had anything to give. It waits for pending frees.
    pub fn give_back(&self) -> bool {
        let has_cache = self.allocator.reclaimable_bytes(self.id) != 0;
        if has_cache {
            self.allocator.empty(self.id);
        }
        has_cache
    }

    /// No work uses them.
    pub fn free_all_blocks(&self) {
        self.allocator.visit(self.device, self.id, |range| {
            if range.state == allocator::VRALLOC_RANGE_LIVE {
                (self.allocator.free_idle)(range.ptr as usize);
            }
        });
    }

    /// Its live blocks stay valid.
    pub fn release(&self) {
        (self.allocator.pool_release)(self.id);
    }
}

impl Cache for OrderedPool {
    fn id(&self) -> u64 {
        self.id
    }

    fn spare_bytes(&self) -> usize {
        match self.kept_bytes.load(Relaxed) {
            0 => 0,
            kept => kept.min(self.allocator.reclaimable_bytes(self.id)),
        }
    }

    fn waits_for(&self, vendor: &dyn Vendor) -> Option<Context> {
        vendor.current().filter(|_| !self.has_pages)
    }

    fn shrink(&self, least: usize, most: usize) {
        self.allocator.shrink(self.id, least, most);
        self.kept_bytes.store(self.kept_bytes.load(Relaxed).saturating_sub(least), Relaxed);
    }
}
