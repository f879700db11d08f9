//! An allocation for which there is no room: it empties every cache, waits for pending frees and
//! for other threads, and fails only once it has seen, alone, that nothing more is coming.

use std::time::{Duration, Instant};

use super::parts::{Block, Parts, Request};
use super::route::route;
use super::supply::{Supplied, supply};
use super::trim::{self, Patience};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Idle, Looker, Order};
use crate::policy::tuning::CONTEST_WAIT;
use crate::policy::{Effort, Readiness};
use crate::pools::{Pool, Shortcuts, Slot};
use crate::stats::Counter;
use crate::units::{Size, SizeClass};

enum Verdict {
    Served(Block),
    /// Memory has come free, or will, since the caches were emptied.
    TryAgain,
    Full,
}

pub fn allocate(
    parts: &Parts,
    shortcuts: &Shortcuts,
    request: &Request,
    pool: &Pool,
) -> Result<Block> {
    let bytes = request.block.bytes;
    if bytes <= parts.memory.budget().limit().min(pool.budget().limit()).min(parts.total_bytes) {
        parts.memory.count(pool.budget(), Counter::AllocRetries, 1);
        trim::everything(parts, Patience::NONE)?;
        if let Verdict::Served(block) = try_alone(parts, shortcuts, request, Effort::Tight, false)?
        {
            return Ok(block);
        }
        let (start, wait) = (Instant::now(), Duration::from_millis(pool.options().oom_wait_ms));
        while start.elapsed() < wait + CONTEST_WAIT {
            let left = || wait.saturating_sub(start.elapsed());
            trim::everything(
                parts,
                Patience { wait: left(), accepts_race: true, may_drain: true },
            )?;
            match try_alone(parts, shortcuts, request, Effort::Last, !left().is_zero())? {
                Verdict::Served(block) => return Ok(block),
                Verdict::TryAgain => {}
                Verdict::Full => break,
            }
        }
    }
    let message = format!("out of memory on {}: {} asked for", parts.id, Size(bytes));
    Err(Error::new(ErrorKind::OutOfMemory, message))
}

fn try_alone(
    parts: &Parts,
    shortcuts: &Shortcuts,
    request: &Request,
    effort: Effort,
    may_wait: bool,
) -> Result<Verdict> {
    parts.memory.wait_for_returns();
    let route = route(parts, shortcuts, request)?;
    let turn = parts.turns.alone();
    // Read first: these may end during the attempt, and no more can begin.
    let returning = parts.memory.returning_bytes();
    let lack = match supply(parts, &turn, &route, request, effort)? {
        Supplied::Block(block) => return Ok(Verdict::Served(block)),
        Supplied::Short { lack } => lack.min(request.block.bytes),
    };
    let pool = route.pool();
    let is_pool_full =
        pool.budget().room() < lack.max(request.block.bytes).min(parts.memory.budget().room());
    let heaps =
        parts.pools.heaps().each().filter(|heap| !is_pool_full || heap.pool().id() == pool.id());
    let coming: u64 = heaps.map(|heap| coming_free(&heap, pool, request, may_wait)).sum();
    // A lack of nothing is the driver's own refusal, which only a return under way could explain.
    let is_worth_it = if lack == 0 { returning > 0 } else { returning + coming >= lack };
    Ok(if is_worth_it { Verdict::TryAgain } else { Verdict::Full })
}

/// The bytes of the heap that another round could make use of.
fn coming_free(heap: &Slot, pool: &Pool, request: &Request, may_wait: bool) -> u64 {
    let most = if may_wait { Readiness::NeedsDrain } else { Readiness::Ready };
    let idle = Idle::find_all(heap, Looker::Driver).filter(|idle| idle.readiness <= most);
    let awake = idle.filter(|idle| !heap.extents().is_asleep_under(idle.span));
    let whole: u64 = awake.map(|idle| idle.span.len).sum();
    if !may_wait {
        return whole;
    }
    let pending = heap.pending().total_bytes() - heap.pending().bytes(Readiness::Parked);
    let is_sibling = heap.pool().id() == pool.id() && heap.order() != Order::Graph;
    let holes = SizeClass::BOTH
        .into_iter()
        .flat_map(|class| heap.ranges().holes(class, request.block.bytes));
    let mut unfinished = holes
        .map(|hole| &heap.ranges()[hole])
        .filter(|hole| !heap.timeline().has_passed(hole.stamp));
    let hole = unfinished.next().filter(|_| is_sibling).map_or(0, |hole| hole.len);
    whole.max(pending).max(hole)
}
