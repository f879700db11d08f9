//! Statistics: what is counted, and the names by which it is read.

mod account;
mod book;
mod foreign;
mod lease;
mod ledger;

use std::ops::{Index, IndexMut};

pub use account::{Account, HasMembers, Member};
pub use book::Book;
pub use foreign::Foreign;
pub use lease::Lease;
pub use ledger::Totals;

use crate::units::SizeClass;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stat {
    pub current: u64,
    pub peak: u64,
    pub allocated: u64,
    pub freed: u64,
}

impl Stat {
    const FIELDS: [&str; 4] = ["current", "peak", "allocated", "freed"];

    fn set(&mut self, value: u64) {
        self.allocated += value.saturating_sub(self.current);
        self.freed += self.current.saturating_sub(value);
        self.current = value;
        self.peak = self.peak.max(value);
    }
}

/// Declares an enum together with the list of its variants and their public names.
macro_rules! named {
    ($(#[$doc:meta])* $enum:ident { $($variant:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $enum { $($variant,)* }

        impl $enum {
            pub const ALL: &[$enum] = &[$($enum::$variant,)*];
            pub const NAMES: &[&str] = &[$($name,)*];
        }
    };
}

named! {
    /// A quantity that rises and falls. The first five are a ledger's.
    Gauge {
        Allocation = "allocation",
        RequestedBytes = "requested_bytes",
        AllocatedBytes = "allocated_bytes",
        Active = "active",
        ActiveBytes = "active_bytes",
        ReservedBytes = "reserved_bytes",
        Segment = "segment",
        InactiveSplit = "inactive_split",
        InactiveSplitBytes = "inactive_split_bytes",
    }
}

named! {
    /// A quantity that only rises.
    Counter {
        AllocRetries = "num_alloc_retries",
        Ooms = "num_ooms",
        Drains = "num_sync_all_streams",
        DeviceAllocs = "num_device_alloc",
        DeviceFrees = "num_device_free",
        PageMaps = "page_maps",
        PageUnmaps = "page_unmaps",
        PageMoves = "page_moves",
        StreamWaits = "stream_waits",
        HostWaits = "host_waits",
    }
}

named! {
    /// The blocks that a gauge covers.
    Share {
        All = "all",
        Small = "small_pool",
        Large = "large_pool",
    }
}

impl From<SizeClass> for Share {
    #[inline(always)]
    fn from(class: SizeClass) -> Share {
        match class {
            SizeClass::Small => Share::Small,
            SizeClass::Large => Share::Large,
        }
    }
}

named! {
    /// A figure of the host memory that stands in for a device's.
    HostFigure {
        OverflowBytes = "overflow_bytes",
        PeakOverflowBytes = "peak_overflow_bytes",
        AsleepBytes = "asleep_bytes",
        HostBytes = "host_bytes",
        ParkedBytes = "parked_bytes",
        ParkedHostBytes = "parked_host_bytes",
        PeakParkedHostBytes = "peak_parked_host_bytes",
    }
}

/// The statistics of a device or pool at one instant.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub initialized: bool,
    /// `pages` was the default but could not be had.
    pub strategy_fallback: bool,
    pub limit_bytes: u64,
    pub is_asleep: bool,
    host: [u64; HostFigure::ALL.len()],
    gauges: [[Stat; Gauge::ALL.len()]; Share::ALL.len()],
    counters: [u64; Counter::ALL.len()],
}

impl Stats {
    /// The public name of every figure, in the order of [`Stats::values`].
    pub fn names() -> impl Iterator<Item = String> {
        let gauges = Gauge::NAMES.iter().flat_map(|gauge| {
            Share::NAMES
                .iter()
                .flat_map(move |share| Stat::FIELDS.map(|field| format!("{gauge}.{share}.{field}")))
        });
        let rest =
            Counter::NAMES.iter().chain(&["limit_bytes", "initialized", "strategy_fallback"]);
        let rest = rest.chain(HostFigure::NAMES).chain(&["asleep"]);
        gauges.chain(rest.map(|&name| name.to_owned()))
    }

    pub fn values(&self) -> impl Iterator<Item = u64> {
        let stats = Gauge::ALL
            .iter()
            .flat_map(|&gauge| Share::ALL.iter().map(move |&share| (share, gauge)));
        let gauges = stats
            .map(|key| self[key])
            .flat_map(|stat| [stat.current, stat.peak, stat.allocated, stat.freed]);
        let state = [self.limit_bytes, self.initialized.into(), self.strategy_fallback.into()];
        gauges.chain(self.counters).chain(state).chain(self.host).chain([self.is_asleep.into()])
    }
}

impl Index<Gauge> for Stats {
    type Output = Stat;
    fn index(&self, gauge: Gauge) -> &Stat {
        &self[(Share::All, gauge)]
    }
}

impl Index<(Share, Gauge)> for Stats {
    type Output = Stat;
    fn index(&self, (share, gauge): (Share, Gauge)) -> &Stat {
        &self.gauges[share as usize][gauge as usize]
    }
}

impl IndexMut<(Share, Gauge)> for Stats {
    fn index_mut(&mut self, (share, gauge): (Share, Gauge)) -> &mut Stat {
        &mut self.gauges[share as usize][gauge as usize]
    }
}

impl Index<HostFigure> for Stats {
    type Output = u64;
    fn index(&self, figure: HostFigure) -> &u64 {
        &self.host[figure as usize]
    }
}

impl IndexMut<HostFigure> for Stats {
    fn index_mut(&mut self, figure: HostFigure) -> &mut u64 {
        &mut self.host[figure as usize]
    }
}

impl Index<Counter> for Stats {
    type Output = u64;
    fn index(&self, counter: Counter) -> &u64 {
        &self.counters[counter as usize]
    }
}

impl IndexMut<Counter> for Stats {
    fn index_mut(&mut self, counter: Counter) -> &mut u64 {
        &mut self.counters[counter as usize]
    }
}
