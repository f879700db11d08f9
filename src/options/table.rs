//! Every option: its name, default, help and syntax.

use std::ffi::CStr;

use super::values::{self, Parsed};
use super::{NoStreamFence, Preference, Strategy, Values};
use crate::error::{Error, Result};

/// Where an option may be set, and until when.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// A pool's option. Set for the process, it is fixed once memory has been allocated.
    Pool,
    /// A pool's option that, set for the process, applies to every device at once.
    Live,
    /// Not for pools; it may change at any time.
    Process,
    /// Not for pools, and fixed once memory has been allocated.
    Start,
}

pub struct Row {
    pub c_name: &'static CStr,
    pub default: &'static str,
    pub scope: Scope,
    pub help: &'static CStr,
    pub(super) set: fn(&mut Values, &str) -> Parsed<()>,
    pub(super) show: fn(&Values) -> String,
}

impl Row {
    pub fn name(&self) -> &'static str {
        self.c_name.to_str().expect("option names are ASCII")
    }
}

const STRATEGIES: &[(&str, Option<Strategy>)] = &[
    ("auto", None),
    ("pages", Some(Strategy::Pages)),
    ("segments", Some(Strategy::Segments)),
    ("bins", Some(Strategy::Bins)),
    ("direct", Some(Strategy::Direct)),
    ("thc", Some(Strategy::Segments)),
    ("cub", Some(Strategy::Bins)),
    ("none", Some(Strategy::Direct)),
];

const NO_STREAM_FENCES: &[(&str, NoStreamFence)] =
    &[("drain", NoStreamFence::Drain), ("event", NoStreamFence::Event)];

const PREFERENCES: &[(&str, Preference)] = &[
    ("balance", Preference::Balance),
    ("memory", Preference::Memory),
    ("speed", Preference::Speed),
];

pub const TABLE: &[Row] = &[
    Row {
        c_name: c"strategy",
        default: "auto",
        scope: Scope::Pool,
        help: c"How memory is backed: pages, segments (thc), bins (cub), direct (none), or auto for the best that the device supports.",
        set: |o, text| values::choice(text, STRATEGIES).map(|v| o.strategy = v),
        show: |o| values::show_choice(o.strategy, STRATEGIES),
    },
    Row {
        c_name: c"limit",
        default: "none",
        scope: Scope::Live,
        help: c"The most memory to hold on each device: a size, or a share of the device such as 0.8 or 80%. Pinned memory is exempt.",
        set: |o, text| values::limit(text).map(|v| o.limit = v),
        show: |o| values::show_limit(o.limit),
    },
    Row {
        c_name: c"growth_slack",
        default: "1%",
        scope: Scope::Pool,
        help: c"How far above its peak of live bytes a pool may grow instead of moving pages.",
        set: |o, text| values::share(text).map(|v| o.growth_slack = v),
        show: |o| values::show_share(o.growth_slack),
    },
    Row {
        c_name: c"stream_waits",
        default: "true",
        scope: Scope::Pool,
        help: c"Whether a stream may be made to wait, on the device, for memory that another has freed.",
        set: |o, text| values::boolean(text).map(|v| o.stream_waits = v),
        show: |o| o.stream_waits.to_string(),
    },
    Row {
        c_name: c"wait_slack",
        default: "auto",
        scope: Scope::Pool,
        help: c"While the device has room, how much more a pool may hold before it makes one stream wait for another. With auto there is no bound, unless prefer is memory.",
        set: |o, text| values::size_or_auto(text).map(|v| o.wait_slack = v),
        show: |o| o.wait_slack.map_or("auto".into(), values::show_size),
    },
    Row {
        c_name: c"no_stream_fence",
        default: "drain",
        scope: Scope::Pool,
        help: c"How vralloc learns that a block freed with no stream is out of use. With drain, the host waits for the device, once for many frees. With event, it never waits, but the program must announce every graph capture.",
        set: |o, text| values::choice(text, NO_STREAM_FENCES).map(|v| o.no_stream_fence = v),
        show: |o| values::show_choice(o.no_stream_fence, NO_STREAM_FENCES),
    },
    Row {
        c_name: c"oom_wait_ms",
        default: "10000",
        scope: Scope::Pool,
        help: c"How long an allocation waits for pending frees before it reports out of memory; 0 never waits.",
        set: |o, text| values::milliseconds(text).map(|v| o.oom_wait_ms = v),
        show: |o| o.oom_wait_ms.to_string(),
    },
    Row {
        c_name: c"bin_growth",
        default: "1.25",
        scope: Scope::Pool,
        help: c"For bins: the ratio between one bin's size and the next, from 1.01 to 16.",
        set: |o, text| values::ratio(text).map(|v| o.bin_growth = v),
        show: |o| o.bin_growth.to_string(),
    },
    Row {
        c_name: c"bin_smallest",
        default: "512",
        scope: Scope::Pool,
        help: c"For bins: the size of the smallest bin.",
        set: |o, text| values::size(text).map(|v| o.bin_smallest = v),
        show: |o| values::show_size(o.bin_smallest),
    },
    Row {
        c_name: c"bin_largest",
        default: "none",
        scope: Scope::Pool,
        help: c"For bins: larger blocks get their exact size and are not cached.",
        set: |o, text| values::size_or_none(text).map(|v| o.bin_largest = v),
        show: |o| values::show_size(o.bin_largest),
    },
    Row {
        c_name: c"bin_cache",
        default: "none",
        scope: Scope::Pool,
        help: c"For bins: the most freed memory to keep for each stream.",
        set: |o, text| values::size_or_none(text).map(|v| o.bin_cache = v),
        show: |o| values::show_size(o.bin_cache),
    },
    Row {
        c_name: c"cache",
        default: "none",
        scope: Scope::Pool,
        help: c"The most freed memory to keep for each stream, under any strategy. Freed blocks that queued work still uses count too, so a free that exceeds it waits. Setting it slows every free.",
        set: |o, text| values::size_or_none(text).map(|v| o.cache = v),
        show: |o| values::show_size(o.cache),
    },
    Row {
        c_name: c"free_on_release",
        default: "true",
        scope: Scope::Pool,
        help: c"Whether releasing a pool gives its memory back to the driver. If false, the memory stays until a trim or a shortage. That saves a wait for the device in a pool whose strategy is not pages.",
        set: |o, text| values::boolean(text).map(|v| o.free_on_release = v),
        show: |o| o.free_on_release.to_string(),
    },
    Row {
        c_name: c"tracking",
        default: "false",
        scope: Scope::Process,
        help: c"Log each GPU's usage to standard error whenever it has changed by tracking_step.",
        set: |o, text| values::boolean(text).map(|v| o.tracking = v),
        show: |o| o.tracking.to_string(),
    },
    Row {
        c_name: c"tracking_step",
        default: "128MiB",
        scope: Scope::Process,
        help: c"The change in usage that tracking logs.",
        set: |o, text| values::size(text).map(|v| o.tracking_step = v),
        show: |o| values::show_size(o.tracking_step),
    },
    Row {
        c_name: c"record",
        default: "none",
        scope: Scope::Process,
        help: c"Record every call to this file, for vralloc replay and vralloc report. In the path, %h is the host, %p the process and %r its rank.",
        set: |o, text| values::path(text).map(|v| o.record = v),
        show: |o| values::show_path(o.record.as_ref()),
    },
    Row {
        c_name: c"oom_snapshot",
        default: "none",
        scope: Scope::Process,
        help: c"Write a snapshot to this file whenever an allocation runs out of memory. The path is as for record.",
        set: |o, text| values::path(text).map(|v| o.oom_snapshot = v),
        show: |o| values::show_path(o.oom_snapshot.as_ref()),
    },
    Row {
        c_name: c"leaks",
        default: "false",
        scope: Scope::Process,
        help: c"At exit, list the blocks that were never freed on standard error, by tag.",
        set: |o, text| values::boolean(text).map(|v| o.leaks = v),
        show: |o| o.leaks.to_string(),
    },
    Row {
        c_name: c"guards",
        default: "false",
        scope: Scope::Start,
        help: c"Put a guard zone after each block, and report any write to it on standard error. Every free then waits for the device.",
        set: |o, text| values::boolean(text).map(|v| o.guards = v),
        show: |o| o.guards.to_string(),
    },
    Row {
        c_name: c"poison",
        default: "false",
        scope: Scope::Start,
        help: c"Fill new blocks with the byte 0xff, and freed ones with 0xfe.",
        set: |o, text| values::boolean(text).map(|v| o.poison = v),
        show: |o| o.poison.to_string(),
    },
    Row {
        c_name: c"sanitizer",
        default: "false",
        scope: Scope::Start,
        help: c"Tell compute-sanitizer where each block begins and ends. The default strategy is then segments, and every free waits for the device.",
        set: |o, text| values::boolean(text).map(|v| o.sanitizer = v),
        show: |o| o.sanitizer.to_string(),
    },
    Row {
        c_name: c"prefer",
        default: "balance",
        scope: Scope::Pool,
        help: c"How to trade memory for time while the device has room. With balance, a pool grows only where that saves real time. With memory, it holds the least, and makes streams wait for each other to that end. With speed, it holds up to twice its peak to avoid page moves.",
        set: |o, text| values::choice(text, PREFERENCES).map(|v| o.prefer = v),
        show: |o| values::show_choice(o.prefer, PREFERENCES),
    },
    Row {
        c_name: c"overflow",
        default: "none",
        scope: Scope::Live,
        help: c"The most host memory that each GPU may use for blocks that would otherwise fail: a size, or a share of the host's memory such as 25%.",
        set: |o, text| values::cap_or_off(text).map(|v| o.overflow = v),
        show: |o| values::show_limit(o.overflow),
    },
    Row {
        c_name: c"idle_release_ms",
        default: "0",
        scope: Scope::Process,
        help: c"Give a GPU's cache back once nothing has been allocated or freed there for this long; 0 never does.",
        set: |o, text| values::milliseconds(text).map(|v| o.idle_release_ms = v),
        show: |o| o.idle_release_ms.to_string(),
    },
    Row {
        c_name: c"neighbours",
        default: "false",
        scope: Scope::Process,
        help: c"Before failing or overflowing, ask this user's other processes on the GPU for their idle memory, and give it when they ask. They must set it too.",
        set: |o, text| values::boolean(text).map(|v| o.neighbours = v),
        show: |o| o.neighbours.to_string(),
    },
];

/// The index of the option called `name`, in any letter case, with `-` or spaces for `_`, and in
/// American spelling too.
pub(super) fn find(name: &str) -> Result<usize> {
    let name = name.trim();
    let wanted = name.to_ascii_lowercase().replace(['-', ' '], "_").replace("bors", "bours");
    TABLE.iter().position(|row| row.name() == wanted).ok_or_else(|| {
        let known: Vec<&str> = TABLE.iter().map(Row::name).collect();
        Error::invalid_argument(format!(
            "unknown option '{name}'; write name:value pairs with these names: {}",
            known.join(", ")
        ))
    })
}
