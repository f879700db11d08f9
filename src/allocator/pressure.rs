//! What follows when a device has no room: callbacks, neighbours, parked blocks, and last of all overflow.

use super::Allocator;
use super::thread::THREAD;
use crate::device::{Block, Device, PoolId, Request};
use crate::error::{Error, ErrorKind, Result};
use crate::parking::Urgency;

pub(super) fn obtain(allocator: &Allocator, device: &Device, request: &Request) -> Result<Block> {
    // A job that lives on parking comes here many times in a step, so it empties no cache.
    while !request.is_optional && allocator.has_parked_blocks(device) {
        match try_device(device, &Request { is_optional: true, ..*request }) {
            outcome if !is_short(&outcome) => return outcome,
            _ if allocator.evict_for(device, request, Urgency::Early) => {}
            _ => break,
        }
    }
    match try_device(device, request) {
        outcome if is_short(&outcome) && !request.is_optional => {
            relieve(allocator, device, request)
        }
        outcome => outcome,
    }
}

fn try_device(device: &Device, request: &Request) -> Result<Block> {
    THREAD.with(|thread| device.allocate_slowly(&thread.shortcuts, request))
}

fn is_short<T>(outcome: &Result<T>) -> bool {
    outcome.as_ref().is_err_and(Error::is_out_of_memory)
}

/// For a request that [`try_device`] has just found no room for.
#[cold]
fn relieve(allocator: &Allocator, device: &Device, request: &Request) -> Result<Block> {
    let mut outcome = Err(Error::new(ErrorKind::OutOfMemory, "the device is full"));
    let mut retry = || {
        outcome = try_device(device, request);
        !is_short(&outcome)
    };
    let is_done = allocator.watchers.pressure_callbacks.any(|make_room| {
        make_room(device.id, request.block.bytes);
        retry()
    });
    let may_overflow = device.may_overflow(request);
    let can_neighbours_help = || device.is_short_of_free_memory(request);
    if !is_done {
        ask_neighbours(allocator, device, !may_overflow, can_neighbours_help, retry);
    }
    let mut may_wait = true;
    while is_short(&outcome)
        && (allocator.evict_for(device, request, Urgency::Late)
            || (std::mem::take(&mut may_wait) && allocator.wait_for_evictions(device)))
    {
        outcome = try_device(device, request);
    }
    let mut of_overflow = None;
    if is_short(&outcome) && may_overflow {
        outcome = device.allocate_overflowing(request);
        if is_short(&outcome) && allocator.trim_parking(device) {
            outcome = device.allocate_overflowing(request);
        }
        of_overflow = outcome.clone().err();
        let own = allocator.caretaker_of(device);
        if let Some((device, caretaker)) = own.filter(|_| allocator.gives_advice && outcome.is_ok())
        {
            caretaker.note_overflow(device);
        }
    }
    if is_short(&outcome) && may_overflow {
        // The steps before were cut short, on the strength of the overflow to come.
        let request = &Request { may_overflow: false, ..*request };
        ask_neighbours(allocator, device, true, can_neighbours_help, || true);
        outcome = try_device(device, request);
    }
    if is_short(&outcome) {
        device.count_out_of_memory(request);
        return Err(allocator.refuse(device, request, of_overflow));
    }
    outcome
}

pub(super) fn wake(allocator: &Allocator, device: &Device, pool: PoolId) -> Result<()> {
    let mut outcome = device.wake(pool);
    if is_short(&outcome) {
        let retry = || {
            outcome = device.wake(pool);
            !is_short(&outcome)
        };
        ask_neighbours(allocator, device, true, || true, retry);
    }
    outcome
}

fn ask_neighbours(
    allocator: &Allocator,
    device: &Device,
    is_last_hope: bool,
    can_help: impl FnOnce() -> bool,
    retry: impl FnMut() -> bool,
) {
    let is_wanted = allocator.options().is_ok_and(|options| options.neighbours);
    let own = allocator.caretaker_of(device);
    if let Some((_, caretaker)) = own.filter(|_| is_wanted && device.id.kind.is_gpu() && can_help())
    {
        caretaker.ask(device, is_last_hope, retry);
    }
}
