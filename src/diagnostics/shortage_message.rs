//! The words of the out-of-memory message.

use std::fmt::Write;

use super::blame::show_holder;
use super::{Cause, Shortage, TagNames};
use crate::device::Census;
use crate::driver::GpuUser;
use crate::units::{Kind, Size};

const MOST_PROCESSES_SHOWN: usize = 5;
const LEAK_OR_LESS: &str = "look for a leak if they grow from step to step, or else ask for less";

/// The cause on the first line; then the figures, the holders and a next step.
pub fn shortage_message(shortage: &Shortage, names: TagNames<'_>, users: Vec<GpuUser>) -> String {
    let Shortage { device, census, .. } = shortage;
    let (cause, step) = explanation(shortage);
    let holder = census.pool.map_or("vralloc".into(), |pool| format!("Pool {}", pool.0));
    let mut text = format!(
        "out of memory on {device}: {} asked for, but {cause}.\n{holder} holds {}: {} live",
        Size(shortage.requested),
        Size(census.reserved),
        Size(census.live),
    );
    for (_, bytes, name) in shortage.unused_shares().into_iter().filter(|share| share.1 > 0) {
        let _ = write!(text, ", {} {name}", Size(bytes));
    }
    if census.limit != u64::MAX {
        let _ = write!(text, "; its limit is {}", Size(census.limit));
    }
    let (total, free, outside) =
        (Size(shortage.total), Size(shortage.free), Size(shortage.outside));
    let _ = match device.kind {
        Kind::Cuda | Kind::Hip => {
            write!(text, ".\nThe GPU has {total}: {free} free, {outside} outside vralloc.")
        }
        Kind::Host | Kind::Pinned => write!(text, ".\nThe host has {total}."),
    };
    text += &show_users(users);
    let holders = shortage.holders.iter().filter(|holder| holder.blocks > 0);
    if holders.clone().any(|holder| names(holder.tag).is_some()) {
        let holders: Vec<String> = holders.map(|holder| show_holder(holder, names)).collect();
        let _ = write!(text, "\nLargest holders: {}.", holders.join("; "));
    } else if let Some(all) = holders.max_by_key(|holder| holder.bytes) {
        let _ = write!(
            text,
            "\nLive blocks: {}, of up to {}. To see whether they grow, record the job with the option record:FILE.",
            all.blocks,
            Size(all.largest)
        );
    }
    let _ = write!(text, "\nNext: {step}.");
    if let Some(cap) = shortage.overflow_gib {
        let _ = write!(
            text,
            " If this is a passing spike, VRALLOC_CONF=overflow:{cap}GiB lets the job go on, more slowly, in host memory."
        );
    }
    text
}

/// The cause, and a next step.
fn explanation(shortage: &Shortage) -> (String, String) {
    let census = &shortage.census;
    let (cause, step) = match shortage.cause {
        Cause::LiveBlocks if shortage.requested > shortage.total => (
            format!("{} bytes are more than the whole device", shortage.requested),
            "check how the size was worked out; it may have been negative",
        ),
        Cause::LiveBlocks if shortage.requested > census.live => (
            format!("the device has room for only {}", Size(shortage.room_if_packed())),
            "ask for less, as with a smaller batch",
        ),
        Cause::LiveBlocks => {
            let step = format!(
                "{LEAK_OR_LESS}, as with a smaller batch; the option oom_snapshot:FILE lists every block"
            );
            return (format!("live blocks take {}", Size(census.live)), step);
        }
        Cause::Limit => return explanation_of_limit(shortage),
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
            format!("other processes or libraries use {}", Size(shortage.outside)),
            "stop them, or use another GPU",
        ),
        Cause::Driver => (
            "the driver refused although memory is free".into(),
            "try again; then check the process's limits on address space, locked memory and open files (ulimit -a)",
        ),
    };
    (cause, step.into())
}

fn explanation_of_limit(shortage: &Shortage) -> (String, String) {
    let Census { pool, limit, live, reserved, .. } = shortage.census;
    let whose = if pool.is_some() { "the pool's" } else { "the" };
    let mut cause = format!("that would pass {whose} limit of {}", Size(limit));
    if live > 0 {
        let _ = write!(cause, ", of which live blocks take {}", Size(live));
    }
    // The sentence has to add up.
    if reserved.saturating_add(shortage.requested) <= limit {
        cause += ", since memory comes in whole pages";
    } else if live.saturating_add(shortage.requested) <= limit {
        let _ = write!(cause, " and {} more is held that cannot serve it", Size(reserved - live));
    }
    let step = if live >= shortage.requested { LEAK_OR_LESS } else { "ask for less" };
    match shortage.roomier_limit() {
        Some(roomier) => (cause, format!("{step}, or raise {whose} limit to {}", Size(roomier))),
        None => (cause, format!("{step}; the device has no room for a higher limit")),
    }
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
    use crate::units::GIB;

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
