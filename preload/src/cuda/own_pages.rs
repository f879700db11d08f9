//! Overflow for a program that makes and maps its own pages. One that the card has no room for is
//! made on the host, and counts as overflow until its handle and its mappings are gone.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::driver::{self, Cuda};
use crate::allocator::{self, Allocator, Device, VRALLOC_CUDA, VRALLOC_OK};
use crate::hook::hooks;
use crate::ordered::settings::{Location, ON_DEVICE};
use crate::vendor::{OUT_OF_MEMORY, SUCCESS, Status};
use crate::{cache, fullness, hints, process, queries, summary};

const ON_HOST: u32 = 2;
const ON_HOST_NODE: u32 = 3;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct PageKind {
    kind: u32,
    export_kinds: u32,
    location: Location,
    for_windows: usize,
    /// Compression, RDMA and the like, which only device memory has.
    features: [u8; 8],
}

struct HostPage {
    device: Device,
    bytes: usize,
    /// The program's handles and mappings.
    references: usize,
}

struct HostPages {
    by_handle: BTreeMap<usize, HostPage>,
    /// The handle that is mapped at each address.
    mappings: BTreeMap<usize, usize>,
}

static HAS_OVERFLOWED: AtomicBool = AtomicBool::new(false);
static HOST_PAGES: Mutex<HostPages> =
    Mutex::new(HostPages { by_handle: BTreeMap::new(), mappings: BTreeMap::new() });

impl HostPages {
    /// False if it is not a host page.
    fn retain(&mut self, handle: usize) -> bool {
        self.by_handle.get_mut(&handle).map(|page| page.references += 1).is_some()
    }

    fn release(&mut self, handle: usize) {
        let Some(page) = self.by_handle.get_mut(&handle) else { return };
        page.references -= 1;
        if page.references == 0 {
            if let Ok(allocator) = allocator::load() {
                (allocator.overflow_count)(page.device, -(page.bytes as i64));
            }
            self.by_handle.remove(&handle);
        }
    }
}

/// The lock spans the call, since the driver gives a dead page's handle to the next new one.
fn follow(forward: impl FnOnce() -> Status, record: impl FnOnce(&mut HostPages)) -> Status {
    if !HAS_OVERFLOWED.load(Relaxed) {
        return forward();
    }
    let mut pages = HOST_PAGES.lock();
    let status = forward();
    if status == SUCCESS {
        record(&mut pages);
    }
    status
}

fn create(
    out: &mut usize,
    bytes: usize,
    kind: &PageKind,
    allocator: &Allocator,
    forward: impl Fn(&mut usize, &PageKind) -> Status,
) -> Status {
    let device = Device { kind: VRALLOC_CUDA, index: kind.location.id };
    let is_short =
        || allocator.memory(device).is_some_and(|now| fullness::is_short_after(now, bytes));
    let on_host = |out: &mut usize| {
        let Ok(change) = i64::try_from(bytes) else { return false };
        if (allocator.overflow_count)(device, change) != VRALLOC_OK {
            return false;
        }
        // Some containers refuse every node by name. From CUDA 13 on, the driver can choose instead.
        let nearest = Location { kind: ON_HOST_NODE, id: driver::host_node(device.index) };
        let is_made = [nearest, Location { kind: ON_HOST, id: 0 }].into_iter().any(|location| {
            forward(out, &PageKind { location, features: [0; 8], ..*kind }) == SUCCESS
        });
        if is_made {
            summary::note_gpu(device);
            HAS_OVERFLOWED.store(true, Relaxed);
            HOST_PAGES.lock().by_handle.insert(*out, HostPage { device, bytes, references: 1 });
        } else {
            (allocator.overflow_count)(device, -change);
        }
        is_made
    };
    if is_short() && (!cache::give_back_all() || is_short()) && on_host(out) {
        return SUCCESS;
    }
    match cache::pass_sized(&Cuda, bytes, || forward(out, kind)) {
        OUT_OF_MEMORY if on_host(out) => SUCCESS,
        status => status,
    }
}

fn allocator_that_overflows() -> Option<&'static Allocator> {
    process::serves_plain_calls().then(allocator::load)?.ok().filter(|loaded| loaded.may_overflow())
}

hooks! { crate::cuda::driver::LIBRARY;
    fn cuMemCreate(out: Option<&mut usize>, bytes: usize, kind: Option<&PageKind>, flags: u64)
    since 10020 => |forward| {
        hints::note_allocation();
        let on_gpu = kind.filter(|kind| kind.location.kind == ON_DEVICE);
        match (out, on_gpu, allocator_that_overflows()) {
            (Some(out), Some(kind), Some(allocator)) => {
                create(out, bytes, kind, allocator, |out, kind| forward(Some(out), bytes, Some(kind), flags))
            }
            (mut out, ..) => {
                cache::pass_sized(&Cuda, bytes, || forward(out.as_deref_mut(), bytes, kind, flags))
            }
        }
    };
    fn cuMemRelease(handle: usize) since 10020
        => |forward| follow(|| forward(handle), |pages| pages.release(handle));
    fn cuMemMap(address: usize, bytes: usize, offset: usize, handle: usize, flags: usize)
    since 10020 => |forward| follow(|| forward(address, bytes, offset, handle, flags), |pages| {
        if pages.retain(handle) {
            pages.mappings.insert(address, handle);
        }
    });
    fn cuMemUnmap(address: usize, bytes: usize) since 10020
    => |forward| follow(|| forward(address, bytes), |pages| {
        let gone: Vec<_> = pages.mappings.extract_if(address..address + bytes, |_, _| true).collect();
        gone.into_iter().for_each(|(_, handle)| pages.release(handle));
    });
    fn cuMemRetainAllocationHandle(out: *mut usize, address: usize) since 11000 => |forward| {
        queries::retain_page(address, |address| {
            // SAFETY: the driver has just written to it.
            follow(|| forward(out, address), |pages| _ = pages.retain(unsafe { *out }))
        })
    };
}
