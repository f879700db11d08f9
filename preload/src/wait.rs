//! Waits for the device as the driver's own free would.

#![deny(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::pool::{self, Place, Pool};
use crate::vendor::{Context, OUT_OF_MEMORY, PEER_ACCESS_ALREADY_ENABLED, SUCCESS, Status, Vendor};
use crate::{allocator, capture, pools, process};

/// Small enough to fit in memory that the driver already has.
const PROBE_BYTES: usize = 512;

/// A context, and a device whose memory it may use. Every context may use pinned memory.
static USERS: Mutex<Vec<(Context, Option<i32>)>> = Mutex::new(Vec::new());
/// Work can be queued in contexts that we cannot list.
static HAS_HIDDEN_CONTEXTS: AtomicBool = AtomicBool::new(false);
static HAS_SEVERAL_GPUS: AtomicBool = AtomicBool::new(false);

pub fn note_hidden_contexts() {
    HAS_HIDDEN_CONTEXTS.store(true, Relaxed);
}

pub fn has_hidden_contexts() -> bool {
    HAS_HIDDEN_CONTEXTS.load(Relaxed)
}

/// `context` can queue work, on the plain allocations of device `owner` if there is one.
pub fn note_user(vendor: &dyn Vendor, context: Context, owner: Option<i32>) {
    process::note_use();
    let mut users = USERS.lock();
    users.retain(|&user| user != (context, owner) && !vendor.is_destroyed(user.0));
    users.push((context, owner));
    if users.iter().any(|(user, _)| user.device != context.device) {
        HAS_SEVERAL_GPUS.store(true, Relaxed);
    }
}

#[inline]
pub fn has_seen_several_gpus() -> bool {
    HAS_SEVERAL_GPUS.load(Relaxed)
}

/// A GPU can copy a block without peer access, and then our free would not wait for it. The free of
/// such a block is left to the driver.
pub fn note_copy(vendor: &dyn Vendor, ends: [usize; 2], stream: usize) {
    let Some(copier) = vendor.stream_device(stream) else { return };
    for address in ends {
        let owner = pools::lock().blocks.around(address).map(|block| block.pool.clone());
        let is_unawaited = |pool: &Pool| {
            pool.place == Place::Device
                && !pool.is_carved
                && pool.context.device != copier
                && other_users(pool).iter().all(|user| user.device != copier)
        };
        if owner.is_some_and(|pool| is_unawaited(&pool)) {
            pools::lock().mark(address);
        }
    }
}

pub fn has_seen_context_on(device: i32) -> bool {
    USERS.lock().iter().any(|(context, _)| context.device == device)
}

/// The allocator, whose calls we do not see, may have enabled the access before the program.
pub fn has_peer_access(status: Status) -> bool {
    matches!(status, SUCCESS | PEER_ACCESS_ALREADY_ENABLED)
}

/// The thread's context has been given access to the plain allocations of device `owner`.
pub fn note_peer(vendor: &dyn Vendor, owner: i32) {
    let Some(context) = vendor.current() else {
        return;
    };
    note_user(vendor, context, Some(owner));
    // The driver's peer access does not reach mapped pages.
    if let Ok(allocator) = allocator::load()
        && pool::strategy(allocator) == "pages"
    {
        let kind = vendor.kind();
        let device = |index| allocator::Device { kind, index };
        if (allocator.peer_enable)(device(context.device), device(owner)) != allocator::VRALLOC_OK {
            process::give_up(&allocator.error());
        }
    }
}

/// The contexts besides its own whose work may use a block of `pool`.
fn other_users(pool: &Pool) -> Vec<Context> {
    let mut users: Vec<Context> = (USERS.lock().iter())
        .filter(|&&(_, owner)| pool.place == Place::Pinned || owner == Some(pool.context.device))
        .map(|&(context, _)| context)
        .collect();
    if pool.place == Place::Pinned {
        let same_vendor = |other: &Pool| other.vendor.kind() == pool.vendor.kind();
        let pools = pools::all().into_iter().filter(|other| same_vendor(other));
        users.extend(pools.map(|other| other.context));
        // The driver does not wait for the other contexts of the same GPU.
        users.retain(|user| user.device != pool.context.device);
        users.extend(pool.vendor.current());
    }
    users.retain(|&user| user != pool.context && !pool.vendor.is_destroyed(user));
    users.sort_by_key(|user| (user.device, user.id));
    users.dedup();
    users
}

/// Whether a fence on the pool's context covers all work that may use its blocks.
pub fn has_one_user(pool: &Pool) -> bool {
    !has_hidden_contexts() && other_users(pool).is_empty()
}

/// Blocks until no queued work can use a block of `pool`. A failure is what the driver's free would
/// have returned.
pub fn for_users(pool: &Pool) -> Status {
    let vendor = pool.vendor;
    let mut status = for_context(vendor, pool.context);
    for user in other_users(pool) {
        if status == SUCCESS {
            status = for_context(vendor, user);
        }
    }
    status
}

fn for_context(vendor: &dyn Vendor, context: Context) -> Status {
    vendor.within(context, &mut || {
        let may_synchronize = !has_hidden_contexts();
        let synchronized =
            may_synchronize.then(|| capture::excluding(context, || vendor.synchronize()));
        synchronized.flatten().unwrap_or_else(|| probe(vendor))
    })
}

/// Has the driver free a block of our own, in the caller's capture mode. That waits where the
/// program's free would have waited, and fails where it would have failed.
#[cold]
fn probe(vendor: &dyn Vendor) -> Status {
    let had_error = vendor.has_error();
    let status = probe_with(vendor, false);
    if status != OUT_OF_MEMORY {
        return status;
    }
    if !had_error {
        vendor.clear_error();
    }
    // The card is full, and a pinned free waits too.
    probe_with(vendor, true)
}

fn probe_with(vendor: &dyn Vendor, is_pinned: bool) -> Status {
    let mut block = Err(OUT_OF_MEMORY);
    vendor.relaxed(&mut || block = vendor.allocate(PROBE_BYTES, is_pinned));
    let address = match block {
        Ok(address) => address,
        Err(status) => return status,
    };
    let status = vendor.free(address, is_pinned);
    if status != SUCCESS {
        vendor.relaxed(&mut || _ = vendor.free(address, is_pinned));
    }
    status
}
