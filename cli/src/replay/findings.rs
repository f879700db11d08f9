//! What replaying a file showed, as JSON and as text.

use serde_json::{Value, json};
use vralloc::stats::{Counter, HostFigure};
use vralloc::units::Size;

use super::{Outcome, Target, Trial};
use crate::diagnosis::{Failure, Growth, Trend, plural};
use crate::output::printable;

pub(super) struct Findings {
    pub file: String,
    pub target: Target,
    pub recorded_peak_held: Option<u64>,
    pub notes: Vec<String>,
    pub failures: Vec<Failure>,
    pub growth: Option<Growth>,
    /// Under the strategy that the options choose.
    pub main: Trial,
    pub others: Vec<Trial>,
}

/// Each counter's JSON key and its words.
const COUNTERS: [(Counter, &str, &str); 7] = [
    (Counter::DeviceAllocs, "driver_allocations", "allocations"),
    (Counter::DeviceFrees, "driver_frees", "frees"),
    (Counter::PageMaps, "page_maps", "maps"),
    (Counter::PageUnmaps, "page_unmaps", "unmaps"),
    (Counter::PageMoves, "page_moves", "page moves"),
    (Counter::StreamWaits, "stream_waits", "waits by streams"),
    (Counter::HostWaits, "host_waits", "waits by the host"),
];
/// The first so many of [`COUNTERS`] are calls that manage memory.
const MEMORY_CALLS: usize = 4;

const MOST_LEAKS_SHOWN: usize = 10;

const COLUMNS: [&str; 11] = [
    "Trace",
    "Strategy",
    "Peak live",
    "Peak held",
    "Peak overflow",
    "Efficiency",
    "Smallest limit",
    "Time per call",
    "Time in all",
    "Driver calls",
    "Page moves",
];

impl Findings {
    fn trials(&self) -> impl Iterator<Item = &Trial> {
        [&self.main].into_iter().chain(&self.others)
    }

    pub fn to_json(&self) -> Value {
        let mut object = self.main.to_json();
        object["file"] = json!(self.file);
        object["device"] = json!(self.target.name());
        object["recorded_peak_held_bytes"] = json!(self.recorded_peak_held);
        object["notes"] = json!(self.notes);
        if !self.others.is_empty() {
            object["strategies"] = self.trials().map(Trial::to_json).collect();
        }
        object
    }

    /// The first cells of a row for PyTorch's own allocator, if the file has its peak.
    fn recorded_cells(&self) -> Option<Vec<Option<String>>> {
        let main = &self.main.outcome;
        let held = self.recorded_peak_held.filter(|_| main.failure.is_none())?;
        let live = main.peak_live_bytes;
        let share = percent(live as f64 / held as f64);
        let [live, held] = [live, held].map(|bytes| Some(Size(bytes).to_string()));
        Some(vec![Some("(PyTorch)".into()), live, held, None, Some(share)])
    }

    /// A paragraph for each failure, and one for the leaks, each beginning with `source`.
    fn diagnosis(&self, source: &str) -> Vec<String> {
        let row = |label: &str, text: &str| format!("  {label}\t{}", printable(text));
        let mut lines = Vec::new();
        for failure in &self.failures {
            lines.extend([String::new(), format!("{source}{}", failure.headline())]);
            lines.extend(failure.facts().iter().map(|(label, text)| row(label, text)));
        }
        // Among several files, only those that leak are worth a paragraph.
        let is_worth_it = |it: &&Growth| source.is_empty() || it.trend() == Some(Trend::Leak);
        if let Some(growth) = self.growth.as_ref().filter(is_worth_it) {
            lines.extend([String::new(), format!("{source}{}", growth.verdict())]);
            let all: Vec<_> = growth.list().collect();
            let (shown, rest) = all.split_at(all.len().min(MOST_LEAKS_SHOWN));
            lines.extend(shown.iter().map(|it| row(&growth.pace(it.rate), &it.holder.to_string())));
            if !rest.is_empty() {
                let pace = growth.pace(rest.iter().map(|it| it.rate).sum());
                lines.push(row(&pace, &plural(rest.len() as u64, "more holder")));
            }
        }
        lines
    }

    fn details(&self) -> Vec<String> {
        let outcome = &self.main.outcome;
        let counts =
            COUNTERS.map(|(counter, _, words)| format!("{} {words}", outcome.count(counter)));
        let (calls, events) = counts.split_at(MEMORY_CALLS);
        let extent =
            [plural(outcome.calls, "call"), plural(outcome.streams, "stream")].join(" on ");
        let rows = [
            ("Trace", Some(self.file.clone())),
            ("Replayed", Some(extent)),
            ("Strategy", Some(outcome.strategy.to_string())),
            ("Limit", outcome.limit_bytes.map(|bytes| Size(bytes).to_string())),
            ("Peak live", Some(Size(outcome.peak_live_bytes).to_string())),
            ("Peak held", Some(Size(outcome.peak_held_bytes).to_string())),
            ("Peak overflow", peak_overflow(outcome)),
            ("PyTorch held", self.recorded_peak_held.map(|bytes| Size(bytes).to_string())),
            ("Efficiency", Some(efficiency(outcome))),
            ("Smallest limit", self.main.smallest_limit_text()),
            ("Time per call", Some(time_per_call(outcome))),
            ("Time in all", Some(time_in_all(outcome))),
            ("Driver calls", Some(calls.join(", "))),
            ("Reuse", Some(events.join(", "))),
        ];
        let rows = rows.into_iter().filter_map(|(name, value)| Some(format!("{name}\t{}", value?)));
        rows.collect()
    }
}

impl Trial {
    fn to_json(&self) -> Value {
        let outcome = &self.outcome;
        let mut object = json!({
            "strategy": outcome.strategy.to_string(),
            "completed": outcome.failure.is_none(),
            "error": outcome.failure.as_ref().map(|failure| &failure.message),
            "calls": outcome.calls,
            "streams": outcome.streams,
            "limit_bytes": outcome.limit_bytes,
            "peak_live_bytes": outcome.peak_live_bytes,
            "peak_held_bytes": outcome.peak_held_bytes,
            "peak_overflow_bytes": outcome.peak_overflow_bytes(),
            "overflow_bytes": outcome.stats[HostFigure::OverflowBytes],
            "efficiency": outcome.efficiency(),
            "smallest_limit_bytes": self.smallest_limit.map(|limit| limit.bytes),
            "smallest_limit_ratio": self.smallest_limit_ratio(),
            "smallest_limit_margin_bytes": self.smallest_limit.map(|limit| limit.margin_bytes),
            "nanoseconds_per_call": outcome.nanoseconds_per_call(),
            "seconds": outcome.elapsed.as_secs_f64(),
            "recorded_seconds": outcome.recorded_time.map(|time| time.as_secs_f64()),
        });
        for (counter, key, _) in COUNTERS {
            object[key] = outcome.count(counter).into();
        }
        object
    }

    fn smallest_limit_ratio(&self) -> Option<f64> {
        Some(self.smallest_limit?.bytes as f64 / self.outcome.peak_live_bytes.max(1) as f64)
    }

    /// The size and the multiple are in forms that can be given back as a limit.
    fn smallest_limit_text(&self) -> Option<String> {
        let (limit, ratio) = (self.smallest_limit?, self.smallest_limit_ratio()?);
        let bound = if limit.is_exact() { "" } else { "at most " };
        Some(format!("{bound}{}MiB ({ratio:.4}x)", limit.bytes >> 20))
    }

    /// The cells under [`COLUMNS`], but for the first.
    fn cells(&self) -> Vec<Option<String>> {
        let outcome = &self.outcome;
        vec![
            Some(outcome.strategy.to_string()),
            Some(Size(outcome.peak_live_bytes).to_string()),
            Some(Size(outcome.peak_held_bytes).to_string()),
            peak_overflow(outcome),
            Some(efficiency(outcome)),
            self.smallest_limit_text(),
            Some(time_per_call(outcome)),
            outcome.recorded_time.map(|_| time_in_all(outcome)),
            Some(outcome.driver_calls().to_string()),
            Some(outcome.count(Counter::PageMoves).to_string()),
        ]
    }
}

impl Outcome {
    /// The driver's allocations, frees, maps and unmaps.
    pub fn driver_calls(&self) -> u64 {
        COUNTERS[..MEMORY_CALLS].iter().map(|&(counter, ..)| self.count(counter)).sum()
    }
}

/// One replay in detail, or several as a table.
pub(super) fn to_text(all: &[Findings]) -> Vec<String> {
    let mut lines = vec![format!("Device\t{}", all[0].target)];
    match all {
        [only] if only.others.is_empty() => lines.extend(only.details()),
        _ => lines.extend(table(all)),
    }
    let source =
        |of: &Findings| if all.len() > 1 { format!("{}: ", of.file) } else { String::new() };
    let notes = all.iter().flat_map(|findings| {
        let source = source(findings);
        findings.notes.iter().map(move |note| format!("{source}{note}"))
    });
    let notes: Vec<_> = notes.collect();
    lines.extend((!notes.is_empty()).then(String::new));
    lines.extend(notes);
    lines.extend(all.iter().flat_map(|findings| findings.diagnosis(&source(findings))));
    lines
}

fn table(all: &[Findings]) -> Vec<String> {
    let mut rows = Vec::new();
    for findings in all {
        let name = findings.file.rsplit('/').next().map(str::to_owned);
        for cells in findings.trials().map(Trial::cells).chain(findings.recorded_cells()) {
            let mut row = [vec![name.clone()], cells].concat();
            row.resize(COLUMNS.len(), None);
            rows.push(row);
        }
    }
    // A column with nothing in it is left out.
    let shown = || (0..COLUMNS.len()).filter(|&at| rows.iter().any(|row| row[at].is_some()));
    let mut lines =
        vec![String::new(), shown().map(|at| COLUMNS[at]).collect::<Vec<_>>().join("\t")];
    for row in &rows {
        let cells: Vec<_> = shown().map(|at| row[at].as_deref().unwrap_or("-")).collect();
        lines.push(cells.join("\t"));
    }
    let shares = all.iter().map(|findings| findings.main.outcome.efficiency());
    if let Some(total) = shares.sum::<Option<f64>>().filter(|_| all.len() > 1) {
        let mean = percent(total / all.len() as f64);
        let strategy = all[0].main.outcome.strategy;
        lines.extend([String::new(), format!("Mean efficiency of {strategy}: {mean}")]);
    }
    lines
}

fn percent(share: f64) -> String {
    format!("{:.2}%", 100.0 * share)
}

fn peak_overflow(outcome: &Outcome) -> Option<String> {
    Some(outcome.peak_overflow_bytes())
        .filter(|&bytes| bytes > 0)
        .map(|bytes| Size(bytes).to_string())
}

fn efficiency(outcome: &Outcome) -> String {
    match outcome.failure {
        Some(_) => "out of memory".to_owned(),
        None => outcome.efficiency().map_or("-".to_owned(), percent),
    }
}

fn time_per_call(outcome: &Outcome) -> String {
    format!("{:.0} ns", outcome.nanoseconds_per_call())
}

fn time_in_all(outcome: &Outcome) -> String {
    let own = format!("{:.1?}", outcome.elapsed);
    match outcome.recorded_time.zip(outcome.time_share()) {
        Some((recorded, share)) => format!("{own}, {} of the job's {recorded:.1?}", percent(share)),
        None => own,
    }
}
