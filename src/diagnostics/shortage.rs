//! Why an allocation ran out of memory: the figures, and the cause that they point to.

use crate::device::{Census, Device, Holder, Request};
use crate::driver::MemoryInfo;
use crate::policy::tuning::UNUSABLE_TAIL;
use crate::units::{DeviceId, GIB, GRANULE};

/// Up to this much outside vralloc is taken to be the process's own context and kernels.
const CONTEXT_BYTES: u64 = GIB;

/// Memory that could have served the request is blamed only if it is one part in this many of all
/// that there is. With less, the job is full, and having it back would only put the failure off.
const LEAST_BLAMED_SHARE: u64 = 32;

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
    pub overflow_gib: Option<u64>,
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

    pub(super) fn room_if_packed(&self) -> u64 {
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

    pub(super) fn unused_shares(&self) -> [(Cause, u64, &'static str); 4] {
        let census = &self.census;
        [
            (Cause::Fragmentation, census.fragmented, "free in partly used pages"),
            (Cause::PendingFrees, census.pending, "in pending frees"),
            (Cause::Pools, census.in_pools, "unused in other pools"),
            (Cause::Graphs, census.in_graphs, "kept for graphs"),
        ]
    }

    /// A limit that would have served the request, if the device has room for it. A job seldom stops
    /// growing at its first failed request, so it leaves room for more.
    pub(super) fn roomier_limit(&self) -> Option<u64> {
        let Census { reserved, limit, .. } = self.census;
        let most = reserved + self.room_on_device();
        let enough = reserved.saturating_add(in_pages(self.requested));
        (self.packed() <= most).then(|| enough.max(limit.saturating_add(limit / 4).min(most)))
    }

    /// Whether more than this process's own context is outside vralloc.
    pub fn may_have_neighbours(&self) -> bool {
        self.outside > self.own_context()
    }
}

fn in_pages(bytes: u64) -> u64 {
    bytes.checked_next_multiple_of(GRANULE).unwrap_or(u64::MAX)
}
