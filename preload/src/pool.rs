//! One of the allocator's pools, for the plain device or pinned allocations of one context.

#![deny(unsafe_code)]

use parking_lot::Mutex;

use crate::allocator::{self, Allocator, Block, Device, NO_STREAM, Stats, VRALLOC_PINNED};
use crate::footprint::{self, Cache, Footprint};
use crate::fullness::{self, Fullness};
use crate::options::Options;
use crate::sizes::Sizes;
use crate::summary;
use crate::vendor::{Context, Memory, SUCCESS, Vendor};

const BIN_GROWTH: f64 = 1.01;
const SMALLEST_BIN: usize = 512;

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Device,
    /// Device blocks that the card has no room for. They lie on pages, some of them the host's.
    Overflow,
    Pinned,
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
    /// What it has no room for goes to the pool in [`Place::Overflow`].
    pub spills: bool,
    id: u64,
    device: Device,
    fullness: Fullness,
    sizes: Mutex<Sizes>,
    /// Blocks that must go back to the driver, which takes a wait that their free could not make.
    retired: Mutex<Vec<usize>>,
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
        let allocator = vendor.allocator(context.device)?;
        let memory = vendor.memory();
        let fullness =
            Fullness::new(memory.ok_or("the driver does not give the size of the device")?);
        let cache = options.cache_bytes.map_or(fullness.small_share(), |bytes| bytes as usize);
        let chosen = strategy(allocator);
        let gpu = Device { kind: vendor.kind(), index: context.device };
        let (device, strategy) = match (place, chosen.as_str()) {
            (Place::Device, chosen) => (gpu, chosen),
            (Place::Overflow, _) => (gpu, "pages"),
            (Place::Pinned, "direct") => (Device { kind: VRALLOC_PINNED, index: 0 }, "direct"),
            (Place::Pinned, _) => (Device { kind: VRALLOC_PINNED, index: 0 }, "bins"),
        };
        let frees_async = options.async_free && place != Place::Pinned;
        let fence = if frees_async { "event" } else { "drain" };
        // A block too large to keep is not rounded either.
        let largest = cache.max(SMALLEST_BIN);
        let settings = format!(
            "strategy:{strategy},no_stream_fence:{fence},bin_growth:{BIN_GROWTH},\
             bin_smallest:{SMALLEST_BIN},bin_largest:{largest},bin_cache:none,cache:{cache}"
        );
        summary::note_gpu(gpu);
        Ok(Self {
            allocator,
            vendor,
            context,
            place,
            is_carved: matches!(strategy, "pages" | "segments"),
            has_pages: strategy == "pages",
            frees_async,
            spills: place == Place::Device && strategy != "pages" && allocator.may_overflow(),
            id: allocator.create_pool(device, &settings)?,
            device,
            fullness,
            sizes: Mutex::default(),
            retired: Mutex::default(),
        })
    }

    pub fn is_on_gpu(&self) -> bool {
        self.place != Place::Pinned
    }

    pub fn allocate(&self, bytes: usize) -> Result<Block, i32> {
        let block = self.allocator.allocate(self.device, self.id, bytes, NO_STREAM)?;
        if self.footprint().is_some() && !self.is_carved {
            self.sizes.lock().note_allocation(bytes, block.size);
        }
        Ok(block)
    }

    pub fn footprint(&self) -> Option<&'static Footprint> {
        footprint::of(self.context.device).filter(|_| self.place == Place::Device)
    }

    /// Comes before each allocation. It is false if in doubt.
    pub fn will_reuse(&self, bytes: usize) -> bool {
        self.sizes.lock().take(bytes)
    }

    /// Counts a free. If that has just waited for the device, it gives back what may be hard to give
    /// back later: more than the slack in sizes that have not recurred, or what is overdue.
    pub fn note_cached(&self, bytes: usize, has_waited: bool) {
        let Some(footprint) = self.footprint() else { return };
        footprint.note_hoarder(self.id);
        let untried = self.sizes.lock().note_free(bytes, footprint.slack());
        if has_waited && footprint.is_overdue() {
            self.shrink(usize::MAX, usize::MAX);
            footprint.note_settled();
        } else if let Some(untried) = untried.filter(|_| has_waited) {
            self.shrink(untried - footprint.slack().min(untried), untried);
        }
    }

    pub fn stats(&self) -> Stats {
        self.allocator.stats(self.id)
    }

    pub fn can_never_hold(&self, bytes: usize) -> bool {
        self.is_on_gpu() && bytes > self.fullness.total() && !self.allocator.may_overflow()
    }

    pub fn has_limit(&self) -> bool {
        self.is_on_gpu() && self.allocator.device_stats(self.device).limit_bytes != u64::MAX
    }

    /// Whether the driver has `address` down as this pool's.
    pub fn holds(&self, address: usize) -> bool {
        self.allocator.holds(self.device, self.id, address)
    }

    pub fn has_cache(&self) -> bool {
        self.has_retired() || allocator::idle_bytes(&self.stats()) != 0
    }

    pub fn reclaimable_bytes(&self) -> usize {
        self.allocator.reclaimable_bytes(self.id)
    }

    /// Keeps a block that the allocator has just handed out until the next [`Pool::give_back`].
    pub fn retire(&self, address: usize) {
        self.retired.lock().push(address);
    }

    pub fn has_retired(&self) -> bool {
        !self.retired.lock().is_empty()
    }

    /// Waits for the device if there is anything to give back.
    pub fn give_back(&self) {
        let retired = std::mem::take(&mut *self.retired.lock());
        // Those of a dead context went with it.
        for address in retired.into_iter().filter(|_| !self.vendor.is_destroyed(self.context)) {
            (self.allocator.free_idle)(address);
        }
        self.allocator.empty(self.id);
    }

    pub fn release(&self) {
        self.give_back();
        (self.allocator.pool_release)(self.id);
    }

    /// Whether a block of `bytes` should overflow although the driver might still grant it.
    pub fn should_spill(&self, bytes: usize) -> bool {
        self.spills
            && (self.fullness.is_nearly_full() || bytes > self.fullness.small_share())
            && self.memory().is_some_and(|memory| fullness::is_short_after(memory, bytes))
    }

    /// Counts an allocation, and says whether the cache should now be given back.
    pub fn is_in_the_way_after_allocating(&self, bytes: usize) -> bool {
        self.review(bytes.cast_signed()) && self.fullness.is_nearly_full() && self.has_cache()
    }

    /// Counts a free, and gives the cache back if the card is nearly full.
    pub fn settle_after_freeing(&self, bytes: usize) {
        self.review(-bytes.cast_signed());
        if self.is_on_gpu() && self.fullness.is_nearly_full() {
            self.give_back();
        }
    }

    fn review(&self, bytes: isize) -> bool {
        self.is_on_gpu() && self.fullness.review(bytes, || self.memory())
    }

    fn memory(&self) -> Option<Memory> {
        let mut memory = None;
        self.vendor.within(self.context, &mut || {
            memory = self.vendor.memory();
            SUCCESS
        });
        memory
    }
}

impl Cache for Pool {
    fn id(&self) -> u64 {
        self.id
    }

    fn spare_bytes(&self) -> usize {
        if self.is_carved {
            return self.reclaimable_bytes();
        }
        let stats = self.stats();
        self.sizes.lock().note_returns(stats.reserved_bytes.freed);
        allocator::idle_bytes(&stats)
    }

    fn waits_for(&self, _: &dyn Vendor) -> Option<Context> {
        (!self.has_pages).then_some(self.context)
    }

    fn shrink(&self, least: usize, most: usize) {
        self.allocator.shrink(self.id, least, most);
        let returns = self.stats().reserved_bytes.freed;
        self.sizes.lock().note_returns(returns);
    }
}
