//! Holes by size: lists in address order, under a two-level bitmap.
//!
//! A block goes in the lowest hole that fits, in the first bin that has one. So where it goes depends
//! on the holes alone, and not on the order in which they were freed. Compilers key their graphs on
//! addresses.
//!
//! The roomy holes can share one bin. Best fit among those is chaotic: move a page out of one hole,
//! and the next step packs all of them differently and moves more. First fit is stable, so a repeated
//! step settles at once. That bin is short: tens of holes in real jobs, and one for each 33 MiB at most.

use std::collections::BTreeMap;

use super::node::{Node, NodeId, State, chain};
use crate::units::{Address, MAX_REQUEST, MIB, SizeClass};

/// Each doubling of size has 2^5 bins, so the holes in one differ by 3% at most.
const STEP_BITS: u32 = 5;
const BINS_PER_CLASS: usize = 2048;
const BINS: usize = 2 * BINS_PER_CLASS;
/// A bin with more holes than this is crowded, which real jobs seldom have.
const SHORT_WALK: usize = 32;

const ROOMY_HOLE: u64 = 32 * MIB;

const _: () = assert!(bin_of(SizeClass::Small, 4 * MAX_REQUEST) < BINS_PER_CLASS - 64);

/// The exponent of a float and its first digits, which one instruction finds.
#[inline(always)]
const fn bin_of(class: SizeClass, len: u64) -> usize {
    const DROPPED_BITS: u32 = f64::MANTISSA_DIGITS - 1 - STEP_BITS;
    let steps = ((len as i64 as f64).to_bits() >> DROPPED_BITS) - (1f64.to_bits() >> DROPPED_BITS);
    class as usize * BINS_PER_CLASS + steps as usize
}

pub(super) struct Bins {
    /// Bit `w` is set if `occupied[w]` is not zero.
    summary: u64,
    /// Bit `b` is set if bin `b` has a hole.
    occupied: [u64; BINS / 64],
    first: Box<[NodeId; BINS]>,
    /// How many holes each size class has.
    counts: [u64; 2],
    /// The bin that takes all larger holes too.
    roomy: usize,
    /// Some holes of crowded bins, by bin and address, for a walk to start from. They may be stale.
    signposts: BTreeMap<(usize, Address), NodeId>,
}

impl Bins {
    pub fn new(roomy_share_a_bin: bool) -> Bins {
        Bins {
            summary: 0,
            occupied: [0; BINS / 64],
            first: Box::new([NodeId::NIL; BINS]),
            roomy: if roomy_share_a_bin { bin_of(SizeClass::Large, ROOMY_HOLE) } else { BINS - 1 },
            counts: [0; 2],
            signposts: BTreeMap::new(),
        }
    }

    pub fn count(&self, class: SizeClass) -> u64 {
        self.counts[class as usize]
    }

    #[inline(always)]
    fn bin(&self, class: SizeClass, len: u64) -> usize {
        bin_of(class, len).min(self.roomy) % BINS
    }

    #[inline(always)]
    pub fn insert(&mut self, nodes: &mut [Node], id: NodeId) {
        self.counts[nodes[id].class as usize] += 1;
        self.link(nodes, self.bin(nodes[id].class, nodes[id].len), id);
    }

    #[inline(always)]
    fn link(&mut self, nodes: &mut [Node], bin: usize, id: NodeId) {
        let (mut previous, mut next) = (NodeId::NIL, self.first[bin]);
        if next == NodeId::NIL {
            self.occupied[bin / 64] |= 1 << (bin % 64);
            self.summary |= 1 << (bin / 64);
            self.first[bin] = id;
        } else {
            let start = nodes[id].start;
            (previous, next) = walk(nodes, (previous, next), start)
                .unwrap_or_else(|| self.walk_from_signpost(nodes, bin, start));
            nodes[next].previous = id;
            *self.link_after(nodes, bin, previous) = id;
        }
        let node = &mut nodes[id];
        (node.list, node.previous, node.next) = (bin as u32, previous, next);
    }

    #[inline(always)]
    fn link_after<'a>(
        &'a mut self,
        nodes: &'a mut [Node],
        bin: usize,
        id: NodeId,
    ) -> &'a mut NodeId {
        if id == NodeId::NIL { &mut self.first[bin] } else { &mut nodes[id].next }
    }

    /// Like [`walk`] from the start of a crowded bin. It leaves signposts on its way.
    #[cold]
    fn walk_from_signpost(&mut self, nodes: &[Node], bin: usize, to: Address) -> (NodeId, NodeId) {
        if self.signposts.len() > nodes.len() / 8 {
            self.signposts.clear();
        }
        let mut from = self.first[bin];
        while let Some((&key, &id)) = self.signposts.range((bin, Address(0))..(bin, to)).next_back()
        {
            let node = &nodes[id];
            if node.state == State::Free && (node.list as usize, node.start) == key {
                from = id;
                break;
            }
            self.signposts.remove(&key);
        }
        loop {
            if let Some(found) = walk(nodes, (from, nodes[from].next), to) {
                return found;
            }
            from = chain(nodes, from).nth(SHORT_WALK).expect("the walk has passed it");
            self.signposts.insert((bin, nodes[from].start), from);
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, nodes: &mut [Node], id: NodeId) {
        self.counts[nodes[id].class as usize] -= 1;
        self.unlink(nodes, id);
    }

    #[inline(always)]
    fn unlink(&mut self, nodes: &mut [Node], id: NodeId) {
        let Node { list, previous, next, .. } = nodes[id];
        let bin = list as usize % BINS;
        if (previous, next) != (NodeId::NIL, NodeId::NIL) {
            nodes[next].previous = previous;
            *self.link_after(nodes, bin, previous) = next;
            return;
        }
        self.first[bin] = NodeId::NIL;
        let word = &mut self.occupied[bin / 64];
        *word ^= 1 << (bin % 64);
        self.summary ^= u64::from(*word == 0) << (bin / 64);
    }

    /// Refiles a hole whose length has changed. It lies between the same other holes as before.
    #[inline(always)]
    pub fn resize(&mut self, nodes: &mut [Node], id: NodeId) {
        let node = &nodes[id];
        let bin = self.bin(node.class, node.len);
        if node.list as usize != bin {
            self.unlink(nodes, id);
            self.link(nodes, bin, id);
        }
    }

    pub fn is_filed_right(&self, nodes: &[Node], id: NodeId) -> bool {
        let node = &nodes[id];
        node.list as usize == self.bin(node.class, node.len) && node.start < nodes[node.next].start
    }

    /// The first bin of the same class above `bin` that has a hole.
    #[inline(always)]
    fn next_occupied(&self, bin: usize) -> Option<usize> {
        let (word, bit) = (bin / 64, bin % 64);
        let above = self.occupied[word] & (!1 << bit);
        if above != 0 {
            return Some(word * 64 + above.trailing_zeros() as usize);
        }
        let word = (self.summary & (!1 << word)).trailing_zeros() as usize;
        (word * 64 / BINS_PER_CLASS == bin / BINS_PER_CLASS)
            .then(|| (word * 64 + self.occupied[word % 64].trailing_zeros() as usize) % BINS)
    }

    /// The hole for a block of `len`. In a crowded bin it may miss one that is under 3% larger.
    #[inline(always)]
    pub fn good_fit(&self, nodes: &[Node], class: SizeClass, len: u64) -> Option<NodeId> {
        let bin = self.bin(class, len);
        let (mut id, mut steps) = (self.first[bin], 0);
        while id != NodeId::NIL && (steps < SHORT_WALK || bin == self.roomy) {
            if nodes[id].len >= len {
                return Some(id);
            }
            (id, steps) = (nodes[id].next, steps + 1);
        }
        self.next_occupied(bin).map(|bin| self.first[bin])
    }

    /// The holes about as long as `len`.
    pub fn near<'a>(
        &self,
        nodes: &'a [Node],
        class: SizeClass,
        len: u64,
    ) -> impl Iterator<Item = NodeId> + use<'a> {
        chain(nodes, self.first[self.bin(class, len)])
    }

    /// Every hole, in roughly falling size.
    pub fn longest_first(&self, nodes: &[Node], class: SizeClass) -> impl Iterator<Item = NodeId> {
        let first_word = class as usize * BINS_PER_CLASS / 64;
        let words = (first_word..first_word + BINS_PER_CLASS / 64).rev();
        let bins = words
            .filter(|&word| self.occupied[word] != 0)
            .flat_map(|word| (0..64).rev().map(move |bit| word * 64 + bit));
        bins.flat_map(|bin| chain(nodes, self.first[bin]))
    }

    /// Every hole of at least `len`, in roughly rising size.
    pub fn at_least(
        &self,
        nodes: &[Node],
        class: SizeClass,
        len: u64,
    ) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(self.bin(class, len.max(1))), |&bin| self.next_occupied(bin))
            .flat_map(|bin| chain(nodes, self.first[bin]))
            .filter(move |&id| nodes[id].len >= len)
    }
}

/// The holes of a bin between which `to` lies, if they are a short walk on from these two.
#[inline(always)]
fn walk(
    nodes: &[Node],
    (mut previous, mut next): (NodeId, NodeId),
    to: Address,
) -> Option<(NodeId, NodeId)> {
    let mut steps = 0;
    while nodes[next].start < to {
        (previous, next, steps) = (next, nodes[next].next, steps + 1);
        if steps == SHORT_WALK {
            return None;
        }
    }
    Some((previous, next))
}
