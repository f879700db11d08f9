//! A thread's memory of which heap served each stream and pool, so that the cached path takes no
//! shared lock.

use std::cell::Cell;

use super::pool::PoolChoice;
use crate::heap::StreamCheck;
use crate::units::StreamHandle;

/// Four times as many as a thread is expected to use in turn, so that few share a first slot.
const SLOTS: usize = 256;
/// A shortcut lies within this many slots of its first.
const SLOTS_SEARCHED: usize = 8;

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
    slots: [Cell<Shortcut>; SLOTS],
    /// For each slot, the number of the call to [`Shortcuts::remember`] that filled it.
    filled_at: [Cell<u32>; SLOTS],
    remembered: Cell<u32>,
}

impl ShortcutKey {
    fn slots(self) -> impl Iterator<Item = usize> {
        const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;
        let mixed =
            (self.stream.0 as u64).wrapping_add(self.pool.bits() << 12).wrapping_add(self.epoch);
        let first = (mixed.wrapping_mul(SPREAD) >> (u64::BITS - SLOTS.ilog2())) as usize;
        (first..first + SLOTS_SEARCHED).map(|slot| slot % SLOTS)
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
            slots: [const { Cell::new(UNUSED) }; SLOTS],
            filled_at: [const { Cell::new(0) }; SLOTS],
            remembered: Cell::new(0),
        }
    }

    #[inline(always)]
    fn position(&self, key: ShortcutKey) -> Option<usize> {
        key.slots().find(|&slot| self.slots[slot].get().key == key)
    }

    #[inline(always)]
    pub fn latest(&self) -> Shortcut {
        self.latest.get()
    }

    /// Makes the shortcut for `key` the latest, if there is one.
    #[inline(never)]
    pub fn turn_to(&self, key: ShortcutKey) -> Option<()> {
        self.position(key).map(|slot| self.latest.set(self.slots[slot].get()))
    }

    /// It replaces the oldest shortcut within reach.
    pub fn remember(&self, shortcut: Shortcut) {
        let now = self.remembered.get().wrapping_add(1);
        let age = |&slot: &usize| now.wrapping_sub(self.filled_at[slot].get());
        let oldest = || shortcut.key.slots().min_by_key(|slot| std::cmp::Reverse(age(slot)));
        if let Some(slot) = self.position(shortcut.key).or_else(oldest) {
            self.latest.set(shortcut);
            self.slots[slot].set(shortcut);
            self.filled_at[slot].set(now);
            self.remembered.set(now);
        }
    }
}
