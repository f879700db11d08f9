//! Running all checks within the time allowed.
//!
//! Starting a driver takes seconds on a machine with many GPUs. So one child runs all the checks
//! of a GPU, the GPUs are checked side by side, and one more child then takes all the pairs.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::child::Child;
use super::outcome::Outcome;
use super::plan::{Check, Request};

pub struct Clock {
    started: Instant,
    allowed: Duration,
}

impl Clock {
    pub fn start(allowed: Duration) -> Clock {
        Clock { started: Instant::now(), allowed }
    }

    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    /// It covers the start of the child and its context too.
    fn limit_of_one_check(&self) -> Duration {
        self.allowed / 3
    }
}

pub fn run_all(gpus: u32, clock: &Clock) -> Vec<(Check, Outcome)> {
    let pairs = Check::of_pairs(gpus);
    // A GPU that keeps hanging must leave time for the pairs.
    let end = if pairs.is_empty() { clock.allowed } else { clock.allowed * 3 / 4 };
    let mut results: Vec<_> = thread::scope(|scope| {
        let start = |gpu| scope.spawn(move || run_in_turn(Check::of_gpu(gpu), clock, end));
        let threads: Vec<_> = (0..gpus).map(start).collect();
        threads.into_iter().flat_map(|thread| thread.join().expect("it does not panic")).collect()
    });
    results.extend(run_in_turn(pairs, clock, clock.allowed));
    results
}

/// Runs `checks` until the clock shows `end`.
fn run_in_turn(checks: Vec<Check>, clock: &Clock, end: Duration) -> Vec<(Check, Outcome)> {
    let out_of_time = || Outcome::NotRun("time ran out; allow more with --seconds".into());
    let mut child = None;
    let mut run = |check| {
        let limit = end.saturating_sub(clock.elapsed()).min(clock.limit_of_one_check());
        if limit.is_zero() {
            return out_of_time();
        }
        match ask(&mut child, check, limit) {
            Ok(outcome) => outcome,
            // It was cut short, so it is not known to hang.
            Err(_) if clock.elapsed() >= end => out_of_time(),
            Err(error) => Outcome::Failed(format!("{error:#}")),
        }
    };
    checks.into_iter().map(|check| (check, run(check))).collect()
}

/// A failure may leave a context unusable, so the next check then gets a new child.
fn ask(slot: &mut Option<Child>, check: Check, limit: Duration) -> Result<Outcome> {
    let mut child = slot.take().map_or_else(Child::start, Ok)?;
    let outcome: Outcome = child.ask(&Request::Run(check), limit)?;
    *slot = (!outcome.has_failed()).then_some(child);
    Ok(outcome)
}
