//! Naming blocks by their tags: holders, leaks and overruns, in words.

use std::fmt::Write;

use super::TagNames;
use crate::device::{Device, Holder, Overrun};
use crate::units::Size;

const LONGEST_TAG_SHOWN: usize = 80;
const MOST_LEAKS_SHOWN: usize = 20;

/// Quoted and escaped, so that no tag can pass for the words around it or drive a terminal.
fn show_tag(name: Option<&str>) -> String {
    match name {
        None => "untagged".into(),
        Some(name) if name.len() <= LONGEST_TAG_SHOWN => format!("{name:?}"),
        Some(name) => format!("{:?}...", &name[..name.floor_char_boundary(LONGEST_TAG_SHOWN)]),
    }
}

fn show_amount(bytes: u64, blocks: u64) -> String {
    format!("{} in {blocks} block{}", Size(bytes), if blocks == 1 { "" } else { "s" })
}

pub(super) fn show_holder(holder: &Holder, names: TagNames<'_>) -> String {
    let (tag, amount) = (show_tag(names(holder.tag)), show_amount(holder.bytes, holder.blocks));
    match holder.blocks {
        1 => format!("{tag} {amount}"),
        _ => format!("{tag} {amount} of up to {}", Size(holder.largest)),
    }
}

pub fn show_overrun(Overrun { block, damage }: &Overrun, names: TagNames<'_>) -> String {
    let (first, last) = (damage.start - block.span.start, damage.end() - block.span.start - 1);
    let offsets = match damage.len {
        1 => format!("offset {first}"),
        _ => format!("offsets {first} to {last}"),
    };
    let (start, tag) = (block.span.start, show_tag(names(block.tag)));
    format!(
        "overrun on {}: the block of {} bytes at {start} ({tag}) was written at {offsets}",
        block.device, block.requested
    )
}

/// The blocks that are still live, by device and tag.
pub fn leak_list<'a>(devices: impl Iterator<Item = &'a Device>, names: TagNames<'_>) -> String {
    let total = |holders: &[Holder]| {
        let sum = |field: fn(&Holder) -> u64| holders.iter().map(field).sum();
        show_amount(sum(|holder| holder.bytes), sum(|holder| holder.blocks))
    };
    let mut list = String::new();
    for device in devices {
        let holders = device.holders();
        if holders.is_empty() {
            continue;
        }
        let _ = write!(list, "\n  {}: {}", device.id, total(&holders));
        let (shown, rest) = holders.split_at(holders.len().min(MOST_LEAKS_SHOWN));
        for holder in shown {
            let _ = write!(list, "\n    {}", show_holder(holder, names));
        }
        if !rest.is_empty() {
            let _ = write!(list, "\n    {} under {} more tags", total(rest), rest.len());
        }
    }
    let process = std::process::id();
    match list.is_empty() {
        true => format!("process {process} freed every block"),
        false => format!("process {process} never freed:{list}"),
    }
}
