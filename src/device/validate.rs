//! Rechecking a whole device against its own totals, for tests.

use crate::heap::{self, Order};
use crate::memory::Memory;
use crate::pools::Pools;
use crate::stats::Gauge;
use crate::units::SizeClass;

fn check(holds: bool, rule: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(rule) }
}

/// Names the rule that is broken, if one is. No other call may be in progress.
pub fn validate(pools: &Pools, memory: &Memory) -> Result<(), &'static str> {
    let heaps = pools.heaps();
    let (mut reserved, mut mapped, mut on_host, mut live, mut in_use) = (0, 0, 0, 0, 0);
    for heap in heaps.each() {
        heap::validate(&heap)?;
        check(!heap.has_visitors(), "no visit outlasts its call")?;
        for extent in heap.extents().iter() {
            let owners = [extent.span.start, extent.span.end() - 1].map(|at| memory.heap_at(at));
            check(owners == [Some(heap.index()); 2], "the directory knows every extent")?;
            reserved += if extent.backing.is_on_device() { extent.span.len } else { 0 };
            on_host += extent.backing.on_host().map_or(0, |_| extent.span.len);
        }
        on_host += heap.leftovers().host_page_bytes();
        let holes = SizeClass::BOTH.into_iter().flat_map(|class| heap.ranges().holes(class, 1));
        let mut holes = holes.map(|hole| heap.ranges()[hole].span());
        check(
            heap.is_for_graphs()
                || heap.has_holes_off_device()
                || !holes.any(|hole| heap.extents().has_overflow_under(hole)),
            "no hole that requests can reach is on the host",
        )?;
        if heap.strategy().has_pages() {
            mapped += heap.extents().bytes() + heap.leftovers().bytes();
            mapped += heap.extents().bare().iter().map(|bare| bare.span.len).sum::<u64>();
        }
        live += heap.counts().live_bytes();
        in_use += usize::from(heap.order() != Order::Vacant);
    }
    let mut listed = 0;
    for pool in pools.all() {
        let mut family_reserved = 0;
        for heap in pools.heaps_of(pool.id()).into_iter().map(|index| heaps.open(index)) {
            check(
                heap.pool().id() == pool.id() && heap.order() != Order::Vacant,
                "a pool lists its own heaps",
            )?;
            family_reserved += if heap.is_for_graphs() { 0 } else { heap.extents().bytes() };
            listed += 1;
        }
        check(heaps.figures_of(&pool).reserved == family_reserved, "a pool's total is its heaps'")?;
    }
    check(listed == in_use, "every heap is in a pool")?;
    let counted = heaps.account().read(
        |index| heaps.lock(index),
        false,
        |totals| totals.current(Gauge::AllocatedBytes),
    );
    check(counted == live, "the ledgers count the blocks")?;
    memory.validate(reserved, mapped, on_host)
}
