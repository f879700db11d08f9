//! One of the allocator's pools, for the device or the pinned memory of one context, and the rules
//! that bound what it keeps.

#![deny(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::allocator::{self, Allocator, Device, Stats};
use crate::options::Options;
use crate::vendor::{Context, Memory, Vendor};

/// The default cap is the card's memory divided by this. The caches of three idle processes (4%)
/// and [`BIN_GROWTH`] (1%) then leave a fourth able to fill the card to 95%.
const CACHE_DIVISOR: usize = 75;
const BIN_GROWTH: f64 = 1.01;
const SMALLEST_BIN: usize = 512;
/// The card is nearly full when less than its memory divided by this is free.
const NEARLY_FULL_DIVISOR: usize = 10;
/// Asking the driver for the free memory costs as much as many cached calls.
const REVIEW_INTERVAL: Duration = Duration::from_millis(20);
/// The unit in which drivers take device memory. Smaller allocations share one.
const GRANULE: usize = 2 << 20;
/// With more blocks than this, counting granules would slow a memory query too much.
const MOST_BLOCKS_TO_VISIT: u64 = 4096;
const FEWEST_FREES_PER_AUDIT: u64 = 32;

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Device,
    Pinned,
}

#[derive(Default)]
struct Anchors {
    granules: BTreeSet<usize>,
    /// The address and size of each, which was the first to reach one of the granules.
    blocks: Vec<(usize, usize)>,
}

pub struct Pool {
    pub allocator: &'static Allocator,
    pub vendor: &'static dyn Vendor,
    pub context: Context,
    pub place: Place,
    /// Its blocks are parts of the driver's allocations, not whole ones.
    pub is_carved: bool,
    /// Pages are not the context's, and do not die with it.
    pub has_pages: bool,
    pub frees_async: bool,
    id: u64,
    device: Device,
    cache_bytes: usize,
    /// The change in live bytes that brings a review forward.
    review_bytes: usize,
    created: Instant,
    reviewed_after_ms: AtomicU64,
    /// Bytes allocated less bytes freed since the last review, wrapping.
    change: AtomicUsize,
    nearly_full: AtomicBool,
    has_deferred_frees: AtomicBool,
    small_frees_until_audit: AtomicU64,
    anchors: Mutex<Anchors>,
}

/// The strategy of the device pools: `bins`, unless `VRALLOC_CONF` names another.
pub fn strategy(allocator: &Allocator) -> String {
    let chosen = allocator.configured("strategy").filter(|name| name != "auto");
    chosen.unwrap_or_else(|| "bins".to_owned())
}

impl Pool {
    /// `context` is current.
    pub fn new(
        vendor: &'static dyn Vendor,
        context: Context,
        place: Place,
        options: &Options,
    ) -> Result<Self, String> {
        vendor.check()?;
        let allocator = allocator::load()?;
        if (allocator.gpu_kind)() != vendor.kind() {
            // Asking for the device says best why not.
            let (kind, index) = (vendor.kind(), context.device);
            allocator.create_pool(Device { kind, index }, "")?;
        }
        let memory = vendor.memory();
        let memory = memory.ok_or("the driver does not give the size of the device")?;
        let cache_bytes = match options.cache_bytes {
            Some(bytes) => bytes as usize,
            None => memory.total / CACHE_DIVISOR,
        };
        let mut strategy = strategy(allocator);
        let mut is_carved = matches!(strategy.as_str(), "pages" | "segments");
        let (kind, index) = match place {
            Place::Device => (vendor.kind(), context.device),
            Place::Pinned => (allocator::PINNED, 0),
        };
        if place == Place::Pinned && is_carved {
            (strategy, is_carved) = ("bins".to_owned(), false);
        }
        let frees_async = options.async_free && place == Place::Device;
        let fence = if frees_async { "event" } else { "drain" };
        let device = Device { kind, index };
        // A block too large to keep is not rounded either.
        let largest = cache_bytes.max(SMALLEST_BIN);
        let settings = format!(
            "strategy:{strategy},no_stream_fence:{fence},bin_growth:{BIN_GROWTH},\
             bin_smallest:{SMALLEST_BIN},bin_largest:{largest},bin_cache:{cache_bytes}"
        );
        Ok(Self {
            allocator,
            vendor,
            context,
            place,
            is_carved,
            has_pages: strategy == "pages",
            frees_async,
            id: allocator.create_pool(device, &settings)?,
            device,
            cache_bytes,
            review_bytes: memory.total / CACHE_DIVISOR,
            created: Instant::now(),
            reviewed_after_ms: AtomicU64::new(0),
            small_frees_until_audit: AtomicU64::new(FEWEST_FREES_PER_AUDIT),
            anchors: Mutex::default(),
            change: AtomicUsize::new(0),
            has_deferred_frees: AtomicBool::new(false),
            nearly_full: AtomicBool::new(is_nearly_full(memory)),
        })
    }

    pub fn allocate(&self, bytes: usize) -> Result<allocator::Block, i32> {
        self.allocator.allocate(self.device, self.id, bytes)
    }

    pub fn stats(&self) -> Stats {
        self.allocator.stats(self.id)
    }

    pub fn has_limit(&self) -> bool {
        self.place == Place::Device && self.allocator.has_limit(self.device)
    }

    /// Whether the driver has `address` down as this pool's.
    #[cold]
    pub fn holds(&self, address: usize) -> bool {
        let mut held = false;
        self.allocator.visit(self.device, self.id, |range| {
            held |= (range.address..range.address + range.size).contains(&address);
        });
        held
    }

    pub fn has_cache(&self) -> bool {
        idle_bytes(&self.stats()) != 0
    }

    /// What the driver would get back if the cache were emptied.
    pub fn reclaimable_bytes(&self) -> usize {
        let stats = self.stats();
        let idle = idle_bytes(&stats);
        if idle == 0 || self.is_carved || stats.allocation.current > MOST_BLOCKS_TO_VISIT {
            return idle;
        }
        self.count_reclaimable_bytes()
    }

    fn count_reclaimable_bytes(&self) -> usize {
        let (mut live, mut cached, mut large_bytes) = (BTreeSet::new(), BTreeSet::new(), 0);
        self.allocator.visit(self.device, self.id, |range| {
            match (range.is_live(), range.size < GRANULE) {
                (true, true) => _ = live.insert(range.address / GRANULE),
                (false, true) => _ = cached.insert(range.address / GRANULE),
                (false, false) => large_bytes += range.size,
                (true, false) => {}
            }
        });
        large_bytes + cached.difference(&live).count() * GRANULE
    }

    /// Waits for the device if there is anything to give back.
    pub fn give_back(&self) {
        (self.allocator.pool_trim)(self.id, 0);
    }

    /// Keeps the pages under a live block in place until the pool is released, since whoever has
    /// registered them will not see the free.
    pub fn anchor(&self, address: usize, size: usize) -> Result<(), String> {
        let mut anchors = self.anchors.lock();
        let before = anchors.granules.len();
        anchors.granules.extend(address / GRANULE..(address + size).div_ceil(GRANULE));
        if anchors.granules.len() > before {
            if (self.allocator.anchor_add)(address, size) != allocator::OK {
                return Err(self.allocator.error());
            }
            anchors.blocks.push((address, size));
        }
        Ok(())
    }

    pub fn release(&self) {
        for (address, size) in std::mem::take(&mut self.anchors.lock().blocks) {
            (self.allocator.anchor_remove)(address, size);
        }
        self.give_back();
        (self.allocator.pool_release)(self.id);
    }

    /// Counts an allocation, and says whether the cache should now be given back.
    pub fn is_in_the_way_after_allocating(&self, bytes: usize) -> bool {
        self.review(bytes.cast_signed()) && self.nearly_full.load(Relaxed) && self.has_cache()
    }

    /// Counts a free, and gives back what the pool should not keep.
    pub fn settle_after_freeing(&self, bytes: usize) {
        let reviewed = self.review(-bytes.cast_signed());
        if self.nearly_full.load(Relaxed) && self.place == Place::Device {
            self.give_back();
        } else if !self.is_carved {
            if bytes < GRANULE && self.place == Place::Device && self.pins_too_much() {
                self.give_back();
            } else if self.has_deferred_frees.load(Relaxed) {
                // The cap of `bins` leaves out blocks that are not yet known to be unused.
                self.trim_to_cap();
            }
        } else if reviewed {
            // Only `bins` has a cap of its own.
            self.trim_to_cap();
        }
    }

    pub fn note_deferred_free(&self) {
        self.has_deferred_frees.store(true, Relaxed);
    }

    fn trim_to_cap(&self) {
        let stats = self.stats();
        if idle_bytes(&stats) > self.cache_bytes {
            let live = stats.allocated_bytes.current as usize;
            (self.allocator.pool_trim)(self.id, live + self.cache_bytes);
        }
    }

    /// The pool caps the bytes that it keeps, but a few small blocks can pin many granules. They
    /// are counted after a number of frees in proportion to the cost of counting.
    fn pins_too_much(&self) -> bool {
        if self.small_frees_until_audit.fetch_sub(1, Relaxed) != 1 {
            return false;
        }
        let stats = self.stats();
        let blocks = stats.num_device_alloc.saturating_sub(stats.num_device_free);
        let cached = blocks.saturating_sub(stats.allocation.current) as usize;
        self.small_frees_until_audit.store((blocks / 4).max(FEWEST_FREES_PER_AUDIT), Relaxed);
        idle_bytes(&stats) + cached * GRANULE > self.cache_bytes
            && self.count_reclaimable_bytes() > self.cache_bytes
    }

    /// Looks at the card's free memory if enough time has passed or enough memory has moved.
    fn review(&self, bytes: isize) -> bool {
        if self.place == Place::Pinned {
            return false;
        }
        let before = self.change.fetch_add(bytes.cast_unsigned(), Relaxed);
        let change = before.cast_signed().wrapping_add(bytes).unsigned_abs();
        let now = self.created.elapsed();
        let reviewed = Duration::from_millis(self.reviewed_after_ms.load(Relaxed));
        if now < reviewed + REVIEW_INTERVAL && change <= self.review_bytes {
            return false;
        }
        self.change.store(0, Relaxed);
        (self.reviewed_after_ms).store(now.as_millis() as u64, Relaxed);
        self.vendor.within(self.context, &mut || {
            if let Some(memory) = self.vendor.memory() {
                self.nearly_full.store(is_nearly_full(memory), Relaxed);
            }
            crate::vendor::SUCCESS
        });
        true
    }
}

fn is_nearly_full(memory: Memory) -> bool {
    memory.free < memory.total / NEARLY_FULL_DIVISOR
}

fn idle_bytes(stats: &Stats) -> usize {
    let (held, live) = (&stats.reserved_bytes, &stats.allocated_bytes);
    held.current.saturating_sub(live.current) as usize
}
