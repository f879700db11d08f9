//! The statistics that only slow paths change, kept once for a device or pool.

use super::ledger::GAUGES;
use super::{Counter, Foreign, Gauge, HostFigure, Share, Stat, Stats, Totals};
use crate::units::SizeClass;

#[derive(Debug, Default)]
pub struct Book {
    stats: Stats,
    /// The ledgers when the totals were last reset.
    baseline: Totals,
    foreign: Foreign,
}

impl Book {
    pub fn count(&mut self, counter: Counter, amount: u64) {
        self.stats[counter] += amount;
    }

    pub fn reserved(&self) -> u64 {
        self.stats[Gauge::ReservedBytes].current
    }

    pub fn foreign(&self) -> Foreign {
        self.foreign
    }

    /// Returns the change, whose blocks a ledger must count.
    pub fn replace_foreign(&mut self, now: Foreign) -> Foreign {
        let change = now.since(&std::mem::replace(&mut self.foreign, now));
        for class in SizeClass::BOTH {
            let segments = change.get(class, Gauge::Segment);
            let counter = if segments > 0 { Counter::DeviceAllocs } else { Counter::DeviceFrees };
            self.count(counter, segments.unsigned_abs());
            self.shift(class, segments, change.get(class, Gauge::ReservedBytes));
        }
        change
    }

    pub fn reserve(&mut self, class: SizeClass, bytes: u64) {
        self.count(Counter::DeviceAllocs, 1);
        self.shift(class, 1, bytes as i64);
    }

    pub fn unreserve(&mut self, class: SizeClass, bytes: u64) {
        self.count(Counter::DeviceFrees, 1);
        self.shift(class, -1, -(bytes as i64));
    }

    fn shift(&mut self, class: SizeClass, segments: i64, bytes: i64) {
        for share in [Share::All, class.into()] {
            for (gauge, change) in [(Gauge::Segment, segments), (Gauge::ReservedBytes, bytes)] {
                let stat = &mut self.stats[(share, gauge)];
                stat.set(stat.current.saturating_add_signed(change));
            }
        }
    }

    /// Notes the holes that cannot be given back, as (count, bytes) by size class. They change
    /// with every call but are measured only when statistics are read.
    pub fn sample_splits(&mut self, [small, large]: [(u64, u64); 2]) {
        let all = (small.0 + large.0, small.1 + large.1);
        for (&share, (count, bytes)) in Share::ALL.iter().zip([all, small, large]) {
            self.stats[(share, Gauge::InactiveSplit)].set(count);
            self.stats[(share, Gauge::InactiveSplitBytes)].set(bytes);
        }
    }

    pub fn host_bytes(&self) -> u64 {
        self.stats[HostFigure::HostBytes]
    }

    pub fn shift_host_bytes(&mut self, change: i64) {
        self.stats[HostFigure::HostBytes] = self.host_bytes().saturating_add_signed(change);
    }

    /// Notes what the heaps have off the device. The peak is exact if this follows every rise.
    pub fn sample_off_device(&mut self, overflow: u64, asleep: u64) {
        let peak = self.stats[HostFigure::PeakOverflowBytes].max(overflow);
        self.stats[HostFigure::PeakOverflowBytes] = peak;
        self.stats[HostFigure::OverflowBytes] = overflow;
        self.stats[HostFigure::AsleepBytes] = asleep;
    }

    pub fn note_parked(&mut self, in_all: u64, on_host: u64) {
        let peak = self.stats[HostFigure::PeakParkedHostBytes].max(on_host);
        self.stats[HostFigure::PeakParkedHostBytes] = peak;
        self.stats[HostFigure::ParkedHostBytes] = on_host;
        self.stats[HostFigure::ParkedBytes] = in_all;
    }

    pub fn read(&self, ledgers: &Totals) -> Stats {
        let mut stats = self.stats.clone();
        for (share, gauges) in stats.gauges.iter_mut().enumerate() {
            for (gauge, stat) in gauges.iter_mut().enumerate().take(GAUGES) {
                let current = ledgers.current[share][gauge];
                let allocated =
                    ledgers.added[share][gauge].wrapping_sub(self.baseline.added[share][gauge]);
                let freed = allocated
                    .wrapping_add(self.baseline.current[share][gauge])
                    .wrapping_sub(current);
                *stat = Stat { current, peak: ledgers.peak[share][gauge], allocated, freed };
            }
        }
        stats
    }

    pub fn reset_peaks(&mut self) {
        for stat in self.stats.gauges.as_flattened_mut() {
            stat.peak = stat.current;
        }
        self.stats[HostFigure::PeakOverflowBytes] = self.stats[HostFigure::OverflowBytes];
        self.stats[HostFigure::PeakParkedHostBytes] = self.stats[HostFigure::ParkedHostBytes];
    }

    pub fn reset_totals(&mut self, ledgers: Totals) {
        self.baseline = ledgers;
        self.stats.counters.fill(0);
        for stat in self.stats.gauges.as_flattened_mut() {
            (stat.allocated, stat.freed) = (0, 0);
        }
    }
}
