//! `vralloc report`: one page that shows where the memory of a trace or a snapshot went.

mod history;
mod holders;
mod map;
mod moments;
mod outlook;
mod page;
mod tally;

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use crate::input::snapshot::Snapshot;
use anyhow::{Context, Result, ensure};
use vralloc::diagnostics::snapshot_format::State;

use crate::diagnosis::{Extent, Failure, Growth, Holder, Trend};
use crate::file::{self, Opened, Trace};
use crate::output;
use crate::replay::{Setup, SetupArgs, Target, limit};

use moments::Moment;
use page::{Report, Subject};
use tally::Histogram;

pub use holders::Holders;
pub use map::Map;

/// Each device takes a reading of its own, so only a file of up to this size gets a switch.
const MOST_BYTES_FOR_ALL_DEVICES: u64 = 64 << 20;
const MOST_DEVICES: usize = 16;

#[derive(clap::Args)]
pub struct Args {
    /// A vralloc snapshot, or any trace that `vralloc replay` reads
    file: PathBuf,

    /// The page to write
    #[arg(short, long, value_name = "PAGE", default_value = "report.html")]
    output: PathBuf,

    #[command(flatten)]
    setup: SetupArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let setup = Setup::new(Target::Sim, &args.setup)?;
    let cannot_write = || format!("cannot write {}", args.output.display());
    // Made first, so that a bad path is known before a long replay.
    let mut draft = draft_of(&args.output, &args.file).with_context(cannot_write)?;
    let report = examine(&args, &setup).with_context(|| args.file.display().to_string())?;
    draft.write_all(report.to_html()?.as_bytes()).with_context(cannot_write)?;
    draft.persist(&args.output).with_context(cannot_write)?;
    output::print(&[format!("Wrote {}", args.output.display())])?;
    Ok(ExitCode::SUCCESS)
}

/// A file beside `output` that takes its place once it is whole.
fn draft_of(output: &Path, input: &Path) -> Result<tempfile::NamedTempFile> {
    if let Ok(old) = fs::metadata(output) {
        ensure!(old.is_file(), "it is not a regular file");
        let is_input = |input: fs::Metadata| (input.dev(), input.ino()) == (old.dev(), old.ino());
        ensure!(!fs::metadata(input).is_ok_and(is_input), "it is the file being read");
    }
    let folder = output.parent().unwrap_or(output);
    Ok(tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?)
}

fn examine(args: &Args, setup: &Setup) -> Result<Report> {
    let wanted = args.setup.recorded_device.as_deref();
    let (mut report, mut devices) = of_device(args, setup, wanted)?;
    devices.retain(|device| Some(device) != report.device.as_ref());
    if wanted.is_none() && fs::metadata(&args.file)?.len() <= MOST_BYTES_FOR_ALL_DEVICES {
        // One that allocated nothing has no report.
        let setup = setup.silent_on_sim()?;
        let other = |device: &String| Some(of_device(args, &setup, Some(device)).ok()?.0);
        report.others = devices.iter().take(MOST_DEVICES).filter_map(other).collect();
    }
    let flags = args.setup.replay_flags().join(", ");
    let warning = match report.subject {
        Subject::Trace { .. } => setup.warning(),
        Subject::Snapshot { .. } => (!flags.is_empty())
            .then(|| format!("A snapshot is drawn as it is, with no replay. Ignored: {flags}.")),
    };
    report.notes.extend(warning.inspect(|text| output::warn(text)));
    Ok(report)
}

/// Also gives the names of all the file's devices.
fn of_device(args: &Args, setup: &Setup, device: Option<&str>) -> Result<(Report, Vec<String>)> {
    let file = args.file.file_name().unwrap_or_default().to_string_lossy().into_owned();
    Ok(match file::open(&args.file, device)? {
        Opened::Trace(trace) => {
            let devices = trace.source().devices().to_vec();
            (of_trace(file, trace, setup)?, devices)
        }
        Opened::Snapshot(snapshot) => {
            let devices = snapshot.devices.clone();
            (of_snapshot(file, *snapshot), devices)
        }
    })
}

fn of_snapshot(file: String, Snapshot { message, device, notes, .. }: Snapshot) -> Report {
    let (mut holders, mut sizes) = (Holders::default(), Histogram::default());
    for block in device.blocks().filter(|block| block.state == State::Live) {
        sizes.add(block.requested(), block.requested());
    }
    Report {
        file,
        notes,
        others: Vec::new(),
        moments: vec![Moment::only(Map::of_snapshot(&device, &mut holders))],
        holders: holders.into_rows(|_| Vec::new()),
        device: Some(device.device),
        subject: Subject::Snapshot { message, sizes },
    }
}

fn of_trace(file: String, mut trace: Trace, setup: &Setup) -> Result<Report> {
    let extent = Extent::of(&mut trace)?;
    let setup = setup.for_trace(&extent)?;
    let (history, outcome) = history::replay(&mut trace, &setup, &extent)?;
    let outlook = outlook::claims(&mut trace, &setup, &extent, &outcome)?;
    let growth = Growth::find(&mut trace, &extent)?;
    let enough = limit::enough(&mut trace, &setup, &outcome)?;
    let failures = Failure::all(&trace, &extent, &growth, &outcome, enough);

    let mut holders = Holders::default();
    let calls = moments::choose(
        &history,
        &extent,
        trace.source().inherited_calls(),
        failures.iter().filter_map(Failure::calls_before),
    );
    let moments = moments::map(&mut trace, &setup.silent_on_sim()?, &calls, &mut holders)?;
    let with_asker = |failure: Failure| {
        let asker = failure.asker().clone().map(|tag| holders.place(Holder::Tag(tag)));
        (failure, asker)
    };
    let subject = Subject::Trace {
        failures: failures.into_iter().map(with_asker).collect(),
        leak_verdict: growth.verdict(),
        is_leaking: growth.trend() == Some(Trend::Leak),
        leaks: growth.list().map(|it| (holders.place(it.holder.clone()), it.rate)).collect(),
        rate_unit: growth.unit(),
        held_without_history: trace.source().held_without_history(),
        outlook,
        history: Box::new(history),
    };
    let source = trace.source();
    Ok(Report {
        file,
        device: source.device().map(str::to_owned),
        notes: source.notes(),
        others: Vec::new(),
        holders: holders.into_rows(|tag| source.stacks(tag).to_vec()),
        moments,
        subject,
    })
}
