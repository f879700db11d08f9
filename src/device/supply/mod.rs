//! Getting a heap the memory that one request needs, without blocking the host.

mod assemble;
mod attempt;
mod holes;
mod host_part;
mod plain;
mod refill;
mod survey;
mod takeover;

use attempt::Attempt;

use super::overflow;
use super::request::{Block, Request};
use super::route::Route;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Memory;
use crate::policy::Effort;
use crate::pools::{Pool, Pools, Turn};

pub enum Supplied {
    Block(Block),
    /// There was no room for `lack` more bytes. Zero means that the driver refused all the same.
    Short {
        lack: u64,
        cause: Error,
    },
}

/// How far an attempt may go for new memory.
#[derive(Clone, Copy)]
pub struct Reach {
    /// What it leaves free on the device.
    pub headroom: u64,
    /// Host pages make up the rest.
    pub to_host: bool,
}

impl Reach {
    /// That of an ordinary attempt.
    pub fn of(memory: &Memory, pool: &Pool, request: &Request) -> Reach {
        let may_overflow = overflow::is_allowed(memory, pool, request);
        let headroom = if may_overflow { memory.headroom() } else { 0 };
        Reach { headroom, to_host: false }
    }
}

pub fn supply(
    pools: &Pools,
    memory: &Memory,
    turn: &Turn<'_>,
    route: &Route<'_>,
    request: &Request,
    effort: Effort,
    reach: Reach,
) -> Result<Supplied> {
    let mut heap = route.heap();
    if !heap.reserve_bookkeeping() {
        return Err(Error::new(
            ErrorKind::OutOfMemory,
            "the host has no memory left to describe another block",
        ));
    }
    let stream = heap.stream().clone();
    drop(heap);
    let _entry = stream.context.enter()?;
    let mut attempt =
        Attempt::new((pools, memory), turn, route, request.block, effort, reach, &stream);
    let block = match route.pool().strategy().has_pages() {
        true => pages_in_order_of_cost(&mut attempt),
        false => plain::in_order_of_cost(&mut attempt),
    };
    match block.or_else(|error| holes::in_any_heap(&attempt).ok_or(error)) {
        Ok(block) => {
            let live = pools.heaps().figures_of(route.pool()).live;
            route.pool().growth().note_live(live);
            let is_roomy = attempt.was_roomy();
            route.heap().fit_fences_to(is_roomy, route.pool().may_skip_fences());
            Ok(Supplied::Block(block))
        }
        Err(cause) if cause.is_out_of_memory() => {
            Ok(Supplied::Short { lack: attempt.lack(), cause })
        }
        Err(error) => Err(error),
    }
}

fn pages_in_order_of_cost(attempt: &mut Attempt<'_>) -> Result<Block> {
    if let Some(block) = refill::in_place(attempt).or_else(|| holes::in_own_heap(attempt, u64::MAX))
    {
        return Ok(block);
    }
    if let Some(block) = holes::behind_a_wait(attempt)?.or_else(|| holes::as_guest(attempt)) {
        return Ok(block);
    }
    let taken = takeover::idle_extents(attempt, takeover::best_pages)?;
    taken.map_or_else(|| assemble::from_pages(attempt), Ok)
}
