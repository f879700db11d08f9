//! Statistics as a struct and by name.

use std::ffi::{CString, c_char};
use std::sync::LazyLock;

use super::arguments::{Output, check_flags, read_sized, text, write_sized};
use super::device::vralloc_device;
use super::status::{call, guarded, vralloc_status};
use crate::error::Error;
use crate::stats::{Counter, Gauge, HostFigure, Share, Stat, Stats};

/// Peaks restart from the current values.
pub const VRALLOC_RESET_PEAKS: u32 = 1;
/// Every `allocated`, `freed` and counter restarts from zero.
pub const VRALLOC_RESET_TOTALS: u32 = 2;

/// A quantity now, at its highest, and its rises and falls in all. It never changes.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct vralloc_stat {
    pub current: u64,
    pub peak: u64,
    pub allocated: u64,
    pub freed: u64,
}

/// The quantities of vralloc_stats for one size class. It never changes.
#[repr(C)]
#[derive(Default)]
pub struct vralloc_class_stats {
    pub allocation: vralloc_stat,
    pub requested_bytes: vralloc_stat,
    pub allocated_bytes: vralloc_stat,
    pub reserved_bytes: vralloc_stat,
    pub active: vralloc_stat,
    pub active_bytes: vralloc_stat,
    pub segment: vralloc_stat,
    pub inactive_split: vralloc_stat,
    pub inactive_split_bytes: vralloc_stat,
}

#[repr(C)]
#[derive(Default)]
pub struct vralloc_stats {
    pub struct_size: usize,
    /// False, with all else zero, until the device is first allocated from.
    pub initialized: bool,
    /// The default strategy, pages, could not be had, and segments is used.
    pub strategy_fallback: bool,
    /// Live blocks.
    pub allocation: vralloc_stat,
    /// The bytes that they were asked with.
    pub requested_bytes: vralloc_stat,
    /// Their usable bytes.
    pub allocated_bytes: vralloc_stat,
    /// The device's memory that is held from the driver.
    pub reserved_bytes: vralloc_stat,
    /// Live blocks, and freed ones that another stream or a graph may still use.
    pub active: vralloc_stat,
    pub active_bytes: vralloc_stat,
    /// Pages and plain driver allocations.
    pub segment: vralloc_stat,
    /// Holes that share a page or segment with a block. They are measured when statistics are
    /// read, so their peaks and totals cover only those instants.
    pub inactive_split: vralloc_stat,
    pub inactive_split_bytes: vralloc_stat,
    /// Blocks of up to 1 MiB.
    pub small_pool: vralloc_class_stats,
    pub large_pool: vralloc_class_stats,
    /// Allocations that had to give back the cache and try again.
    pub num_alloc_retries: u64,
    pub num_ooms: u64,
    /// Waits for a whole context.
    pub num_sync_all_streams: u64,
    /// Pages and plain allocations taken from the driver.
    pub num_device_alloc: u64,
    pub num_device_free: u64,
    /// Mappings of new and moved pages.
    pub page_maps: u64,
    pub page_unmaps: u64,
    pub page_moves: u64,
    /// Times that a stream was made to wait, on the device, for freed memory.
    pub stream_waits: u64,
    /// Times that a calling thread waited for the device.
    pub host_waits: u64,
    /// UINT64_MAX for none.
    pub limit_bytes: u64,
    /// Host pages under blocks that did not fit on the device. They count as allocated, but not as
    /// reserved.
    pub overflow_bytes: u64,
    pub peak_overflow_bytes: u64,
    /// What sleeping pools need in order to wake. Their blocks still count as allocated.
    pub asleep_bytes: u64,
    /// All the host pages that are held for overflow and sleep, idle ones included.
    pub host_bytes: u64,
    /// The pool is asleep, or for a device its default pool.
    pub asleep: bool,
}

/// The nine quantities of either struct, each with its gauge.
macro_rules! gauges {
    ($stats:expr) => {
        [
            (Gauge::Allocation, &mut $stats.allocation),
            (Gauge::RequestedBytes, &mut $stats.requested_bytes),
            (Gauge::AllocatedBytes, &mut $stats.allocated_bytes),
            (Gauge::ReservedBytes, &mut $stats.reserved_bytes),
            (Gauge::Active, &mut $stats.active),
            (Gauge::ActiveBytes, &mut $stats.active_bytes),
            (Gauge::Segment, &mut $stats.segment),
            (Gauge::InactiveSplit, &mut $stats.inactive_split),
            (Gauge::InactiveSplitBytes, &mut $stats.inactive_split_bytes),
        ]
    };
}

impl vralloc_stats {
    /// Trades every figure with its twin in `stats`, which converts in either direction.
    fn swap(&mut self, stats: &mut Stats) {
        let shares = [
            (Share::All, gauges!(self)),
            (Share::Small, gauges!(self.small_pool)),
            (Share::Large, gauges!(self.large_pool)),
        ];
        for (share, gauges) in shares {
            for (gauge, own) in gauges {
                let vralloc_stat { current, peak, allocated, freed } = *own;
                let Stat { current, peak, allocated, freed } = std::mem::replace(
                    &mut stats[(share, gauge)],
                    Stat { current, peak, allocated, freed },
                );
                *own = vralloc_stat { current, peak, allocated, freed };
            }
        }
        let counters = [
            (Counter::AllocRetries, &mut self.num_alloc_retries),
            (Counter::Ooms, &mut self.num_ooms),
            (Counter::Drains, &mut self.num_sync_all_streams),
            (Counter::DeviceAllocs, &mut self.num_device_alloc),
            (Counter::DeviceFrees, &mut self.num_device_free),
            (Counter::PageMaps, &mut self.page_maps),
            (Counter::PageUnmaps, &mut self.page_unmaps),
            (Counter::PageMoves, &mut self.page_moves),
            (Counter::StreamWaits, &mut self.stream_waits),
            (Counter::HostWaits, &mut self.host_waits),
        ];
        for (counter, own) in counters {
            std::mem::swap(own, &mut stats[counter]);
        }
        let host_figures = [
            (HostFigure::OverflowBytes, &mut self.overflow_bytes),
            (HostFigure::PeakOverflowBytes, &mut self.peak_overflow_bytes),
            (HostFigure::AsleepBytes, &mut self.asleep_bytes),
            (HostFigure::HostBytes, &mut self.host_bytes),
        ];
        for (figure, own) in host_figures {
            std::mem::swap(own, &mut stats[figure]);
        }
        std::mem::swap(&mut self.asleep, &mut stats.is_asleep);
        std::mem::swap(&mut self.initialized, &mut stats.initialized);
        std::mem::swap(&mut self.strategy_fallback, &mut stats.strategy_fallback);
        std::mem::swap(&mut self.limit_bytes, &mut stats.limit_bytes);
    }
}

impl From<Stats> for vralloc_stats {
    fn from(mut stats: Stats) -> vralloc_stats {
        let mut converted = vralloc_stats::default();
        converted.swap(&mut stats);
        converted
    }
}

static NAMES: LazyLock<Vec<CString>> =
    LazyLock::new(|| Stats::names().flat_map(CString::new).collect());

/// A device's statistics, all pools together, at one instant. It initialises nothing, and succeeds
/// with no GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_stats_get(
    device: vralloc_device,
    out: *mut vralloc_stats,
) -> vralloc_status {
    // SAFETY: the header's contract.
    call(|allocator| unsafe { write_sized(out, || Ok(allocator.stats(device.target()?)?.into())) })
}

/// Resets the statistics of a device and of its pools. `what` is one or both VRALLOC_RESET_ flags.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_stats_reset(device: vralloc_device, what: u32) -> vralloc_status {
    call(|allocator| {
        check_flags(what, VRALLOC_RESET_PEAKS | VRALLOC_RESET_TOTALS)?;
        if let Some(device) = device.known(allocator)? {
            device.reset_stats(what & VRALLOC_RESET_PEAKS != 0, what & VRALLOC_RESET_TOTALS != 0);
        }
        Ok(())
    })
}

/// Says what another allocator of this process holds on the device now, in place of the last such
/// call. That counts in the device's statistics, peaks included, and towards its limit. Only
/// `current` is read, in `small_pool` and `large_pool`, and `inactive_split` is left out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_stats_set_foreign(
    device: vralloc_device,
    held: *const vralloc_stats,
) -> vralloc_status {
    call(|allocator| {
        let mut stats = Stats::default();
        // SAFETY: the header's contract.
        unsafe { read_sized(held, "held") }?.swap(&mut stats);
        device.find(allocator)?.set_foreign(&stats)
    })
}

/// The name of a statistic in PyTorch's spelling, such as "allocated_bytes.all.peak"; NULL past
/// the last.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_stat_name(index: usize) -> *const c_char {
    NAMES.get(index).map_or(std::ptr::null(), |name| name.as_ptr())
}

/// Reads one figure of `stats` by its name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_stat_read(
    stats: *const vralloc_stats,
    name: *const c_char,
    value: *mut u64,
) -> vralloc_status {
    guarded(|| {
        // SAFETY: the header's contract.
        let (mut given, name, value) = unsafe {
            (read_sized(stats, "stats")?, text(name, "name")?, Output::new(value, "value")?)
        };
        let mut stats = Stats::default();
        given.swap(&mut stats);
        let found =
            NAMES.iter().zip(stats.values()).find(|(known, _)| known.to_bytes() == name.as_bytes());
        let unknown = || Error::invalid_argument(format!("no statistic is called '{name:.64}'"));
        value.set(found.ok_or_else(unknown)?.1)
    })
}
