//! Statistics as a struct and by name.

use std::ffi::{CString, c_char};
use std::sync::LazyLock;

use super::arguments::{Output, check_flags, read_sized, text, write_sized};
use super::status::{call, guarded};
use super::types::{
    VRALLOC_RESET_PEAKS, VRALLOC_RESET_TOTALS, vralloc_device, vralloc_stat, vralloc_stats,
    vralloc_status,
};
use crate::error::{Error, Result};
use crate::stats::{Counter, Gauge, HostFigure, Share, Stat, Stats};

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
            (HostFigure::ParkedBytes, &mut self.parked_bytes),
            (HostFigure::ParkedHostBytes, &mut self.parked_host_bytes),
            (HostFigure::PeakParkedHostBytes, &mut self.peak_parked_host_bytes),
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

/// Whether the peaks, and whether the totals.
pub(super) fn what_to_reset(what: u32) -> Result<(bool, bool)> {
    check_flags(what, VRALLOC_RESET_PEAKS | VRALLOC_RESET_TOTALS)?;
    Ok((what & VRALLOC_RESET_PEAKS != 0, what & VRALLOC_RESET_TOTALS != 0))
}

/// Resets the statistics of a device and of its pools. `what` is one or both VRALLOC_RESET_ flags.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_stats_reset(device: vralloc_device, what: u32) -> vralloc_status {
    call(|allocator| {
        let (peaks, sums) = what_to_reset(what)?;
        if let Some(device) = device.known(allocator)? {
            device.reset_stats(peaks, sums);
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

/// Counts host memory that the caller is about to use in place of the device's, or with a negative
/// change has given back, as overflow. Past the cap, or what the host can spare, it is refused with
/// VRALLOC_OUT_OF_MEMORY.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_overflow_count(device: vralloc_device, change: i64) -> vralloc_status {
    call(|allocator| device.find(allocator)?.count_foreign_overflow(change))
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
