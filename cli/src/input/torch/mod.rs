//! Reads the file that `torch.cuda.memory._dump_snapshot` writes: the segments as they were at
//! the end, and the latest part of each device's history.

mod history;
mod object;
mod origins;
mod pickle;
mod steps;

use std::collections::BTreeMap;
use std::io::{BufRead, Read};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::trace::{Format, Survey};
use super::tracker::Gaps;
use super::{MAX_LOADED_BYTES, TOO_LARGE, choose_device, foreign};
use history::{History, Kinds};
use object::Object;
use origins::Origins;
use pickle::Pickle;

pub use pickle::MAGIC as PICKLE_MAGIC;

#[derive(Default)]
struct Device<'a> {
    segments: Vec<Object<'a>>,
    entries: Vec<Object<'a>>,
}

/// Whether it is the page of `torch.cuda._memory_viz`, which has its snapshot inside.
pub fn is_viewer_page(text: &[u8]) -> bool {
    text.starts_with(b"<") && foreign::contains(text, "\"base64\":")
}

pub fn pickle_in_page(page: impl BufRead) -> Result<Vec<u8>> {
    let mut page = Read::take(page, MAX_LOADED_BYTES);
    let is_before = |part: &std::io::Result<Vec<u8>>| part.as_ref().is_ok_and(|it| it != b"base64");
    // The key is followed by a colon, and then by the text.
    let text = page.by_ref().split(b'"').skip_while(is_before).nth(2);
    ensure!(page.limit() > 0, TOO_LARGE);
    let damaged = "the snapshot in this page of PyTorch's viewer is damaged or cut short";
    BASE64_STANDARD.decode(text.context(damaged)??).context(damaged)
}

pub fn load(contents: impl BufRead, wanted: Option<&str>) -> Result<Survey> {
    let (pickle, value) = Pickle::read(contents)?;
    let devices = devices(Object { pickle: &pickle, value })?;
    let named = devices.iter().map(|(index, device)| (format!("gpu:{index}"), device.traffic()));
    let failures = devices
        .iter()
        .enumerate()
        .filter_map(|(at, (_, device))| Some((device.failure_time()?, at)));
    let failed = failures.max().map(|(_, at)| at);
    let (chosen, note) = choose_device(&named.collect::<Vec<_>>(), wanted, failed)?;
    let (number, device) = &devices[chosen];

    let mut origins = Origins::new(&pickle);
    let mut history = History::new(Kinds::of(&device.entries));
    for (index, &entry) in device.entries.iter().enumerate() {
        let next = device.entries.get(index + 1).copied();
        let added = history.add(entry, next, &mut origins);
        added.with_context(|| format!("entry {} of the history", index + 1))?;
    }
    for (index, &segment) in device.segments.iter().enumerate() {
        history
            .add_final(segment, &mut origins)
            .with_context(|| format!("segment {}", index + 1))?;
    }
    let job = history.finish();
    let omission = history.omission();
    let held = history.peak_held();
    let (held_without_history, recorded_peak_held) = match device.entries.is_empty() {
        true => (Some(held.unwrap_or(0)), None),
        false => (None, held),
    };
    let no_history = "The snapshot has no history, so only its live blocks are replayed.";
    let no_history = held_without_history.map(|_| no_history.into());
    let older_cache = "What PyTorch held may include memory that it cached before the history.";
    let older_cache =
        recorded_peak_held.filter(|_| !history.inherited.is_empty()).map(|_| older_cache.into());
    Ok(Survey {
        recorded_peak_held,
        device: Some(format!("gpu:{number}")),
        devices: devices.iter().map(|(index, _)| format!("gpu:{index}")).collect(),
        job,
        held_without_history,
        stacks: origins.into_stacks(),
        format: Format::Loaded(history.entries),
        gaps: Gaps::AllocationsAndFrees,
        inherited: history.inherited.into_values().collect(),
        notes: note.into_iter().chain(no_history).chain(omission).chain(older_cache).collect(),
    })
}

/// The devices that have segments or history, by index.
fn devices(top: Object<'_>) -> Result<Vec<(u64, Device<'_>)>> {
    // `torch.cuda.memory_snapshot()` gives just the list of segments.
    let is_bare = top.items().next().is_some_and(|first| first.get("total_size").is_some());
    let segments = if is_bare { Some(top) } else { top.get("segments") };
    ensure!(
        segments.or(top.get("device_traces")).is_some(),
        "the pickle is no PyTorch memory snapshot: it has neither `segments` nor `device_traces`"
    );
    // Each entry, segment and block is a dictionary of its own, unless the pickle repeats lists.
    let mut unvisited = top.pickle.container_count();
    let mut visit = |count: usize| {
        let left = unvisited.checked_sub(count);
        left.map(|left| unvisited = left).context("the snapshot lists the same objects repeatedly")
    };
    let mut devices = BTreeMap::<u64, Device>::new();
    for segment in segments.into_iter().flat_map(Object::items) {
        visit(1 + segment.list("blocks").count())?;
        let index = segment.number("device").unwrap_or(0);
        devices.entry(index).or_default().segments.push(segment);
    }
    for (index, history) in (0..).zip(top.list("device_traces")) {
        for entry in history.items() {
            visit(1)?;
            devices.entry(index).or_default().entries.push(entry);
        }
    }
    Ok(devices.into_iter().collect())
}

impl Device<'_> {
    /// When it last ran out of memory, if it did; 0 in a history without times.
    fn failure_time(&self) -> Option<u64> {
        let last = self.entries.iter().rfind(|entry| entry.text("action") == Some("oom"))?;
        Some(last.number("time_us").unwrap_or(0))
    }

    fn traffic(&self) -> u64 {
        let moved = self.entries.iter().filter_map(|entry| entry.number("size"));
        let held = self.segments.iter().filter_map(|segment| segment.number("total_size"));
        moved.chain(held).fold(0, u64::saturating_add)
    }
}
