//! From a call's stream and pool to the allocator's pool. Each thread remembers its answers, so a
//! cached allocation takes no lock of ours.

use std::cell::Cell;

use super::table;
use crate::allocator::Device;
use crate::vendor::{Vendor, is_default_stream};
use crate::{process, wait};

const REMEMBERED: usize = 64;

#[derive(Clone, Copy)]
pub struct Route {
    pub device: Device,
    pub pool: u64,
}

#[derive(Clone, Copy, PartialEq)]
struct Question {
    epoch: u64,
    stream: usize,
    /// `None` is the current pool of the stream's GPU.
    pool: Option<usize>,
    /// The thread's context, on which the meaning of a default stream depends.
    context: usize,
}

type Answer = (Question, Option<Route>);

thread_local! {
    static ANSWERS: [Cell<Option<Answer>>; REMEMBERED] =
        const { [const { Cell::new(None) }; _] };
}

/// `None` if the driver should have the call.
#[inline]
pub fn find(vendor: &dyn Vendor, pool: Option<usize>, stream: usize) -> Option<Route> {
    let context = if is_default_stream(stream) { vendor.context_handle() } else { 0 };
    let question = Question { epoch: table::epoch(), stream, pool, context };
    // Handles are addresses, whose low bits are alike. The product's high bits are not.
    let mixed = (stream ^ pool.unwrap_or(0) ^ context).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let slot = mixed >> (usize::BITS - REMEMBERED.ilog2());
    match ANSWERS.with(|answers| answers[slot].get()) {
        Some((asked, route)) if asked == question => route,
        _ => {
            let route = work_out(vendor, pool, stream)?;
            ANSWERS.with(|answers| answers[slot].set(Some((question, route))));
            route
        }
    }
}

/// The outer `None` is a failure that need not last.
#[cold]
fn work_out(vendor: &dyn Vendor, pool: Option<usize>, stream: usize) -> Option<Option<Route>> {
    if !process::serves_ordered_calls() {
        return Some(None);
    }
    let device = vendor.stream_device(stream)?;
    let handle = pool.or_else(|| vendor.current_pool(device))?;
    let Some(pool) = table::serve(vendor, handle, device) else { return Some(None) };
    // We do not see a green context end.
    if !is_default_stream(stream) && !wait::has_hidden_contexts() {
        table::lock().attach(&pool, stream);
    }
    Some(Some(Route { device: pool.device, pool: pool.id }))
}
