//! Placement: which addresses of a heap are blocks and which are holes.
//!
//! This is arithmetic on addresses. It knows no driver, stream or lock. A heap's addresses form
//! *runs*; each run is a list of ranges with no gaps, between two empty edge nodes.

mod bins;
mod index;
mod node;
mod runs;

use std::collections::BTreeMap;

use bins::Bins;
use index::Index;
pub use node::{Label, Node, NodeId, Stamp, State};
use node::{NODES_FOR_A_CHANGE, Nodes, Unused};
use runs::Run;
pub use runs::{RunEnd, Side};

use crate::units::{Address, SizeClass, Span};

pub struct Ranges {
    nodes: Nodes,
    index: Index,
    bins: Bins,
    runs: BTreeMap<Address, Run>,
    runs_join: bool,
}

impl Ranges {
    /// Where `runs_join`, the largest holes are also used in address order, not by size.
    pub fn new(runs_join: bool) -> Ranges {
        let (nodes, index, bins) = (Nodes::new(), Index::new(), Bins::new(runs_join));
        Ranges { nodes, index, bins, runs: BTreeMap::new(), runs_join }
    }

    pub fn clear(&mut self) {
        *self = Ranges::new(self.runs_join);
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

    pub fn hole_covering(&self, class: SizeClass, span: Span) -> Option<NodeId> {
        self.holes(class, span.len).find(|&hole| self[hole].span().covers(span))
    }

    /// Every hole, in roughly falling size.
    pub fn longest_holes(&self, class: SizeClass) -> impl Iterator<Item = NodeId> {
        self.bins.longest_first(&self.nodes, class)
    }

    /// The node of an id that may have gone stale.
    pub fn get(&self, id: NodeId) -> Option<&Node> {
        self.nodes.get(id)
    }

    pub fn is_aside(&self, id: NodeId, start: Address) -> bool {
        self.get(id).is_some_and(|node| node.state == State::Aside && node.start == start)
    }

    pub fn hole_count(&self, class: SizeClass) -> u64 {
        self.bins.count(class)
    }

    pub fn is_whole_run(&self, id: NodeId) -> bool {
        [self[id].before, self[id].after].iter().all(|&side| self[side].state == State::Edge)
    }

    /// Makes a block where [`Ranges::good_fit`] says. Returns it and its address.
    #[inline(always)]
    pub fn place_by_fit(
        &mut self,
        class: SizeClass,
        len: u64,
        label: Label,
    ) -> Option<(NodeId, Address)> {
        let hole = self.nodes.has_room().then(|| self.good_fit(class, len))??;
        let start = self[hole].start;
        Some((self.place(hole, len, label), start))
    }

    /// Whether the host has the memory to describe another block.
    pub fn reserve(&mut self) -> bool {
        self.nodes.reserve(NODES_FOR_A_CHANGE)
    }

    /// Ends a block and makes it a hole.
    #[inline(always)]
    pub fn free(&mut self, block: NodeId, stamp: Stamp) {
        let (nodes, unused) = self.nodes.split();
        self.index.remove(nodes, block);
        merge(nodes, unused, &mut self.bins, block, stamp);
    }

    /// Makes the first `len` bytes of `hole` a block, in constant time.
    #[inline(always)]
    pub fn place(&mut self, hole: NodeId, len: u64, label: Label) -> NodeId {
        let block = if self[hole].len == len { hole } else { self.nodes.take_unused() };
        let nodes = &mut *self.nodes;
        if block == hole {
            self.bins.remove(nodes, hole);
        } else {
            split_front(nodes, hole, len, block);
            self.bins.resize(nodes, hole);
        }
        let node = &mut nodes[block];
        (node.state, node.label, node.marked) = (State::Live, label, false);
        self.index.insert(nodes, block);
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

    /// Splits off the first `len` bytes of a range as a range that is set aside.
    fn split_front(&mut self, id: NodeId, len: u64) -> NodeId {
        let front = self.nodes.take_unused();
        split_front(&mut self.nodes, id, len, front);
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

    pub fn mark(&mut self, block: NodeId) {
        self.nodes[block].marked = true;
    }

    /// Ends a block, leaving its range set aside.
    pub fn end(&mut self, block: NodeId) {
        self.index.remove(&mut self.nodes, block);
        self.nodes[block].state = State::Aside;
    }

    /// Keeps a hole from being used or merged.
    pub fn set_aside(&mut self, hole: NodeId) {
        self.bins.remove(&mut self.nodes, hole);
        self.nodes[hole].state = State::Aside;
    }

    /// Raises the stamp of a range that is set aside.
    pub fn restamp(&mut self, aside: NodeId, stamp: Stamp) {
        self.nodes[aside].stamp = self[aside].stamp.max(stamp);
    }

    /// The length of the hole that releasing a range that is set aside would make.
    pub fn merged_len(&self, aside: NodeId) -> u64 {
        let sides = [self[aside].before, self[aside].after].map(|side| &self[side]);
        let holes = sides.iter().filter(|side| side.state == State::Free);
        self[aside].len + holes.map(|side| side.len).sum::<u64>()
    }

    /// Makes a range that is set aside a hole stamped no earlier than `stamp`, merged with its neighbours, in
    /// constant time.
    pub fn release(&mut self, aside: NodeId, stamp: Stamp) -> NodeId {
        debug_assert_eq!(self[aside].state, State::Aside);
        let (nodes, unused) = self.nodes.split();
        merge(nodes, unused, &mut self.bins, aside, stamp)
    }
}

/// Gives the first `len` bytes of a range to the unused node `front`, which is then set aside.
#[inline(always)]
fn split_front(nodes: &mut [Node], id: NodeId, len: u64, front: NodeId) {
    let rest = &mut nodes[id];
    let Node { start, stamp, before, class, .. } = *rest;
    (rest.start, rest.len, rest.before) = (start + len, rest.len - len, front);
    let node = &mut nodes[front];
    (node.start, node.len, node.stamp, node.class) = (start, len, stamp, class);
    (node.before, node.after, node.state) = (before, id, State::Aside);
    nodes[before].after = front;
}

/// See [`Ranges::release`].
#[inline(always)]
fn merge(
    nodes: &mut [Node],
    unused: &mut Unused,
    bins: &mut Bins,
    id: NodeId,
    stamp: Stamp,
) -> NodeId {
    let Node { mut start, mut len, mut before, after, stamp: own, .. } = nodes[id];
    let mut stamp = stamp.max(own);
    let (below, is_free_above) = (nodes[before], nodes[after].state == State::Free);
    let hole = match (below.state == State::Free, is_free_above) {
        (false, false) => {
            (nodes[id].state, nodes[id].stamp) = (State::Free, stamp);
            bins.insert(nodes, id);
            return id;
        }
        (true, false) => {
            (nodes[after].before, nodes[before].after) = (before, after);
            before
        }
        (is_free_below, true) => {
            if is_free_below {
                bins.remove(nodes, before);
                unused.push(nodes, before);
                (start, len, before) = (below.start, below.len + len, below.before);
                stamp = stamp.max(below.stamp);
            }
            (nodes[before].after, nodes[after].before, nodes[after].start) = (after, before, start);
            after
        }
    };
    unused.push(nodes, id);
    let node = &mut nodes[hole];
    (node.len, node.stamp) = (node.len + len, node.stamp.max(stamp));
    bins.resize(nodes, hole);
    hole
}

#[cfg(test)]
mod tests;
