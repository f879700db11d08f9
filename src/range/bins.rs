//! Holes by size: segregated lists under a two-level bitmap, each operation in constant time.
//!
//! A list is sorted by length and address, so where a block goes depends on the holes alone and not
//! on the order in which they were freed. Compilers key their graphs on addresses.
//!
//! The roomy holes can instead share one list in address order, and be used lowest first. Best fit
//! is chaotic: move a page out of one hole, and the next step packs all of them differently and
//! moves more. First fit is stable, so a repeated step settles at once. That list is walked, but
//! it is short: tens of holes in real jobs, and never more than one for each 33 MiB.

use super::node::{NodeId, Nodes};
use crate::units::{MAX_REQUEST, MIB, MIN_ALIGNMENT, SizeClass};

/// Each doubling of size has 2^5 bins, so the holes in one differ by 3% at most.
const STEP_BITS: u32 = 5;
const BINS_PER_CLASS: usize = 2048;
const BINS: usize = 2 * BINS_PER_CLASS;
/// How many holes of a bin are kept in order and searched. Best fit seldom leaves so many.
const SORTED_HOLES: usize = 32;

const ROOMY_HOLE: u64 = 32 * MIB;

const _: () = assert!(bin_of(SizeClass::Small, 4 * MAX_REQUEST) < BINS_PER_CLASS - 64);

#[inline(always)]
pub(super) const fn bin_of(class: SizeClass, len: u64) -> usize {
    let units = len / MIN_ALIGNMENT;
    let shift = (units | 1 << STEP_BITS).ilog2() - STEP_BITS;
    let bin = ((shift as u64) << STEP_BITS) + (units >> shift);
    (class as usize * BINS_PER_CLASS + bin as usize) % BINS
}

pub(super) struct Bins {
    /// Bit `w` is set if `occupied[w]` is not zero.
    summary: u64,
    /// Bit `b` is set if bin `b` has a hole.
    occupied: [u64; BINS / 64],
    first: Box<[NodeId; BINS]>,
    /// The bin that is in address order. It takes all larger holes too.
    roomy: usize,
}

impl Bins {
    pub fn new(roomy_lowest_first: bool) -> Bins {
        let roomy =
            if roomy_lowest_first { bin_of(SizeClass::Large, ROOMY_HOLE) } else { BINS - 1 };
        Bins { summary: 0, occupied: [0; BINS / 64], first: Box::new([NodeId::NIL; BINS]), roomy }
    }

    #[inline(always)]
    fn bin(&self, class: SizeClass, len: u64) -> usize {
        bin_of(class, len).min(self.roomy) % BINS
    }

    #[inline(always)]
    pub fn insert(&mut self, nodes: &mut Nodes, id: NodeId) {
        self.insert_in(nodes, self.bin(nodes[id].class, nodes[id].len), id);
    }

    #[inline(always)]
    fn insert_in(&mut self, nodes: &mut Nodes, bin: usize, id: NodeId) {
        let (mut previous, mut next) = (NodeId::NIL, self.first[bin]);
        if next != NodeId::NIL {
            (previous, next) = self.neighbours(nodes, bin, id);
        }
        if previous == NodeId::NIL {
            self.first[bin] = id;
        } else {
            nodes[previous].next = id;
        }
        let node = &mut nodes[id];
        (node.bin, node.previous, node.next) = (bin as u16, previous, next);
        nodes[next].previous = id;
        self.occupied[bin / 64] |= 1 << (bin % 64);
        self.summary |= 1 << (bin / 64);
    }

    /// The holes of `bin` between which `id` belongs.
    #[inline(always)]
    fn neighbours(&self, nodes: &Nodes, bin: usize, id: NodeId) -> (NodeId, NodeId) {
        let is_roomy = bin == self.roomy;
        let rank = |id: NodeId| (if is_roomy { 0 } else { nodes[id].len }, nodes[id].start);
        let (own, mut steps) = (rank(id), if is_roomy { usize::MAX } else { SORTED_HOLES });
        let (mut previous, mut next) = (NodeId::NIL, self.first[bin]);
        while next != NodeId::NIL && steps > 0 && rank(next) < own {
            (previous, next, steps) = (next, nodes[next].next, steps - 1);
        }
        (previous, next)
    }

    #[inline(always)]
    pub fn remove(&mut self, nodes: &mut Nodes, id: NodeId) {
        let node = &nodes[id];
        let (bin, previous, next) = (usize::from(node.bin) % BINS, node.previous, node.next);
        nodes[next].previous = previous;
        if previous != NodeId::NIL {
            nodes[previous].next = next;
            return;
        }
        self.first[bin] = next;
        let word = &mut self.occupied[bin / 64];
        *word &= !(u64::from(next == NodeId::NIL) << (bin % 64));
        self.summary &= !(u64::from(*word == 0) << (bin / 64));
    }

    /// Refiles a hole whose length has changed.
    #[inline(always)]
    pub fn resize(&mut self, nodes: &mut Nodes, id: NodeId) {
        let node = &nodes[id];
        let bin = self.bin(node.class, node.len);
        let is_alone = (node.previous, node.next) == (NodeId::NIL, NodeId::NIL);
        if usize::from(node.bin) != bin || !(bin == self.roomy || is_alone) {
            self.remove(nodes, id);
            self.insert_in(nodes, bin, id);
        }
    }

    pub fn is_filed_right(&self, nodes: &Nodes, id: NodeId) -> bool {
        let node = &nodes[id];
        usize::from(node.bin) == self.bin(node.class, node.len)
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

    /// The smallest hole of at least `len`, or the lowest roomy one. In a crowded bin it may miss one
    /// that is under 3% larger.
    #[inline(always)]
    pub fn good_fit(&self, nodes: &Nodes, class: SizeClass, len: u64) -> Option<NodeId> {
        let bin = self.bin(class, len);
        let depth = if bin == self.roomy { usize::MAX } else { SORTED_HOLES };
        let fitting = nodes.chain(self.first[bin]).take(depth).find(|&id| nodes[id].len >= len);
        fitting.or_else(|| self.next_occupied(bin).map(|bin| self.first[bin]))
    }

    /// The holes about as long as `len`.
    pub fn near<'a>(
        &self,
        nodes: &'a Nodes,
        class: SizeClass,
        len: u64,
    ) -> impl Iterator<Item = NodeId> + use<'a> {
        nodes.chain(self.first[self.bin(class, len)])
    }

    /// Every hole of at least `len`, in roughly rising size.
    pub fn at_least(
        &self,
        nodes: &Nodes,
        class: SizeClass,
        len: u64,
    ) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(self.bin(class, len)), |&bin| self.next_occupied(bin))
            .flat_map(|bin| nodes.chain(self.first[bin]))
            .filter(move |&id| nodes[id].len >= len)
    }
}
