//! Allocation and free. `forward` always makes the program's call to the driver.

#![deny(unsafe_code)]

use std::sync::Arc;

use crate::allocator::{self, Device, VRALLOC_OK, VRALLOC_OUT_OF_MEMORY};
use crate::blocks::State;
use crate::footprint::{self, BYTES_PER_LOOK, Cache, Footprint, Growth};
use crate::ordered::{self, Refusal};
use crate::pool::{Place, Pool};
use crate::pools::{self, Block};
use crate::vendor::{OUT_OF_MEMORY, STRAY_ADDRESS, SUCCESS, Status, Vendor, is_default_stream};
use crate::{capture, hints, hook, process, summary, wait};

/// No driver grants this much, and asking gives its own out-of-memory result.
const IMPOSSIBLE_BYTES: usize = 1 << 60;
const LEGACY_STREAM: usize = 0;
pub const ON_GPU: &[Place] = &[Place::Device, Place::Overflow];

/// The pinned flags that change nothing where addresses are unified: portable and mapped.
const PLAIN_PINNED_FLAGS: u32 = 1 | 2;

pub struct Request<'a> {
    place: Place,
    bytes: usize,
    flags: u32,
    out: Option<&'a mut usize>,
}

impl<'a> Request<'a> {
    pub fn device(out: Option<&'a mut usize>, bytes: usize) -> Self {
        Self { place: Place::Device, ..Self::pinned(out, bytes, 0) }
    }

    pub fn pinned(out: Option<&'a mut usize>, bytes: usize, flags: u32) -> Self {
        Self { place: Place::Pinned, bytes, flags, out }
    }
}

/// `forward` takes the size to ask for.
pub fn allocate(
    vendor: &'static dyn Vendor,
    request: Request,
    mut forward: impl FnMut(Option<&mut usize>, usize) -> Status,
) -> Status {
    let Request { place, bytes, flags, mut out } = request;
    // Whether an allocation is legal during a capture is for the driver to say.
    if let Some(out) = out.as_deref_mut()
        && bytes != 0
        && flags & !PLAIN_PINNED_FLAGS == 0
        && !capture::is_under_way()
        && let Some(pool) = pools::current(vendor, place)
        // After a kernel has failed, so does this call, and so must the allocation.
        && vendor.capture_status(LEGACY_STREAM).is_some()
        && !pool.can_never_hold(bytes)
    {
        if pool.is_on_gpu() {
            hints::note_allocation();
        }
        match serve_somehow(&pool, bytes, flags) {
            Ok(address) => {
                *out = address;
                return SUCCESS;
            }
            // The real size could succeed, past a limit that the user set.
            Err(VRALLOC_OUT_OF_MEMORY) if pool.has_limit() => {
                return forward(Some(out), IMPOSSIBLE_BYTES);
            }
            Err(_) => {}
        }
    }
    if place != Place::Pinned {
        make_room_outside(vendor, bytes);
    }
    pass(vendor, bytes, || forward(out.as_deref_mut(), bytes))
}

/// For a stream-ordered allocation from the driver's `pool`, or from the current one.
#[inline]
pub fn allocate_on(
    vendor: &dyn Vendor,
    mut out: Option<&mut usize>,
    bytes: usize,
    pool: Option<usize>,
    stream: usize,
    mut forward: impl FnMut(Option<&mut usize>, usize) -> Status,
) -> Status {
    if let Some(out) = out.as_deref_mut() {
        let served = ordered::allocate(vendor, bytes, pool, stream, |device, pool, allocate| {
            carve(vendor, device, pool, bytes, allocate)
        });
        match served {
            Ok(address) => {
                *out = address;
                return SUCCESS;
            }
            Err(Refusal::OutOfMemory) => return forward(Some(out), IMPOSSIBLE_BYTES),
            Err(Refusal::NotOurs) => {}
        }
    }
    pass_sized(vendor, bytes, || forward(out.as_deref_mut(), bytes))
}

/// Allocates from a pool that splits its memory. Nothing tells beforehand whether that will grow, so
/// room is made before a large request, and after a small one that has grown.
#[inline]
fn carve(
    vendor: &dyn Vendor,
    device: i32,
    pool: u64,
    bytes: usize,
    allocate: &dyn Fn() -> Result<allocator::Block, i32>,
) -> Result<allocator::Block, i32> {
    if bytes >= BYTES_PER_LOOK
        && let Some(footprint) = footprint::of(device)
        && footprint.has_hoarder_besides(pool)
        && let Ok(allocator) = allocator::load()
        && let Some(bytes @ 1..) = bytes.checked_sub(allocator::idle_bytes(&allocator.stats(pool)))
    {
        make_room(vendor, device, footprint, Growth::Of { pool, bytes });
    }
    let (block, has_grown) = hook::noting_growth(allocate);
    if has_grown && block.is_ok() {
        summary::count_miss();
        if let Some(footprint) = footprint::of(device) {
            make_room(vendor, device, footprint, Growth::Of { pool, bytes: 0 });
        }
    }
    block
}

/// Allocates a whole driver allocation.
fn take_whole(pool: &Pool, bytes: usize) -> Result<allocator::Block, i32> {
    if let Some(footprint) = pool.footprint()
        && !pool.will_reuse(bytes)
        && footprint.is_look_due(bytes)
    {
        make_room(pool.vendor, pool.context.device, footprint, Growth::Whole(bytes));
    }
    let (block, has_grown) = hook::noting_growth(|| pool.allocate(bytes));
    block.inspect(|_| _ = has_grown.then(summary::count_miss))
}

#[cold]
fn make_room(vendor: &dyn Vendor, index: i32, footprint: &Footprint, growth: Growth) {
    let is_here = |pool: &Arc<Pool>| pool.is_on_gpu() && pool.context.device == index;
    let plain = pools::all().into_iter().filter(is_here).map(|pool| pool as Arc<dyn Cache>);
    let caches: Vec<_> = plain.chain(ordered::caches(index)).collect();
    if let Some(Ok(allocator)) = (!caches.is_empty()).then(allocator::load) {
        let device = Device { kind: vendor.kind(), index };
        footprint.make_room(vendor, (allocator, device), caches, growth);
    }
}

fn serve_somehow(pool: &Arc<Pool>, bytes: usize, flags: u32) -> Result<usize, i32> {
    let is_short = |served: &Result<usize, i32>| *served == Err(VRALLOC_OUT_OF_MEMORY);
    let mut served = Err(VRALLOC_OUT_OF_MEMORY);
    if !pool.should_spill(bytes) {
        served = serve(pool, bytes, flags);
    }
    if is_short(&served) && give_back_all() && !pool.should_spill(bytes) {
        served = serve(pool, bytes, flags);
    }
    if is_short(&served)
        && pool.spills
        && let Some(spill) = pools::current(pool.vendor, Place::Overflow)
    {
        served = serve(&spill, bytes, flags);
    }
    served
}

/// Empties every cache, and says whether there was anything in one.
#[cold]
pub fn give_back_all() -> bool {
    let mut pools = pools::all();
    pools.retain(|pool| pool.has_cache());
    pools.iter().for_each(|pool| pool.give_back());
    ordered::give_back_all() || !pools.is_empty()
}

fn serve(pool: &Arc<Pool>, bytes: usize, flags: u32) -> Result<usize, i32> {
    loop {
        let block = match pool.is_carved {
            true => {
                carve(pool.vendor, pool.context.device, pool.id(), bytes, &|| pool.allocate(bytes))
            }
            false => take_whole(pool, bytes),
        };
        let (address, size) = block.map(|block| (block.ptr as usize, block.size))?;
        let mut registry = pools::lock();
        let previous = registry.blocks.around(address);
        if previous.is_some_and(|old| old.marked && old.state == State::Freed) {
            pool.retire(address);
            continue;
        }
        registry.add(Block {
            address,
            requested: bytes,
            size,
            pool: pool.clone(),
            state: State::Live,
            flags,
            marked: false,
        });
        drop(registry);
        // Giving back waits for the device, which an allocation must not do.
        if pool.is_in_the_way_after_allocating(size)
            && capture::excluding(pool.context, || pool.vendor.is_idle(pool.context))
                == Some(Some(true))
        {
            pool.give_back();
        }
        return Ok(address);
    }
}

/// For an allocation of unknown size that the driver serves itself.
pub fn pass_allocation(vendor: &dyn Vendor, forward: impl FnMut() -> Status) -> Status {
    make_room_outside(vendor, usize::MAX);
    pass(vendor, 0, forward)
}

pub fn pass_sized(vendor: &dyn Vendor, bytes: usize, forward: impl FnMut() -> Status) -> Status {
    make_room_outside(vendor, bytes);
    pass(vendor, bytes, forward)
}

fn pass(vendor: &dyn Vendor, bytes: usize, forward: impl FnMut() -> Status) -> Status {
    pools::lock().usage.passed += 1;
    with_room_for(vendor, bytes, forward)
}

fn make_room_outside(vendor: &dyn Vendor, bytes: usize) {
    if !capture::is_under_way()
        && let Some(context) = vendor.current()
        && let Some(footprint) = footprint::of(context.device)
        && footprint.note_outside(bytes)
    {
        make_room(vendor, context.device, footprint, Growth::Whole(0));
    }
}

/// For any call that takes device memory and changes nothing when it finds too little.
#[inline]
pub fn with_room(vendor: &dyn Vendor, forward: impl FnMut() -> Status) -> Status {
    with_room_for(vendor, 0, forward)
}

/// Emptying the caches waits for the device, so that is not done for more than the card has.
#[inline]
fn with_room_for(vendor: &dyn Vendor, bytes: usize, mut forward: impl FnMut() -> Status) -> Status {
    let may_fit = || bytes == 0 || vendor.memory().is_none_or(|memory| bytes <= memory.total);
    let had_error = vendor.has_error();
    let status = forward();
    if status == OUT_OF_MEMORY && may_fit() && give_back_all() {
        if !had_error {
            vendor.clear_error();
        }
        return forward();
    }
    status
}

/// `places` are those that this entry point frees. `forward` takes the address to free.
pub fn free(
    vendor: &dyn Vendor,
    places: &[Place],
    address: usize,
    forward: impl FnOnce(usize) -> Status,
) -> Status {
    match claim(places, address) {
        Ok(block) if try_free_async(&block) => SUCCESS,
        Ok(block) => wait_and_free(&block),
        Err(address) if places.contains(&Place::Device) => {
            free_other(vendor, address, None, forward)
        }
        Err(address) => forward(address),
    }
}

/// For an address that is no plain block of ours.
fn free_other(
    vendor: &dyn Vendor,
    address: usize,
    stream: Option<usize>,
    forward: impl FnOnce(usize) -> Status,
) -> Status {
    match ordered::block_around(address) {
        Some(block) => ordered::free(vendor, &block, address, stream, forward),
        None if address != 0 && ordered::is_in_segment(address) => forward(STRAY_ADDRESS),
        None => forward(address),
    }
}

/// The stream-ordered free, which also takes plain allocations.
#[inline]
pub fn free_on(
    vendor: &dyn Vendor,
    address: usize,
    stream: usize,
    forward: impl FnOnce(usize) -> Status,
) -> Status {
    if ordered::free_quickly(vendor, address, stream) {
        return SUCCESS;
    }
    match claim(ON_GPU, address) {
        Ok(block) => free_plain_on(vendor, &block, stream, forward),
        Err(address) => free_other(vendor, address, Some(stream), forward),
    }
}

fn free_plain_on(
    vendor: &dyn Vendor,
    block: &Block,
    stream: usize,
    forward: impl FnOnce(usize) -> Status,
) -> Status {
    if vendor.capture_status(stream) != Some(false) {
        // The driver refuses a bad stream, and a graph can free only its own allocations.
        unclaim(block);
        return forward(STRAY_ADDRESS);
    }
    let (pool, address) = (&block.pool, block.address);
    let mut free = |stream| free_later(block, || (pool.allocator.free_on)(address, stream));
    // The allocator would take a default stream for that of the block's device.
    if is_default_stream(stream) && vendor.stream_device(stream) != Some(pool.context.device) {
        let status = vendor.with_stream_behind(stream, &mut free);
        if status != SUCCESS {
            unclaim(block);
            return status;
        }
    } else {
        free(stream);
    }
    pool.settle_after_freeing(block.size);
    SUCCESS
}

/// Takes the right to free a block, or gives the address that the driver should see.
fn claim(places: &[Place], address: usize) -> Result<Block, usize> {
    pools::block_around(address).ok_or(address)?;
    let mut registry = pools::lock();
    let block = registry.blocks.around(address).ok_or(STRAY_ADDRESS)?;
    let is_ours_to_free = block.address == address && places.contains(&block.pool.place);
    if !is_ours_to_free || block.state != State::Live {
        return Err(STRAY_ADDRESS);
    }
    block.state = State::Freeing;
    Ok(block.clone())
}

fn unclaim(block: &Block) {
    if let Some(entry) = pools::lock().blocks.around(block.address) {
        entry.state = State::Live;
    }
}

fn try_free_async(block: &Block) -> bool {
    let pool = &block.pool;
    if !pool.frees_async || block.marked || !wait::has_one_user(pool) {
        return false;
    }
    let free = || free_later(block, || (pool.allocator.free)(block.address));
    let freed = capture::excluding(pool.context, free);
    if freed.is_some() {
        pool.settle_after_freeing(block.size);
    }
    freed.is_some()
}

/// `free` is a call of the allocator that orders the block's reuse after queued work.
fn free_later(block: &Block, free: impl FnOnce() -> i32) {
    pools::lock().set_freed(block);
    if free() != VRALLOC_OK {
        process::give_up(&block.pool.allocator.error());
    }
    block.pool.note_cached(block.size, false);
}

fn wait_and_free(block: &Block) -> Status {
    let pool = &block.pool;
    match wait::for_users(pool) {
        SUCCESS => {
            pools::lock().set_freed(block);
            if block.marked || pool.has_retired() {
                return_to_driver(pool, block.address);
            } else {
                (pool.allocator.free_idle)(block.address);
                pool.note_cached(block.size, !capture::is_under_way());
            }
        }
        // There was no room for the probe. Freeing the block itself makes the driver wait.
        OUT_OF_MEMORY if !pool.is_carved => {
            pool.vendor.clear_error();
            pools::lock().set_freed(block);
            return_to_driver(pool, block.address);
        }
        status => {
            unclaim(block);
            return status;
        }
    }
    pool.settle_after_freeing(block.size);
    SUCCESS
}

/// Ends the driver's allocation, and with it its IPC handles, its id and its attributes.
#[cold]
fn return_to_driver(pool: &Pool, address: usize) {
    (pool.allocator.free_idle)(address);
    pool.give_back();
    let mut registry = pools::lock();
    // If another thread got the block in between, the entry tells it to retire the block.
    if pool.allocator.block_around(address).is_none() {
        registry.blocks.remove_freed(address);
    }
}
