//! Options and limits.

use std::ffi::{c_char, c_int};

use super::arguments::{array, optional_text, text, text_array, write_sized};
use super::status::call;
use super::types::{vralloc_device, vralloc_option, vralloc_status};
use crate::error::Error;
use crate::options::{Limit, TABLE};

/// Applies options such as "strategy:segments,limit:20GiB" over those of the environment variable
/// VRALLOC_CONF: all of them, or none if one is refused. Like vralloc_limit_set, a new limit stays
/// in force even if the driver then fails to take memory back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_configure(options: *const c_char) -> vralloc_status {
    // SAFETY: the header's contract.
    call(|allocator| allocator.configure(&unsafe { text(options, "options") }?))
}

/// Applies the flags --caffe2_cuda_memory_pool=, --caffe2_hip_memory_pool= and
/// --caffe2_gpu_memory_tracking among a program's arguments, and ignores the rest.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_configure_args(
    argc: c_int,
    argv: *const *const c_char,
) -> vralloc_status {
    call(|allocator| {
        let count =
            usize::try_from(argc).map_err(|_| Error::invalid_argument("'argc' is negative"))?;
        // SAFETY: the header's contract, for the array and for each string in it.
        let arguments =
            unsafe { array(argv, count, "argv")?.iter().filter_map(|&text| optional_text(text)) };
        let arguments: Vec<String> =
            arguments.map(|text| text.to_string_lossy().into_owned()).collect();
        allocator.configure_arguments(&arguments)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn vralloc_option_count() -> usize {
    TABLE.len()
}

/// Describes one option. Its pointers stay valid for good.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_option_get(
    index: usize,
    out: *mut vralloc_option,
) -> vralloc_status {
    call(|allocator| {
        let row = TABLE
            .get(index)
            .ok_or_else(|| Error::invalid_argument(format!("there is no option {index}")))?;
        let (value, origin) = allocator.options()?.describe(index);
        let option = vralloc_option {
            struct_size: 0,
            name: row.c_name.as_ptr(),
            help: row.help.as_ptr(),
            value: text_array(&value),
            origin: origin.name().as_ptr(),
        };
        // SAFETY: the header's contract.
        unsafe { write_sized(out, || Ok(option)) }
    })
}

/// Sets the most memory to hold on one device, or none with SIZE_MAX, and gives back idle memory
/// above it. Live blocks above it stay.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_limit_set(device: vralloc_device, bytes: usize) -> vralloc_status {
    call(|allocator| allocator.set_limit(device.find(allocator)?, Limit::Bytes(bytes as u64)))
}

/// Like vralloc_limit_set, with a share of the device's memory from 0 to 1.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_limit_set_fraction(
    device: vralloc_device,
    fraction: f64,
) -> vralloc_status {
    call(|allocator| {
        if !(0.0..=1.0).contains(&fraction) {
            return Err(Error::invalid_argument(format!(
                "a fraction is from 0 to 1, not {fraction}"
            )));
        }
        allocator.set_limit(device.find(allocator)?, Limit::Fraction(fraction))
    })
}
