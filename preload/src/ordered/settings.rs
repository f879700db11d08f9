//! The calls that make, set, read, trim and destroy a memory pool. The driver has each call first,
//! and we follow once it has succeeded.

use super::pool::Quantity;
use super::table::{self, Entry};
use crate::vendor::{SUCCESS, Status, Vendor};

// CUDA and HIP number and lay out all of these alike.
const ALLOW_INTERNAL_DEPENDENCIES: u32 = 3;
const RELEASE_THRESHOLD: u32 = 4;
const RESERVED_CURRENT: u32 = 5;
const RESERVED_HIGH: u32 = 6;
const USED_CURRENT: u32 = 7;
const USED_HIGH: u32 = 8;
const NOT_MANAGED: u32 = 1;
pub const ON_DEVICE: u32 = 1;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Location {
    pub kind: u32,
    pub id: i32,
}

/// The start of the driver's struct. Older drivers want the last two to be zero.
#[repr(C)]
pub struct PoolProperties {
    kind: u32,
    export_kinds: u32,
    location: Location,
    for_windows: usize,
    most_bytes: usize,
    special_uses: u16,
}

#[repr(C)]
pub struct Access {
    location: Location,
    flags: u32,
}

pub fn create(
    mut out: Option<&mut usize>,
    properties: Option<&PoolProperties>,
    forward: impl FnOnce(Option<&mut usize>) -> Status,
) -> Status {
    let status = forward(out.as_deref_mut());
    if let (SUCCESS, Some(&mut handle), Some(pool)) = (status, out, properties) {
        let is_ordinary = (pool.kind, pool.export_kinds, pool.location.kind, pool.special_uses)
            == (NOT_MANAGED, 0, ON_DEVICE, 0);
        let home = is_ordinary.then_some((pool.location.id, pool.most_bytes));
        let mut table = table::lock();
        *table.entry(handle) = Entry { home, ..Entry::default() };
        table.void_routes();
    }
    status
}

/// The entry is taken out first, since another thread's new pool may get the handle at once.
pub fn destroy(handle: usize, forward: impl FnOnce() -> Status) -> Status {
    let entry = std::mem::take(table::lock().entry(handle));
    let status = forward();
    let mut table = table::lock();
    if status != SUCCESS {
        *table.entry(handle) = entry;
        return status;
    }
    table.void_routes();
    if let Some(pool) = entry.serving {
        table.note_release(&pool);
        drop(table);
        pool.release();
    }
    status
}

/// Follows a call that chooses a device's current pool.
pub fn chosen(status: Status) -> Status {
    table::lock().void_routes();
    status
}

/// `value` reads the attribute's new value, which has so many bytes.
pub fn attribute_set(handle: usize, attribute: u32, value: impl FnOnce(usize) -> u64) {
    let mut table = table::lock();
    let entry = table.entry(handle);
    match (attribute, &entry.serving) {
        (RELEASE_THRESHOLD, _) => entry.threshold = Some(value(size_of::<u64>())),
        (RESERVED_HIGH, Some(pool)) => pool.reset_peak(Quantity::Reserved),
        (USED_HIGH, Some(pool)) => pool.reset_peak(Quantity::Used),
        // On a full card the allocator makes one stream wait for another.
        (ALLOW_INTERNAL_DEPENDENCIES, _) => {
            entry.is_left_to_driver = value(size_of::<i32>()) == 0;
            table.void_routes();
        }
        _ => {}
    }
}

/// What to add to the driver's answer, if the attribute is a counter of a pool that we serve.
pub fn our_part(handle: usize, attribute: u32) -> Option<u64> {
    let pool = table::lock().entry(handle).serving.clone()?;
    match attribute {
        RESERVED_CURRENT => Some(pool.figures(Quantity::Reserved).0),
        RESERVED_HIGH => Some(pool.figures(Quantity::Reserved).1),
        USED_CURRENT => Some(pool.figures(Quantity::Used).0),
        USED_HIGH => Some(pool.figures(Quantity::Used).1),
        _ => None,
    }
}

pub fn trim(handle: usize, keep: usize, status: Status) -> Status {
    let pool = (status == SUCCESS).then(|| table::lock().entry(handle).serving.clone());
    pool.flatten().inspect(|pool| pool.allocator.trim(pool.id, keep));
    status
}

/// No access is taken away. A GPU with no context gets its access once it has one.
pub fn access_set(vendor: &dyn Vendor, grants: &[Access]) {
    for Access { location, flags } in grants {
        if *flags != 0 && location.kind == ON_DEVICE && vendor.has_context(location.id) {
            super::open_to(vendor, location.id);
        }
    }
}
