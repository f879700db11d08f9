//! Sequences of C calls on host memory, with any values in their integer and pointer arguments.
//! Whatever the calls say, live blocks must keep their contents and nothing may leak.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::{null, null_mut};

use vralloc::ffi::blocks::*;
use vralloc::ffi::options::*;
use vralloc::ffi::pools::*;
use vralloc::ffi::ranges::*;
use vralloc::ffi::stats::*;
use vralloc::ffi::streams::*;
use vralloc::ffi::types::*;

const HOST: vralloc_device = vralloc_device { kind: VRALLOC_HOST, index: 0 };
const BYTES_A_CALL: usize = 4;
const MOST_CALLS: usize = 256;
const LIMIT: usize = 256 << 20;

#[derive(Default)]
struct Caller {
    /// Each with the mark written at both of its ends.
    blocks: Vec<(vralloc_block, u8)>,
    freed: Vec<*mut c_void>,
    pools: Vec<vralloc_pool>,
    attached: Vec<*mut c_void>,
    anchors: Vec<(*mut c_void, usize)>,
}

/// Returns whether every call succeeded. It owns the process's host device while it runs.
pub fn calls(data: &[u8]) -> bool {
    assert_eq!(vralloc_limit_set(HOST, LIMIT), VRALLOC_OK);
    let (mut caller, mut all_succeeded) = (Caller::default(), true);
    for &call in data.as_chunks::<BYTES_A_CALL>().0.iter().take(MOST_CALLS) {
        let status = caller.call(call);
        assert_ne!(status, VRALLOC_INTERNAL_ERROR);
        all_succeeded &= status == VRALLOC_OK;
        for (block, mark) in &caller.blocks {
            // SAFETY: the block is live host memory, and its pool is awake.
            assert_eq!(ends(block).map(|end| unsafe { end.read() }), [*mark; 2]);
        }
    }
    caller.finish();
    all_succeeded
}

fn ends(block: &vralloc_block) -> [*mut u8; 2] {
    [0, block.size - 1].map(|offset| block.ptr.cast::<u8>().wrapping_add(offset))
}

fn size(byte: u8) -> usize {
    match byte {
        0..240 => (1 << (byte / 9)) * usize::from(8 + byte % 9) / 8,
        240..248 => 1 << ((byte - 232) * 4 + 3),
        _ => usize::MAX - usize::from(255 - byte) * 300,
    }
}

fn stream(byte: u8) -> *mut c_void {
    (if byte % 16 == 15 { usize::MAX } else { usize::from(byte % 16) }) as *mut c_void
}

fn pick<T: Copy>(items: &[T], byte: u8) -> Option<T> {
    items.get(usize::from(byte) % items.len().max(1)).copied()
}

/// Removes one `item` from a list, if the call that let go of it succeeded.
fn forget<T: PartialEq>(items: &mut Vec<T>, item: T, status: vralloc_status) -> vralloc_status {
    if let Some(index) =
        items.iter().position(|known| *known == item).filter(|_| status == VRALLOC_OK)
    {
        items.swap_remove(index);
    }
    status
}

fn remember<T>(items: &mut Vec<T>, item: T, status: vralloc_status) -> vralloc_status {
    items.extend((status == VRALLOC_OK).then_some(item));
    status
}

impl Caller {
    /// Mostly a live block's start; else one inside it, a freed one or a wild one.
    fn pointer(&self, byte: u8) -> *mut c_void {
        let starts: Vec<_> = self.blocks.iter().map(|(block, _)| block.ptr).collect();
        let live = pick(&starts, byte).unwrap_or(null_mut());
        match byte {
            0..208 => live,
            208..224 => live.wrapping_byte_add(size(byte % 16 * 12)),
            224..240 => pick(&self.freed, byte).unwrap_or(live),
            _ => size(byte) as *mut c_void,
        }
    }

    fn pool(&self, byte: u8) -> vralloc_pool {
        pick(&self.pools, byte).filter(|_| byte < 240).unwrap_or(if byte < 240 {
            0
        } else {
            size(byte) as u64
        })
    }

    fn call(&mut self, [call, a, b, c]: [u8; BYTES_A_CALL]) -> vralloc_status {
        let (pointer, pool) = (self.pointer(a), self.pool(a));
        match call % 32 {
            0..8 => self.allocate(size(a), stream(b), None),
            8..11 => self.allocate(size(a), stream(b), Some((self.pool(c), size(c % 28 * 9)))),
            11..16 => self.note_free(pointer, vralloc_free(pointer)),
            16 => self.note_free(pointer, vralloc_free_on(pointer, stream(b))),
            17 => self.note_free(pointer, vralloc_free_idle(pointer)),
            18 => vralloc_block_use(pointer, stream(b)),
            19 => vralloc_trim(HOST, size(a)),
            20 => vralloc_limit_set(HOST, size(a).min(LIMIT)),
            21 => remember(
                &mut self.attached,
                stream(a),
                vralloc_stream_attach(HOST, stream(a), u32::from(b % 3)),
            ),
            22 => forget(&mut self.attached, stream(a), vralloc_stream_detach(HOST, stream(a))),
            23 => self.create_pool(a, b),
            24 => forget(&mut self.pools, pool, vralloc_pool_release(pool)),
            25 => vralloc_pool_route_stream(HOST, stream(b), pool),
            26 => remember(
                &mut self.anchors,
                (pointer, size(b)),
                vralloc_anchor_add(pointer, size(b)),
            ),
            27 => {
                let (start, len) =
                    pick(&self.anchors, a).filter(|_| b < 200).unwrap_or((pointer, size(c)));
                forget(&mut self.anchors, (start, len), vralloc_anchor_remove(start, len))
            }
            28 => {
                let slept = vralloc_pool_sleep(pool, 0);
                vralloc_limit_set(HOST, LIMIT);
                assert!(vralloc_pool_wake(pool) == VRALLOC_OK || slept != VRALLOC_OK);
                slept
            }
            29 => vralloc_stats_reset(
                vralloc_device { kind: VRALLOC_HOST, index: i32::from(a as i8) / 64 },
                b.into(),
            ),
            30 => vralloc_pool_trim(pool, size(b)),
            _ => {
                // SAFETY: all zeros are a valid range, and it is as long as it says.
                unsafe {
                    let struct_size = size_of::<vralloc_range>().min(b.into());
                    vralloc_pointer_query(
                        pointer,
                        &mut vralloc_range { struct_size, ..std::mem::zeroed() },
                    )
                }
            }
        }
    }

    fn allocate(
        &mut self,
        bytes: usize,
        stream: *mut c_void,
        placement: Option<(vralloc_pool, usize)>,
    ) -> vralloc_status {
        let struct_size = size_of::<vralloc_request>();
        let request = placement.map(|(pool, alignment)| vralloc_request {
            struct_size,
            pool,
            alignment,
            flags: 0,
        });
        let mut block = vralloc_block { ptr: null_mut(), size: 0, device: HOST };
        let request = request.as_ref().map_or(null(), std::ptr::from_ref);
        // SAFETY: both pointers are to locals, or null where that is allowed.
        let status = unsafe { vralloc_allocate_with(HOST, bytes, stream, request, &mut block) };
        if status == VRALLOC_OK {
            assert!(block.size >= bytes);
            let mark = (self.blocks.len() + self.freed.len()) as u8;
            // SAFETY: the block is live host memory.
            ends(&block).iter().for_each(|end| unsafe { end.write(mark) });
            self.blocks.push((block, mark));
        }
        status
    }

    /// A free succeeds exactly for null and for the start of a live block.
    fn note_free(&mut self, pointer: *mut c_void, status: vralloc_status) -> vralloc_status {
        let was_live = self.blocks.extract_if(.., |(block, _)| block.ptr == pointer).count() == 1;
        assert_eq!(
            status,
            if was_live || pointer.is_null() { VRALLOC_OK } else { VRALLOC_INVALID_POINTER }
        );
        remember(&mut self.freed, pointer, status)
    }

    fn create_pool(&mut self, options: u8, flags: u8) -> vralloc_status {
        let choices = [
            c"",
            c"strategy:segments",
            c"strategy:bins,bin_cache:1MiB",
            c"strategy:direct",
            c"limit:8MiB",
        ];
        let (options, mut pool) = (pick(&choices, options).unwrap_or_default(), 0);
        // SAFETY: the options are a C string, and the output is a local.
        let status =
            unsafe { vralloc_pool_create(HOST, options.as_ptr(), u32::from(flags % 3), &mut pool) };
        remember(&mut self.pools, pool, status)
    }

    fn finish(self) {
        let mut statuses: Vec<_> =
            self.blocks.iter().map(|(block, _)| vralloc_free(block.ptr)).collect();
        statuses.extend(self.anchors.iter().map(|&(start, len)| vralloc_anchor_remove(start, len)));
        statuses.extend(self.attached.iter().map(|&stream| vralloc_stream_detach(HOST, stream)));
        statuses.extend(self.pools.iter().map(|&pool| vralloc_pool_release(pool)));
        statuses.push(vralloc_trim(HOST, 0));
        let mut stats =
            vralloc_stats { struct_size: size_of::<vralloc_stats>(), ..vralloc_stats::default() };
        // SAFETY: the output is a local, as long as it says.
        statuses.push(unsafe { vralloc_stats_get(HOST, &mut stats) });
        assert!(statuses.iter().all(|&status| status == VRALLOC_OK), "{statuses:?}");
        assert_eq!((stats.allocation.current, stats.reserved_bytes.current), (0, 0));
    }
}
