//! Why an allocation ran out of memory, and what to do about it.

use std::fmt::Write;

use super::TagNames;
use super::blame::show_holder;
use crate::device::{Census, Device, Holder, Request};
use crate::driver::MemoryInfo;
use crate::policy::tuning::UNUSABLE_TAIL;
use crate::units::{DeviceId, GIB, GRANULE, Kind, Size};

/// Up to this much outside vralloc is taken to be the process's own context and kernels.
const CONTEXT_BYTES: u64 = GIB;

/// The one thing without which the request would have been served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    LiveBlocks,
    Limit,
    Fragmentation,
    PendingFrees,
    Pools,
    Graphs,
    OtherUsers,
    /// It refused although it reports enough free memory.
    Driver,
}

#[derive(Clone, Copy, Debug)]
pub struct Shortage {
    pub cause: Cause,
    pub device: DeviceId,
    pub requested: u64,
    pub census: Census,
    pub total: u64,
    pub free: u64,
    /// Held by other processes, or by this one outside vralloc.
    pub outside: u64,
    /// The largest. Those with no blocks are unused.
    pub holders: [Holder; 3],
}

impl Shortage {
    /// Its one driver call, for the free memory, leaves captures intact.
    pub fn of(device: &Device, request: &Request) -> Shortage {
        let (census, holders) = device.census(request);
        let (total, reserved) = (device.properties.total_bytes, device.reserved_bytes());
        // Asking would create a context on a device that has none.
        let reported = device.is_initialized().then(|| device.memory_info().ok()).flatten();
        let MemoryInfo { free, total } =
            reported.unwrap_or(MemoryInfo { free: total.saturating_sub(reserved), total });
        let mut shortage = Shortage {
            cause: Cause::LiveBlocks,
            device: device.id,
            requested: request.block.bytes,
            census,
            total,
            free,
            outside: total.saturating_sub(free + reserved),
            holders: std::array::from_fn(|rank| holders.get(rank).copied().unwrap_or_default()),
        };
        shortage.cause = shortage.find_cause();
        shortage
    }

    fn find_cause(&self) -> Cause {
        let Census { limit, reserved, live, .. } = self.census;
        let in_pages = |bytes: u64| bytes.checked_next_multiple_of(GRANULE).unwrap_or(u64::MAX);
        let (allowed, usable) =
            (limit.saturating_sub(reserved), self.free.saturating_sub(UNUSABLE_TAIL));
        let room = allowed.min(usable);
        let packed = in_pages(live.saturating_add(self.requested));
        let whole_device = self.total - CONTEXT_BYTES.min(self.total / 8);
        if in_pages(self.requested) <= room {
            Cause::Driver
        } else if packed <= reserved + room {
            self.largest_unused_share()
        } else if packed > limit && packed <= self.total {
            Cause::Limit
        } else if packed <= whole_device {
            Cause::OtherUsers
        } else {
            Cause::LiveBlocks
        }
    }

    fn largest_unused_share(&self) -> Cause {
        let shares = self.unused_shares();
        shares.into_iter().max_by_key(|&(_, bytes, _)| bytes).map_or(Cause::Driver, |share| share.0)
    }

    fn unused_shares(&self) -> [(Cause, u64, &'static str); 4] {
        let census = &self.census;
        [
            (Cause::Fragmentation, census.fragmented, "free in partly used pages"),
            (Cause::PendingFrees, census.pending, "in pending frees"),
            (Cause::Pools, census.in_pools, "unused in other pools"),
            (Cause::Graphs, census.in_graphs, "kept for graphs"),
        ]
    }

    /// The cause on the first line; then the figures, the holders and a next step.
    pub fn message(&self, names: TagNames<'_>) -> String {
        let Shortage { device, census, .. } = self;
        let (cause, step) = self.explanation();
        let holder = census.pool.map_or("vralloc".into(), |pool| format!("Pool {}", pool.0));
        let mut text = format!(
            "out of memory on {device}: {} asked for, but {cause}.\n{holder} holds {}: {} live",
            Size(self.requested),
            Size(census.reserved),
            Size(census.live),
        );
        for (_, bytes, name) in self.unused_shares().into_iter().filter(|share| share.1 > 0) {
            let _ = write!(text, ", {} {name}", Size(bytes));
        }
        if census.limit != u64::MAX {
            let _ = write!(text, "; its limit is {}", Size(census.limit));
        }
        let (total, free, outside) = (Size(self.total), Size(self.free), Size(self.outside));
        let _ = match device.kind {
            Kind::Cuda | Kind::Hip => {
                write!(text, ".\nThe GPU has {total}: {free} free, {outside} outside vralloc.")
            }
            Kind::Host | Kind::Pinned => write!(text, ".\nThe host has {total}."),
        };
        let holders = self.holders.iter().filter(|holder| holder.blocks > 0);
        let holders: Vec<String> = holders.map(|holder| show_holder(holder, names)).collect();
        if !holders.is_empty() {
            let _ = write!(text, "\nLargest holders: {}.", holders.join("; "));
        }
        format!("{text}\nNext: {step}.")
    }

    fn explanation(&self) -> (String, String) {
        let census = &self.census;
        let needed = Size(census.live.saturating_add(self.requested));
        let (cause, step) = match self.cause {
            Cause::LiveBlocks if self.requested > self.total => (
                format!("{} bytes are more than the whole device", self.requested),
                "check how the size was worked out; it may have been negative",
            ),
            Cause::LiveBlocks => (
                format!("live blocks take {}", Size(census.live)),
                "free blocks or ask for less, as with a smaller batch; the option oom_snapshot:FILE lists every block",
            ),
            Cause::Limit => {
                let whose = if census.pool.is_some() { "the pool's" } else { "the" };
                return (
                    format!("that would pass {whose} limit of {}", Size(census.limit)),
                    format!("raise {whose} limit above {needed}, or free blocks"),
                );
            }
            Cause::Fragmentation => (
                format!(
                    "fragmentation leaves {} in holes that cannot serve it",
                    Size(census.fragmented)
                ),
                "give long-lived blocks a pool of their own, or allocate them first; if the strategy is not pages, try that",
            ),
            Cause::PendingFrees => (
                format!("{} of frees are pending behind unfinished work", Size(census.pending)),
                "wait for the streams that used those blocks and try again, or raise the option oom_wait_ms",
            ),
            Cause::Pools => (
                format!("other pools keep {} unused", Size(census.in_pools)),
                "free those pools' last blocks, or allocate from them",
            ),
            Cause::Graphs => (
                format!("graphs keep {} that no live block uses", Size(census.in_graphs)),
                "destroy the graphs and release the graph pools that are no longer needed, or let graphs share one pool",
            ),
            Cause::OtherUsers => (
                format!("other processes or libraries use {}", Size(self.outside)),
                "find them with nvidia-smi or amd-smi and stop them, or use another GPU",
            ),
            Cause::Driver => (
                "the driver refused although memory is free".into(),
                "try again; then check the process's limits on address space, locked memory and open files (ulimit -a)",
            ),
        };
        (cause, step.into())
    }
}
