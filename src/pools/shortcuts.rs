//! A thread's memory of which heap served each stream and pool, so that the cached path takes no
//! shared lock.

use std::cell::Cell;

use super::pool::PoolChoice;
use crate::heap::StreamCheck;
use crate::units::StreamHandle;

/// Four times as many as a thread is expected to use in turn, so that few share a first entry.
const ENTRIES: usize = 256;
/// A shortcut lies within this many entries of its first.
const ENTRIES_SEARCHED: usize = 8;

/// What must be confirmed before a shortcut is taken.
#[derive(Clone, Copy, Debug)]
pub enum ShortcutCheck {
    Stream(StreamCheck),
    /// Only if a capture is announced must the stream be asked.
    NoAnnouncedCapture,
    /// The thread's context, which has this id, is still not the heap's, and that is still alive.
    OtherContext(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShortcutKey {
    /// Changes whenever a device's routing does. No two devices ever have the same.
    pub epoch: u64,
    pub stream: StreamHandle,
    pub pool: PoolChoice,
}

#[derive(Clone, Copy, Debug)]
pub struct Shortcut {
    pub key: ShortcutKey,
    pub check: ShortcutCheck,
    pub heap: u32,
    pub generation: u32,
}

/// It has no destructor, so it can be used while its thread exits.
pub struct Shortcuts {
    /// A copy of the one that was used last.
    latest: Cell<Shortcut>,
    entries: [Cell<Shortcut>; ENTRIES],
    /// Counts the shortcuts that have displaced another, to vary which.
    displaced: Cell<usize>,
}

impl ShortcutKey {
    fn entries(self) -> impl Iterator<Item = usize> {
        const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;
        let mixed =
            (self.stream.0 as u64).wrapping_add(self.pool.bits() << 12).wrapping_add(self.epoch);
        let first = (mixed.wrapping_mul(SPREAD) >> (u64::BITS - ENTRIES.ilog2())) as usize;
        (first..first + ENTRIES_SEARCHED).map(|entry| entry % ENTRIES)
    }
}

impl Shortcuts {
    pub const fn empty() -> Shortcuts {
        const UNUSED: Shortcut = Shortcut {
            key: ShortcutKey { epoch: 0, stream: StreamHandle::LEGACY, pool: PoolChoice::ROUTED },
            check: ShortcutCheck::NoAnnouncedCapture,
            heap: 0,
            generation: 0,
        };
        Shortcuts {
            latest: Cell::new(UNUSED),
            entries: [const { Cell::new(UNUSED) }; ENTRIES],
            displaced: Cell::new(0),
        }
    }

    #[inline(always)]
    fn position(&self, key: ShortcutKey) -> Option<usize> {
        key.entries().find(|&entry| self.entries[entry].get().key == key)
    }

    #[inline(always)]
    pub fn latest(&self) -> Shortcut {
        self.latest.get()
    }

    /// Makes the shortcut with that key the latest, if there is one. The key comes in parts, which
    /// stay in registers.
    #[inline(never)]
    pub fn turn_to(&self, epoch: u64, stream: StreamHandle, pool: PoolChoice) -> Option<()> {
        let key = ShortcutKey { epoch, stream, pool };
        self.position(key).map(|entry| self.latest.set(self.entries[entry].get()))
    }

    /// One that it displaces is remembered again at its next use.
    pub fn remember(&self, shortcut: Shortcut) {
        let key = shortcut.key;
        let unused = || key.entries().find(|&at| self.entries[at].get().key.epoch == 0);
        let any = || {
            let count = self.displaced.replace(self.displaced.get() + 1);
            key.entries().nth(count % ENTRIES_SEARCHED)
        };
        self.latest.set(shortcut);
        self.position(key)
            .or_else(unused)
            .or_else(any)
            .inspect(|&at| self.entries[at].set(shortcut));
    }
}
