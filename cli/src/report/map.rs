//! A device's memory at one moment: its pages laid end to end, the blocks on them, and who holds
//! those. Unmapped addresses take no room.

use std::cmp::Reverse;
use std::collections::HashMap;

use serde::Serialize;
use vralloc::diagnostics::snapshot_format::{Block, Device, Heap, State};
use vralloc::units::Address;

use super::Holders;
use super::tally::Tally;
use crate::diagnosis::Holder;

/// Smaller holders than these are summed in one row.
const MAX_HOLDERS: usize = 2000;
/// With more blocks or pages than this, neighbours too small to see are drawn as one.
pub(super) const MAX_PIECES: u64 = 1 << 13;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Map {
    held: u64,
    limit: Option<u64>,
    overflow: u64,
    peak_overflow: u64,
    asleep: u64,
    parked_on_host: u64,
    /// The bytes of all pages, and so the map's length.
    mapped: u64,
    page_count: u64,
    /// In requested bytes, like `holders`.
    live: Tally,
    pending: Tally,
    free: Tally,
    /// The place, blocks and bytes of each, largest first.
    holders: Vec<(usize, u64, u64)>,
    /// Where each page ends.
    page_ends: Vec<u64>,
    /// Where each stretch of pages that overflowed to the host starts and ends.
    on_host: Vec<[u64; 2]>,
    pieces: Vec<Piece>,
    /// Each piece's address and heap. Those of a replay are the simulator's, and are left out.
    whereabouts: Option<Vec<String>>,
}

/// Blocks are grouped by tag, and those with none by size.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Group<'a> {
    Tag(&'a str),
    Size(u64),
}

/// A block, or a run of small ones described by its largest.
#[derive(Clone, Serialize)]
#[serde(into = "PackedPiece")]
struct Piece {
    start: u64,
    end: u64,
    count: u64,
    size: u64,
    owner: Owner,
}

/// A page holds hundreds of maps, so their pieces are written without keys.
type PackedPiece = (u64, u64, u64, u64, Owner);

impl From<Piece> for PackedPiece {
    fn from(piece: Piece) -> PackedPiece {
        (piece.start, piece.end, piece.count, piece.size, piece.owner)
    }
}

#[derive(Clone, Copy, Serialize)]
#[serde(untagged)]
enum Owner {
    Holder(usize),
    Nobody(State),
}

impl Map {
    pub fn of_snapshot(device: &Device, holders: &mut Holders) -> Map {
        Map::new(device, holders, MAX_PIECES, Some(Vec::new()))
    }

    pub(super) fn of_replay(device: &Device, holders: &mut Holders, pieces: u64) -> Map {
        Map::new(device, holders, pieces, None)
    }

    /// Before the first call.
    pub(super) fn empty(limit: Option<u64>) -> Map {
        Map { limit, ..Map::default() }
    }

    fn new(
        device: &Device,
        holders: &mut Holders,
        pieces: u64,
        whereabouts: Option<Vec<String>>,
    ) -> Map {
        let pages = || device.heaps.iter().flat_map(|heap| &heap.pages);
        let mut map = Map {
            whereabouts,
            held: device.reserved_bytes,
            limit: device.limit_bytes,
            overflow: device.overflow_bytes.unwrap_or(0),
            peak_overflow: device.peak_overflow_bytes.unwrap_or(0),
            asleep: device.asleep_bytes.unwrap_or(0),
            parked_on_host: device.parked_host_bytes.unwrap_or(0),
            page_count: pages().count() as u64,
            ..Map::default()
        };
        let owners = map.count(device, holders);
        let total: u64 = pages().map(|page| page.size).sum();
        let grain = |count: u64| if count > pieces { total / pieces } else { 0 };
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
                let owner = match block.state {
                    State::Live => Owner::Holder(owners[&group(block)]),
                    state => Owner::Nobody(state),
                };
                map.add_block(heap, block, start, owner, block_grain);
            }
        }
        map
    }

    /// Fills in the totals, and returns the place of each group among the holders.
    fn count<'a>(
        &mut self,
        device: &'a Device,
        holders: &mut Holders,
    ) -> HashMap<Group<'a>, usize> {
        let mut groups = HashMap::<Group, Tally>::new();
        for block in device.blocks() {
            match block.state {
                State::Pending => self.pending.add(block.size),
                State::Free => self.free.add(block.size),
                State::Live => {
                    self.live.add(block.requested());
                    groups.entry(group(block)).or_default().add(block.requested());
                }
            }
        }
        let mut groups = Vec::from_iter(groups);
        groups.sort_by_key(|&(group, tally)| (Reverse(tally.bytes), group));
        let mut owners = HashMap::new();
        for (rank, (group, tally)) in groups.into_iter().enumerate() {
            let place = holders.place(match group {
                _ if rank >= MAX_HOLDERS => Holder::Many,
                Group::Tag(tag) => Holder::Tag(tag.into()),
                Group::Size(bytes) => Holder::Size(bytes),
            });
            let (_, blocks, bytes) =
                self.holders.pop_if(|last| last.0 == place).unwrap_or_default();
            self.holders.push((place, blocks + tally.blocks, bytes + tally.bytes));
            owners.insert(group, place);
        }
        owners
    }

    /// Returns each page's address and its place on the map, by address.
    fn add_pages(&mut self, heap: &Heap, grain: u64) -> Vec<(u64, u64)> {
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

    fn add_block(&mut self, heap: &Heap, block: &Block, start: u64, owner: Owner, grain: u64) {
        let end = start.saturating_add(block.size).min(self.mapped);
        let is_in_order = self.pieces.last().is_none_or(|last| last.end <= start);
        if start >= end || !is_in_order {
            return;
        }
        let mut piece = Piece { start, end, count: 1, size: block.size, owner };
        let mut is_largest = true;
        let joins = |last: &mut Piece| last.end - last.start < grain && end - start < grain;
        if let Some(last) = self.pieces.pop_if(joins) {
            let (start, count) = (last.start, last.count + 1);
            is_largest = piece.size > last.size;
            piece = Piece { start, end, count, ..if is_largest { piece } else { last } };
        }
        if let Some(whereabouts) = self.whereabouts.as_mut().filter(|_| is_largest) {
            whereabouts.truncate(self.pieces.len());
            whereabouts.push(locate(block, heap));
        }
        self.pieces.push(piece);
    }
}

fn locate(block: &Block, heap: &Heap) -> String {
    let stream = heap.stream.map(|stream| format!(", stream {:#x}", stream.0));
    let pool = if heap.pool == 0 { String::new() } else { format!(", pool {}", heap.pool) };
    format!(
        "at {} ({}{pool}{})",
        Address(block.address.0),
        heap.strategy,
        stream.unwrap_or_default()
    )
}

fn group(block: &Block) -> Group<'_> {
    block.tag.as_deref().map_or(Group::Size(block.requested()), Group::Tag)
}
