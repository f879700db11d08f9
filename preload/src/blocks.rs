//! The blocks that were handed to the program, as the program believes them to be.
//!
//! A freed block keeps its entry, since the driver still knows its address and must not be told of
//! a second free. The entry can outlast the pool's copy, so it is only a reason to ask the pool.

#![deny(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The unit in which drivers take device memory.
pub const GRANULE: usize = 2 << 20;

/// A bit for each granule in which a block has ever begun. Granules 2 TiB apart share one.
static BEGINNINGS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; _];

#[inline]
fn bit_of(address: usize) -> (&'static AtomicU64, u64) {
    let granule = address / GRANULE;
    (&BEGINNINGS[granule / 64 % BEGINNINGS.len()], 1 << (granule % 64))
}

/// False only if no block begins at `address`. It takes no lock.
#[inline]
pub fn may_be_plain(address: usize) -> bool {
    let (word, bit) = bit_of(address);
    word.load(Relaxed) & bit != 0
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Live,
    /// A thread is waiting for the device in order to free it.
    Freeing,
    Freed,
}

#[derive(Clone, Debug)]
pub struct Block<Pool> {
    pub address: usize,
    pub requested: usize,
    /// With the pool's rounding.
    pub size: usize,
    pub pool: Pool,
    pub state: State,
    /// The flags of a pinned block.
    pub flags: u32,
    /// The driver's allocation was exported, identified or altered, so it cannot pass for new.
    pub marked: bool,
}

impl<Pool> Block<Pool> {
    /// Whether the program may use `address`, which is within the block's size.
    pub fn serves(&self, address: usize) -> bool {
        self.state != State::Freed && address - self.address < self.requested
    }
}

/// Entries never overlap.
pub struct Blocks<Pool>(BTreeMap<usize, Block<Pool>>);

impl<Pool> Blocks<Pool> {
    pub const fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub fn around(&mut self, address: usize) -> Option<&mut Block<Pool>> {
        let (_, block) = self.0.range_mut(..=address).next_back()?;
        (address - block.address < block.size).then_some(block)
    }

    /// Replaces the entries that it overlaps.
    pub fn insert(&mut self, block: Block<Pool>) {
        while let Some((&start, old)) = self.0.range(..block.address + block.size).next_back()
            && start + old.size > block.address
        {
            self.0.remove(&start);
        }
        let (word, bit) = bit_of(block.address);
        word.fetch_or(bit, Relaxed);
        self.0.insert(block.address, block);
    }

    pub fn remove_freed(&mut self, address: usize) {
        if (self.0.get(&address)).is_some_and(|block| block.state == State::Freed) {
            self.0.remove(&address);
        }
    }

    pub fn remove_where(&mut self, select: impl Fn(&Block<Pool>) -> bool) -> Vec<Block<Pool>> {
        let removed = self.0.extract_if(.., |_, block| select(block));
        removed.map(|(_, block)| block).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn block(address: usize, requested: usize, size: usize) -> Block<()> {
        Block { address, requested, size, pool: (), state: State::Live, flags: 0, marked: false }
    }

    #[test]
    fn rounding_belongs_to_a_block_but_is_not_served() {
        let mut blocks = Blocks::new();
        blocks.insert(block(1024, 1000, 1024));
        assert!(blocks.around(1023).is_none());
        assert!(blocks.around(2023).unwrap().serves(2023));
        assert!(!blocks.around(2024).unwrap().serves(2024));
        assert!(blocks.around(2048).is_none());
    }

    #[test]
    fn a_block_replaces_those_it_overlaps_and_not_its_neighbours() {
        let mut blocks = Blocks::new();
        for address in (0..5).map(|index| index * 1024) {
            blocks.insert(block(address, 1, 1024));
        }
        blocks.insert(block(1536, 1, 2560));
        let left = blocks.remove_where(|_| true);
        let addresses: Vec<_> = left.iter().map(|block| block.address).collect();
        assert_eq!(addresses, [0, 1536, 4096]);
    }
}
