//! Getting a heap the memory that one request needs, without blocking the host.

mod assemble;
mod attempt;
mod holes;
mod host_part;
mod refill;
mod survey;
mod takeover;

use attempt::Attempt;

use super::parts::{Block, Parts, Request, Turn};
use super::route::Route;
use crate::driver::Place;
use crate::error::{Error, ErrorKind, Result};
use crate::policy::tuning::{DEVICE_PER_HEADROOM, HEADROOM};
use crate::policy::{Effort, Reuse, pinned_segment_size, segment_size};
use crate::pools::Pool;
use crate::range::Stamp;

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
    pub fn of(parts: &Parts, pool: &Pool, request: &Request) -> Reach {
        let headroom = HEADROOM.min(parts.total_bytes / DEVICE_PER_HEADROOM);
        let headroom = if parts.may_overflow(pool, request) { headroom } else { 0 };
        Reach { headroom, to_host: false }
    }
}

pub fn supply(
    parts: &Parts,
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
    let mut attempt = Attempt::new(parts, turn, route, request.block, effort, reach, &stream);
    match in_order_of_cost(&mut attempt) {
        Ok(block) => {
            let live = parts.pools.heaps().figures_of(route.pool()).live;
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

fn in_order_of_cost(attempt: &mut Attempt<'_>) -> Result<Block> {
    if let Some(block) = refill::in_place(attempt) {
        return Ok(block);
    }
    if let Some(block) = holes::in_own_heap(attempt)? {
        return Ok(block);
    }
    if let Some(block) = holes::as_guest(attempt) {
        return Ok(block);
    }
    if let Some(block) = takeover::idle_extents(attempt)? {
        return Ok(block);
    }
    let grown = match attempt.pool().strategy().has_pages() {
        true => assemble::from_pages(attempt),
        false => add_plain_allocation(attempt),
    };
    grown.or_else(|error| holes::in_any_heap(attempt).ok_or(error))
}

fn add_plain_allocation(attempt: &mut Attempt<'_>) -> Result<Block> {
    let (memory, need) = (&attempt.parts().memory, attempt.need());
    let len = match attempt.pool().strategy().reuse() {
        Reuse::Split if memory.place() == Place::Pinned => {
            let held = attempt.pool().budget().reserved();
            pinned_segment_size(need.hole_len, held, attempt.family().live, attempt.is_tight())
        }
        Reuse::Split => segment_size(need.hole_len, attempt.is_tight()),
        Reuse::Whole | Reuse::Never => need.hole_len,
    };
    let extent = memory.allocate_plain(attempt.pool().budget(), need.class, len);
    let extent = extent.inspect_err(|_| attempt.note_lack(len))?;
    let mut heap = attempt.heap();
    let hole = attempt.add_extents(&mut heap, vec![extent], Stamp::default());
    Ok(attempt.place(heap, hole))
}
