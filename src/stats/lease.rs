//! Three counters that stand in for a heap's ledgers on the cached path.
//!
//! A lease is some of the room that the ledgers have left under every peak. While the calls stay
//! within it no peak can rise, so the ledgers need not hear of them until somebody looks.

use super::Member;
use super::ledger::Amounts;
use crate::units::SizeClass;

/// Each array is by size class.
#[derive(Default)]
pub struct Lease {
    /// Without it, each call is passed on at once.
    is_granted: bool,
    room: [Amounts; 2],
    granted: [Amounts; 2],
    /// Since it was granted.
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
        let (room, added) = (&mut self.room[class as usize], &mut self.added[class as usize]);
        let mut signs = 0;
        for (kind, amount) in amounts(requested, len).into_iter().enumerate() {
            added[kind] = added[kind].wrapping_add(amount);
            room[kind] -= amount;
            signs |= room[kind];
        }
        signs >= 0
    }

    /// Likewise.
    #[inline(always)]
    #[must_use]
    pub fn free(&mut self, class: SizeClass, requested: u64, len: u64) -> bool {
        let room = &mut self.room[class as usize];
        amounts(requested, len).iter().zip(room).for_each(|(amount, room)| *room += amount);
        self.is_granted
    }

    /// What has been allocated under it.
    pub fn added(&self) -> Amounts {
        std::array::from_fn(|kind| self.added[0][kind].wrapping_add(self.added[1][kind]))
    }

    /// How far it has raised the live amounts of `class`.
    pub fn rise(&self, class: SizeClass) -> Amounts {
        let (granted, room) = (self.granted[class as usize], self.room[class as usize]);
        std::array::from_fn(|kind| granted[kind] - room[kind])
    }

    /// Passes on what it has counted. If this gives false, [`Member::borrow`] must follow.
    pub fn end<'a>(&mut self, members: impl Iterator<Item = &'a mut Member>) -> bool {
        let (rises, added) = (SizeClass::BOTH.map(|class| self.rise(class)), self.added);
        *self = Lease::default();
        let is_unused = rises == [[0; 3]; 2] && added == rises;
        is_unused || members.fold(true, |fits, member| member.count_calls(added, rises) & fits)
    }

    /// Takes a new lease, if all of `members` have room of their own. The last one has ended.
    pub fn renew<'a>(&mut self, members: impl Iterator<Item = &'a mut Member>, busier: SizeClass) {
        let mut least = [[i64::MAX; 3]; 2];
        for member in members {
            let Some(room) = member.own_room(busier) else { return };
            let both = least.as_flattened_mut().iter_mut().zip(room.as_flattened());
            both.for_each(|(least, &room)| *least = room.min(*least));
        }
        (self.room, self.granted, self.is_granted) = (least, least, true);
    }
}
