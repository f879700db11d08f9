//! How much to ask the driver for, under each strategy.

use super::tuning::{
    FULL_SPEED_BLOCK, FULL_SPEED_PAGE, LARGEST_PAGE, PAGES_IN_A_BLOCK, PAGES_IN_A_POOL,
    PINNED_GRAIN, POOL_PER_ROUNDING, SHARED_SEGMENT,
};
use crate::options::Options;
use crate::units::{GRANULE, MAX_REQUEST, MIN_ALIGNMENT, SizeClass};

/// The most by which whole pages can exceed what was missing: no page is this large.
pub const LARGEST_OVERSHOOT: u64 = 2 * LARGEST_PAGE;

/// New pages that a pool needs for one block.
#[derive(Clone, Copy)]
pub struct PageRequest {
    /// Whole granules.
    pub missing: u64,
    pub block_len: u64,
    pub held: u64,
    pub live: u64,
    /// What the limits and the device have left.
    pub room: u64,
    pub is_tight: bool,
}

impl PageRequest {
    /// The sizes of the pages to make.
    pub fn sizes(&self) -> Vec<u64> {
        let page = self.page_size();
        // A small pool gets only what it asks for.
        let spare = if self.is_tight { 0 } else { (self.held + self.missing) / POOL_PER_ROUNDING };
        let rounded = self.missing.next_multiple_of(page);
        let may_round = rounded <= self.room.min(self.missing + spare);
        let granules = (if may_round { rounded } else { self.missing }) / GRANULE;
        let count = (granules * GRANULE / page).max(1);
        (0..count).map(|index| (granules + index) / count * GRANULE).collect()
    }

    /// A page costs the same to move whatever its size, but each hole wastes about one. So pages
    /// grow with the pool and the block, and once it is half full they shrink with the room left.
    fn page_size(&self) -> u64 {
        let (len, total, capacity) =
            (self.block_len, self.held.max(self.live), self.held + self.room);
        let least = if len >= FULL_SPEED_BLOCK { FULL_SPEED_PAGE } else { FULL_SPEED_PAGE / 2 };
        let roomy =
            (total / PAGES_IN_A_POOL).max(len / PAGES_IN_A_BLOCK).clamp(least, LARGEST_PAGE);
        let page = match SizeClass::of(len) {
            SizeClass::Small => GRANULE,
            SizeClass::Large if total <= capacity / 2 => roomy,
            SizeClass::Large => roomy.min(capacity.saturating_sub(total) / PAGES_IN_A_POOL),
        };
        (page / GRANULE).max(1) * GRANULE
    }
}

/// The size of a plain allocation that `segments` will split, for a block of `len`.
pub fn segment_size(len: u64, is_pinned: bool, is_tight: bool) -> u64 {
    match SizeClass::of(len) {
        SizeClass::Small => GRANULE,
        SizeClass::Large if is_pinned => len.next_multiple_of(PINNED_GRAIN),
        SizeClass::Large if len < SHARED_SEGMENT / 2 && !is_tight => SHARED_SEGMENT,
        SizeClass::Large => len.next_multiple_of(GRANULE),
    }
}

/// The size classes of `bins`.
#[derive(Debug)]
pub struct BinSizes {
    /// Rising.
    sizes: Vec<u64>,
    /// What the driver rounds a large allocation to anyway.
    large_grain: u64,
}

impl BinSizes {
    pub fn new(options: &Options, driver_rounds_to_granules: bool) -> BinSizes {
        let large_grain = if driver_rounds_to_granules { GRANULE } else { MIN_ALIGNMENT };
        let mut bins = BinSizes { sizes: Vec::new(), large_grain };
        let mut size = bins.exact(options.bin_smallest.clamp(1, MAX_REQUEST));
        while size <= options.bin_largest.min(MAX_REQUEST) {
            bins.sizes.push(size);
            // Rounding down keeps the waste within the growth ratio.
            let mut grown = (size as f64 * options.bin_growth) as u64;
            let least = bins.exact(size + 1);
            if driver_rounds_to_granules && SizeClass::of(least) == SizeClass::Small {
                // The driver packs small blocks into granules, so a byte more can cost a place.
                let places = ((GRANULE / least) as f64 / options.bin_growth).ceil();
                grown = grown.min(GRANULE / places as u64);
            }
            size = (grown - grown % bins.grain(grown)).max(least);
        }
        bins
    }

    fn grain(&self, len: u64) -> u64 {
        if SizeClass::of(len) == SizeClass::Large { self.large_grain } else { MIN_ALIGNMENT }
    }

    /// The least that the driver would give for `len`.
    pub fn exact(&self, len: u64) -> u64 {
        len.next_multiple_of(self.grain(len))
    }

    pub fn rounded(&self, len: u64) -> u64 {
        let bin = self.sizes.get(self.sizes.partition_point(|&size| size < len));
        bin.copied().unwrap_or_else(|| self.exact(len))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::Origin;

    #[test]
    fn bins_waste_no_more_than_their_growth() {
        let options = Options::default().with("bin_growth:1.02", Origin::Program).unwrap();
        let bins = BinSizes::new(&options, true);
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..10_000 {
            let bits = random.u32(1..36);
            let len = random.u64(1..1 << bits);
            let (exact, rounded) = (bins.exact(len), bins.rounded(len));
            assert!(exact <= rounded && rounded as f64 <= exact as f64 * 1.02, "{len}");
            assert!((GRANULE / exact) as f64 <= (GRANULE / rounded) as f64 * 1.02, "{len}");
        }
    }

    #[test]
    fn pages_cover_what_is_missing_and_are_large_under_large_blocks() {
        for missing in (1..400).map(|granules| granules * GRANULE) {
            let sizes = PageRequest {
                missing,
                block_len: FULL_SPEED_BLOCK,
                held: 0,
                live: missing,
                room: 1 << 40,
                is_tight: true,
            }
            .sizes();
            assert_eq!(sizes.iter().sum::<u64>(), missing);
            assert!(sizes.iter().all(|&size| size >= FULL_SPEED_PAGE.min(missing)));
        }
    }
}
