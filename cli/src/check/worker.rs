//! What a child process does when it is asked.

use std::sync::LazyLock;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::to_string;
use vralloc::allocator::Allocator;
use vralloc::options::Options;

use super::child;
use super::gpu::Gpu;
use super::outcome::Outcome;
use super::plan::{Check, Request, Subject};
use super::subjects::sharing::{self, Exporter};
use super::subjects::{graphs, moves, overflow, peers, sleep, streams};
use crate::info;

/// `VRALLOC_CONF` is left out: each check sets the options that make its subject happen.
static ALLOCATOR: LazyLock<Allocator> = LazyLock::new(|| Allocator::new(Options::default()));

#[derive(Serialize, Deserialize)]
pub struct Machine {
    gpus: u32,
    description: Vec<String>,
}

impl Machine {
    fn find() -> Result<Machine> {
        let driver = &**ALLOCATOR.gpu_driver()?;
        Ok(Machine { gpus: driver.device_count(), description: info::devices(driver)? })
    }

    pub fn gpus(&self) -> u32 {
        self.gpus
    }

    pub fn description(&self) -> &[String] {
        &self.description
    }
}

pub fn serve() -> Result<()> {
    let mut exporter = Exporter::default();
    child::serve(|request| match request {
        Request::Describe => to_string(&Machine::find().map_err(|error| format!("{error:#}"))),
        Request::Run(check) => to_string(&Outcome::of(run(check, &mut exporter))),
        Request::Import { gpu, ticket } => {
            to_string(&Outcome::of(on_gpu(gpu, |gpu| sharing::import(gpu, &ticket))))
        }
    })
}

fn run(check: Check, exporter: &mut Exporter) -> Result<String> {
    let strategy = check.strategy();
    on_gpu(check.gpu(), |gpu| match check.subject() {
        Subject::Moves => moves::check(gpu),
        Subject::Streams => streams::check(gpu, strategy),
        Subject::Graphs => graphs::check(gpu, strategy),
        Subject::Sleep => sleep::check(gpu),
        Subject::Overflow => overflow::check(gpu),
        Subject::Sharing => exporter.check(gpu, strategy),
        Subject::Peers(other) => on_gpu(other, |other| peers::check(gpu, other, strategy)),
    })
}

/// Runs `check`, and gives back what it took. After a failure that could hang, and the process is
/// replaced anyway.
fn on_gpu(index: u32, check: impl FnOnce(&Gpu) -> Result<String>) -> Result<String> {
    let gpu = Gpu::open(&ALLOCATOR, index)?;
    let outcome = Outcome::of(check(&gpu));
    if !outcome.has_failed() {
        gpu.close().context("while giving memory back")?;
    }
    match outcome {
        Outcome::Passed(seen) => Ok(seen),
        outcome => Err(outcome.into()),
    }
}
