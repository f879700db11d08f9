//! Serving a request that the device has no room for, with host pages for the part that is missing.
//!
//! A large block has its host pages to itself, and they leave its heap when it is freed. Small
//! blocks share theirs, in a heap that only this step reaches.

use std::sync::{Arc, Once};
use std::time::Duration;

use super::describe::find_block;
use super::request::{Block, Request};
use super::route::route_for_overflow;
use super::statistics::Statistics;
use super::supply::{Reach, Supplied, supply};
use super::{fencing, tidy, trim};
use crate::driver::host_memory;
use crate::driver::system::warn;
use crate::error::{Error, Result};
use crate::memory::{IdleHostPages, Memory};
use crate::options::Limit;
use crate::order::Context;
use crate::order::Streams;
use crate::policy::tuning::{TRIM_WAIT, UNUSABLE_TAIL};
use crate::policy::{Effort, Strategy};
use crate::pools::{Pool, Pools};
use crate::stats::{Gauge, HostFigure, Stats};
use crate::units::Size;

pub fn cap_in_bytes(cap: Limit) -> u64 {
    if cap == Limit::None { 0 } else { cap.bytes(host_memory::total()) }
}

/// Whether `request` will come here if the device has no room for it.
pub fn is_allowed(memory: &Memory, pool: &Pool, request: &Request) -> bool {
    request.may_overflow
        && pool.strategy().has_pages()
        && memory.host_pages().overflow_cap(pool.budget()) > 0
}

/// How much could come back from the host, once caches have made way. It makes no context.
pub fn room_to_return(memory: &Memory, stats: &Stats) -> Option<u64> {
    let is_own = |context: &Arc<Context>| context.handle.device == memory.device().index;
    let context = memory.all_contexts().into_iter().find(|it| is_own(it) && it.is_alive())?;
    let free = context.enter().map(|_entry| memory.look_at_free_bytes()).ok()?;
    let [reserved, live, split] =
        [Gauge::ReservedBytes, Gauge::AllocatedBytes, Gauge::InactiveSplitBytes]
            .map(|it| stats[it].current);
    let off_device = stats[HostFigure::OverflowBytes] + stats[HostFigure::AsleepBytes];
    let cached = (reserved + off_device).saturating_sub(live + split);
    Some(free.saturating_sub(memory.headroom()).min(memory.budget().room()) + cached)
}

/// Says why a pool with `strategy` could not overflow, if it could not.
pub fn check_support(memory: &Memory, strategy: &Strategy) -> Result<()> {
    let refusal = |cause: String| {
        Error::unsupported(format!(
            "option 'overflow' cannot be used on {}: {cause}",
            memory.device()
        ))
    };
    if !memory.device().kind.is_gpu() {
        return Err(refusal("it is in host memory already".into()));
    }
    let probed = memory.context()?.enter().and_then(|_entry| memory.host_pages().probe());
    probed.map_err(|cause| {
        refusal(format!("it needs host pages, from CUDA 12.2 or later, and has none: {cause}"))
    })?;
    if !strategy.has_pages() {
        return Err(refusal(format!("it needs the strategy pages, not {}", strategy.name())));
    }
    Ok(())
}

/// If it runs out of memory, the error says why no more could overflow.
pub fn allocate(
    streams: &Streams,
    pools: &Pools,
    memory: &Memory,
    request: &Request,
) -> Result<Block> {
    let pool = pools.choose(request.pool, request.stream)?;
    let wait = Duration::from_millis(pool.options().oom_wait_ms);
    for other in pools.all().iter().filter(|it| it.id() != pool.id() && it.budget().reserved() > 0)
    {
        trim::in_shortage(pools, memory, Some(other), wait.min(TRIM_WAIT))?;
    }
    // It finds the host pages that other streams have finished with.
    tidy::heaps(pools, memory, &pools.heaps_of(pool.id()), fencing::Poll::Thorough);
    let headroom = Reach::of(memory, &pool, request).headroom;
    if let Supplied::Block(block) = attempt(streams, pools, memory, request, headroom)? {
        return Ok(block);
    }
    // Host pages that are idle, or will be, count towards the cap. And libraries may as well go
    // short of memory as this request.
    trim::in_shortage(pools, memory, None, wait)?;
    memory.wait_for_returns();
    memory.release_idle_host_pages(IdleHostPages::ForOverflow)?;
    match attempt(streams, pools, memory, request, headroom)? {
        Supplied::Block(block) => Ok(block),
        Supplied::Short { .. } => match attempt(streams, pools, memory, request, UNUSABLE_TAIL)? {
            Supplied::Block(block) => Ok(block),
            Supplied::Short { cause, .. } => Err(cause),
        },
    }
}

/// Counts host pages that the caller makes for overflow itself, or has released.
pub fn count_foreign(
    pools: &Pools,
    memory: &Memory,
    default_pool: &Pool,
    change: i64,
) -> Result<()> {
    let count = || {
        let _turn = pools.turn_alone();
        memory.host_pages().count_foreign(change)
    };
    // Idle host pages count towards the cap.
    count().or_else(|_| {
        memory.release_idle_host_pages(IdleHostPages::ForOverflow)?;
        count()
    })?;
    if change > 0 {
        note_overflow(pools, memory, default_pool);
    }
    Ok(())
}

fn attempt(
    streams: &Streams,
    pools: &Pools,
    memory: &Memory,
    request: &Request,
    headroom: u64,
) -> Result<Supplied> {
    let route = route_for_overflow(streams, pools, request)?;
    let reach = Reach { headroom, to_host: is_allowed(memory, route.pool(), request) };
    let turn = pools.turn_alone();
    let supplied = supply(pools, memory, &turn, &route, request, Effort::Last, reach)?;
    if let Supplied::Block(block) = supplied {
        note_block(pools, memory, route.pool(), block)?;
    }
    Ok(supplied)
}

fn note_block(pools: &Pools, memory: &Memory, pool: &Pool, block: Block) -> Result<()> {
    let owner = memory.heap_at(block.start).expect("a block has a heap");
    let (mut heap, node) = find_block(pools, owner, block.start)?;
    if !heap.extents().has_overflow_under(block) {
        return Ok(());
    }
    if !heap.is_for_graphs() {
        heap.notes_mut(node).has_overflowed = true;
    }
    drop(heap);
    note_overflow(pools, memory, pool);
    Ok(())
}

fn note_overflow(pools: &Pools, memory: &Memory, pool: &Pool) {
    static WARNED: Once = Once::new();
    for pool in [None, Some(pool)] {
        Statistics::of(pools, memory, pool).sample_off_device();
    }
    WARNED.call_once(|| {
        let cap = Size(memory.host_pages().overflow_cap(pool.budget()));
        warn(format_args!(
            "{} is out of memory, so blocks now overflow to the host, up to {cap}. Kernels reach that \
             part over the bus, 20 to 100 times more slowly, and the host cannot swap it out. The \
             statistic overflow_bytes says how much it is. This is said only once.",
            memory.device()
        ));
    });
}
