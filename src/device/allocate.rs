//! An allocation that the [cached path](super::cached) could not serve, from the cheapest step to
//! the last resort.

use super::request::{Block, Request};
use super::route::{Route, route};
use super::supply::{Reach, Supplied, supply};
use super::{backlog, fencing, last_resort, tidy};
use crate::error::Result;
use crate::memory::Memory;
use crate::order::Streams;
use crate::policy::Effort;
use crate::pools::{Pools, Shortcuts};

/// Each step is tried only if those before it fail.
#[cold]
#[inline(never)]
pub fn slowly(
    streams: &Streams,
    pools: &Pools,
    memory: &Memory,
    shortcuts: &Shortcuts,
    request: &Request,
) -> Result<Block> {
    let route = route(streams, pools, shortcuts, request)?;
    if let Some(block) = from_own_heap(pools, &route, request) {
        return Ok(block);
    }
    backlog::empty_released_pools(pools, memory, &tidy::some_heaps(pools, memory));
    let reach = Reach::of(memory, route.pool(), request);
    let supplied = supply(pools, memory, &pools.turn(), &route, request, Effort::Usual, reach)?;
    let is_in_order = route.is_in_order();
    let pool = route.end();
    let block = match supplied {
        Supplied::Block(block) => block,
        Supplied::Short { cause, .. } if request.is_optional => return Err(cause),
        Supplied::Short { .. } => {
            last_resort::allocate(streams, pools, memory, shortcuts, request, &pool)?
        }
    };
    // That waits for the device, so only a pool whose strategy the program has chosen does it here.
    if is_in_order && pool.options().strategy.is_some() {
        backlog::free_outgrown_allocations(pools, memory, &pool);
    }
    Ok(block)
}

/// A hole that the heap has, or that a pending free leaves once it is found to have finished.
fn from_own_heap(pools: &Pools, route: &Route<'_>, request: &Request) -> Option<Block> {
    let place = || {
        let mut heap = route.heap();
        heap.place(request.block).map(|placed| route.finish(pools, heap, placed))
    };
    place().or_else(|| {
        fencing::poll_pending(pools, route.index(), fencing::Poll::Quick).then(place)?
    })
}
