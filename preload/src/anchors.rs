//! Keeps the pages under registered blocks in place, since whoever has registered them will not see
//! the free.

#![deny(unsafe_code)]

use std::collections::BTreeSet;

use parking_lot::Mutex;

use crate::allocator::{Allocator, VRALLOC_OK};
use crate::process;

/// The unit in which drivers take device memory.
pub const GRANULE: usize = 2 << 20;

/// One pool's.
#[derive(Default)]
pub struct Anchors(Mutex<Anchored>);

#[derive(Default)]
struct Anchored {
    granules: BTreeSet<usize>,
    /// The address and size of each, which was the first to reach one of the granules.
    blocks: Vec<(usize, usize)>,
}

impl Anchors {
    /// For a live block.
    pub fn add(&self, allocator: &Allocator, address: usize, size: usize) {
        let mut anchored = self.0.lock();
        let before = anchored.granules.len();
        anchored.granules.extend(address / GRANULE..(address + size).div_ceil(GRANULE));
        if anchored.granules.len() == before {
            return;
        }
        match (allocator.anchor_add)(address, size) {
            VRALLOC_OK => anchored.blocks.push((address, size)),
            _ => process::give_up(&allocator.error()),
        }
    }

    pub fn remove_all(&self, allocator: &Allocator) {
        for (address, size) in std::mem::take(&mut *self.0.lock()).blocks {
            (allocator.anchor_remove)(address, size);
        }
    }
}
