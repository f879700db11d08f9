//! Reads the memory events of a PyTorch profiler trace, in Chrome's JSON format.

mod events;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::BufRead;
use std::sync::Arc;

use anyhow::{Result, ensure};
use foldhash::{HashMap, HashSet};
use vralloc::units::Size;

use super::entry::{self, Allocation, Call, Entry, StreamName};
use super::trace::{Format, Survey};
use super::tracker::Gaps;
use super::{Job, Order, Request, Tag, choose_device};
use events::{Events, Kind, Memory, Span};

/// No block lies at this address.
const OLDER_BLOCKS: u64 = u64::MAX;
/// Spans nested more deeply than this do not name a block.
const MAX_DEPTH: usize = 512;

pub fn is_trace(text: &[u8]) -> bool {
    let has = |key| super::foreign::contains(text, key);
    let first_in_list = text.strip_prefix(b"[").map(<[u8]>::trim_ascii_start);
    match first_in_list {
        Some(rest) => rest.starts_with(b"{") && has("\"ph\""),
        None => text.starts_with(b"{") && (has("\"traceEvents\":") || has("\"schemaVersion\":")),
    }
}

pub fn load(contents: impl BufRead, wanted: Option<&str>) -> Result<Survey> {
    let mut events = Events::read(contents)?;
    let cut = events.is_cut_short.then_some("The file is cut short, and is read up to the cut.");
    ensure!(
        !events.memory.is_empty(),
        "this profiler trace has no GPU memory events{}; record it with \
         torch.profiler.profile(profile_memory=True), with CPU activities on",
        if cut.is_some() { " before it is cut short" } else { "" }
    );
    // Each thread's events are listed together.
    events.memory.sort_by_key(|event| event.time);
    let mut traffic = BTreeMap::<u64, u64>::new();
    for event in &events.memory {
        let bytes = traffic.entry(event.device).or_default();
        *bytes = bytes.saturating_add(event.bytes.unsigned_abs());
    }
    let failed = events.memory.iter().rfind(|event| event.address.is_none());
    let failed = failed.and_then(|event| traffic.keys().position(|&it| it == event.device));
    let named: Vec<_> =
        traffic.iter().map(|(index, &bytes)| (format!("gpu:{index}"), bytes)).collect();
    let (chosen, note) = choose_device(&named, wanted, failed)?;
    let device = traffic.into_keys().nth(chosen).unwrap_or_default();
    events.memory.retain(|event| event.device == device);

    let inherited = inherited(&events.memory);
    let missed = missed(&events.memory);
    let step_ends = step_ends(&events.spans);
    let trains = events.spans.iter().any(|span| span.kind == Kind::Backward);
    let mut step_ends = step_ends.into_iter().peekable();
    let (mut names, mut entries) = (Names::new(&events.spans), Vec::new());
    let step = || Entry { time: None, call: Call::Step };
    for event in &events.memory {
        while step_ends.next_if(|&end| end < event.time).is_some() {
            entries.push(step());
        }
        let bytes = event.bytes.unsigned_abs();
        let call = match event.address {
            Some(key) if event.bytes < 0 => Call::Free { key, order: Order::Own },
            Some(key) => Call::Allocate(block(key, bytes, names.of(event))),
            None => Call::Refused(Request {
                bytes,
                tag: names.of(event),
                held_bytes: event.total_reserved,
                device_total_bytes: events.device_totals.get(&device).copied(),
                ..Request::default()
            }),
        };
        entries.push(Entry { time: Some(event.time), call });
    }
    entries.extend(step_ends.next().map(|_| step()));
    let plain = "A profiler trace names no streams, and its sizes are those of PyTorch's blocks.";
    let remarks = cut.into_iter().chain([plain]).map(str::to_owned);
    Ok(Survey {
        inherited,
        recorded_peak_held: events.memory.iter().filter_map(|event| event.total_reserved).max(),
        device: Some(named[chosen].0.clone()),
        devices: named.into_iter().map(|(name, _)| name).collect(),
        job: if trains { Job::TrainsModel } else { Job::Unknown },
        notes: note.into_iter().chain(remarks).chain(missed).collect(),
        ..Survey::new(Format::Loaded(entries), Gaps::AllocationsAndFrees)
    })
}

fn block(key: u64, bytes: u64, tag: Tag) -> Allocation {
    Allocation { key, bytes, stream: StreamName::Handle(0), tag }
}

/// What was live before `event`.
fn live_before(event: &Memory) -> Option<i128> {
    let change = event.address.map_or(0, |_| event.bytes);
    Some(i128::from(event.total_allocated?) - i128::from(change))
}

/// The older blocks that the trace frees, and the rest of PyTorch's total as one block.
fn inherited(events: &[Memory]) -> Vec<Allocation> {
    let tag = entry::tag("older than the trace");
    let mut seen = HashSet::default();
    let first_seen = events
        .iter()
        .filter_map(|it| Some((it.address.filter(|&key| seen.insert(key))?, it.bytes)));
    let freed = first_seen.filter(|&(_, bytes)| bytes < 0);
    let mut blocks: Vec<_> =
        freed.map(|(key, bytes)| block(key, bytes.unsigned_abs(), tag.clone())).collect();
    let known: i128 = blocks.iter().map(|block| i128::from(block.bytes)).sum();
    if let Ok(rest @ 1..) = u64::try_from(events.first().and_then(live_before).unwrap_or(0) - known)
    {
        blocks.insert(0, block(OLDER_BLOCKS, rest, tag));
    }
    blocks
}

/// The profiler does not see every thread.
fn missed(events: &[Memory]) -> Option<String> {
    let (last, before) = events.split_last()?;
    let seen: i128 =
        before.iter().filter(|it| it.address.is_some()).map(|it| i128::from(it.bytes)).sum();
    let gap =
        u64::try_from((live_before(last)? - live_before(events.first()?)? - seen).abs()).ok()?;
    (gap > 0).then(|| {
        format!(
            "The profiler missed some calls, so live memory is out by {} at the end.",
            Size(gap)
        )
    })
}

/// The profiler's own steps, or else those of the first optimizer.
fn step_ends(spans: &[Span]) -> Vec<u64> {
    let of_kind = |kind| spans.iter().filter(move |span| span.kind == kind);
    let mut ends: Vec<u64> = of_kind(Kind::Step).map(|span| span.end).collect();
    if let Some(first) = of_kind(Kind::Optimizer).next().filter(|_| ends.len() < 2) {
        ends = of_kind(Kind::Optimizer)
            .filter(|span| span.name == first.name)
            .map(|span| span.end)
            .collect();
    }
    ends.sort_unstable();
    ends
}

/// Names events, in order of time, after the spans around them.
struct Names<'a> {
    /// Each thread's spans that have yet to begin, the latest first, and those that are open.
    threads: HashMap<u64, (Vec<&'a Span>, Vec<&'a Span>)>,
    tags: HashSet<Arc<str>>,
}

impl<'a> Names<'a> {
    fn new(spans: &'a [Span]) -> Self {
        let mut threads = HashMap::<u64, (Vec<&Span>, _)>::default();
        spans.iter().for_each(|span| threads.entry(span.thread).or_default().0.push(span));
        threads
            .values_mut()
            .for_each(|(spans, _)| spans.sort_by_key(|span| (Reverse(span.start), span.end)));
        Names { threads, tags: HashSet::default() }
    }

    /// The innermost label or function of the program's, and the outermost operator.
    fn of(&mut self, event: &Memory) -> Tag {
        let (coming, open) = self.threads.get_mut(&event.thread)?;
        open.retain(|span| span.end >= event.time);
        while let Some(span) = coming.pop_if(|span| span.start <= event.time) {
            open.extend((span.end >= event.time && open.len() < MAX_DEPTH).then_some(span));
        }
        let place = open.iter().rfind(|span| !matches!(span.kind, Kind::Operator | Kind::Step));
        let is_backward = place.is_some_and(|span| span.kind == Kind::Backward);
        let operator = open.iter().find(|span| span.kind == Kind::Operator && !is_backward);
        let parts: Vec<&str> = place.into_iter().chain(operator).map(|span| &*span.name).collect();
        let tag = entry::tag(&parts.join(" → "))?;
        self.tags.insert(tag.clone());
        self.tags.get(&tag).cloned()
    }
}
