//! A few counters that stand in for a heap's ledgers on the cached path.
//!
//! A lease is some of the room that the ledgers have left under every peak. While the calls stay
//! within it no peak can rise, so the ledgers need not hear of them until somebody looks.
//! Two leases on the same accounts can pass room between them, which spares busy threads the ledgers too.

use super::ledger::{Amounts, SHARES};
use super::{Member, Share};
use crate::units::SizeClass;

#[derive(Default)]
pub struct Lease {
    /// Without it, each call is passed on at once.
    is_granted: bool,
    room: [Amounts; SHARES],
    /// What other leases have given it, less what it has given them.
    borrowed: [Amounts; SHARES],
    granted: [Amounts; SHARES],
    /// Since it was granted, by size class.
    added: [Amounts; 2],
}

fn amounts(requested: u64, len: u64) -> Amounts {
    [1, requested as i64, len as i64]
}

impl Lease {
    #[inline(always)]
    pub fn is_granted(&self) -> bool {
        self.is_granted
    }

    /// If this gives false, [`Lease::borrow_from`] must make up for it, or [`Lease::end`] follow.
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

    #[inline(always)]
    pub fn free(&mut self, class: SizeClass, requested: u64, len: u64) {
        for share in [Share::All, class.into()] {
            let room = &mut self.room[share as usize];
            amounts(requested, len).iter().zip(room).for_each(|(amount, room)| *room += amount);
        }
    }

    /// Evens out the two leases' room, and takes at least what is overdrawn. True if that is covered.
    pub fn borrow_from(&mut self, lender: &mut Lease) -> bool {
        if !lender.is_granted {
            return false;
        }
        for (share, kind) in (0..SHARES).flat_map(|share| (0..3).map(move |kind| (share, kind))) {
            let (room, spare) = (self.room[share][kind], lender.room[share][kind]);
            let amount = ((spare - room) / 2).max(-room).min(spare);
            for (lease, gain) in [(&mut *self, amount), (&mut *lender, -amount)] {
                lease.room[share][kind] += gain;
                lease.borrowed[share][kind] += gain;
            }
        }
        self.room.as_flattened().iter().all(|&room| room >= 0)
    }

    /// What has been allocated under it.
    pub fn added(&self) -> Amounts {
        std::array::from_fn(|kind| self.added[0][kind].wrapping_add(self.added[1][kind]))
    }

    /// How far it has raised the live amounts of `class`.
    pub fn rise(&self, class: SizeClass) -> Amounts {
        let share = Share::from(class) as usize;
        std::array::from_fn(|kind| {
            self.granted[share][kind] + self.borrowed[share][kind] - self.room[share][kind]
        })
    }

    /// Passes on what it has counted. If this gives false, [`Member::borrow`] must follow.
    pub fn end<'a>(&mut self, members: impl Iterator<Item = &'a mut Member>) -> bool {
        let rises = SizeClass::BOTH.map(|class| self.rise(class));
        let Lease { added, borrowed, .. } = std::mem::take(self);
        let has_borrowed = borrowed != [[0; 3]; SHARES];
        let is_unused = rises == [[0; 3]; 2] && added == rises && !has_borrowed;
        is_unused
            || members.fold(true, |fits, member| {
                if has_borrowed {
                    member.add_quota(borrowed);
                }
                member.count_calls(added, rises) & fits
            })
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

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::policy::tuning::CALLS_FOR_OWN_LEDGER;

    #[test]
    fn room_that_passes_between_leases_passes_between_their_ledgers_too() {
        let account = Arc::default();
        let [(mut lender, mut its_member), (mut borrower, mut member)] = [0, 1].map(|heap| {
            let (mut lease, mut member) =
                (Lease::default(), Member::new(Arc::clone(&account), heap));
            (0..=CALLS_FOR_OWN_LEDGER).for_each(|_| member.deactivate(SizeClass::Small, 0));
            lease.renew([&mut member].into_iter());
            (lease, member)
        });
        lender.free(SizeClass::Small, 500, 512);
        assert!(!borrower.allocate(SizeClass::Small, 500, 512));
        assert!(borrower.borrow_from(&mut lender));
        for (lease, member) in [(&mut borrower, &mut member), (&mut lender, &mut its_member)] {
            assert!(lease.end([&mut *member].into_iter()));
            assert_eq!(member.own_room(), Some([[0; 3]; SHARES]));
        }
    }
}
