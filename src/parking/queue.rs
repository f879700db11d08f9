//! The parked blocks of a device in the order in which they will be needed, and which leave first.

use std::collections::BTreeMap;

use super::ParkedId;
use super::lanes::Point;
use super::store::HostCopy;
use crate::device::PoolId;
use crate::error::Result;
use crate::units::Address;

/// So many commuters are on the GPU at once: one arrives, one is used and one leaves.
pub(super) const SEATS: usize = 3;

/// When a block will be needed, beside the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// Before those that were parked before it, as a backward pass needs activations.
    Stacked,
    /// After them, as a model needs its layers.
    InTurn,
}

pub(super) struct Entry {
    pub bytes: u64,
    pub pool: Option<PoolId>,
    pub tag: u32,
    pub order: Order,
    /// Lower ones are needed sooner. `None` while the program has borrowed it.
    pub turn: Option<i64>,
    /// It has this or a copy, or both.
    pub address: Option<Address>,
    pub copy: Option<HostCopy>,
    /// The end of all work at `address`.
    pub last: Point,
    /// It is used in turn and has left before. Such blocks go on leaving, so that the others never
    /// need host memory or time on the bus.
    pub is_commuter: bool,
    /// It has been fetched, and not used since.
    pub is_early: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    pub parked: u64,
    pub on_host_only: u64,
    pub stacked: u64,
    pub stacked_with_copy: u64,
    pub commuters_here: u64,
}

#[derive(Default)]
pub(super) struct Queue {
    entries: BTreeMap<ParkedId, Entry>,
    /// By turn: those on the GPU, and those that are only on the host.
    here: BTreeMap<i64, ParkedId>,
    away: BTreeMap<i64, ParkedId>,
    totals: Totals,
    turns_given: i64,
}

impl Queue {
    pub fn totals(&self) -> Totals {
        self.totals
    }

    pub fn get(&self, id: ParkedId) -> Result<&Entry> {
        self.entries.get(&id).ok_or_else(|| id.unknown())
    }

    pub fn next_turn(&mut self, order: Order) -> i64 {
        self.turns_given += 1;
        if order == Order::InTurn { self.turns_given } else { -self.turns_given }
    }

    pub fn insert(&mut self, id: ParkedId, entry: Entry) {
        self.count(&entry, 1);
        if let Some(turn) = entry.turn {
            self.list_of(&entry).insert(turn, id);
        }
        self.entries.insert(id, entry);
    }

    /// `id` is known.
    pub fn remove(&mut self, id: ParkedId) -> Entry {
        let entry = self.entries.remove(&id).expect("the block is parked");
        self.count(&entry, -1);
        entry.turn.map(|turn| self.list_of(&entry).remove(&turn));
        entry
    }

    /// `id` is known.
    pub fn change<T>(&mut self, id: ParkedId, change: impl FnOnce(&mut Entry) -> T) -> T {
        let mut entry = self.remove(id);
        let outcome = change(&mut entry);
        self.insert(id, entry);
        outcome
    }

    fn list_of(&mut self, entry: &Entry) -> &mut BTreeMap<i64, ParkedId> {
        if entry.address.is_some() { &mut self.here } else { &mut self.away }
    }

    fn count(&mut self, entry: &Entry, sign: i64) {
        let is_stacked = entry.order == Order::Stacked && entry.turn.is_some();
        let (totals, bytes) = (&mut self.totals, entry.bytes as i64);
        for (total, applies, amount) in [
            (&mut totals.parked, entry.turn.is_some(), bytes),
            (&mut totals.on_host_only, entry.address.is_none(), bytes),
            (&mut totals.stacked, is_stacked, bytes),
            (&mut totals.stacked_with_copy, is_stacked && entry.copy.is_some(), bytes),
            (&mut totals.commuters_here, entry.is_commuter && entry.address.is_some(), 1),
        ] {
            *total = total.strict_add_signed(if applies { sign * amount } else { 0 });
        }
    }

    /// Those on the GPU, from the one that is needed last.
    pub fn here(&self) -> impl Iterator<Item = (ParkedId, &Entry)> {
        self.here.values().rev().map(|id| (*id, &self.entries[id]))
    }

    /// Those on the host, from the one that is needed first.
    pub fn away(&self) -> impl Iterator<Item = (ParkedId, &Entry)> {
        self.away.values().map(|id| (*id, &self.entries[id]))
    }

    /// The one that is needed last, but that commuters keep their seats while others can leave.
    pub fn next_to_leave(&self, may_leave: impl Fn(&Entry) -> bool) -> Option<ParkedId> {
        let first = |is_wanted: &dyn Fn(&Entry) -> bool| {
            self.here().find(|(_, entry)| is_wanted(entry) && may_leave(entry)).map(|(id, _)| id)
        };
        let has_spare_seat = self.totals.commuters_here > SEATS as u64;
        let commuter = || has_spare_seat.then(|| first(&|entry| entry.is_commuter))?;
        commuter().or_else(|| self.next_commuter(&may_leave)).or_else(|| first(&|_| true))
    }

    /// Multiples of the golden ratio lie evenly, however many are taken. So commuters are spread
    /// round the turn, and each has the time of several others' work to arrive in.
    pub fn next_commuter(&self, may_leave: impl Fn(&Entry) -> bool) -> Option<ParkedId> {
        const GOLDEN: u64 = 0x9E37_79B9_7F4A_7C15;
        let in_turn = self.here().take_while(|(_, entry)| entry.order == Order::InTurn);
        let settled = in_turn.filter(|(_, entry)| !entry.is_commuter && may_leave(entry));
        settled.map(|(id, _)| id).min_by_key(|id| id.serial().wrapping_mul(GOLDEN))
    }
}
