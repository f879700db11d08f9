//! Reading and resetting the statistics of a device and of its private pools.

use std::sync::Arc;

use crate::heap::Heap;
use crate::memory::{Budget, Memory};
use crate::policy::Reuse;
use crate::pools::{Pool, Pools};
use crate::stats::{Account, Book, Foreign, Gauge, Stats, Totals};
use crate::units::{GRANULE, SizeClass};

/// The count and bytes of the holes that share an extent with a block, by size class.
type Splits = [(u64, u64); 2];

/// Those of a device, or of one private pool.
pub struct Statistics<'a> {
    pools: &'a Pools,
    memory: &'a Memory,
    pool: Option<&'a Pool>,
}

impl<'a> Statistics<'a> {
    /// The default pool has no figures of its own, and gives the device's.
    pub fn of(pools: &'a Pools, memory: &'a Memory, pool: Option<&'a Pool>) -> Statistics<'a> {
        Statistics { pools, memory, pool: pool.filter(|pool| pool.account().is_some()) }
    }

    fn budget(&self) -> &Budget {
        self.pool.map_or(self.memory.budget(), |pool| pool.budget())
    }

    fn account(&self) -> &Arc<Account> {
        self.pool.and_then(Pool::account).unwrap_or(self.pools.heaps().account())
    }

    /// Runs `act` while nothing can be counted.
    fn at_one_moment<T>(&self, resets_peaks: bool, act: impl FnOnce(&mut Book, Totals) -> T) -> T {
        let in_book = |totals| self.budget().in_book(|book| act(book, totals));
        self.account().read(|index| self.pools.heaps().lock(index), resets_peaks, in_book)
    }

    /// Notes what the heaps have off the device, since it may be a peak.
    pub fn sample_off_device(&self) {
        let foreign = self.pool.map_or(self.memory.host_pages().foreign_bytes(), |_| 0);
        let (mut overflow, mut asleep) = (foreign, 0);
        for index in self.pools.heaps_in(self.pool) {
            let heap = self.pools.heaps().lock(index);
            overflow += heap.extents().overflow_bytes();
            asleep += heap.extents().asleep_bytes();
        }
        self.budget().in_book(|book| book.sample_off_device(overflow, asleep));
    }

    /// The bytes allocated and reserved now.
    pub fn usage(&self) -> (u64, u64) {
        self.at_one_moment(false, |book, totals| {
            (totals.current(Gauge::AllocatedBytes), book.reserved())
        })
    }

    pub fn set_foreign(&self, held: Foreign) {
        let replace = || self.budget().in_book(|book| book.replace_foreign(held));
        self.account().count_foreign(|index| self.pools.heaps().lock(index), replace);
    }

    pub fn read(&self) -> Stats {
        self.sample_off_device();
        let mut splits = Splits::default();
        for index in self.pools.heaps_in(self.pool) {
            add_splits(&self.pools.heaps().lock(index), &mut splits);
        }
        let mut stats = self.at_one_moment(false, |book, totals| {
            book.sample_splits(splits);
            book.read(&totals)
        });
        (stats.initialized, stats.limit_bytes) = (true, self.budget().limit());
        stats.is_asleep = self.pools.is_asleep(self.pool.map_or(self.pools.default_id(), Pool::id));
        stats
    }

    /// A device's reset covers its pools too.
    pub fn reset(&self, peaks: bool, sums: bool) {
        self.sample_off_device();
        self.at_one_moment(peaks, |book, totals| {
            if peaks {
                book.reset_peaks();
            }
            if sums {
                book.reset_totals(totals);
            }
        });
        let covered = if self.pool.is_none() { self.pools.all() } else { Vec::new() };
        for pool in covered.iter().filter(|pool| pool.account().is_some()) {
            Statistics::of(self.pools, self.memory, Some(pool)).reset(peaks, sums);
        }
    }
}

/// A small block that was kept whole counts as one hole.
fn add_splits(heap: &Heap, splits: &mut Splits) {
    let (ranges, extents) = (heap.ranges(), heap.extents());
    for (class, (count, bytes)) in SizeClass::BOTH.into_iter().zip(splits) {
        let active = heap.counts().active_bytes_of(class);
        if active == 0 || heap.strategy().reuse() != Reuse::Split {
            continue;
        }
        *count += ranges.hole_count(class);
        *bytes += extents.bytes_of(class) - active;
        // No extent is this short.
        for hole in ranges.holes(class, GRANULE / 2).map(|hole| ranges[hole].span()) {
            let mapped = || extents.bare().split(hole);
            let whole: u64 =
                mapped().filter_map(|part| extents.whole_part(part)).map(|span| span.len).sum();
            *count -= u64::from(whole == mapped().map(|part| part.len).sum::<u64>());
            *bytes -= whole;
        }
    }
}
