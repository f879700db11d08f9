//! An allocation for which there is no room: it empties every cache, waits for pending frees and
//! for other threads, and fails only once it has seen, alone, that nothing more is coming.

use std::time::{Duration, Instant};

use super::overflow;
use super::request::{Block, Request};
use super::route::route;
use super::supply::{Reach, Supplied, supply};
use super::trim;
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Idle, Looker};
use crate::memory::Memory;
use crate::order::Streams;
use crate::policy::tuning::CONTEST_WAIT;
use crate::policy::{Effort, Readiness};
use crate::pools::{Pool, Pools, Shortcuts, Slot};
use crate::stats::Counter;
use crate::units::{Size, SizeClass};

enum Verdict {
    Served(Block),
    /// Memory has come free, or will, since the caches were emptied.
    TryAgain,
    Full,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Round {
    BeforeTrimming,
    First(Effort),
    Later { may_wait: bool },
}

pub fn allocate(
    streams: &Streams,
    pools: &Pools,
    memory: &Memory,
    shortcuts: &Shortcuts,
    request: &Request,
    pool: &Pool,
) -> Result<Block> {
    let bytes = request.block.bytes;
    let most = memory.budget().limit().min(pool.budget().limit()).min(memory.total_bytes());
    let mut may_fit = bytes <= most;
    // A job that overflows comes here in every step, so it empties no cache that cannot be enough.
    if may_fit && overflow::is_allowed(memory, pool, request) {
        match try_alone(streams, pools, memory, shortcuts, request, Round::BeforeTrimming)? {
            Verdict::Served(block) => return Ok(block),
            verdict => may_fit = matches!(verdict, Verdict::TryAgain),
        }
    }
    if may_fit {
        memory.count(pool.budget(), Counter::AllocRetries, 1);
        trim::in_shortage(pools, memory, None, Duration::ZERO)?;
        for effort in [Effort::Tight, Effort::Waiting] {
            if let Verdict::Served(block) =
                try_alone(streams, pools, memory, shortcuts, request, Round::First(effort))?
            {
                return Ok(block);
            }
        }
        let (start, wait) = (Instant::now(), Duration::from_millis(pool.options().oom_wait_ms));
        while start.elapsed() < wait + CONTEST_WAIT {
            let left = || wait.saturating_sub(start.elapsed());
            trim::in_shortage(pools, memory, None, left())?;
            match try_alone(
                streams,
                pools,
                memory,
                shortcuts,
                request,
                Round::Later { may_wait: !left().is_zero() },
            )? {
                Verdict::Served(block) => return Ok(block),
                Verdict::TryAgain => {}
                Verdict::Full => break,
            }
        }
    }
    let message = format!("out of memory on {}: {} asked for", memory.device(), Size(bytes));
    Err(Error::new(ErrorKind::OutOfMemory, message))
}

fn try_alone(
    streams: &Streams,
    pools: &Pools,
    memory: &Memory,
    shortcuts: &Shortcuts,
    request: &Request,
    round: Round,
) -> Result<Verdict> {
    let (effort, may_wait) = match round {
        Round::BeforeTrimming => (Effort::Last, true),
        Round::First(effort) => (effort, false),
        Round::Later { may_wait } => (Effort::Last, may_wait),
    };
    memory.wait_for_returns();
    let route = route(streams, pools, shortcuts, request)?;
    let turn = pools.turn_alone();
    // Read first: these may end during the attempt, and no more can begin.
    let returning = memory.returning_bytes();
    let reach = Reach::of(memory, route.pool(), request);
    let lack = match supply(pools, memory, &turn, &route, request, effort, reach)? {
        Supplied::Block(block) => return Ok(Verdict::Served(block)),
        Supplied::Short { lack, .. } => lack.min(request.block.bytes),
    };
    let pool = route.pool();
    let is_pool_full =
        pool.budget().room() < lack.max(request.block.bytes).min(memory.budget().room());
    let heaps = pools.heaps().each().filter(|heap| !is_pool_full || heap.pool().id() == pool.id());
    // The attempt has gathered its class's idle pages in its own heap, and they were too few.
    let tried = |heap: &Slot| {
        let is_gathered = round == Round::BeforeTrimming && heap.index() == route.index();
        is_gathered.then(|| pool.strategy().need(&request.block, true).class)
    };
    let coming: u64 =
        heaps.map(|heap| coming_free(&heap, pool, request, may_wait, tried(&heap))).sum();
    // A lack of nothing is the driver's own refusal. After a trim, only a return could explain it.
    let is_worth_it = match lack {
        0 => returning > 0 || round == Round::BeforeTrimming,
        _ => returning + coming >= lack,
    };
    Ok(if is_worth_it { Verdict::TryAgain } else { Verdict::Full })
}

/// The bytes of the heap that another round could make use of, but for idle pages of class `tried`.
fn coming_free(
    heap: &Slot,
    pool: &Pool,
    request: &Request,
    may_wait: bool,
    tried: Option<SizeClass>,
) -> u64 {
    let most = if may_wait { Readiness::NeedsDrain } else { Readiness::Ready };
    let classes = SizeClass::BOTH.into_iter().filter(|&class| Some(class) != tried);
    let idle = classes.flat_map(|class| Idle::find(heap, class, Looker::Driver));
    let idle = idle.filter(|idle| idle.readiness <= most);
    let awake = idle.filter(|idle| !heap.extents().is_asleep_under(idle.span));
    let whole: u64 = awake.map(|idle| idle.span.len).sum();
    if !may_wait {
        return whole;
    }
    let pending = heap.pending().total_bytes() - heap.pending().bytes(Readiness::InGraph);
    let is_sibling =
        heap.pool().id() == pool.id() && !heap.is_for_graphs() && !heap.has_holes_off_device();
    let holes = SizeClass::BOTH
        .into_iter()
        .flat_map(|class| heap.ranges().holes(class, request.block.bytes));
    let mut unfinished = holes
        .map(|hole| &heap.ranges()[hole])
        .filter(|hole| !heap.timeline().has_passed(hole.stamp));
    let hole = unfinished.next().filter(|_| is_sibling).map_or(0, |hole| hole.len);
    whole.max(pending).max(hole)
}
