//! A few counters that stand in for a heap's ledgers on the cached path.
//!
//! A lease is some of the room that the ledgers have left under every peak. While the calls stay
//! within it no peak can rise, so the ledgers need not hear of them until somebody looks.

use super::ledger::{Amounts, SHARES};
use super::{Member, Share};
use crate::units::SizeClass;

#[derive(Default)]
pub struct Lease {
    /// Without it, each call is passed on at once.
    is_granted: bool,
    room: [Amounts; SHARES],
    granted: [Amounts; SHARES],
    /// Since it was granted, by size class.
    added: [Amounts; 2],
}

fn amounts(requested: u64, len: u64) -> Amounts {
    [1, requested as i64, len as i64]
}

impl Lease {
    /// If this gives false, [`Lease::end`] must follow.
    #[inline(always)]
    #[must_use]
    pub fn allocate(&mut self, class: SizeClass, requested: u64, len: u64) -> bool {
        let mut signs = 0;
        for (kind, amount) in amounts(requested, len).into_iter().enumerate() {
            let added = &mut self.added[class as usize][kind];
            *added = added.wrapping_add(amount);
            for share in [Share::All, class.into()] {
                self.room[share as usize][kind] -= amount;
                signs |= self.room[share as usize][kind];
            }
        }
        signs >= 0
    }

    /// Likewise.
    #[inline(always)]
    #[must_use]
    pub fn free(&mut self, class: SizeClass, requested: u64, len: u64) -> bool {
        for share in [Share::All, class.into()] {
            let room = &mut self.room[share as usize];
            amounts(requested, len).iter().zip(room).for_each(|(amount, room)| *room += amount);
        }
        self.is_granted
    }

    /// What has been allocated under it.
    pub fn added(&self) -> Amounts {
        std::array::from_fn(|kind| self.added[0][kind].wrapping_add(self.added[1][kind]))
    }

    /// How far it has raised the live amounts of `class`.
    pub fn rise(&self, class: SizeClass) -> Amounts {
        let share = Share::from(class) as usize;
        std::array::from_fn(|kind| self.granted[share][kind] - self.room[share][kind])
    }

    /// Passes on what it has counted. If this gives false, [`Member::borrow`] must follow.
    pub fn end<'a>(&mut self, members: impl Iterator<Item = &'a mut Member>) -> bool {
        let (rises, added) = (SizeClass::BOTH.map(|class| self.rise(class)), self.added);
        *self = Lease::default();
        let is_unused = rises == [[0; 3]; 2] && added == rises;
        is_unused || members.fold(true, |fits, member| member.count_calls(added, rises) & fits)
    }

    /// Takes a new lease, if all of `members` have room of their own. The last one has ended.
    pub fn renew<'a>(&mut self, members: impl Iterator<Item = &'a mut Member>) {
        let mut least = [[i64::MAX; 3]; SHARES];
        for member in members {
            let Some(room) = member.own_room() else { return };
            let both = least.as_flattened_mut().iter_mut().zip(room.as_flattened());
            both.for_each(|(least, &room)| *least = room.min(*least));
        }
        (self.room, self.granted, self.is_granted) = (least, least, true);
    }
}
