//! What a pool of whole driver allocations has seen of each block size. It tells before an allocation
//! whether the cache will serve it, and after a free whether the block is likely to be wanted again.

#![deny(unsafe_code)]

use std::collections::BTreeMap;

use crate::blocks::GRANULE;

struct Size {
    /// Requests from here up are known to get this size.
    least_request: usize,
    /// Freed blocks. If the pool has given some back, a request only restores what was held before.
    cached: usize,
    was_freed: bool,
    /// It has been asked for after a free.
    recurs: bool,
}

#[derive(Default)]
pub struct Sizes {
    by_size: BTreeMap<usize, Size>,
    /// Cached in sizes that have not recurred.
    untried_bytes: usize,
    /// All that the pool had given back when `cached` was last right.
    returned_bytes: u64,
}

impl Sizes {
    /// Whether a cached block will serve a request. If so, it counts as taken.
    pub fn take(&mut self, request: usize) -> bool {
        let size = self.by_size.range_mut(request..).next().map(|(_, size)| size);
        let cached = size.filter(|size| size.least_request <= request && size.cached > 0);
        cached.map(|size| size.cached -= 1).is_some()
    }

    pub fn note_allocation(&mut self, request: usize, bytes: usize) {
        let size = self.by_size.entry(bytes).or_insert(Size {
            least_request: request,
            cached: 0,
            was_freed: false,
            recurs: false,
        });
        let alike = if request > GRANULE { (request - 1) / GRANULE * GRANULE + 1 } else { request };
        size.least_request = size.least_request.min(alike);
        if size.was_freed && !std::mem::replace(&mut size.recurs, true) {
            self.untried_bytes = self.untried_bytes.saturating_sub(bytes * (size.cached + 1));
        }
    }

    /// Gives the bytes that are cached in sizes that have not recurred, once they pass `most`.
    pub fn note_free(&mut self, bytes: usize, most: usize) -> Option<usize> {
        let size = self.by_size.get_mut(&bytes)?;
        (size.cached, size.was_freed) = (size.cached + 1, true);
        self.untried_bytes += if size.recurs { 0 } else { bytes };
        (self.untried_bytes > most).then(|| std::mem::take(&mut self.untried_bytes))
    }

    /// It does not know which blocks went, so it counts on none that may have.
    pub fn note_returns(&mut self, all_bytes: u64) {
        let before = std::mem::replace(&mut self.returned_bytes, all_bytes);
        let gone = all_bytes.wrapping_sub(before) as usize;
        self.by_size.range_mut(..=gone).for_each(|(_, size)| size.cached = 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: usize = 1 << 30;

    #[test]
    fn a_large_block_is_kept_once_its_size_has_recurred() {
        let mut sizes = Sizes::default();
        sizes.note_allocation(GIB, GIB);
        assert_eq!(sizes.note_free(GIB, GIB / 8), Some(GIB));
        sizes.note_returns(GIB as u64);
        assert!(!sizes.take(GIB));
        sizes.note_allocation(GIB, GIB);
        assert_eq!(sizes.note_free(GIB, GIB / 8), None);
        assert!(!sizes.take(GIB / 2) && !sizes.take(GIB + 1));
        assert!(sizes.take(GIB - 1000) && !sizes.take(GIB));
    }
}
