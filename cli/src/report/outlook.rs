//! What running on vralloc would change: the memory saved, and the cards that the job fits.

use std::num::NonZeroU32;

use anyhow::Result;
use serde::Serialize;
use vralloc::units::{GIB, Size};

use crate::diagnosis::Extent;
use crate::file::Trace;
use crate::replay::{Outcome, Player, Setup, limit};

/// Common sizes of card, in the gigabytes of their names.
const CARDS: [u64; 13] = [4, 8, 12, 16, 24, 32, 40, 48, 80, 96, 141, 192, 288];
/// A card has less than its name says: one of 24 GB may report 22.5 GiB.
const USABLE_PERCENT: u64 = 93;
const CONTEXT_BYTES: u64 = GIB;

/// A sentence, with the caveats that stand beside it.
#[derive(Serialize)]
pub struct Claim {
    text: String,
    caveats: Vec<String>,
}

/// These describe the whole trace with no limit, whatever limit `replayed` had.
pub fn claims(
    trace: &mut Trace,
    setup: &Setup,
    extent: &Extent,
    replayed: &Outcome,
) -> Result<Vec<Claim>> {
    let setup = setup.silent_on_sim()?.without_limit()?;
    let again = replayed.limit_bytes.map(|_| play(trace, &setup)).transpose()?;
    let unlimited = again.as_ref().unwrap_or(replayed);
    if unlimited.failure.is_some() || unlimited.peak_overflow_bytes() > 0 {
        let text = format!(
            "The job needs more than {}, so it fits no single card.",
            Size(setup.target.memory())
        );
        return Ok(vec![Claim { text, caveats: Vec::new() }]);
    }
    if trace.source().held_without_history().is_some() {
        let text = "A snapshot with no history does not show the job's peak, so it cannot tell.";
        return Ok(vec![Claim { text: text.into(), caveats: Vec::new() }]);
    }
    let smallest = limit::quick(trace, &setup, unlimited)?;
    let needed = smallest.map_or(unlimited.peak_held_bytes, |limit| limit.bytes);
    // The replay leaves a refused request out, but a job that it stopped cannot do without it.
    let fatal = trace.source().refusal().filter(|refusal| refusal.allocations_after == 0);
    let at_failure = fatal.map(|refusal| refusal.live_bytes.saturating_add(refusal.request.bytes));
    let needed = needed.max(at_failure.unwrap_or(0));
    let saving = saving(trace, extent, unlimited.peak_held_bytes);
    Ok([saving, fit(needed, fatal.is_some())].into_iter().chain(overflow(needed)).collect())
}

fn play(trace: &mut Trace, setup: &Setup) -> Result<Outcome> {
    Player::new(setup)?.time(trace, "replaying with no limit", NonZeroU32::MIN)
}

fn room(card: u64) -> u64 {
    card * GIB * USABLE_PERCENT / 100 - CONTEXT_BYTES
}

fn fit(needed: u64, was_cut_short: bool) -> Claim {
    let mut caveats = vec![format!(
        "This counts on {USABLE_PERCENT}% of a card's stated size, less {} for the context and libraries.",
        Size(CONTEXT_BYTES)
    )];
    let need = if was_cut_short {
        caveats.insert(
            0,
            "The trace ends at the failure. The rest of the job may need more.".to_owned(),
        );
        format!("To get past the failed request the job needs {}", Size(needed))
    } else {
        format!("On vralloc the trace completes in {}", Size(needed))
    };
    let text = match CARDS.into_iter().find(|&card| room(card) >= needed) {
        Some(card) => format!("{need}. The smallest common card for that has {card} GB."),
        None => format!("{need}, which is more than common cards have."),
    };
    Claim { text, caveats }
}

/// What the largest card that is too small would leave to the host.
fn overflow(needed: u64) -> Option<Claim> {
    let card = CARDS.into_iter().rfind(|&card| room(card) < needed)?;
    let text =
        format!("With {card} GB, about {} would overflow to the host.", Size(needed - room(card)));
    let caveat = "That takes vralloc's overflow option. Kernels reach host memory far more slowly, and a \
                  replay cannot tell what that would cost.";
    Some(Claim { text, caveats: vec![caveat.to_owned()] })
}

fn saving(trace: &Trace, extent: &Extent, held: u64) -> Claim {
    let mut caveats = vec![
        "This is a replay on a simulated GPU, without the job's kernels, private pools or graphs."
            .to_owned(),
    ];
    let source = trace.source();
    let Some(recorded) = source.recorded_peak_held() else {
        caveats.push(
            "The file does not say what the job's own allocator held, so no saving can be given."
                .to_owned(),
        );
        let text = format!(
            "vralloc would hold {} for a peak of {} live.",
            Size(held),
            Size(extent.peak_live_bytes)
        );
        return Claim { text, caveats };
    };
    if source.inherited_calls() > 0 {
        caveats.push(
            "The history begins mid-run, so PyTorch's figure may include memory cached before it."
                .to_owned(),
        );
    }
    let gap = held.abs_diff(recorded);
    let change = match gap {
        0 => "the same as".to_owned(),
        _ => {
            let direction = if held < recorded { "less" } else { "more" };
            format!("{} ({:.1}%) {direction} than", Size(gap), 100.0 * gap as f64 / recorded as f64)
        }
    };
    Claim {
        text: format!("vralloc would hold {}, {change} PyTorch's {}.", Size(held), Size(recorded)),
        caveats,
    }
}
