//! What another allocator of the process holds on a device, which counts as the device's own.

use std::array;

use super::ledger::GAUGES;
use super::{Gauge, Stats};
use crate::units::SizeClass;

/// The gauges up to [`Gauge::Segment`]. Holes are sampled afresh at every read, so none are kept.
const KEPT: usize = Gauge::Segment as usize + 1;

/// The current value of each gauge, by size class, or a change in those.
#[derive(Clone, Copy, Debug, Default)]
pub struct Foreign([[i64; KEPT]; 2]);

impl Foreign {
    /// None if a figure is above `most`.
    pub fn of(stats: &Stats, most: u64) -> Option<Foreign> {
        let figures = SizeClass::BOTH
            .map(|class| array::from_fn(|gauge| stats[(class.into(), Gauge::ALL[gauge])].current));
        let fits = figures.as_flattened().iter().all(|&figure| figure <= most);
        fits.then(|| Foreign(figures.map(|class| class.map(|figure| figure as i64))))
    }

    pub fn total(&self, gauge: Gauge) -> u64 {
        self.0.iter().map(|class| class[gauge as usize] as u64).sum()
    }

    pub(super) fn since(&self, earlier: &Foreign) -> Foreign {
        Foreign(array::from_fn(|class| {
            array::from_fn(|gauge| self.0[class][gauge] - earlier.0[class][gauge])
        }))
    }

    pub(super) fn get(&self, class: SizeClass, gauge: Gauge) -> i64 {
        self.0[class as usize][gauge as usize]
    }

    pub(super) fn of_blocks(&self, class: SizeClass) -> [i64; GAUGES] {
        array::from_fn(|gauge| self.0[class as usize][gauge])
    }
}
