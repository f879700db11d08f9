//! A trace's course over time, reduced to a size that does not depend on its length.

use crate::input::{Action, Event};
use anyhow::{Result, ensure};
use serde::Serialize;
use vralloc::options::Strategy;
use vralloc::units::KIB;

use super::tally::{Histogram, Tally};
use crate::diagnosis::Extent;
use crate::file::Trace;
use crate::replay::{Outcome, Player, STRATEGIES, Setup};

/// A longer trace has several calls to a point, which keeps their highest and lowest values.
const MAX_POINTS: u64 = 1 << 14;
/// `direct` takes longer to simulate than all the others together, and just holds what is live.
const MAX_DIRECT_CALLS: u64 = 500_000;
/// Of more steps than this, every so many is kept.
const MAX_STEPS: u64 = 1 << 12;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct History {
    calls: u64,
    streams: u64,
    peak_live: u64,
    /// The first call that reaches the peak, counting from 1.
    peak_call: u64,
    recorded_peak_held: Option<u64>,
    sizes: Histogram,
    /// In calls.
    lifetimes: Histogram,
    never_freed: Tally,
    calls_per_point: u64,
    /// Each point's last call. All zero if the trace has no times.
    microseconds: Vec<u64>,
    most_live_kib: Vec<u64>,
    least_live_kib: Vec<u64>,
    /// Each point's most live bytes, and the call that reaches them.
    #[serde(skip)]
    fullest: Vec<(u64, u64)>,
    steps_per_mark: u64,
    /// The calls before the end of every `steps_per_mark`th step.
    step_calls: Vec<u64>,
    /// First the one that the options choose.
    strategies: Vec<Run>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Run {
    name: String,
    peak_held: u64,
    peak_overflow: u64,
    driver_calls: u64,
    failed_call: Option<u64>,
    /// It ends early if memory ran out.
    held_kib: Vec<u64>,
}

/// Replays under every strategy. Also returns the outcome of the chosen one.
pub fn replay(trace: &mut Trace, setup: &Setup, extent: &Extent) -> Result<(History, Outcome)> {
    ensure!(extent.calls > 0, "the file holds no allocations");
    ensure!(extent.peak_live_bytes > 0, "the trace allocates no bytes");
    let mut history = History {
        calls: extent.calls,
        peak_live: extent.peak_live_bytes,
        peak_call: extent.peak_call,
        recorded_peak_held: trace.source().recorded_peak_held(),
        calls_per_point: extent.calls.div_ceil(MAX_POINTS),
        steps_per_mark: extent.steps.div_ceil(MAX_STEPS).max(1),
        ..History::default()
    };
    history.follow_blocks(trace)?;
    let chosen = history.add_run(trace, setup)?;
    for strategy in STRATEGIES.into_iter().filter(|&strategy| strategy != chosen.strategy) {
        if strategy != Strategy::Direct || history.calls <= MAX_DIRECT_CALLS {
            history.add_run(trace, &setup.with_strategy(strategy)?)?;
        }
    }
    Ok((history, chosen))
}

impl History {
    pub fn step_calls(&self) -> &[u64] {
        &self.step_calls
    }

    /// The call with the most live bytes in each of up to `count` equal stretches.
    pub fn fullest_calls(&self, count: usize) -> impl Iterator<Item = u64> {
        let stretches = self.fullest.chunks(self.fullest.len().div_ceil(count));
        stretches.filter_map(|points| points.iter().max()).map(|&(_, call)| call)
    }

    fn follow_blocks(&mut self, trace: &mut Trace) -> Result<()> {
        let (mut times, mut least) =
            (Series::new(self.calls_per_point), Series::new(self.calls_per_point));
        let mut fullest = Series::new(self.calls_per_point);
        let (mut call, mut steps) = (0, 0_u64);
        let mut births = Vec::new();
        trace.pass("following live memory", |Event { time, action }| {
            call += u64::from(action.is_call());
            let live = &mut self.never_freed;
            match action {
                Action::OpenStream { is_paced } => self.streams += u64::from(!is_paced),
                Action::Step => {
                    steps += 1;
                    self.step_calls
                        .extend(steps.is_multiple_of(self.steps_per_mark).then_some(call));
                }
                Action::Allocate { block, bytes, .. } => {
                    births.resize(births.len().max(block + 1), 0);
                    births[block] = call;
                    self.sizes.add(bytes, bytes);
                    live.add(bytes);
                }
                Action::Free { block, bytes, .. } => {
                    self.lifetimes.add(call - births[block], bytes);
                    (live.blocks, live.bytes) = (live.blocks - 1, live.bytes - bytes);
                }
                _ => {}
            }
            if action.is_call() {
                times.add(time / 1000, u64::max);
                least.add(live.bytes.div_ceil(KIB), u64::min);
                fullest.add((live.bytes, call), Ord::max);
            }
            Ok(())
        })?;
        self.most_live_kib = fullest.points.iter().map(|(bytes, _)| bytes.div_ceil(KIB)).collect();
        (self.microseconds, self.least_live_kib) = (times.points, least.points);
        self.fullest = fullest.points;
        Ok(())
    }

    fn add_run(&mut self, trace: &mut Trace, setup: &Setup) -> Result<Outcome> {
        let mut player = Player::new(setup)?;
        let mut held = Series::new(self.calls_per_point);
        let activity = format!("replaying strategy {}", self.strategies.len() + 1);
        trace.pass(&activity, |event| {
            player.play(&event)?;
            if event.action.is_call() && !player.has_failed() {
                held.add(player.device()?.reserved_bytes().div_ceil(KIB), u64::max);
            }
            Ok(())
        })?;
        let outcome = player.outcome()?;
        self.strategies.push(Run {
            name: outcome.strategy.to_string(),
            peak_held: outcome.peak_held_bytes,
            peak_overflow: outcome.peak_overflow_bytes(),
            driver_calls: outcome.driver_calls(),
            failed_call: outcome.failure.as_ref().map(|failure| failure.call),
            held_kib: held.points,
        });
        Ok(outcome)
    }
}

/// One point for every `width` values.
struct Series<T> {
    width: u64,
    count: u64,
    points: Vec<T>,
}

impl<T: Copy> Series<T> {
    fn new(width: u64) -> Self {
        Series { width, count: 0, points: Vec::new() }
    }

    fn add(&mut self, value: T, combine: fn(T, T) -> T) {
        match self.points.last_mut() {
            Some(last) if !self.count.is_multiple_of(self.width) => *last = combine(*last, value),
            _ => self.points.push(value),
        }
        self.count += 1;
    }
}
