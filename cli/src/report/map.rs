//! A device's memory at one moment: its pages laid end to end, the blocks on them, and who holds
//! those. Unmapped addresses take no room.

use std::cmp::Reverse;
use std::collections::HashMap;

use serde::Serialize;
use vralloc::diagnostics::snapshot_format::{Block, Device, Heap, State};
use vralloc::units::{Address, Size};

use super::tally::{Histogram, Tally};

const MAX_HOLDERS: usize = 10;
/// With more blocks or pages than this, neighbours too small to see are drawn as one.
const MAX_PIECES: u64 = 1 << 15;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Map {
    device: String,
    held: u64,
    limit: Option<u64>,
    overflow: u64,
    peak_overflow: u64,
    asleep: u64,
    /// The bytes of all pages, and so the map's length.
    mapped: u64,
    page_count: u64,
    /// In requested bytes, like `holders` and `sizes`.
    live: Tally,
    pending: Tally,
    free: Tally,
    sizes: Histogram,
    /// The largest, largest first.
    holders: Vec<Holder>,
    heaps: Vec<String>,
    /// Where each page ends.
    page_ends: Vec<u64>,
    /// Where each stretch of pages that overflowed to the host starts and ends.
    on_host: Vec<[u64; 2]>,
    pieces: Vec<Piece>,
}

/// Blocks are grouped by tag, and those with none by size.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Group<'a> {
    Tag(&'a str),
    Size(u64),
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Holder {
    name: String,
    is_tag: bool,
    #[serde(flatten)]
    tally: Tally,
}

/// A block, or a run of small ones described by its largest.
#[derive(Serialize)]
struct Piece {
    start: u64,
    end: u64,
    heap: usize,
    count: u64,
    address: String,
    size: u64,
    state: State,
    #[serde(skip_serializing_if = "Option::is_none")]
    holder: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tag: Option<String>,
}

impl Map {
    pub fn new(device: &Device) -> Map {
        let pages = || device.heaps.iter().flat_map(|heap| &heap.pages);
        let mut map = Map {
            device: device.device.clone(),
            held: device.reserved_bytes,
            limit: device.limit_bytes,
            overflow: device.overflow_bytes.unwrap_or(0),
            peak_overflow: device.peak_overflow_bytes.unwrap_or(0),
            asleep: device.asleep_bytes.unwrap_or(0),
            page_count: pages().count() as u64,
            ..Map::default()
        };
        let holders = map.count(device);
        let total: u64 = pages().map(|page| page.size).sum();
        let grain = |count: u64| if count > MAX_PIECES { total / MAX_PIECES } else { 0 };
        let blocks = map.live.blocks + map.pending.blocks + map.free.blocks;
        let (page_grain, block_grain) = (grain(map.page_count), grain(blocks));
        for heap in device.heaps.iter().filter(|heap| !heap.pages.is_empty()) {
            let places = map.add_pages(heap, page_grain);
            let mut blocks: Vec<&Block> = heap.blocks.iter().collect();
            blocks.sort_by_key(|block| block.address.0);
            for block in blocks {
                let below = places.partition_point(|&(address, _)| address <= block.address.0);
                let Some(&(page, place)) = places[..below].last() else { continue };
                let start = place.saturating_add(block.address.0 - page);
                let holder = holders.iter().position(|&holder| holder == group(block));
                map.add_block(block, start, holder, block_grain);
            }
        }
        map
    }

    /// Fills in the totals, and returns the groups of the largest holders.
    fn count<'a>(&mut self, device: &'a Device) -> Vec<Group<'a>> {
        let mut groups = HashMap::<Group, Tally>::new();
        for block in device.blocks() {
            match block.state {
                State::Pending => self.pending.add(block.size),
                State::Free => self.free.add(block.size),
                State::Live => {
                    self.live.add(block.requested());
                    self.sizes.add(block.requested(), block.requested());
                    groups.entry(group(block)).or_default().add(block.requested());
                }
            }
        }
        let mut groups = Vec::from_iter(groups);
        groups.sort_by_key(|&(group, tally)| (Reverse(tally.bytes), group));
        groups.truncate(MAX_HOLDERS);
        self.holders.extend(groups.iter().map(|&(group, tally)| match group {
            Group::Tag(tag) => Holder { name: tag.to_owned(), is_tag: true, tally },
            Group::Size(bytes) => Holder { name: Size(bytes).to_string(), is_tag: false, tally },
        }));
        groups.into_iter().map(|(group, _)| group).collect()
    }

    /// Returns each page's address and its place on the map, by address.
    fn add_pages(&mut self, heap: &Heap, grain: u64) -> Vec<(u64, u64)> {
        let stream = heap.stream.map(|stream| format!(", stream {:#x}", stream.0));
        let pool = if heap.pool == 0 { String::new() } else { format!(", pool {}", heap.pool) };
        self.heaps.push(format!("{}{pool}{}", heap.strategy, stream.unwrap_or_default()));
        let mut pages: Vec<_> =
            heap.pages.iter().map(|page| (page.address.0, page.size, page.overflow)).collect();
        pages.sort_unstable();
        let place = |(address, size, overflow)| {
            let start = self.mapped;
            self.mapped += size;
            if overflow == Some(true) {
                let joined = self.on_host.pop_if(|[_, end]| start - *end <= grain);
                self.on_host.push([joined.map_or(start, |[first, _]| first), self.mapped]);
            }
            if self.mapped - self.page_ends.last().unwrap_or(&0) >= grain {
                self.page_ends.push(self.mapped);
            }
            (address, start)
        };
        pages.into_iter().map(place).collect()
    }

    fn add_block(&mut self, block: &Block, start: u64, holder: Option<usize>, grain: u64) {
        let end = start.saturating_add(block.size).min(self.mapped);
        let is_in_order = self.pieces.last().is_none_or(|last| last.end <= start);
        if start >= end || !is_in_order {
            return;
        }
        let mut piece = Piece {
            start,
            end,
            heap: self.heaps.len() - 1,
            count: 1,
            address: Address(block.address.0).to_string(),
            size: block.size,
            state: block.state,
            holder: holder.filter(|_| block.state == State::Live),
            tag: block.tag.clone(),
        };
        let joins = |last: &mut Piece| last.end - last.start < grain && end - start < grain;
        if let Some(last) = self.pieces.pop_if(joins) {
            let (start, count) = (last.start, last.count + 1);
            let largest = if last.size >= piece.size { last } else { piece };
            piece = Piece { start, end, count, ..largest };
        }
        self.pieces.push(piece);
    }
}

fn group(block: &Block) -> Group<'_> {
    block.tag.as_deref().map_or(Group::Size(block.requested()), Group::Tag)
}
