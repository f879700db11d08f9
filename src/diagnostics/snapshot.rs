//! Takes a snapshot: turns the maps of devices into the types of [`snapshot_format`].
//!
//! [`snapshot_format`]: super::snapshot_format

use super::TagNames;
use super::snapshot_format::{self as format, Hex, State};
use crate::device::{Device, HeapMap, Holder, RangeInfo, RangeState};
use crate::stats::HostFigure;
use crate::units::{Span, StreamHandle};

/// The JSON text for those of `devices` that are in use. `message` says what caused it.
pub fn snapshot<'a>(
    devices: impl Iterator<Item = &'a Device>,
    names: TagNames<'_>,
    message: Option<&str>,
) -> String {
    let in_use = devices.filter(|device| device.is_initialized());
    let devices = in_use.map(|each| device(each, names)).collect();
    format::Document::new(message.map(str::to_owned), devices).to_json()
}

fn device(device: &Device, names: TagNames<'_>) -> format::Device {
    let (map, stats) = (device.map(), device.stats());
    let unless_zero = |figure| Some(stats[figure]).filter(|&bytes| bytes > 0);
    format::Device {
        device: device.id.to_string(),
        reserved_bytes: map.reserved,
        limit_bytes: (map.limit != u64::MAX).then_some(map.limit),
        overflow_bytes: unless_zero(HostFigure::OverflowBytes),
        peak_overflow_bytes: unless_zero(HostFigure::PeakOverflowBytes),
        asleep_bytes: unless_zero(HostFigure::AsleepBytes),
        parked_bytes: unless_zero(HostFigure::ParkedBytes),
        parked_host_bytes: unless_zero(HostFigure::ParkedHostBytes),
        holders: Some(map.holders.into_iter().map(|each| holder(each, names)).collect()),
        heaps: map.heaps.into_iter().map(|each| heap(each, names)).collect(),
    }
}

fn holder(holder: Holder, names: TagNames<'_>) -> format::Holder {
    format::Holder {
        blocks: holder.blocks,
        bytes: holder.bytes,
        largest_bytes: holder.largest,
        tag: names(holder.tag).map(str::to_owned),
    }
}

fn heap(heap: HeapMap, names: TagNames<'_>) -> format::Heap {
    format::Heap {
        pool: heap.pool.map_or(0, |pool| pool.0),
        strategy: heap.strategy.to_string(),
        stream: heap.stream.map(stream),
        graphs: heap.is_for_graphs.then_some(true),
        pages: heap.pages.into_iter().map(page).collect(),
        blocks: heap.ranges.into_iter().map(|range| block(range, names)).collect(),
    }
}

fn page((span, is_overflow): (Span, bool)) -> format::Page {
    format::Page {
        address: Hex(span.start.0),
        size: span.len,
        overflow: is_overflow.then_some(true),
    }
}

fn block(range: RangeInfo, names: TagNames<'_>) -> format::Block {
    let live = (range.state == RangeState::Live).then_some(&range);
    format::Block {
        address: Hex(range.span.start.0),
        size: range.span.len,
        state: match range.state {
            RangeState::Live => State::Live,
            RangeState::Pending => State::Pending,
            RangeState::Free => State::Free,
        },
        requested_size: live.map(|live| live.requested),
        stream: live.map(|live| stream(live.stream)),
        tag: live.and_then(|live| names(live.tag)).map(str::to_owned),
    }
}

fn stream(handle: StreamHandle) -> Hex {
    Hex(handle.0 as u64)
}
