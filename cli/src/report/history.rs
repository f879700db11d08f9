//! A trace's course over time, reduced to a size that does not depend on its length.

use crate::input::{Action, Event, Tag};
use anyhow::{Context, Result};
use serde::Serialize;
use vralloc::diagnostics::snapshot_format;
use vralloc::options::Strategy;
use vralloc::units::KIB;

use super::tally::{Histogram, Tally};
use crate::file::Trace;
use crate::replay::{Outcome, Player, STRATEGIES, Setup};

/// A longer trace has several calls to a point, which keeps their highest and lowest values.
const MAX_POINTS: u64 = 1 << 14;
/// `direct` takes longer to simulate than all the others together, and just holds what is live.
const MAX_DIRECT_CALLS: u64 = 500_000;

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
    #[serde(skip)]
    failure: Option<String>,
    /// It ends early if memory ran out.
    held_kib: Vec<u64>,
}

/// Replays under every strategy. Also returns the memory of the chosen one at the peak, or where
/// it ran out if it did.
pub fn replay(trace: &mut Trace, setup: &Setup) -> Result<(History, snapshot_format::Device)> {
    let mut history = History::survey(trace)?;
    history.follow_live_bytes(trace)?;

    let mut tags: Vec<Tag> = Vec::new();
    let (mut device, peak_call, mut has_failed) = (None, history.peak_call, false);
    let chosen = history.add_run(trace, setup, |player, action, call| {
        if let Action::Allocate { block, tag, .. } = action {
            tags.resize(tags.len().max(block + 1), None);
            tags[*block] = tag.clone();
        }
        if !has_failed && (call == peak_call || player.has_failed()) {
            has_failed = player.has_failed();
            device = Some(player.snapshot(&tags)?);
        }
        Ok(())
    })?;
    for strategy in STRATEGIES.into_iter().filter(|&strategy| strategy != chosen.strategy) {
        if strategy != Strategy::Direct || history.calls <= MAX_DIRECT_CALLS {
            history.add_run(trace, &setup.with_strategy(strategy)?, |_, _, _| Ok(()))?;
        }
    }
    Ok((history, device.context("the trace allocates no bytes")?))
}

impl History {
    pub fn failure(&self) -> Option<String> {
        self.strategies.first()?.failure.clone()
    }

    fn survey(trace: &mut Trace) -> Result<History> {
        let recorded_peak_held = trace.recorded_peak_held();
        let mut history = History { recorded_peak_held, ..History::default() };
        let mut births = Vec::new();
        trace.pass("reading", |Event { action, .. }| {
            history.calls += u64::from(action.is_call());
            let live = &mut history.never_freed;
            match action {
                Action::OpenStream { is_paced } => history.streams += u64::from(!is_paced),
                Action::Allocate { block, bytes, .. } => {
                    births.resize(births.len().max(block + 1), 0);
                    births[block] = history.calls;
                    history.sizes.add(bytes, bytes);
                    live.add(bytes);
                    if live.bytes > history.peak_live {
                        (history.peak_live, history.peak_call) = (live.bytes, history.calls);
                    }
                }
                Action::Free { block, bytes, .. } => {
                    history.lifetimes.add(history.calls - births[block], bytes);
                    (live.blocks, live.bytes) = (live.blocks - 1, live.bytes - bytes);
                }
                _ => {}
            }
            Ok(())
        })?;
        history.calls_per_point = history.calls.div_ceil(MAX_POINTS).max(1);
        Ok(history)
    }

    fn follow_live_bytes(&mut self, trace: &mut Trace) -> Result<()> {
        let mut series = [(); 3].map(|()| Series::new(self.calls_per_point));
        let [times, most, least] = &mut series;
        let mut live = 0;
        trace.pass("following live memory", |Event { time, action }| {
            match action {
                Action::Allocate { bytes, .. } => live += bytes,
                Action::Free { bytes, .. } => live -= bytes,
                _ => return Ok(()),
            }
            times.add(time / 1000, u64::max);
            most.add(live.div_ceil(KIB), u64::max);
            least.add(live.div_ceil(KIB), u64::min);
            Ok(())
        })?;
        [self.microseconds, self.most_live_kib, self.least_live_kib] =
            series.map(|series| series.points);
        Ok(())
    }

    /// `watch` sees the player after each call, with the call's number.
    fn add_run(
        &mut self,
        trace: &mut Trace,
        setup: &Setup,
        mut watch: impl FnMut(&Player, &Action, u64) -> Result<()>,
    ) -> Result<Outcome> {
        let mut player = Player::new(setup)?;
        let mut held = Series::new(self.calls_per_point);
        let activity = format!("replaying strategy {}", self.strategies.len() + 1);
        trace.pass(&activity, |event| {
            player.play(&event)?;
            if event.action.is_call() && !player.has_failed() {
                held.add(player.device()?.reserved_bytes().div_ceil(KIB), u64::max);
            }
            if event.action.is_call() { watch(&player, &event.action, held.count) } else { Ok(()) }
        })?;
        let outcome = player.outcome()?;
        self.strategies.push(Run {
            name: outcome.strategy.to_string(),
            peak_held: outcome.peak_held_bytes,
            peak_overflow: outcome.peak_overflow_bytes(),
            driver_calls: outcome.driver_calls(),
            failed_call: outcome.failure.as_ref().map(|failure| failure.call),
            failure: outcome.failure.as_ref().map(|failure| failure.message.clone()),
            held_kib: held.points,
        });
        Ok(outcome)
    }
}

/// One point for every `width` values.
struct Series {
    width: u64,
    count: u64,
    points: Vec<u64>,
}

impl Series {
    fn new(width: u64) -> Series {
        Series { width, count: 0, points: Vec::new() }
    }

    fn add(&mut self, value: u64, combine: fn(u64, u64) -> u64) {
        match self.points.last_mut() {
            Some(last) if !self.count.is_multiple_of(self.width) => *last = combine(*last, value),
            _ => self.points.push(value),
        }
        self.count += 1;
    }
}
