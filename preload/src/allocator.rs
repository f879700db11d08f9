//! The part of `vralloc.h` that the interposer uses, loaded at the first allocation.

use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStringExt;
use std::sync::OnceLock;

use crate::linker;

const SONAME: &CStr = c"libvralloc.so.1";

pub const OK: i32 = 0;
pub const OUT_OF_MEMORY: i32 = 1;
pub const CUDA: i32 = 1;
pub const HIP: i32 = 2;
pub const PINNED: i32 = 4;
const NO_STREAM: usize = usize::MAX;
const REQUEST_UNROUTED: u32 = 1;
const RANGE_LIVE: i32 = 1;

#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Device {
    pub kind: i32,
    pub index: i32,
}

#[repr(C)]
#[derive(Default)]
pub struct Block {
    pub address: usize,
    pub size: usize,
    device: Device,
}

#[repr(C)]
struct Request {
    struct_size: usize,
    pool: u64,
    alignment: usize,
    flags: u32,
}

#[repr(C)]
#[derive(Default)]
pub struct Range {
    struct_size: usize,
    pub address: usize,
    pub size: usize,
    requested_size: usize,
    state: i32,
    device: Device,
    pool: u64,
    /// The stream, the tag, the segment and two flags.
    rest: [usize; 5],
}

impl Range {
    pub fn is_live(&self) -> bool {
        self.state == RANGE_LIVE
    }
}

#[repr(C)]
#[derive(Default)]
pub struct Stat {
    pub current: u64,
    pub peak: u64,
    pub allocated: u64,
    pub freed: u64,
}

#[repr(C)]
#[derive(Default)]
pub struct Stats {
    struct_size: usize,
    flags: [bool; 2],
    pub allocation: Stat,
    requested_bytes: Stat,
    pub allocated_bytes: Stat,
    pub reserved_bytes: Stat,
    /// Five more statistics, and nine for each of two size classes.
    others: [Stat; 23],
    failures: [u64; 3],
    pub num_device_alloc: u64,
    pub num_device_free: u64,
    more: [u64; 5],
    limit_bytes: u64,
}

impl Stats {
    fn read(fill: impl FnOnce(&mut Stats) -> i32) -> Stats {
        let mut stats = Stats { struct_size: size_of::<Stats>(), ..Stats::default() };
        fill(&mut stats);
        stats
    }
}

#[repr(C)]
struct Setting {
    struct_size: usize,
    name: *const c_char,
    help: *const c_char,
    value: [c_char; 256],
    origin: *const c_char,
}

type Visit = unsafe extern "C" fn(*const Range, *mut c_void);

/// Functions that take no pointer check their arguments, so they are safe to call.
macro_rules! interface {
    ($($visibility:vis $name:ident: $type:ty,)*) => {
        pub struct Allocator { $($visibility $name: $type,)* }

        impl Allocator {
            fn resolve(handle: *mut c_void) -> Option<Self> {
                Some(Self { $($name: {
                    let name = CString::new(concat!("vralloc_", stringify!($name))).ok()?;
                    let address = linker::find(handle, &name)?;
                    // SAFETY: `vralloc.h` gives the function this type, and its ABI only grows.
                    unsafe { std::mem::transmute::<usize, $type>(address) }
                },)* })
            }
        }
    };
}

interface! {
    last_error: extern "C" fn() -> *const c_char,
    option_count: extern "C" fn() -> usize,
    option_get: extern "C" fn(usize, &mut Setting) -> i32,
    pool_create: unsafe extern "C" fn(Device, *const c_char, u32, &mut u64) -> i32,
    stats_get: extern "C" fn(Device, &mut Stats) -> i32,
    pool_stats_get: extern "C" fn(u64, &mut Stats) -> i32,
    allocate_with: extern "C" fn(Device, usize, usize, &Request, &mut Block) -> i32,
    pointer_query: extern "C" fn(usize, &mut Range) -> i32,
    ranges_visit: unsafe extern "C" fn(Device, Visit, *mut c_void) -> i32,
    pub pool_trim: extern "C" fn(u64, usize) -> i32,
    pub pool_release: extern "C" fn(u64) -> i32,
    pub free: extern "C" fn(usize) -> i32,
    pub gpu_kind: extern "C" fn() -> i32,
    pub free_on: extern "C" fn(usize, usize) -> i32,
    pub free_idle: extern "C" fn(usize) -> i32,
    pub anchor_add: extern "C" fn(usize, usize) -> i32,
    pub anchor_remove: extern "C" fn(usize, usize) -> i32,
    pub peer_enable: extern "C" fn(Device, Device) -> i32,
}

/// The copy that the program already has, so that there is one state; or else the one beside us.
pub fn load() -> Result<&'static Allocator, String> {
    static LOADED: OnceLock<Allocator> = OnceLock::new();
    if let Some(allocator) = LOADED.get() {
        return Ok(allocator);
    }
    let from = |path: &CStr, flags| Allocator::resolve(linker::open(path, flags)? as *mut c_void);
    let beside_us = |name: &str| {
        let path = linker::own_folder()?.join(name).into_os_string();
        from(&CString::new(path.into_vec()).ok()?, 0)
    };
    let soname = SONAME.to_string_lossy();
    let allocator = Allocator::resolve(libc::RTLD_DEFAULT)
        .or_else(|| from(SONAME, libc::RTLD_NOLOAD))
        .or_else(|| beside_us(&soname))
        .or_else(|| beside_us("libvralloc.so"))
        .or_else(|| from(SONAME, 0))
        .ok_or_else(|| format!("{soname} is neither beside the preload nor on the library path"))?;
    Ok(LOADED.get_or_init(|| allocator))
}

impl Allocator {
    pub fn error(&self) -> String {
        // SAFETY: the message lasts until this thread's next call.
        unsafe { text((self.last_error)()) }
    }

    /// The value of an option, if `VRALLOC_CONF` set it.
    pub fn configured(&self, name: &str) -> Option<String> {
        (0..(self.option_count)()).find_map(|index| {
            // SAFETY: all zeros is a valid `Setting`.
            let mut setting: Setting = unsafe { std::mem::zeroed() };
            setting.struct_size = size_of::<Setting>();
            ((self.option_get)(index, &mut setting) == OK).then_some(())?;
            // SAFETY: a successful call fills in all three strings.
            let [found, origin, value] = [setting.name, setting.origin, setting.value.as_ptr()]
                .map(|string| unsafe { text(string) });
            (found == name && origin == "VRALLOC_CONF").then_some(value)
        })
    }

    pub fn create_pool(&self, device: Device, options: &str) -> Result<u64, String> {
        let options = CString::new(options).map_err(|error| error.to_string())?;
        let mut pool = 0;
        // SAFETY: the options end in a zero.
        match unsafe { (self.pool_create)(device, options.as_ptr(), 0, &mut pool) } {
            OK => Ok(pool),
            _ => Err(self.error()),
        }
    }

    pub fn allocate(&self, device: Device, pool: u64, bytes: usize) -> Result<Block, i32> {
        let request = Request {
            struct_size: size_of::<Request>(),
            pool,
            alignment: 0,
            flags: REQUEST_UNROUTED,
        };
        let mut block = Block::default();
        match (self.allocate_with)(device, bytes, NO_STREAM, &request, &mut block) {
            OK => Ok(block),
            status => Err(status),
        }
    }

    /// All zeros for a pool that is gone.
    pub fn stats(&self, pool: u64) -> Stats {
        Stats::read(|stats| (self.pool_stats_get)(pool, stats))
    }

    /// Whether the user has capped what the allocator may hold on `device`.
    pub fn has_limit(&self, device: Device) -> bool {
        Stats::read(|stats| (self.stats_get)(device, stats)).limit_bytes != u64::MAX
    }

    pub fn is_live(&self, address: usize) -> bool {
        let mut range = Range { struct_size: size_of::<Range>(), ..Range::default() };
        (self.pointer_query)(address, &mut range) == OK
    }

    /// Takes time in proportion to the number of blocks on the device.
    pub fn visit(&self, device: Device, pool: u64, mut visit: impl FnMut(&Range)) {
        type Visitor<'a> = (u64, &'a mut dyn FnMut(&Range));
        unsafe extern "C" fn each(range: *const Range, visitor: *mut c_void) {
            // SAFETY: the allocator passes a valid range, and the `Visitor` given below.
            let (range, (pool, visit)) = unsafe { (&*range, &mut *visitor.cast::<Visitor>()) };
            if range.pool == *pool {
                visit(range);
            }
        }
        let mut visitor: Visitor = (pool, &mut visit);
        // SAFETY: `visitor` outlives the call.
        unsafe { (self.ranges_visit)(device, each, (&raw mut visitor).cast()) };
    }
}

/// # Safety
/// `string` ends in a zero.
unsafe fn text(string: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}

#[cfg(test)]
mod layout;
