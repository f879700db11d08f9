//! Holds this crate's copies of the C types to the library's own. The copies exist because the
//! preload cannot link the library, which only these tests do.

use std::mem::offset_of;

use vralloc::ffi::{blocks, device, options, ranges, stats, status};

use super::*;

fn size_of_field<Struct, Field>(_: fn(&Struct) -> &Field) -> usize {
    size_of::<Field>()
}

/// Compares the offset and the size of each field; `ours = theirs` is for one that we rename.
/// The library's struct may be the longer one if it starts with `struct_size`.
macro_rules! assert_layout {
    ($ours:ty, $sizes:tt, $theirs:ty: $($field:ident $(= $renamed:ident)?),*) => {
        assert!(size_of::<$ours>() $sizes size_of::<$theirs>(), stringify!($ours));
        assert_eq!(align_of::<$ours>(), align_of::<$theirs>(), stringify!($ours));
        $(assert_eq!(
            assert_layout!(@place $ours, $field),
            assert_layout!(@place $theirs, $($renamed)? $field),
            stringify!($ours.$field),
        );)*
    };
    (@place $type:ty, $field:ident $($unused:ident)?) => {
        (offset_of!($type, $field), size_of_field(|whole: &$type| &whole.$field))
    };
}

#[test]
fn fields_lie_where_the_library_has_them() {
    assert_layout!(Device, ==, device::vralloc_device: kind, index);
    assert_layout!(Block, ==, blocks::vralloc_block: address = ptr, size, device);
    assert_layout!(Stat, ==, stats::vralloc_stat: current, peak, allocated, freed);
    assert_layout!(Request, <=, blocks::vralloc_request: struct_size, pool, alignment, flags);
    assert_layout!(Setting, <=, options::vralloc_option: struct_size, name, help, value, origin);
    assert_layout!(Range, <=, ranges::vralloc_range:
        struct_size, address = ptr, size, requested_size, state, device, pool);
    assert_layout!(Stats, <=, stats::vralloc_stats:
        struct_size, allocation, requested_bytes, allocated_bytes, reserved_bytes,
        num_device_alloc, num_device_free, limit_bytes);
}

#[test]
fn constants_have_the_values_of_the_library() {
    assert_eq!((OK, OUT_OF_MEMORY), (status::VRALLOC_OK, status::VRALLOC_OUT_OF_MEMORY));
    assert_eq!(
        (CUDA, HIP, PINNED),
        (device::VRALLOC_CUDA, device::VRALLOC_HIP, device::VRALLOC_PINNED)
    );
    assert_eq!(NO_STREAM, vralloc::units::StreamHandle::NONE.0);
    assert_eq!(REQUEST_UNROUTED, blocks::VRALLOC_REQUEST_UNROUTED);
    assert_eq!(RANGE_LIVE, ranges::VRALLOC_RANGE_LIVE);
}
