//! A hash that keeps consecutive numbers near one another in a table.
//!
//! Traces often number their blocks in order. With millions of them live, an ordinary hash would
//! miss the CPU's caches at every call.

use std::hash::{BuildHasher, Hasher};

use foldhash::fast::RandomState;

const RUN_BITS: u32 = 6;

pub type NearMap<V> = std::collections::HashMap<u64, V, NearHash>;

#[derive(Clone, Default)]
pub struct NearHash {
    scatter: RandomState,
    key: u64,
}

impl BuildHasher for NearHash {
    type Hasher = Self;

    fn build_hasher(&self) -> Self {
        self.clone()
    }
}

impl Hasher for NearHash {
    fn write(&mut self, _: &[u8]) {
        unreachable!("the keys are u64");
    }

    fn write_u64(&mut self, key: u64) {
        self.key = key;
    }

    fn finish(&self) -> u64 {
        let place = self.key % (1 << RUN_BITS);
        // The table finds a slot by the low bits, and tells neighbours apart by the high ones.
        self.scatter.hash_one(self.key >> RUN_BITS).wrapping_add(place)
            ^ place.rotate_right(RUN_BITS)
    }
}
