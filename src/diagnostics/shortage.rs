//! Why an allocation ran out of memory, and what to do about it.

use std::fmt::Write;

use super::TagNames;
use super::blame::show_holder;
use crate::device::{Census, Device, Holder, Request};
use crate::driver::{GpuUser, MemoryInfo};
use crate::policy::tuning::UNUSABLE_TAIL;
use crate::units::{DeviceId, GIB, GRANULE, Kind, Size};

/// Up to this much outside vralloc is taken to be the process's own context and kernels.
const CONTEXT_BYTES: u64 = GIB;

/// Memory that could have served the request is blamed only if it is one part in this many of all
/// that there is. With less, the job is full, and having it back would only put the failure off.
const LEAST_BLAMED_SHARE: u64 = 32;
const MOST_PROCESSES_SHOWN: usize = 5;

/// What explains most of the shortfall.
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
    /// A cap for overflow that would have served the request, if the option could.
    overflow_gib: Option<u64>,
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
            overflow_gib: None,
        };
        shortage.cause = shortage.find_cause();
        if census.could_overflow {
            shortage.overflow_gib = shortage.overflow_gib_within(device.host_room());
        }
        shortage
    }

    fn own_context(&self) -> u64 {
        CONTEXT_BYTES.min(self.total / 8)
    }

    fn room_under_limit(&self) -> u64 {
        self.census.limit.saturating_sub(self.census.reserved)
    }

    fn room_on_device(&self) -> u64 {
        self.free.saturating_sub(UNUSABLE_TAIL)
    }

    /// All that vralloc could hold as things stand.
    fn capacity(&self) -> u64 {
        self.census.reserved + self.room_under_limit().min(self.room_on_device())
    }

    fn room_if_packed(&self) -> u64 {
        self.capacity().saturating_sub(self.census.live)
    }

    /// The live blocks and the request, with nothing between them.
    fn packed(&self) -> u64 {
        in_pages(self.census.live.saturating_add(self.requested))
    }

    fn find_cause(&self) -> Cause {
        let Census { reserved, live, .. } = self.census;
        let (capacity, packed) = (self.capacity(), self.packed());
        let is_much = |bytes: u64| bytes >= capacity / LEAST_BLAMED_SHARE;
        let others = self.outside.saturating_sub(self.own_context());
        if in_pages(self.requested) <= capacity - reserved {
            Cause::Driver
        } else if packed <= capacity && is_much(reserved.saturating_sub(live)) {
            self.largest_unused_share()
        } else if packed <= self.total && self.room_under_limit() <= self.room_on_device() {
            Cause::Limit
        } else if packed <= self.total - self.own_context() && others > 0 && is_much(others) {
            Cause::OtherUsers
        } else {
            Cause::LiveBlocks
        }
    }

    /// A spike seldom ends with its first failed request, so the cap leaves room for more.
    fn overflow_gib_within(&self, host_room: u64) -> Option<u64> {
        let least = self.requested.div_ceil(GIB);
        let cap = least.max((self.capacity() / 8).div_ceil(GIB)).min(host_room / GIB);
        (self.cause != Cause::Driver && self.requested <= self.total && cap >= least).then_some(cap)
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

    /// Whether more than this process's own context is outside vralloc.
    pub fn may_have_neighbours(&self) -> bool {
        self.outside > self.own_context()
    }

    /// The cause on the first line; then the figures, the holders and a next step.
    pub fn message(&self, names: TagNames<'_>, users: Vec<GpuUser>) -> String {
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
        text += &show_users(users);
        let holders = self.holders.iter().filter(|holder| holder.blocks > 0);
        let holders: Vec<String> = holders.map(|holder| show_holder(holder, names)).collect();
        if !holders.is_empty() {
            let _ = write!(text, "\nLargest holders: {}.", holders.join("; "));
        }
        let _ = write!(text, "\nNext: {step}.");
        if let Some(cap) = self.overflow_gib {
            let _ = write!(
                text,
                " If this is a passing spike, VRALLOC_CONF=overflow:{cap}GiB lets the job go on, more slowly, in host memory."
            );
        }
        text
    }

    fn explanation(&self) -> (String, String) {
        let census = &self.census;
        let (cause, step) = match self.cause {
            Cause::LiveBlocks if self.requested > self.total => (
                format!("{} bytes are more than the whole device", self.requested),
                "check how the size was worked out; it may have been negative",
            ),
            Cause::LiveBlocks if self.requested > census.live => (
                format!("the device has room for only {}", Size(self.room_if_packed())),
                "ask for less, as with a smaller batch",
            ),
            Cause::LiveBlocks => (
                format!("live blocks take {}", Size(census.live)),
                "look for a leak if they grow from step to step, or else ask for less, as with a smaller batch; the option oom_snapshot:FILE lists every block",
            ),
            Cause::Limit => return self.explanation_of_limit(),
            Cause::Fragmentation => (
                format!(
                    "fragmentation leaves {} in holes that cannot serve it",
                    Size(census.fragmented)
                ),
                if census.has_pages {
                    "give long-lived blocks a pool of their own, or allocate them first"
                } else {
                    "use the strategy pages, or allocate long-lived blocks first"
                },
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
                "stop them, or use another GPU",
            ),
            Cause::Driver => (
                "the driver refused although memory is free".into(),
                "try again; then check the process's limits on address space, locked memory and open files (ulimit -a)",
            ),
        };
        (cause, step.into())
    }

    fn explanation_of_limit(&self) -> (String, String) {
        let Census { pool, limit, reserved, live, .. } = self.census;
        let whose = if pool.is_some() { "the pool's" } else { "the" };
        let mut cause = format!("that would pass {whose} limit of {}", Size(limit));
        let mut step = "ask for less";
        if live >= self.requested {
            let _ = write!(cause, ", of which live blocks take {}", Size(live));
            step = "look for a leak if they grow from step to step, or else ask for less";
        }
        if self.packed() > reserved + self.room_on_device() {
            return (cause, format!("{step}; the device has no room for a higher limit"));
        }
        let enough = Size(reserved.saturating_add(in_pages(self.requested)));
        (cause, format!("{step}, or raise {whose} limit to {enough} or more"))
    }
}

fn in_pages(bytes: u64) -> u64 {
    bytes.checked_next_multiple_of(GRANULE).unwrap_or(u64::MAX)
}

/// A line of its own, or nothing if no other process is known.
fn show_users(mut users: Vec<GpuUser>) -> String {
    if users.len() < 2 {
        return String::new();
    }
    users.sort_by_key(|user| std::cmp::Reverse(user.bytes));
    let show = |user: &GpuUser| {
        let own = if user.process_id == std::process::id() { " (this one)" } else { "" };
        format!("{}{own} has {}", user.process_id, Size(user.bytes))
    };
    let mut shown: Vec<String> = users.iter().take(MOST_PROCESSES_SHOWN).map(show).collect();
    if users.len() > shown.len() {
        shown.push(format!("{} more", users.len() - shown.len()));
    }
    format!("\nProcesses on it: {}.", shown.join("; "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processes_are_listed_largest_first_unless_there_is_only_one() {
        let user = |process_id, gib: u64| GpuUser { process_id, bytes: gib * GIB };
        let own = std::process::id();
        assert_eq!(show_users(vec![user(own, 3)]), "");
        assert_eq!(
            show_users(vec![user(own, 3), user(own + 1, 9)]),
            format!("\nProcesses on it: {} has 9.00 GiB; {own} (this one) has 3.00 GiB.", own + 1)
        );
        assert!(show_users(vec![user(0, 1); 8]).ends_with("1.00 GiB; 3 more."));
    }
}
