//! The pace at which blocks were kept: when that began, how fast it went, and whether it goes on.

/// A step or a call, and the bytes that were allocated there and are still live.
pub type Kept = (u64, u64);

/// Two keepings are a gap, and say nothing of a pace.
const FEWEST_KEEPINGS: usize = 3;
/// With fewer blocks than this, chance alone makes one stretch denser than another.
const FEWEST_COMPARED: usize = 12;

pub struct Run {
    pub start: u64,
    pub end: u64,
    /// A burst of blocks is one.
    pub keepings: u64,
    pub bytes: u64,
    /// In bytes for each step or call.
    pub rate: f64,
    /// It has neither stopped nor slowed down.
    pub goes_on: bool,
}

impl Run {
    /// `kept` is in order, and covers the time before `horizon`. With `has_bursts`, blocks that lie close
    /// together are one keeping.
    pub fn find(kept: &[Kept], horizon: u64, has_bursts: bool) -> Option<Run> {
        let mut kept = joined(kept, 0);
        kept.drain(..onset(&kept, horizon));
        if has_bursts {
            kept = joined(&kept, usual_gap(&kept) / 4);
        }
        let (&(start, _), &(end, _)) = (kept.first()?, kept.last()?);
        let longest_gap = gaps(&kept).max()?;
        (kept.len() >= FEWEST_KEEPINGS).then(|| Run {
            start,
            end,
            keepings: kept.len() as u64,
            bytes: total(&kept),
            rate: total(&kept[1..]) as f64 / (end - start) as f64,
            goes_on: horizon.saturating_sub(end) <= 2 * longest_gap && !slows(&kept, horizon),
        })
    }
}

fn total(kept: &[Kept]) -> u64 {
    kept.iter().map(|&(_, bytes)| bytes).sum()
}

fn gaps(kept: &[Kept]) -> impl Iterator<Item = u64> {
    kept.windows(2).map(|pair| pair[1].0 - pair[0].0)
}

/// Half of the time passes in gaps that are no longer than this.
fn usual_gap(kept: &[Kept]) -> u64 {
    let mut gaps: Vec<u64> = gaps(kept).collect();
    gaps.sort_unstable();
    let mut left = gaps.iter().sum::<u64>() / 2;
    let is_middle = |&gap: &u64| left.checked_sub(gap).map(|rest| left = rest).is_none();
    gaps.into_iter().find(is_middle).unwrap_or(0)
}

fn joined(kept: &[Kept], reach: u64) -> Vec<Kept> {
    let groups = kept.chunk_by(|before, after| after.0 - before.0 <= reach);
    groups.map(|group| (group[0].0, total(group))).collect()
}

/// How many of the first blocks are not part of the run: strays before a late start, or the job's build-up.
fn onset(all: &[Kept], horizon: u64) -> usize {
    let mut kept = all;
    while kept.len() > FEWEST_KEEPINGS {
        let (start, end) = (kept[0].0, kept[kept.len() - 1].0);
        let mut by_length: Vec<(u64, usize)> = gaps(kept).zip(1..).collect();
        by_length.select_nth_unstable_by(1, |a, b| b.cmp(a));
        let [(longest, after_it), (second, _)] = [by_length[0], by_length[1]];
        let quarter = kept.partition_point(|&(at, _)| at <= start + (end - start) / 4);
        let (early, late) = (3 * total(&kept[1..quarter]), total(&kept[quarter..]));
        let is_sparse = 3 * early < late;
        let is_build_up = early > 2 * late && start < horizon / 4;
        let dropped = if longest > 4 * second && after_it <= kept.len() - FEWEST_KEEPINGS {
            after_it
        } else if kept.len() >= FEWEST_COMPARED && (is_sparse || is_build_up) {
            quarter
        } else {
            break;
        };
        kept = &kept[dropped..];
    }
    all.len() - kept.len()
}

/// Whether the second half has clearly fewer keepings, as when a cache gets ever more hits.
fn slows(kept: &[Kept], horizon: u64) -> bool {
    let early = kept.partition_point(|&(at, _)| at < kept[0].0.midpoint(horizon));
    let late = kept.len() - early;
    2 * early > 3 * late && (early - late).pow(2) > 6 * kept.len()
}
