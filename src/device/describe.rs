//! Describing blocks and holes to callers.

use crate::error::{Error, ErrorKind, Result};
use crate::pools::{HeapGuard, PoolId, Pools, Slot};
use crate::range::{NodeId, State};
use crate::units::{Address, DeviceId, SizeClass, Span, StreamHandle};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RangeState {
    Live,
    /// Freed, but another stream or a graph may still use it.
    Pending,
    Free,
}

#[derive(Clone, Copy, Debug)]
pub struct RangeInfo {
    pub span: Span,
    pub state: RangeState,
    /// Zero unless it is live, like `tag`.
    pub requested: u64,
    pub tag: u32,
    pub device: DeviceId,
    /// `None` for the default pool.
    pub pool: Option<PoolId>,
    pub stream: StreamHandle,
    /// The contiguous addresses, or the plain allocation, around it.
    pub run: Span,
    pub class: SizeClass,
    pub is_on_pages: bool,
}

fn describe(heap: &Slot, id: NodeId, run: Span) -> RangeInfo {
    let node = &heap.ranges()[id];
    let state = match node.state {
        State::Live => RangeState::Live,
        State::Aside => RangeState::Pending,
        State::Free | State::Edge => RangeState::Free,
    };
    let label = (state == RangeState::Live).then_some(node.label);
    RangeInfo {
        span: node.span(),
        state,
        requested: label.map_or(0, |label| label.requested),
        tag: label.map_or(0, |label| label.tag),
        device: heap.pool().device(),
        pool: heap.pool().private_id(),
        stream: label.map_or(heap.stream(), |_| heap.stream_of(id)).handle,
        run,
        class: node.class,
        is_on_pages: heap.strategy().has_pages(),
    }
}

pub fn describe_block(heap: &Slot, block: NodeId) -> RangeInfo {
    let run = heap.ranges().run_around(heap.ranges()[block].start).expect("a block has a run");
    describe(heap, block, heap.extents().bare().between(run, heap.ranges()[block].start))
}

/// Only what has memory under it.
pub fn ranges_of(heap: &HeapGuard<'_>) -> Vec<RangeInfo> {
    let bare = heap.extents().bare();
    let parts_of = |(run, id)| {
        let whole = describe(heap, id, run);
        let part =
            move |span: Span| RangeInfo { span, run: bare.between(run, span.start), ..whole };
        bare.split(whole.span).map(part)
    };
    heap.ranges().walk().flat_map(parts_of).collect()
}

/// Every range of the device, in address order.
pub fn ranges(pools: &Pools) -> Vec<RangeInfo> {
    let _turn = pools.turn_alone();
    let mut ranges: Vec<_> = pools.heaps().each().flat_map(|heap| ranges_of(&heap)).collect();
    ranges.sort_by_key(|range| range.span.start);
    ranges
}

/// Constant time for a block's start, else linear in the heap's ranges.
pub fn block_around(heap: &Slot, address: Address) -> Result<RangeInfo> {
    let ranges = heap.ranges();
    let node = ranges.find_block(address).or_else(|| ranges.find_around(address));
    match node.filter(|&node| ranges[node].state == State::Live) {
        Some(node) => Ok(describe_block(heap, node)),
        None => Err(Error::new(
            ErrorKind::InvalidPointer,
            format!(
                "{address} is not in a live block on {}; was it freed already?",
                heap.pool().device()
            ),
        )),
    }
}

/// Heap `index`, locked, and its block that starts at `address`.
pub fn find_block(
    pools: &Pools,
    index: usize,
    address: Address,
) -> Result<(HeapGuard<'_>, NodeId)> {
    let heap = pools.heaps().open(index);
    if let Some(node) = heap.ranges().find_block(address) {
        return Ok((heap, node));
    }
    let start = block_around(&heap, address)?.span.start;
    let offset = address - start;
    let message = format!("{address} is {offset} bytes inside the block at {start}, not its start");
    Err(Error::new(ErrorKind::InvalidPointer, message))
}
