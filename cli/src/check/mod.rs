//! `vralloc check`: tests the allocator on the GPUs of this machine.
//!
//! This process never loads a driver. It sends each check to a [`child`] process, so that a
//! driver that crashes or hangs costs one line of the report.

mod child;
mod gpu;
mod outcome;
mod pattern;
mod plan;
mod report;
mod schedule;
mod subjects;
mod worker;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use self::child::Child;
use self::plan::Request;
use self::schedule::Clock;
use self::worker::Machine;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Stop after this long. One check may take a third of it
    #[arg(long, value_name = "N", default_value_t = 55)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    seconds: u16,

    /// Answer the requests of another `vralloc check`
    #[arg(long, hide = true)]
    as_child: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    if args.as_child {
        return worker::serve().map(|()| ExitCode::SUCCESS);
    }
    let allowed = Duration::from_secs(args.seconds.into());
    let clock = Clock::start(allowed);
    output::print(&report::versions())?;

    // It stays until the end. A driver that no process has open takes seconds to start again.
    let mut describer = Child::start()?;
    let machine = describer
        .ask::<Result<Machine, String>>(&Request::Describe, allowed)
        .context("the driver did not start")
        .and_then(|answer| answer.map_err(|reason| anyhow!(reason)))
        .context("nothing was checked")?;
    output::print(machine.description())?;

    let results = schedule::run_all(machine.gpus(), &clock);
    let (lines, has_passed) = report::results(&results, clock.elapsed());
    output::print(&lines)?;
    Ok(if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
