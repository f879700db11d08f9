//! The moments at which the page can show holders and a map. Their number is bounded, so that a
//! page opens as fast for a long trace as for a short one.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use vralloc::units::MIB;

use super::history::History;
use super::map::MAX_PIECES;
use super::{Holders, Map};
use crate::diagnosis::Extent;
use crate::file::Trace;
use crate::input::{Action, Tag};
use crate::replay::{Player, Setup};

/// Roughly how many blocks and pages all maps may have together: a few megabytes of the page.
const ALL_PIECES: u64 = 160_000;
/// Rather than have fewer moments than this, their maps are drawn more coarsely.
const ENOUGH: u64 = 128;
/// How many blocks and pages may be visited to make those coarse maps, which takes some seconds.
const ALL_VISITS: u64 = 3_000_000;
const TYPICAL_PAGE_BYTES: u64 = 8 * MIB;
const FEWEST: u64 = 4;
/// About one for every other pixel of the chart.
const MOST: u64 = 512;

#[derive(Serialize)]
pub struct Moment {
    /// How many calls had been made.
    call: u64,
    map: Map,
}

/// The fullest call of each stretch of the trace, the ends of steps, its own end, and `wanted`.
/// Calls before `start` only stand for older blocks, and never happened in that order.
/// Gives each call with the number of pieces that its map may have.
pub fn choose(
    history: &History,
    extent: &Extent,
    start: u64,
    wanted: impl Iterator<Item = u64>,
) -> BTreeMap<u64, u64> {
    // Free blocks lie between the live ones.
    let pieces = 1 + extent.peak_live_blocks * 3 / 2 + extent.peak_live_bytes / TYPICAL_PAGE_BYTES;
    let count = (ALL_PIECES / pieces).clamp((ALL_VISITS / pieces).clamp(FEWEST, ENOUGH), MOST);
    let detail = if count * pieces <= ALL_PIECES {
        MAX_PIECES
    } else {
        MAX_PIECES.min(ALL_PIECES / count / 2)
    };
    let count = count as usize;
    let steps = history.step_calls();
    let steps = steps.iter().copied().step_by(steps.len().div_ceil(count / 2).max(1));
    let spread = history
        .fullest_calls(count)
        .chain(steps)
        .chain([start])
        .filter(|&call| call >= start.max(1));
    let mut calls: BTreeMap<_, _> = spread.map(|call| (call, detail)).collect();
    calls.extend(wanted.chain([extent.peak_call, extent.calls]).map(|call| (call, MAX_PIECES)));
    calls
}

/// Replays under `setup`, and maps the memory after each of `calls`, or until it runs out.
pub fn map(
    trace: &mut Trace,
    setup: &Setup,
    calls: &BTreeMap<u64, u64>,
    holders: &mut Holders,
) -> Result<Vec<Moment>> {
    let mut player = Player::new(setup)?;
    let (mut moments, mut tags, mut call) = (Vec::new(), Vec::<Tag>::new(), 0);
    if calls.contains_key(&0) {
        let limit = Some(setup.options.limit.bytes(setup.target.memory()));
        moments.push(Moment { call, map: Map::empty(limit.filter(|&limit| limit != u64::MAX)) });
    }
    trace.pass("mapping", |event| {
        player.play(&event)?;
        if !event.action.is_call() || player.has_failed() {
            return Ok(());
        }
        call += 1;
        if let Action::Allocate { block, tag, .. } = event.action {
            tags.resize(tags.len().max(block + 1), None);
            tags[block] = tag;
        }
        if let Some(&pieces) = calls.get(&call) {
            moments.push(Moment {
                call,
                map: Map::of_replay(&player.snapshot(&tags)?, holders, pieces),
            });
        }
        Ok(())
    })?;
    Ok(moments)
}

impl Moment {
    pub fn only(map: Map) -> Moment {
        Moment { call: 0, map }
    }
}
