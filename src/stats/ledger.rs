//! Exact peaks without a shared counter.
//!
//! A busy heap has a ledger with a quota for each gauge, and a device's peak *is* the sum of its
//! ledgers' quotas. While a heap stays within its quota the peak cannot have risen. Beyond it, the
//! heap borrows unused quota from another; only when none is left does [`Ledger::settle`] raise
//! the peak. An allocation counts as happening at some instant before its call returns, so the
//! figures are those of a serial history.

use std::array;

use super::{Foreign, Gauge, Share};
use crate::units::SizeClass;

pub(super) const GAUGES: usize = Gauge::ActiveBytes as usize + 1;
pub(super) const SHARES: usize = Share::ALL.len();

type Grid = [[i64; GAUGES]; SHARES];

fn cells() -> impl Iterator<Item = (usize, usize)> {
    (0..SHARES).flat_map(|share| (0..GAUGES).map(move |gauge| (share, gauge)))
}

/// Blocks, their requested bytes and their allocated bytes.
pub type Amounts = [i64; 3];

/// Live blocks are active too.
fn gauges([blocks, requested, bytes]: Amounts) -> [i64; GAUGES] {
    [blocks, requested, bytes, blocks, bytes]
}

#[derive(Debug, Default)]
pub struct Ledger {
    /// Quota less the current value; negative only until the allocating call has settled.
    room: Grid,
    /// All that was ever added, by size class. It wraps.
    added: [Amounts; 2],
    quota: Grid,
}

/// The sum of some ledgers.
#[derive(Clone, Debug, Default)]
pub struct Totals {
    pub(super) current: [[u64; GAUGES]; SHARES],
    pub(super) peak: [[u64; GAUGES]; SHARES],
    pub(super) added: [[u64; GAUGES]; SHARES],
}

impl Totals {
    pub fn current(&self, gauge: Gauge) -> u64 {
        self.current[Share::All as usize][gauge as usize]
    }
}

impl Ledger {
    /// Counts allocations and frees, by size class. False if they overdraw a quota.
    #[must_use]
    pub fn count_calls(&mut self, added: [Amounts; 2], rises: [Amounts; 2]) -> bool {
        self.add(added);
        SizeClass::BOTH.into_iter().zip(rises).for_each(|(c, rise)| self.raise(c, gauges(rise)));
        !self.is_overdrawn()
    }

    /// Counts a free. The block stays active until [`Ledger::deactivate`].
    pub fn free(&mut self, class: SizeClass, requested: u64, len: u64) {
        self.raise(class, [-1, -(requested as i64), -(len as i64), 0, 0]);
    }

    pub fn deactivate(&mut self, class: SizeClass, len: u64) {
        self.raise(class, [0, 0, 0, -1, -(len as i64)]);
    }

    /// It may overdraw a quota.
    pub fn count_foreign(&mut self, change: Foreign) {
        let rises = SizeClass::BOTH.map(|class| change.of_blocks(class));
        self.add(rises.map(|rise| array::from_fn(|kind| rise[kind].max(0))));
        SizeClass::BOTH.into_iter().zip(rises).for_each(|(class, rise)| self.raise(class, rise));
    }

    fn add(&mut self, added: [Amounts; 2]) {
        for (total, added) in self.added.as_flattened_mut().iter_mut().zip(added.as_flattened()) {
            *total = total.wrapping_add(*added);
        }
    }

    fn raise(&mut self, class: SizeClass, rise: [i64; GAUGES]) {
        for share in [Share::All, Share::from(class)] {
            self.room[share as usize].iter_mut().zip(rise).for_each(|(room, rise)| *room -= rise);
        }
    }

    /// How far each share may rise with no quota overdrawn.
    pub fn room(&self) -> [Amounts; SHARES] {
        self.room.map(|[blocks, requested, bytes, active, its_bytes]| {
            [blocks.min(active), requested, bytes.min(its_bytes)]
        })
    }

    /// Takes over everything that `other` has counted.
    pub fn absorb(&mut self, other: Ledger) {
        for (share, gauge) in cells() {
            self.room[share][gauge] += other.room[share][gauge];
            self.quota[share][gauge] += other.quota[share][gauge];
        }
        self.add(other.added);
    }

    /// How many blocks it has ever counted.
    pub fn allocations(&self) -> u64 {
        (self.added[0][0] + self.added[1][0]) as u64
    }

    pub fn is_overdrawn(&self) -> bool {
        self.room.as_flattened().iter().fold(0, |signs, room| signs | room) < 0
    }

    fn grant(&mut self, (share, gauge): (usize, usize), amount: i64) {
        self.quota[share][gauge] += amount;
        self.room[share][gauge] += amount;
    }

    /// Another ledger loses as much.
    pub fn add_quota(&mut self, amounts: [Amounts; SHARES]) {
        cells().for_each(|cell @ (share, gauge)| self.grant(cell, gauges(amounts[share])[gauge]));
    }

    /// Takes what is overdrawn from `lender`, and half of what that leaves it, so that the next
    /// rise needs no visit. True if nothing is overdrawn any more.
    pub fn borrow_from(&mut self, lender: &mut Ledger) -> bool {
        let mut covered = true;
        for cell @ (share, gauge) in cells() {
            let (owed, spare) = (-self.room[share][gauge], lender.room[share][gauge].max(0));
            if owed > 0 {
                let amount = spare.min(owed + (spare - owed).max(0) / 2);
                self.grant(cell, amount);
                lender.grant(cell, -amount);
                covered &= amount >= owed;
            }
        }
        covered
    }

    /// [`Ledger::settle`] for a ledger that has no others beside it.
    pub fn settle_alone(&mut self) {
        for cell @ (share, gauge) in cells() {
            self.grant(cell, (-self.room[share][gauge]).max(0));
        }
    }

    /// Clears every overdraft among all of a device's ledgers, raising peaks where it must.
    pub fn settle(ledgers: &mut [&mut Ledger]) {
        for debtor in 0..ledgers.len() {
            if !ledgers[debtor].is_overdrawn() {
                continue;
            }
            let (before, rest) = ledgers.split_at_mut(debtor);
            if let Some((debtor, after)) = rest.split_first_mut()
                && !before.iter_mut().chain(after).any(|lender| debtor.borrow_from(lender))
            {
                debtor.settle_alone();
            }
        }
    }

    pub fn reset_peaks(&mut self) {
        for cell @ (share, gauge) in cells() {
            self.grant(cell, -self.room[share][gauge]);
        }
    }

    /// Adds this ledger, which is settled, to `totals`.
    pub fn add_to(&self, totals: &mut Totals) {
        let [small, large] = self.added;
        let by_share = [array::from_fn(|i| small[i].wrapping_add(large[i])), small, large];
        for (share, gauge) in cells() {
            let added = &mut totals.added[share][gauge];
            *added = added.wrapping_add_signed(gauges(by_share[share])[gauge]);
            let quota = self.quota[share][gauge];
            // A ledger that has freed what another counted is below zero, but the sum never is.
            let (peak, current) =
                (&mut totals.peak[share][gauge], &mut totals.current[share][gauge]);
            *peak = peak.wrapping_add_signed(quota);
            *current = current.wrapping_add_signed(quota - self.room[share][gauge]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peak_of_many_ledgers_is_that_of_one_counter() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut ledgers: [Ledger; 4] = Default::default();
        let (mut live, mut current, mut peak) = (Vec::new(), 0, 0);
        for _ in 0..20_000 {
            if live.len() > random.usize(..40) {
                let (owner, len): (usize, u64) = live.swap_remove(random.usize(..live.len()));
                ledgers[owner].free(SizeClass::Small, len, len);
                ledgers[owner].deactivate(SizeClass::Small, len);
                current -= len;
            } else {
                let (owner, len) = (random.usize(..4), random.u64(1..1000));
                let block = [[1, len as i64, len as i64], [0; 3]];
                if !ledgers[owner].count_calls(block, block) {
                    Ledger::settle(&mut ledgers.each_mut());
                }
                live.push((owner, len));
                current += len;
                peak = u64::max(peak, current);
            }
            let mut totals = Totals::default();
            ledgers.iter().for_each(|ledger| ledger.add_to(&mut totals));
            let bytes = Gauge::AllocatedBytes as usize;
            assert_eq!((totals.current[0][bytes], totals.peak[0][bytes]), (current, peak));
        }
    }
}
