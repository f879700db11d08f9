//! Reads one device's calls from vralloc's own recordings.

use std::collections::{HashMap, HashSet};
use std::io::Read;

use anyhow::Result;
use vralloc::trace::{self, Reader};
use vralloc::units::{DeviceId, StreamHandle};

use super::entry::{Allocation, Call, Entry, StreamName};
use super::trace::{Format, Survey};
use super::tracker::{Gaps, MAX_LIVE_BLOCKS};
use super::{Order, Request, choose_device};

/// A recording is a whole number of these.
const BLOCK_BYTES: u64 = 4096;

pub fn survey(contents: impl Read, wanted: Option<&str>) -> Result<Survey> {
    let mut counted = contents.take(u64::MAX);
    let reader = Reader::new(&mut counted)?;
    let stopped_early = reader.header().stopped_early;
    let mut totals = HashMap::<DeviceId, u64>::new();
    let mut failed = None;
    for record in reader {
        match record?.call {
            trace::Call::Allocate { device, bytes, .. } => {
                let total = totals.entry(device).or_default();
                *total = total.saturating_add(bytes);
            }
            trace::Call::Refused { device, .. } => failed = Some(device),
            _ => {}
        }
    }
    let mut devices: Vec<_> = totals.keys().copied().collect();
    devices.sort_by_cached_key(DeviceId::to_string);
    let named: Vec<_> = devices.iter().map(|id| (id.to_string(), totals[id])).collect();
    let failed = devices.iter().position(|&device| Some(device) == failed);
    let (chosen, note) = choose_device(&named, wanted, failed)?;
    let early = "The recording stopped before the program did, as on a full disk.";
    let is_cut = !(u64::MAX - counted.limit()).is_multiple_of(BLOCK_BYTES);
    let cut = is_cut.then(|| "The file is cut short, and is read up to the cut.".into());
    Ok(Survey {
        device: Some(devices[chosen].to_string()),
        devices: named.into_iter().map(|(name, _)| name).collect(),
        notes: note.into_iter().chain(stopped_early.then(|| early.into())).chain(cut).collect(),
        ..Survey::new(Format::Recording(devices[chosen]), Gaps::AllocationsAndFrees)
    })
}

pub fn read(
    contents: impl Read,
    chosen: DeviceId,
    mut accept: impl FnMut(Entry) -> Result<()>,
) -> Result<()> {
    // A free names no device, so the live blocks of the others must be known.
    let mut elsewhere = HashSet::new();
    for record in Reader::new(contents)? {
        let record = record?;
        let name = |stream: StreamHandle| StreamName::new(stream.0 as u64, record.thread);
        let free = |key, order| Call::Free { key, order };
        let call = match record.call {
            trace::Call::Allocate { device, address, .. } if device != chosen => {
                elsewhere.insert(address.0);
                anyhow::ensure!(
                    elsewhere.len() <= MAX_LIVE_BLOCKS,
                    "more than {MAX_LIVE_BLOCKS} blocks are live at once"
                );
                continue;
            }
            trace::Call::Refused { device, .. } | trace::Call::Trim { device, .. }
                if device != chosen =>
            {
                continue;
            }
            trace::Call::Allocate { address, bytes, stream, .. } => Call::Allocate(Allocation {
                key: address.0,
                bytes,
                stream: name(stream),
                tag: record.tag,
            }),
            trace::Call::Refused { bytes, .. } => {
                Call::Refused(Request { bytes, tag: record.tag, ..Request::default() })
            }
            trace::Call::Trim { keep_bytes, .. } => Call::Trim { keep_bytes },
            // What came of these is in the frees and allocations.
            trace::Call::Park { .. } | trace::Call::Unpark { .. } => continue,
            trace::Call::Free { address } => free(address.0, Order::Own),
            trace::Call::FreeOn { address, stream } => free(address.0, Order::On(name(stream))),
            trace::Call::FreeIdle { address } => free(address.0, Order::Idle),
            trace::Call::Use { address, stream } => {
                Call::Use { key: address.0, stream: name(stream) }
            }
        };
        let is_elsewhere = match &call {
            Call::Free { key, .. } => elsewhere.remove(key),
            Call::Use { key, .. } => elsewhere.contains(key),
            _ => false,
        };
        if !is_elsewhere {
            let time = Some(record.time);
            accept(Entry { time, call })?;
        }
    }
    Ok(())
}
