//! Where a device's memory is: by use, by tag, and heap by heap. It calls no driver.

use super::describe::{RangeInfo, RangeState, ranges_of};
use super::overflow;
use super::request::Request;
use crate::heap::{Heap, Order};
use crate::memory::Memory;
use crate::options::Strategy;
use crate::policy::Readiness;
use crate::pools::{HeapGuard, PoolId, Pools};
use crate::stats::Gauge;
use crate::units::{GRANULE, SizeClass, Span, StreamHandle};

/// The device's bytes that kept a request from being served. The last five add up to `reserved`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Census {
    /// The private pool that the figures cover, if its limit is the nearer one.
    pub pool: Option<PoolId>,
    /// Whether the request's pool has the strategy `pages`.
    pub has_pages: bool,
    /// Overflow is off, and setting the option would let the request use host pages.
    pub could_overflow: bool,
    pub limit: u64,
    pub reserved: u64,
    pub live: u64,
    /// Freed, but queued work may still use it.
    pub pending: u64,
    /// Unused, and kept in place for graphs.
    pub in_graphs: u64,
    /// Unused, in pools other than the request's.
    pub in_pools: u64,
    /// Unused, but it shares a page or a segment with a live block or an anchor.
    pub fragmented: u64,
}

/// The live blocks that have one tag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Holder {
    pub tag: u32,
    pub blocks: u64,
    pub bytes: u64,
    pub largest: u64,
}

pub struct HeapMap {
    /// `None` for the default pool.
    pub pool: Option<PoolId>,
    pub strategy: Strategy,
    /// `None` once no stream owns it.
    pub stream: Option<StreamHandle>,
    pub is_for_graphs: bool,
    /// Each with whether it has overflowed to the host.
    pub pages: Vec<(Span, bool)>,
    pub ranges: Vec<RangeInfo>,
}

pub struct DeviceMap {
    pub reserved: u64,
    pub limit: u64,
    pub heaps: Vec<HeapMap>,
    pub holders: Vec<Holder>,
}

/// Holders by tag number. Tags are numbered densely, so a million blocks need no hashing.
#[derive(Default)]
struct Tally(Vec<Holder>);

impl Tally {
    fn add(&mut self, tag: u32, bytes: u64) {
        if self.0.len() <= tag as usize {
            self.0.resize(tag as usize + 1, Holder::default());
        }
        let holder = &mut self.0[tag as usize];
        holder.tag = tag;
        holder.blocks += 1;
        holder.bytes += bytes;
        holder.largest = holder.largest.max(bytes);
    }

    fn add_heap(&mut self, heap: &Heap) {
        heap.ranges().blocks().for_each(|block| self.add(block.label.tag, block.len));
    }

    fn largest_first(mut self) -> Vec<Holder> {
        self.0.retain(|holder| holder.blocks > 0);
        self.0.sort_by_key(|holder| std::cmp::Reverse(holder.bytes));
        self.0
    }
}

/// Largest first. Linear in the number of blocks.
pub fn holders(pools: &Pools) -> Vec<Holder> {
    let mut tally = Tally::default();
    pools.heaps().each().for_each(|heap| tally.add_heap(&heap));
    tally.largest_first()
}

/// What stands in the way of `request`, as of the last poll.
pub fn census(pools: &Pools, memory: &Memory, request: &Request) -> (Census, Vec<Holder>) {
    let _turn = pools.turn_alone();
    let device = memory.budget();
    let mut census =
        Census { limit: device.limit(), reserved: device.reserved(), ..Census::default() };
    let Ok(own) = pools.choose(request.pool, request.stream) else {
        return (census, Vec::new());
    };
    let (budget, bytes) = (own.budget(), request.block.bytes);
    census.has_pages = own.strategy().has_pages();
    // A private pool may have been made with overflow turned off.
    census.could_overflow = request.may_overflow
        && census.has_pages
        && own.private_id().is_none()
        && !overflow::is_allowed(memory, &own, request);
    if budget.room() / GRANULE < bytes.div_ceil(GRANULE)
        && budget.limit() != u64::MAX
        && budget.room() <= device.room()
    {
        (census.pool, census.limit, census.reserved) =
            (Some(own.id()), budget.limit(), budget.reserved());
    }
    let mut tally = Tally::default();
    for (id, pool) in pools.all().into_iter().map(|pool| (pool.id(), pool)) {
        if census.pool.is_some_and(|only| only != id) {
            continue;
        }
        if pools.is_asleep(id) {
            // A sleep or a wake may have failed midway.
            census.in_pools += pool.budget().reserved();
            continue;
        }
        for heap in pools.heaps_of(id).into_iter().map(|index| pools.heaps().open(index)) {
            count_in(&heap, &mut census, id == own.id(), bytes);
            tally.add_heap(&heap);
        }
    }
    if census.pool.is_none() {
        let foreign = device.in_book(|book| book.foreign());
        let live = foreign.total(Gauge::AllocatedBytes);
        census.live += live;
        census.in_pools += foreign.total(Gauge::ReservedBytes).saturating_sub(live);
    }
    let Census { live, pending, in_graphs, in_pools, fragmented, .. } = census;
    // What no heap has is on its way back to the driver.
    let counted = live + pending + in_graphs + in_pools + fragmented;
    census.pending += census.reserved.saturating_sub(counted);
    census.reserved = census.reserved.max(counted);
    (census, tally.largest_first())
}

/// A copy of every heap. No page changes heaps meanwhile, but other streams go on allocating.
pub fn map(pools: &Pools, memory: &Memory) -> DeviceMap {
    let _turn = pools.turn_alone();
    let in_use = pools.heaps().each().filter(|heap| !heap.extents().is_empty());
    let heaps: Vec<HeapMap> = in_use.map(|heap| map_heap(&heap)).collect();
    let mut tally = Tally::default();
    let ranges = heaps.iter().flat_map(|heap| &heap.ranges);
    for block in ranges.filter(|range| range.state == RangeState::Live) {
        tally.add(block.tag, block.span.len);
    }
    let budget = memory.budget();
    DeviceMap {
        reserved: budget.reserved_by_us(),
        limit: budget.limit(),
        heaps,
        holders: tally.largest_first(),
    }
}

fn map_heap(heap: &HeapGuard<'_>) -> HeapMap {
    let awake = heap.extents().iter().filter(|extent| !extent.is_asleep());
    HeapMap {
        pool: heap.pool().private_id(),
        strategy: heap.strategy().name(),
        stream: (heap.order() != Order::Orphan).then_some(heap.stream().handle),
        is_for_graphs: heap.is_for_graphs(),
        pages: awake.map(|extent| (extent.span, extent.is_overflow())).collect(),
        ranges: ranges_of(heap),
    }
}

fn count_in(heap: &Heap, census: &mut Census, is_own_pool: bool, wanted: u64) {
    let on_host = heap.extents().overflow_bytes();
    let live = heap.counts().live_bytes().saturating_sub(on_host);
    let unused = (heap.extents().bytes() - on_host).saturating_sub(live);
    census.live += live;
    if heap.is_for_graphs() {
        census.in_graphs += unused;
        return;
    }
    let (pending, in_graphs) =
        (heap.pending().total_bytes(), heap.pending().bytes(Readiness::InGraph));
    let unfinished = unfinished_holes(heap, wanted);
    census.in_graphs += in_graphs;
    census.pending += pending - in_graphs + unfinished;
    let rest = if is_own_pool { &mut census.fragmented } else { &mut census.in_pools };
    *rest += unused.saturating_sub(pending + unfinished);
}

/// The bytes of holes that would help a request of `wanted` once the stream has passed them.
fn unfinished_holes(heap: &Heap, wanted: u64) -> u64 {
    let shortest = wanted.min(heap.strategy().shortest_extent());
    let holes = SizeClass::BOTH.into_iter().flat_map(|class| heap.ranges().holes(class, shortest));
    let unfinished = holes
        .map(|hole| &heap.ranges()[hole])
        .filter(|hole| !heap.timeline().has_passed(hole.stamp));
    let useful =
        |hole: Span| if hole.len >= wanted { Some(hole) } else { heap.extents().whole_part(hole) };
    unfinished.filter_map(|hole| useful(hole.span())).map(|part| part.len).sum()
}
