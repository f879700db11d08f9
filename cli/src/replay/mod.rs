//! `vralloc replay`: runs traces through the allocator.

mod findings;
mod lag;
pub(crate) mod limit;
mod outcome;
mod player;
mod setup;
mod target;

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use vralloc::options::Strategy;

use crate::diagnosis::{Extent, Failure, Growth};
use crate::file;
use crate::output;
use findings::Findings;
use limit::SmallestLimit;
use target::DeviceChoice;

pub(crate) use outcome::Outcome;
pub(crate) use player::Player;
pub(crate) use setup::{Setup, SetupArgs};
pub(crate) use target::Target;

const OUT_OF_MEMORY: u8 = 3;
pub(crate) const STRATEGIES: [Strategy; 4] =
    [Strategy::Pages, Strategy::Segments, Strategy::Bins, Strategy::Direct];

#[derive(clap::Args)]
pub struct Args {
    /// vralloc recordings, PyTorch snapshots or profiler traces, RMM logs or `op,id,bytes` tables;
    /// each may be packed with xz or gzip
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,

    /// Where to replay: sim, gpu or gpu:N [default: gpu if there is one, else sim]
    #[arg(long)]
    device: Option<DeviceChoice>,

    #[command(flatten)]
    setup: SetupArgs,

    /// Replay N times on one allocator, and give the time and driver calls of the last pass
    #[arg(long, value_name = "N", default_value = "1")]
    passes: NonZeroU32,

    /// Also replay under every strategy
    #[arg(long)]
    compare: bool,

    /// Find the smallest limit under which the trace completes to 2 MiB, on the chosen device and
    /// however long it takes [default: a few attempts on sim]
    #[arg(long)]
    smallest_limit: bool,

    /// Do not search for the smallest limit
    #[arg(long, conflicts_with = "smallest_limit")]
    no_smallest_limit: bool,

    /// Print one line of JSON for each file
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let target = Target::choose(args.device)?;
    let setup = Setup::new(target, &args.setup)?;
    setup.warning().inspect(|text| output::warn(text));
    let mut all = Vec::new();
    for path in &args.files {
        let findings = examine(path, &setup, &args).with_context(|| path.display().to_string())?;
        if args.json {
            output::print(&[findings.to_json().to_string()])?;
        }
        if let Some(failure) = &findings.main.outcome.failure {
            eprintln!("vralloc: {}: call {}: {}", path.display(), failure.call, failure.message);
        }
        all.push(findings);
    }
    if !args.json {
        output::print(&findings::to_text(&all))?;
    }
    let completed = all.iter().all(|findings| findings.main.outcome.failure.is_none());
    Ok(if completed { ExitCode::SUCCESS } else { ExitCode::from(OUT_OF_MEMORY) })
}

/// A strategy's results on one trace.
struct Trial {
    outcome: Outcome,
    smallest_limit: Option<SmallestLimit>,
}

fn examine(path: &Path, setup: &Setup, args: &Args) -> Result<Findings> {
    let mut trace = file::open_trace(path, args.setup.recorded_device.as_deref())?;
    let extent = Extent::of(&mut trace)?;
    let setup = setup.for_trace(&extent)?;
    let mut trial = |setup: &Setup| -> Result<Trial> {
        let outcome = Player::new(setup)?.time(&mut trace, "replaying", args.passes)?;
        let smallest_limit = match (args.smallest_limit, args.no_smallest_limit) {
            (true, _) => limit::exact(&mut trace, setup)?,
            (_, true) => None,
            _ => limit::quick(&mut trace, setup, &outcome)?,
        };
        Ok(Trial { outcome, smallest_limit })
    };
    let main = trial(&setup)?;
    let mut others = Vec::new();
    for strategy in STRATEGIES {
        if args.compare && strategy != main.outcome.strategy && setup.target.supports(strategy) {
            others.push(trial(&setup.with_strategy(strategy)?)?);
        }
    }
    // JSON has no keys for these, so it is spared the pass that they take.
    let growth = (!args.json).then(|| Growth::find(&mut trace, &extent)).transpose()?;
    let mut failures = Vec::new();
    if let Some(growth) = &growth {
        let enough = limit::enough(&mut trace, &setup, &main.outcome)?;
        failures = Failure::all(&trace, &extent, growth, &main.outcome, enough);
    }
    Ok(Findings {
        failures,
        growth,
        file: path.display().to_string(),
        target: setup.target.clone(),
        recorded_peak_held: trace.source().recorded_peak_held(),
        notes: trace.source().notes(),
        main,
        others,
    })
}
