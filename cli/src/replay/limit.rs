//! Finds the smallest limit under which a trace completes, by replaying it under several.

use std::num::NonZeroU32;

use anyhow::Result;
use vralloc::units::{GRANULE, Size};

use super::{Outcome, Player, Setup};
use crate::file::Trace;

/// The quick search replays at most this many events in all, which takes well under a second. It is
/// a count and not a time, so that the result is the same on every machine.
const QUICK_EVENTS: u64 = 1_000_000;
const MOST_QUICK_ATTEMPTS: u64 = 4;
/// One attempt would only confirm that the peak held is enough.
const FEWEST_QUICK_ATTEMPTS: u64 = 2;
/// The quick search stops once it has the limit to one part in this many.
const QUICK_PRECISION: u64 = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SmallestLimit {
    /// The trace completed under this limit.
    pub bytes: u64,
    /// It does not under a limit this much lower.
    pub margin_bytes: u64,
}

impl SmallestLimit {
    /// Memory is held in whole granules, so no search could come closer.
    pub fn is_exact(self) -> bool {
        self.margin_bytes == GRANULE
    }
}

/// Searches to the granule, on the device of `setup`. `None` if the device itself is too small.
pub fn exact(trace: &mut Trace, setup: &Setup) -> Result<Option<SmallestLimit>> {
    let unlimited = attempt(trace, setup, u64::MAX)?;
    if unlimited.failure.is_some() {
        return Ok(None);
    }
    search(trace, setup, &unlimited, Effort::FULL)
}

/// Makes a few attempts on the simulator, starting from `replayed`, the outcome under `setup`.
/// `None` for a long trace, and for a replay that had a limit: its caller has chosen one already.
pub fn quick(
    trace: &mut Trace,
    setup: &Setup,
    replayed: &Outcome,
) -> Result<Option<SmallestLimit>> {
    let attempts = (QUICK_EVENTS / trace.length()).min(MOST_QUICK_ATTEMPTS);
    let was_limited = replayed.limit_bytes.is_some()
        || replayed.failure.is_some()
        || replayed.peak_overflow_bytes() > 0;
    if was_limited || attempts < FEWEST_QUICK_ATTEMPTS {
        return Ok(None);
    }
    trace.load()?;
    let margin = (replayed.peak_live_bytes / QUICK_PRECISION / GRANULE).max(1);
    let setup = setup.silent_on_sim()?.with_strategy(replayed.strategy)?;
    search(trace, &setup, replayed, Effort { attempts, margin })
}

/// If `replayed` ran out under its limit, a low one under which the trace completes on the simulator.
pub fn enough(trace: &mut Trace, setup: &Setup, replayed: &Outcome) -> Result<Option<u64>> {
    if replayed.failure.is_none() || replayed.limit_bytes.is_none() {
        return Ok(None);
    }
    let setup = setup.silent_on_sim()?.without_limit()?;
    let unlimited = attempt(trace, &setup, u64::MAX)?;
    if let Some(limit) = quick(trace, &setup, &unlimited)? {
        return Ok(Some(limit.bytes));
    }
    let held = unlimited.peak_held_bytes.next_multiple_of(GRANULE);
    Ok(attempt(trace, &setup, held)?.failure.is_none().then_some(held))
}

fn attempt(trace: &mut Trace, setup: &Setup, limit: u64) -> Result<Outcome> {
    let activity = format!("trying {}", Size(limit.min(setup.target.memory())));
    Player::new(&setup.with_limit(limit)?.without_overflow()?)?.time(
        trace,
        &activity,
        NonZeroU32::MIN,
    )
}

fn search(
    trace: &mut Trace,
    setup: &Setup,
    unlimited: &Outcome,
    effort: Effort,
) -> Result<Option<SmallestLimit>> {
    let scale = Scale {
        live: unlimited.peak_live_bytes.div_ceil(GRANULE),
        held: unlimited.peak_held_bytes.div_ceil(GRANULE),
        device: setup.target.memory() / GRANULE,
    };
    narrow(scale, effort, |limit| Ok(attempt(trace, setup, limit * GRANULE)?.failure.is_none()))
}

/// In granules: the peaks of a replay with no limit, and the device's memory.
#[derive(Clone, Copy)]
struct Scale {
    live: u64,
    held: u64,
    device: u64,
}

#[derive(Clone, Copy, PartialEq)]
struct Effort {
    attempts: u64,
    /// In granules. The search ends when a limit completes and one this much lower fails.
    margin: u64,
}

impl Effort {
    const FULL: Effort = Effort { attempts: u64::MAX, margin: 1 };
}

/// The search itself. `completes` replays under a limit in granules.
fn narrow(
    scale: Scale,
    effort: Effort,
    mut completes: impl FnMut(u64) -> Result<bool>,
) -> Result<Option<SmallestLimit>> {
    if scale.live == 0 {
        return Ok(Some(SmallestLimit { bytes: 0, margin_bytes: GRANULE }));
    }
    // Less than the live bytes cannot be enough.
    let floor = scale.live - 1;
    let mut too_small = floor;
    // A limit changes how pages are sized, so even the unlimited peak is a guess until it is tried.
    let (mut enough, mut is_proven) = (scale.held, false);
    let mut stride = effort.margin;
    for attempts_left in (0..effort.attempts).rev() {
        let is_close = enough - too_small <= effort.margin;
        if (is_close && is_proven) || too_small > scale.device {
            break;
        }
        // A short search saves the guess for last, since a lower limit that completes proves more.
        let is_time_for_guess = is_close || attempts_left == 0 || effort == Effort::FULL;
        let limit = if !is_proven && is_time_for_guess {
            enough
        } else if effort == Effort::FULL {
            (too_small + 1).midpoint(enough)
        } else {
            // The answer is usually just above the floor. So few attempts go further if each splits
            // the bounds' heights above it by their ratio, and not by their difference.
            let low = (too_small - floor).max(effort.margin.div_ceil(2));
            (floor + (low * (enough - floor)).isqrt()).clamp(too_small + 1, enough - 1)
        };
        if completes(limit)? {
            (enough, is_proven) = (limit, true);
        } else if limit == enough {
            (too_small, enough, stride) = (limit, limit + stride, stride * 2);
        } else {
            too_small = limit;
        }
    }
    let (bytes, margin_bytes) = (enough * GRANULE, (enough - too_small) * GRANULE);
    Ok(is_proven.then_some(SmallestLimit { bytes, margin_bytes }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCALE: Scale = Scale { live: 1000, held: 1300, device: 2000 };

    /// The result in granules and the number of attempts, for a trace that needs `needed`.
    fn find(needed: u64, effort: Effort) -> (Option<(u64, u64)>, u64) {
        let mut attempts = 0;
        let found = narrow(SCALE, effort, |limit| {
            attempts += 1;
            Ok(limit >= needed)
        });
        (found.unwrap().map(|it| (it.bytes / GRANULE, it.margin_bytes / GRANULE)), attempts)
    }

    #[test]
    fn a_full_search_is_exact_even_above_the_unlimited_peak() {
        // One attempt at the peak held, then a bisection.
        let most = 2 + u64::from((SCALE.held - SCALE.live).ilog2());
        for needed in SCALE.live..=SCALE.device {
            let (found, attempts) = find(needed, Effort::FULL);
            assert_eq!(found, Some((needed, 1)));
            assert!(needed > SCALE.held || attempts <= most, "{attempts} attempts for {needed}");
        }
        assert_eq!(find(u64::MAX, Effort::FULL).0, None);
    }

    #[test]
    fn a_short_search_brackets_the_answer() {
        for most in FEWEST_QUICK_ATTEMPTS..=MOST_QUICK_ATTEMPTS {
            for needed in SCALE.live..=SCALE.held {
                let (found, attempts) = find(needed, Effort { attempts: most, margin: 5 });
                let (enough, margin) = found.unwrap();
                assert!(enough - margin < needed && needed <= enough && attempts <= most);
            }
        }
    }

    #[test]
    fn a_short_search_gives_no_limit_that_it_has_not_seen_complete() {
        assert_eq!(find(SCALE.held + 100, Effort { attempts: 4, margin: 5 }).0, None);
    }
}
