//! Blocks by starting address: a hash table chained through the nodes themselves.
//!
//! A table indexed by address would cost 16 KiB a page; this costs 8 to 16 bytes a block and one
//! multiplication. It doubles a few buckets at a time (linear hashing), so no call rehashes it all.

use super::node::{Node, NodeId};
use crate::units::{Address, MIN_ALIGNMENT};

const FIRST_BUCKETS: usize = 256;
const BUCKETS_ADDED: usize = 32;
/// 2^64 over the golden ratio, which spreads evenly spaced addresses evenly.
const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15 / MIN_ALIGNMENT;

pub(super) struct Index {
    /// At least twice `len`, if the host has the memory.
    buckets: Vec<NodeId>,
    /// One less than the next power of two at or above the number of buckets.
    mask: usize,
    len: usize,
    /// Above this length each new block adds buckets. It is zero until a doubling is complete.
    grows_above: usize,
}

impl Index {
    pub fn new() -> Index {
        let buckets = vec![NodeId::NIL; FIRST_BUCKETS];
        Index { buckets, mask: FIRST_BUCKETS - 1, len: 0, grows_above: FIRST_BUCKETS / 2 }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    fn bucket(&self, start: Address) -> usize {
        let bucket = (start.0.wrapping_mul(SPREAD) >> 32) as usize & self.mask;
        if bucket < self.buckets.len() {
            return bucket;
        }
        std::hint::cold_path();
        bucket & (self.mask >> 1)
    }

    /// Adds a node that has just become live.
    #[inline(always)]
    pub fn insert(&mut self, nodes: &mut [Node], id: NodeId) {
        self.link(nodes, id);
        self.len += 1;
        if self.len > self.grows_above {
            self.grow(nodes);
        }
    }

    #[inline(always)]
    fn link(&mut self, nodes: &mut [Node], id: NodeId) {
        let node = &mut nodes[id];
        let bucket = self.bucket(node.start);
        (node.list, node.next) = (bucket as u32, std::mem::replace(&mut self.buckets[bucket], id));
    }

    /// Adds a few buckets, each of which takes about half the nodes of an old one.
    #[cold]
    fn grow(&mut self, nodes: &mut [Node]) {
        if self.buckets.try_reserve(BUCKETS_ADDED).is_err() {
            return;
        }
        for _ in 0..BUCKETS_ADDED {
            let new = self.buckets.len();
            self.buckets.push(NodeId::NIL);
            self.mask = (new + 1).next_power_of_two() - 1;
            let mut next = std::mem::take(&mut self.buckets[new & (self.mask >> 1)]);
            while next != NodeId::NIL {
                let id = next;
                next = nodes[id].next;
                self.link(nodes, id);
            }
        }
        let count = self.buckets.len();
        self.grows_above = if count.is_power_of_two() { count / 2 } else { 0 };
    }

    #[inline(always)]
    pub fn find(&self, nodes: &[Node], start: Address) -> Option<NodeId> {
        let mut id = self.buckets[self.bucket(start)];
        while id != NodeId::NIL {
            if nodes[id].start == start {
                return Some(id);
            }
            id = nodes[id].next;
        }
        None
    }

    #[inline(always)]
    pub fn remove(&mut self, nodes: &mut [Node], id: NodeId) {
        let (bucket, next) = (nodes[id].list as usize, nodes[id].next);
        let mut link = &mut self.buckets[bucket];
        while *link != id {
            let at = *link;
            link = &mut nodes[at].next;
        }
        *link = next;
        self.len -= 1;
    }
}
