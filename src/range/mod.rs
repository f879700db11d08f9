//! Placement: which addresses of a heap are blocks and which are holes.
//!
//! This is arithmetic on addresses. It knows no driver, stream or lock. A heap's addresses form
//! *runs*; each run is a list of ranges with no gaps, between two empty edge nodes.

mod bins;
mod index;
mod node;
mod runs;
mod undo;

use std::collections::BTreeMap;

use bins::Bins;
use index::Index;
pub use node::{Label, Node, NodeId, Stamp, State};
use node::{NODES_FOR_A_CHANGE, Nodes};
use runs::Run;
pub use runs::{RunEnd, Side};
use undo::LastPlaced;

use crate::units::{Address, SizeClass, Span};

pub struct Ranges {
    nodes: Nodes,
    index: Index,
    /// How many holes each size class has.
    holes: [u64; 2],
    bins: Bins,
    runs: BTreeMap<Address, Run>,
    last_placed: LastPlaced,
}

impl Ranges {
    /// With `roomy_lowest_first`, the largest holes are used in address order, not by size.
    pub fn new(roomy_lowest_first: bool) -> Ranges {
        Ranges {
            nodes: Nodes::new(),
            index: Index::new(),
            holes: [0; 2],
            bins: Bins::new(roomy_lowest_first),
            runs: BTreeMap::new(),
            last_placed: LastPlaced::default(),
        }
    }
}

impl std::ops::Index<NodeId> for Ranges {
    type Output = Node;
    #[inline(always)]
    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id]
    }
}

impl Ranges {
    /// The hole of at least `len` that a block should go in.
    #[inline(always)]
    pub fn good_fit(&self, class: SizeClass, len: u64) -> Option<NodeId> {
        self.bins.good_fit(&self.nodes, class, len)
    }

    /// A hole of exactly `len` that is a whole run.
    pub fn whole_fit(&self, class: SizeClass, len: u64) -> Option<NodeId> {
        let mut near = self.bins.near(&self.nodes, class, len);
        near.find(|&id| self[id].len == len && self.is_whole_run(id))
    }

    /// Every hole of at least `len`, in roughly rising size.
    pub fn holes(&self, class: SizeClass, len: u64) -> impl Iterator<Item = NodeId> {
        self.bins.at_least(&self.nodes, class, len)
    }

    /// The node of an id that may have gone stale.
    pub fn get(&self, id: NodeId) -> Option<&Node> {
        self.nodes.get(id)
    }

    pub fn is_held(&self, id: NodeId, start: Address) -> bool {
        self.get(id).is_some_and(|node| node.state == State::Held && node.start == start)
    }

    pub fn hole_count(&self, class: SizeClass) -> u64 {
        self.holes[class as usize]
    }

    pub fn is_whole_run(&self, id: NodeId) -> bool {
        [self[id].before, self[id].after].iter().all(|&side| self[side].state == State::Edge)
    }

    /// Out of line, the compiler knows that nodes do not alias `self`, which saves more than the
    /// call costs. The same goes for [`Ranges::free`].
    #[inline(never)]
    fn place_by_fit(&mut self, class: SizeClass, len: u64, label: Label) -> Option<NodeId> {
        if !self.nodes.has_room() {
            return None;
        }
        self.good_fit(class, len).map(|hole| self.place(hole, len, label))
    }

    /// Whether the host has the memory to describe another block.
    pub fn reserve(&mut self) -> bool {
        self.nodes.reserve(NODES_FOR_A_CHANGE)
    }

    /// Ends a block and makes it a hole.
    #[inline(never)]
    pub fn free(&mut self, block: NodeId, stamp: Stamp) {
        self.end(block);
        self.release(block, stamp);
    }

    /// Makes the first `len` bytes of `hole` a block, in constant time.
    #[inline(always)]
    pub fn place(&mut self, hole: NodeId, len: u64, label: Label) -> NodeId {
        let block = if self[hole].len == len {
            self.hold(hole);
            hole
        } else {
            let block = self.split_front(hole, len);
            self.bins.resize(&mut self.nodes, hole);
            block
        };
        let node = &mut self.nodes[block];
        (node.state, node.label, node.marked) = (State::Live, label, false);
        self.index.insert(&mut self.nodes, block);
        block
    }

    /// Makes `span`, which lies in `hole`, a block.
    pub fn place_at(&mut self, hole: NodeId, span: Span, label: Label) -> NodeId {
        let skipped = span.start - self[hole].start;
        if skipped == 0 {
            return self.place(hole, span.len, label);
        }
        let front = self.split_front(hole, skipped);
        self.bins.resize(&mut self.nodes, hole);
        let block = self.place(hole, span.len, label);
        self.release(front, Stamp::default());
        block
    }

    /// Splits off the first `len` bytes of a range as a held range.
    #[inline(always)]
    fn split_front(&mut self, id: NodeId, len: u64) -> NodeId {
        let front = self.nodes.take_unused();
        let rest = &mut self.nodes[id];
        let Node { start, stamp, before, class, .. } = *rest;
        (rest.start, rest.len, rest.before) = (start + len, rest.len - len, front);
        let node = &mut self.nodes[front];
        (node.start, node.len, node.stamp, node.class) = (start, len, stamp, class);
        (node.before, node.after, node.state) = (before, id, State::Held);
        self.nodes[before].after = front;
        front
    }

    /// Every block, in no order. It reads memory in sequence, which a walk by address does not.
    pub fn blocks(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().map(|(_, node)| node).filter(|node| node.state == State::Live)
    }

    #[inline(always)]
    pub fn find_block(&self, start: Address) -> Option<NodeId> {
        self.index.find(&self.nodes, start)
    }

    /// The range around `address`, in time linear in the number of ranges.
    pub fn find_around(&self, address: Address) -> Option<NodeId> {
        let mut nodes = self.nodes.iter();
        let found =
            nodes.find(|(_, node)| node.state != State::Edge && node.span().contains(address));
        found.map(|(id, _)| id)
    }

    pub fn relabel(&mut self, block: NodeId, stream: u32) {
        self.nodes[block].label.stream = stream;
    }

    pub fn mark(&mut self, block: NodeId) {
        self.nodes[block].marked = true;
    }

    /// Ends a block, leaving its range held.
    #[inline(always)]
    pub fn end(&mut self, block: NodeId) {
        self.index.remove(&mut self.nodes, block);
        self.nodes[block].state = State::Held;
    }

    /// Keeps a hole from being used or merged.
    #[inline(always)]
    pub fn hold(&mut self, hole: NodeId) {
        self.bins.remove(&mut self.nodes, hole);
        let node = &mut self.nodes[hole];
        node.state = State::Held;
        self.holes[node.class as usize] -= 1;
    }

    /// Raises the stamp of a held range.
    #[inline(always)]
    pub fn restamp(&mut self, held: NodeId, stamp: Stamp) {
        self.nodes[held].stamp = self[held].stamp.max(stamp);
    }

    /// The length of the hole that releasing a held range would make.
    pub fn merged_len(&self, held: NodeId) -> u64 {
        let sides = [self[held].before, self[held].after].map(|side| &self[side]);
        let holes = sides.iter().filter(|side| side.state == State::Free);
        self[held].len + holes.map(|side| side.len).sum::<u64>()
    }

    /// Makes a held range a hole stamped no earlier than `stamp`, merged with its neighbours, in
    /// constant time.
    #[inline(always)]
    pub fn release(&mut self, held: NodeId, stamp: Stamp) -> NodeId {
        let node = &mut self.nodes[held];
        debug_assert_eq!(node.state, State::Held);
        node.stamp = node.stamp.max(stamp);
        let (before, after, class) = (node.before, node.after, node.class);
        let (before_is_free, after_is_free) =
            (self[before].state == State::Free, self[after].state == State::Free);
        let hole = if after_is_free {
            self.absorb_before(after);
            if before_is_free {
                self.hold(before);
                self.absorb_before(after);
            }
            after
        } else if before_is_free {
            self.absorb_after(before);
            before
        } else {
            self.nodes[held].state = State::Free;
            self.bins.insert(&mut self.nodes, held);
            self.holes[class as usize] += 1;
            return held;
        };
        self.bins.resize(&mut self.nodes, hole);
        hole
    }

    #[inline(always)]
    fn absorb_before(&mut self, id: NodeId) {
        let gone = self[id].before;
        let Node { start, len, stamp, before, .. } = self[gone];
        self.nodes.remove(gone);
        self.nodes[before].after = id;
        let node = &mut self.nodes[id];
        (node.start, node.len, node.before) = (start, node.len + len, before);
        node.stamp = node.stamp.max(stamp);
    }

    #[inline(always)]
    fn absorb_after(&mut self, id: NodeId) {
        let gone = self[id].after;
        let Node { len, stamp, after, .. } = self[gone];
        self.nodes.remove(gone);
        self.nodes[after].before = id;
        let node = &mut self.nodes[id];
        (node.len, node.after, node.stamp) = (node.len + len, after, node.stamp.max(stamp));
    }
}

#[cfg(test)]
mod tests;
