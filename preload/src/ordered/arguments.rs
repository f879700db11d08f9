//! The pool calls that pass values by pointer. Each of these takes the status of the driver's call,
//! and is safe if its other arguments were that call's.

#![allow(unsafe_code, clippy::missing_safety_doc)]

use super::settings::{self, Access};
use crate::vendor::{SUCCESS, Status, Vendor};

pub unsafe fn follow_setting(
    status: Status,
    pool: usize,
    attribute: u32,
    value: *mut u64,
) -> Status {
    if status == SUCCESS {
        // SAFETY: the driver has just read a value of that size there.
        settings::attribute_set(pool, attribute, |bytes| unsafe {
            if bytes == size_of::<u64>() {
                value.read_unaligned()
            } else {
                value.cast::<u32>().read_unaligned().into()
            }
        });
    }
    status
}

pub unsafe fn correct_figure(
    status: Status,
    pool: usize,
    attribute: u32,
    value: *mut u64,
) -> Status {
    if status == SUCCESS
        && let Some(ours) = settings::our_part(pool, attribute)
    {
        // SAFETY: the driver has just written a counter there.
        unsafe { value.write_unaligned(value.read_unaligned() + ours) };
    }
    status
}

pub unsafe fn follow_access(
    vendor: &dyn Vendor,
    status: Status,
    grants: *const Access,
    count: usize,
) -> Status {
    if status == SUCCESS && count > 0 {
        // SAFETY: the driver has just read so many there.
        settings::access_set(vendor, unsafe { std::slice::from_raw_parts(grants, count) });
    }
    status
}
