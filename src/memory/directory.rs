//! From any address to the heap that owns it.
//!
//! A whole granule with one owner is found by two loads and no lock. The ragged ends of plain
//! allocations share their granules, and are kept in an ordered map.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use crate::sync::RwLock;
use crate::sync::atomic::{AtomicU32, Ordering};
use crate::units::{Address, GRANULE, Span};

const LEAF_GRANULES: usize = 1 << 14;
/// Enough for 48-bit addresses. Higher ones go to the map.
const LEAVES: usize = 1 << 13;
const HEAP_BITS: u32 = 24;

type Leaf = [AtomicU32; LEAF_GRANULES];

/// A heap, by its device's number and its index there. Never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner(u32);

impl Owner {
    pub fn new(device_number: usize, heap: usize) -> Owner {
        assert!(device_number < 255 && heap < 1 << HEAP_BITS);
        Owner((device_number as u32 + 1) << HEAP_BITS | heap as u32)
    }

    #[inline]
    pub fn device_number(self) -> usize {
        (self.0 >> HEAP_BITS) as usize - 1
    }

    #[inline]
    pub fn heap(self) -> usize {
        (self.0 & ((1 << HEAP_BITS) - 1)) as usize
    }
}

pub struct Directory {
    leaves: Box<[OnceLock<Box<Leaf>>; LEAVES]>,
    /// Spans that do not consist of whole granules, by start.
    ragged: RwLock<BTreeMap<Address, (u64, Owner)>>,
}

impl Default for Directory {
    fn default() -> Directory {
        let leaves: Box<[_]> = (0..LEAVES).map(|_| OnceLock::new()).collect();
        Directory {
            leaves: leaves.try_into().expect("it has that length"),
            ragged: RwLock::default(),
        }
    }
}

impl Directory {
    /// The answer is certain only for an address in a live block, whose owner cannot change.
    #[inline(always)]
    pub fn owner(&self, address: Address) -> Option<Owner> {
        match self.entry(address).map(|entry| entry.load(Ordering::Acquire)) {
            None | Some(0) => self.ragged_owner(address),
            Some(owner) => Some(Owner(owner)),
        }
    }

    #[inline(always)]
    fn entry(&self, address: Address) -> Option<&AtomicU32> {
        let granule = (address.0 / GRANULE) as usize;
        let leaf = self.leaves.get(granule / LEAF_GRANULES).and_then(OnceLock::get);
        leaf.map(|leaf| &leaf[granule % LEAF_GRANULES])
    }

    #[cold]
    fn ragged_owner(&self, address: Address) -> Option<Owner> {
        let ragged = self.ragged.read();
        let (&start, &(len, owner)) = ragged.range(..=address).next_back()?;
        Span { start, len }.contains(address).then_some(owner)
    }

    pub fn assign(&self, span: Span, owner: Owner) {
        let mut covered = 0;
        for entry in self.entries(span) {
            entry.store(owner.0, Ordering::Release);
            covered += GRANULE;
        }
        if covered < span.len {
            // What is in the way died with its context, and its device has not noticed yet.
            let ends = [span.start, span.end() - 1].map(|end| self.entry(end));
            for entry in ends.into_iter().flatten() {
                let _ = entry.fetch_update(Ordering::Release, Ordering::Relaxed, |other| {
                    (other != owner.0).then_some(0)
                });
            }
            let mut ragged = self.ragged.write();
            ragged.extract_if(span.start..span.end(), |_, _| true).for_each(drop);
            ragged.insert(span.start, (span.len, owner));
        }
    }

    /// Forgets `span`, but for what another owner has been given since a context died.
    pub fn clear(&self, span: Span, owner: Owner) {
        for entry in self.entries(span) {
            let _ = entry.compare_exchange(owner.0, 0, Ordering::Release, Ordering::Relaxed);
        }
        let mut ragged = self.ragged.write();
        if ragged.get(&span.start) == Some(&(span.len, owner)) {
            ragged.remove(&span.start);
        }
    }

    /// The entries of the granules that lie wholly in `span`.
    fn entries(&self, span: Span) -> impl Iterator<Item = &AtomicU32> {
        let granules = span.start.0.div_ceil(GRANULE) as usize..(span.end().0 / GRANULE) as usize;
        granules.filter_map(|granule| {
            let leaf = self.leaves.get(granule / LEAF_GRANULES)?.get_or_init(|| {
                let entries: Box<[AtomicU32]> = (0..LEAF_GRANULES).map(|_| 0.into()).collect();
                entries.try_into().expect("it has a leaf's length")
            });
            Some(&leaf[granule % LEAF_GRANULES])
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After a reset, a driver gives the dead context's addresses out again.
    #[test]
    fn a_dead_contexts_entries_do_not_hide_a_newer_allocation() {
        let (dead, new, base) = (Owner::new(2, 0), Owner::new(1, 0), Address(1 << 40));
        let span = |offset, len| Span { start: base + offset, len };
        for stale in [span(0, GRANULE), span(2 * GRANULE, GRANULE), span(8192, 512)] {
            let (directory, fresh) = (Directory::default(), span(4096, 2 * GRANULE));
            let owners = || [fresh.start, base + 8192, fresh.end() - 1].map(|a| directory.owner(a));
            directory.assign(stale, dead);
            directory.assign(fresh, new);
            assert_eq!(owners(), [Some(new); 3]);
            directory.clear(stale, dead);
            assert_eq!(owners(), [Some(new); 3]);
        }
    }
}
