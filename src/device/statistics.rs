//! Reading and resetting the statistics of a device and of its private pools.

use super::parts::Parts;
use crate::heap::Heap;
use crate::memory::Budget;
use crate::policy::Reuse;
use crate::pools::{Pool, PoolId};
use crate::stats::{Account, Foreign, Gauge, Stats};
use crate::units::{GRANULE, SizeClass};

/// The count and bytes of the holes that share an extent with a block, by size class.
type Splits = [(u64, u64); 2];

/// Notes what the heaps of the device and of `pool` have off the device, since it may be a peak.
pub fn note_overflow(parts: &Parts, pool: &Pool) {
    sample_off_device(
        parts,
        parts.memory.budget(),
        &Vec::from_iter(0..parts.pools.heaps().count()),
    );
    sample_off_device(parts, pool.budget(), &parts.pools.heaps_of(pool.id()));
}

fn sample_off_device(parts: &Parts, budget: &Budget, indices: &[usize]) {
    let is_devices = std::ptr::eq(budget, parts.memory.budget());
    let foreign = if is_devices { parts.memory.host_pages().foreign_bytes() } else { 0 };
    let (mut overflow, mut asleep) = (foreign, 0);
    for heap in indices.iter().map(|&index| parts.pools.heaps().lock(index)) {
        overflow += heap.extents().overflow_bytes();
        asleep += heap.extents().asleep_bytes();
    }
    budget.in_book(|book| book.sample_off_device(overflow, asleep));
}

/// The bytes allocated and reserved now.
pub fn usage(parts: &Parts) -> (u64, u64) {
    let heaps = parts.pools.heaps();
    heaps.account().read(
        |index| heaps.lock(index),
        false,
        |totals| (totals.current(Gauge::AllocatedBytes), parts.memory.budget().reserved()),
    )
}

pub fn set_foreign(parts: &Parts, held: Foreign) {
    let heaps = parts.pools.heaps();
    let replace = || parts.memory.budget().in_book(|book| book.replace_foreign(held));
    heaps.account().count_foreign(|index| heaps.lock(index), replace);
}

pub fn of_device(parts: &Parts) -> Stats {
    let heaps = parts.pools.heaps();
    let stats = read(parts, heaps.account(), parts.memory.budget(), (0..heaps.count()).collect());
    with_sleep_state(parts, parts.pools.default_id(), stats)
}

/// The default pool has no figures of its own, and gives the device's.
pub fn of_pool(parts: &Parts, pool: &Pool) -> Stats {
    match pool.account() {
        Some(account) => {
            let stats = read(parts, account, pool.budget(), parts.pools.heaps_of(pool.id()));
            with_sleep_state(parts, pool.id(), stats)
        }
        None => of_device(parts),
    }
}

fn with_sleep_state(parts: &Parts, pool: PoolId, mut stats: Stats) -> Stats {
    stats.is_asleep = parts.pools.with_sleep_state(pool, |is_asleep| is_asleep);
    stats
}

fn read(parts: &Parts, account: &Account, budget: &Budget, indices: Vec<usize>) -> Stats {
    let heaps = parts.pools.heaps();
    sample_off_device(parts, budget, &indices);
    let mut splits = Splits::default();
    indices.into_iter().for_each(|index| add_splits(&heaps.lock(index), &mut splits));
    let mut stats = account.read(
        |index| heaps.lock(index),
        false,
        |totals| {
            budget.in_book(|book| {
                book.sample_splits(splits);
                book.read(&totals)
            })
        },
    );
    (stats.initialized, stats.limit_bytes) = (true, budget.limit());
    stats
}

/// Resets the figures of the device and of its pools.
pub fn reset(parts: &Parts, peaks: bool, sums: bool) {
    let heaps = parts.pools.heaps();
    let all = Vec::from_iter(0..heaps.count());
    reset_account(parts, (heaps.account(), parts.memory.budget()), &all, peaks, sums);
    for pool in parts.pools.all().iter().filter(|pool| pool.account().is_some()) {
        reset_pool(parts, pool, peaks, sums);
    }
}

/// The default pool's figures are the device's.
pub fn reset_pool(parts: &Parts, pool: &Pool, peaks: bool, sums: bool) {
    let Some(account) = pool.account() else { return reset(parts, peaks, sums) };
    reset_account(parts, (account, pool.budget()), &parts.pools.heaps_of(pool.id()), peaks, sums);
}

fn reset_account(
    parts: &Parts,
    (account, budget): (&Account, &Budget),
    indices: &[usize],
    peaks: bool,
    sums: bool,
) {
    sample_off_device(parts, budget, indices);
    let reset_book = |totals| {
        budget.in_book(|book| {
            if peaks {
                book.reset_peaks();
            }
            if sums {
                book.reset_totals(totals);
            }
        });
    };
    account.read(|index| parts.pools.heaps().lock(index), peaks, reset_book);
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
