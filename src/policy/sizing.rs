//! How much to ask the driver for, under each strategy.

use super::tuning::{
    BLOCKS_IN_A_PAGE, BLOCKS_IN_A_REFILLED_PAGE, FULL_SPEED_PAGE, LARGEST_PAGE,
    LARGEST_SHARED_PINNED_SEGMENT, PAGES_IN_A_BLOCK, PAGES_IN_A_POOL, PAGES_IN_A_RESTLESS_HEAP,
    PAGES_IN_THE_ROOM, PINNED_BLOCK_PER_SPARE, PINNED_GRAIN, POOL_PER_PINNED_SEGMENT,
    REFILLS_IN_THE_ROOM, ROUND_BLOCK, SHARED_SEGMENT,
};
use crate::options::Options;
use crate::units::{GRANULE, MAX_REQUEST, MIN_ALIGNMENT, SizeClass};

/// The most by which whole pages can exceed what was missing: no page is larger.
pub const LARGEST_OVERSHOOT: u64 = 2 * LARGEST_PAGE;

/// New pages that a pool needs for one block.
#[derive(Clone, Copy)]
pub struct PageRequest {
    /// Whole granules.
    pub missing: u64,
    pub block_len: u64,
    pub reserved: u64,
    pub live: u64,
    /// What the limits and the device have left.
    pub room: u64,
    pub is_tight: bool,
    /// How many heaps the pool has, if moves are costing it too much time.
    pub restless_heaps: Option<u64>,
    /// The pages are likely to go back with the block.
    pub is_short_lived: bool,
}

impl PageRequest {
    /// The sizes of the pages to make.
    pub fn sizes(&self) -> Vec<u64> {
        let page = self.page_size();
        // A block on new memory alone shares just its last granule with the next, so that its free
        // releases about as much as that of a plain allocation would.
        if self.block_len >= SHARED_SEGMENT / 2 && self.missing + GRANULE >= self.block_len {
            let last = (!is_round(self.block_len)).then_some(GRANULE);
            let len = self.missing - last.unwrap_or(0);
            return equal_pages(len, (len / page).max(1)).into_iter().chain(last).collect();
        }
        // A small pool gets only what it asks for.
        let spare =
            if self.is_tight { 0 } else { (self.reserved + self.missing) / PAGES_IN_A_POOL };
        let rounded = self.missing.next_multiple_of(page);
        let may_round = rounded <= self.room.min(self.missing + spare);
        let len = if may_round { rounded } else { self.missing };
        equal_pages(len, (len / page).max(1))
    }

    /// The pages for `missing` bytes at the start of `bare` ones. What was idle together at one trim
    /// is likely to be so at the next, so they are large.
    pub fn sizes_to_refill(&self, missing: u64, bare: u64) -> Vec<u64> {
        let large =
            (self.block_len * BLOCKS_IN_A_REFILLED_PAGE).min(self.room / REFILLS_IN_THE_ROOM);
        let page = match SizeClass::of(self.block_len) {
            SizeClass::Small => GRANULE,
            SizeClass::Large => {
                self.page_size().max(large.min(LARGEST_OVERSHOOT) / GRANULE * GRANULE)
            }
        };
        let len = missing.next_multiple_of(page).min(bare);
        equal_pages(len, len.div_ceil(page))
    }

    /// A page costs the same to move whatever its size, but each hole wastes about one. So pages
    /// grow with the pool and the block, and shrink with the room that is left.
    fn page_size(&self) -> u64 {
        let (len, total) = (self.block_len, self.reserved.max(self.live));
        if SizeClass::of(len) == SizeClass::Small {
            return GRANULE;
        }
        let pages =
            self.restless_heaps.map_or(u64::MAX, |heaps| heaps.max(1) * PAGES_IN_A_RESTLESS_HEAP);
        let page =
            (total / pages.min(PAGES_IN_A_POOL)).max(len / PAGES_IN_A_BLOCK).max(FULL_SPEED_PAGE);
        let room = (self.reserved + self.room).saturating_sub(total);
        let page = page.min(LARGEST_PAGE).min(len * BLOCKS_IN_A_PAGE).min(room / PAGES_IN_THE_ROOM);
        let page = if self.is_short_lived { page.max(LARGEST_PAGE.min(len)) } else { page };
        let page = (page / GRANULE).max(1) * GRANULE;
        match is_round(len) {
            true => 1 << page.ilog2().min(len.trailing_zeros()),
            false => page,
        }
    }
}

fn equal_pages(len: u64, count: u64) -> Vec<u64> {
    (0..count).map(|index| (len / GRANULE + index) / count * GRANULE).collect()
}

/// Such blocks start and end on page borders, so that freeing one leaves no partly used page.
pub fn is_round(len: u64) -> bool {
    len.is_multiple_of(ROUND_BLOCK)
}

/// The size of a plain allocation that `segments` will split, for a block of `len`.
pub fn segment_size(len: u64, is_tight: bool) -> u64 {
    match SizeClass::of(len) {
        SizeClass::Small => GRANULE,
        SizeClass::Large if len < SHARED_SEGMENT / 2 && !is_tight => SHARED_SEGMENT,
        SizeClass::Large => len.next_multiple_of(GRANULE),
    }
}

/// The longest pinned segment that blocks share, in a pool that has `reserved` bytes.
pub fn shared_pinned_size(reserved: u64) -> u64 {
    (reserved / POOL_PER_PINNED_SEGMENT).min(LARGEST_SHARED_PINNED_SEGMENT)
}

/// Like [`segment_size`], for pinned memory.
pub fn pinned_segment_size(len: u64, reserved: u64, live: u64, is_tight: bool) -> u64 {
    // That much idle memory without a hole that fits is a sign of rising sizes.
    let spare = if reserved.saturating_sub(live) >= len { len / PINNED_BLOCK_PER_SPARE } else { 0 };
    let roomy = (shared_pinned_size(reserved) / len * len).max(len + spare);
    match SizeClass::of(len) {
        SizeClass::Small => GRANULE,
        SizeClass::Large => if is_tight { len } else { roomy }.next_multiple_of(PINNED_GRAIN),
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
    use crate::units::{GIB, MIB};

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

    /// For a block of 200 MiB in a pool of 4 GiB, on an empty card.
    const USUAL: PageRequest = PageRequest {
        missing: 200 * MIB,
        block_len: 200 * MIB,
        reserved: 4 * GIB,
        live: 4 * GIB,
        room: 128 * GIB,
        is_tight: false,
        restless_heaps: None,
        is_short_lived: false,
    };

    #[test]
    fn pages_cover_what_is_missing_and_are_large_under_large_blocks() {
        for missing in (1..400).map(|granules| granules * GRANULE) {
            let mut sizes = PageRequest { missing, is_tight: true, ..USUAL }.sizes();
            assert_eq!(sizes.iter().sum::<u64>(), missing);
            if missing + GRANULE >= USUAL.block_len {
                assert_eq!(sizes.pop(), Some(GRANULE), "what it shares with the next block");
            }
            assert!(sizes.iter().all(|&size| size >= FULL_SPEED_PAGE.min(missing)));
        }
    }

    #[test]
    fn pages_grow_with_the_pool_and_shrink_with_small_blocks_or_little_room() {
        let large = PageRequest { reserved: 64 * GIB, ..USUAL };
        assert_eq!([USUAL.page_size(), large.page_size()], [FULL_SPEED_PAGE, LARGEST_PAGE]);
        assert_eq!(PageRequest { block_len: 3 * MIB, ..large }.page_size(), 6 * MIB);
        assert_eq!(PageRequest { room: GIB, ..large }.page_size(), GRANULE);
    }

    #[test]
    fn a_pinned_segment_is_shared_only_by_blocks_that_are_small_beside_their_pool() {
        let blocks = |reserved, is_tight| {
            pinned_segment_size(33 * MIB, reserved, reserved, is_tight) / (33 * MIB)
        };
        assert_eq!(
            [0, 500 * MIB, GIB, 100 * GIB].map(|reserved| blocks(reserved, false)),
            [1, 1, 3, 31]
        );
        assert_eq!(blocks(100 * GIB, true), 1);
    }

    #[test]
    fn a_round_block_is_a_whole_number_of_pages() {
        for block_len in (1..200).map(|count| count * ROUND_BLOCK) {
            let request = PageRequest { block_len, reserved: 27 * GIB, ..USUAL };
            assert!(block_len.is_multiple_of(request.page_size()), "{block_len}");
        }
    }
}
