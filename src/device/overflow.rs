//! Serving a request that the device has no room for, with host pages for the part that is missing.
//!
//! A large block has its host pages to itself, and they leave its heap when it is freed. Small
//! blocks share theirs, in a heap that only this step reaches.

use std::sync::Once;
use std::time::Duration;

use super::describe::find_block;
use super::parts::{Block, Parts, Request};
use super::route::route_for_overflow;
use super::supply::{Reach, Supplied, supply};
use super::trim::{self, Patience};
use super::{fencing, statistics, tidy};
use crate::driver::host_memory;
use crate::driver::system::warn;
use crate::error::{Error, Result};
use crate::heap::Order;
use crate::memory::{Budget, IdleHostPages};
use crate::options::Limit;
use crate::policy::tuning::UNUSABLE_TAIL;
use crate::policy::{Effort, Strategy};
use crate::pools::Pool;
use crate::units::Size;

pub fn cap_in_bytes(cap: Limit) -> u64 {
    if cap == Limit::None { 0 } else { cap.bytes(host_memory::total()) }
}

/// Says why a pool with `strategy` could not overflow, if it could not.
pub fn check_support(parts: &Parts, strategy: &Strategy) -> Result<()> {
    let refusal = |cause: String| {
        Error::unsupported(format!("option 'overflow' cannot be used on {}: {cause}", parts.id))
    };
    if !parts.id.kind.is_gpu() {
        return Err(refusal("it is in host memory already".into()));
    }
    let probed = parts.context()?.enter().and_then(|_entry| parts.memory.host_pages().probe());
    probed.map_err(|cause| {
        refusal(format!("it needs host pages, from CUDA 12.2 or later, and has none: {cause}"))
    })?;
    if !strategy.has_pages() {
        return Err(refusal(format!("it needs the strategy pages, not {}", strategy.name())));
    }
    Ok(())
}

/// If it runs out of memory, the error says why no more could overflow.
pub fn allocate(parts: &Parts, request: &Request) -> Result<Block> {
    let pool = parts.pools.choose(request.pool, request.stream)?;
    trim::other_pools(parts, &pool)?;
    // It finds the host pages that other streams have finished with. What the driver refuses is
    // offered again at the next trim.
    let _ = tidy::heaps(parts, &parts.pools.heaps_of(pool.id()), fencing::Poll::Thorough);
    let headroom = Reach::of(parts, &pool, request).headroom;
    if let Supplied::Block(block) = attempt(parts, request, headroom)? {
        return Ok(block);
    }
    // Host pages that are idle, or will be, count towards the cap. And libraries may as well go
    // short of memory as this request.
    let wait = Duration::from_millis(pool.options().oom_wait_ms);
    trim::everything(parts, Patience::in_shortage(wait))?;
    parts.memory.wait_for_returns();
    parts.memory.release_idle_host_pages(IdleHostPages::ForOverflow)?;
    match attempt(parts, request, headroom)? {
        Supplied::Block(block) => Ok(block),
        Supplied::Short { .. } => match attempt(parts, request, UNUSABLE_TAIL)? {
            Supplied::Block(block) => Ok(block),
            Supplied::Short { cause, .. } => Err(cause),
        },
    }
}

/// Counts host pages that the caller makes for overflow itself, or has released.
pub fn count_foreign(parts: &Parts, default_pool: &Pool, change: i64) -> Result<()> {
    let count = || {
        let _turn = parts.turns.alone();
        parts.memory.host_pages().count_foreign(change)
    };
    // Idle host pages count towards the cap.
    count().or_else(|_| {
        parts.memory.release_idle_host_pages(IdleHostPages::ForOverflow)?;
        count()
    })?;
    statistics::note_overflow(parts, default_pool);
    if change > 0 {
        warn_once(parts, default_pool.budget());
    }
    Ok(())
}

fn attempt(parts: &Parts, request: &Request, headroom: u64) -> Result<Supplied> {
    let route = route_for_overflow(parts, request)?;
    let reach = Reach { headroom, to_host: route.pool().strategy().has_pages() };
    let turn = parts.turns.alone();
    let supplied = supply(parts, &turn, &route, request, Effort::Last, reach)?;
    if let Supplied::Block(block) = supplied {
        note_block(parts, route.pool(), block)?;
    }
    Ok(supplied)
}

fn note_block(parts: &Parts, pool: &Pool, block: Block) -> Result<()> {
    let owner = parts.memory.directory().owner(block.start).expect("a block has a heap");
    let (mut heap, node) = find_block(parts, owner.heap(), block.start)?;
    if !heap.extents().has_overflow_under(block) {
        return Ok(());
    }
    if heap.order() != Order::Graph {
        heap.notes_mut(node).has_overflowed = true;
    }
    drop(heap);
    statistics::note_overflow(parts, pool);
    warn_once(parts, pool.budget());
    Ok(())
}

fn warn_once(parts: &Parts, pool: &Budget) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        let cap = Size(parts.memory.host_pages().overflow_cap(pool));
        warn(format_args!(
            "{} is out of memory, so blocks now overflow to the host, up to {cap}. Kernels reach that \
             part over the bus, 20 to 100 times more slowly, and the host cannot swap it out. The \
             statistic overflow_bytes says how much it is. This is said only once.",
            parts.id
        ));
    });
}
