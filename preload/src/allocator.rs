//! The part of `vralloc.h` that the interposer uses, loaded at the first allocation.

use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStringExt;
use std::sync::OnceLock;

pub use self::types::{
    VRALLOC_CUDA, VRALLOC_HIP, VRALLOC_OK, VRALLOC_OUT_OF_MEMORY, VRALLOC_PINNED,
    VRALLOC_RANGE_LIVE, VRALLOC_RESET_PEAKS, VRALLOC_STREAM_ANNOUNCES_CAPTURES,
    vralloc_block as Block, vralloc_device as Device, vralloc_range as Range,
    vralloc_stats as Stats,
};
use self::types::{
    VRALLOC_REQUEST_UNROUTED, VRALLOC_TRIM_AT_LEAST, VRALLOC_TRIM_KEEP_HOST_PAGES,
    VRALLOC_TRIM_NO_WAIT, vralloc_option as Setting, vralloc_request as Request,
};
use crate::linker;

#[path = "../../src/ffi/types.rs"]
#[allow(dead_code, non_camel_case_types)]
mod types;

const SONAME: &CStr = c"libvralloc.so.1";
pub const NO_STREAM: usize = usize::MAX;

#[derive(Clone, Copy, Default)]
pub struct Memory {
    pub free: usize,
    pub total: usize,
}

fn read_stats(fill: impl FnOnce(&mut Stats) -> i32) -> Stats {
    let mut stats = Stats { struct_size: size_of::<Stats>(), ..Stats::default() };
    fill(&mut stats);
    stats
}

pub fn idle_bytes(stats: &Stats) -> usize {
    let held = stats.reserved_bytes.current + stats.overflow_bytes;
    held.saturating_sub(stats.allocated_bytes.current) as usize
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
    device_count: extern "C" fn(i32, &mut i32) -> i32,
    device_memory_get: extern "C" fn(Device, &mut usize, &mut usize) -> i32,
    pool_reclaimable_get: extern "C" fn(u64, &mut usize) -> i32,
    trim_with: extern "C" fn(Device, u64, usize, u32) -> i32,
    pub pool_stats_reset: extern "C" fn(u64, u32) -> i32,
    pub stream_attach: extern "C" fn(Device, usize, u32) -> i32,
    pub stream_detach: extern "C" fn(Device, usize) -> i32,
    pub capture_begin: extern "C" fn(Device) -> i32,
    pub capture_end: extern "C" fn(Device) -> i32,
    pub overflow_count: extern "C" fn(Device, i64) -> i32,
    pub free_cached: extern "C" fn(usize) -> i32,
    pub pool_release: extern "C" fn(u64) -> i32,
    pub free: extern "C" fn(usize) -> i32,
    pub gpu_kind: extern "C" fn() -> i32,
    pub free_on: extern "C" fn(usize, usize) -> i32,
    pub free_idle: extern "C" fn(usize) -> i32,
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
            ((self.option_get)(index, &mut setting) == VRALLOC_OK).then_some(())?;
            // SAFETY: a successful call fills in all three strings.
            let [found, origin, value] = [setting.name, setting.origin, setting.value.as_ptr()]
                .map(|string| unsafe { text(string) });
            (found == name && origin == "VRALLOC_CONF").then_some(value)
        })
    }

    pub fn may_overflow(&self) -> bool {
        static ANSWER: OnceLock<bool> = OnceLock::new();
        *ANSWER.get_or_init(|| self.configured("overflow").is_some_and(|cap| cap != "none"))
    }

    #[inline]
    pub fn gpu_count(&self) -> i32 {
        static COUNT: OnceLock<i32> = OnceLock::new();
        *COUNT.get_or_init(|| {
            let mut count = 0;
            (self.device_count)((self.gpu_kind)(), &mut count);
            count
        })
    }

    /// As the driver sees it.
    pub fn memory(&self, device: Device) -> Option<Memory> {
        let mut memory = Memory::default();
        let status = (self.device_memory_get)(device, &mut memory.free, &mut memory.total);
        (status == VRALLOC_OK).then_some(memory)
    }

    pub fn reclaimable_bytes(&self, pool: u64) -> usize {
        let mut bytes = 0;
        (self.pool_reclaimable_get)(pool, &mut bytes);
        bytes
    }

    /// Gives back all that the pool has idle on the device. It may wait for pending frees.
    pub fn empty(&self, pool: u64) {
        (self.trim_with)(Device::default(), pool, 0, VRALLOC_TRIM_KEEP_HOST_PAGES);
    }

    /// Like the driver's trim, it waits for no queued work and keeps at least `keep` bytes.
    pub fn trim(&self, pool: u64, keep: usize) {
        let flags = VRALLOC_TRIM_KEEP_HOST_PAGES | VRALLOC_TRIM_NO_WAIT | VRALLOC_TRIM_AT_LEAST;
        (self.trim_with)(Device::default(), pool, keep, flags);
    }

    /// Likewise, but it keeps at most `keep` bytes.
    pub fn trim_below(&self, pool: u64, keep: usize) {
        let flags = VRALLOC_TRIM_KEEP_HOST_PAGES | VRALLOC_TRIM_NO_WAIT;
        (self.trim_with)(Device::default(), pool, keep, flags);
    }

    /// Gives back at least `least` bytes, and up to `most`. It spares large pieces if it can.
    pub fn shrink(&self, pool: u64, least: usize, most: usize) {
        let held = self.stats(pool).reserved_bytes.current as usize;
        self.trim(pool, held.saturating_sub(most));
        self.trim_below(pool, held.saturating_sub(least));
    }

    pub fn create_pool(&self, device: Device, options: &str) -> Result<u64, String> {
        let options = CString::new(options).map_err(|error| error.to_string())?;
        let mut pool = 0;
        // SAFETY: the options end in a zero.
        match unsafe { (self.pool_create)(device, options.as_ptr(), 0, &mut pool) } {
            VRALLOC_OK => Ok(pool),
            _ => Err(self.error()),
        }
    }

    #[inline]
    pub fn allocate(
        &self,
        device: Device,
        pool: u64,
        bytes: usize,
        stream: usize,
    ) -> Result<Block, i32> {
        let request = Request {
            struct_size: size_of::<Request>(),
            pool,
            alignment: 0,
            flags: VRALLOC_REQUEST_UNROUTED,
        };
        let mut block = Block::default();
        match (self.allocate_with)(device, bytes, stream, &request, &mut block) {
            VRALLOC_OK => Ok(block),
            status => Err(status),
        }
    }

    /// All zeros for a pool that is gone.
    pub fn stats(&self, pool: u64) -> Stats {
        read_stats(|stats| (self.pool_stats_get)(pool, stats))
    }

    /// Those of all its pools together.
    pub fn device_stats(&self, device: Device) -> Stats {
        read_stats(|stats| (self.stats_get)(device, stats))
    }

    /// If it is live.
    pub fn block_around(&self, address: usize) -> Option<Range> {
        let mut range = Range { struct_size: size_of::<Range>(), ..Range::default() };
        ((self.pointer_query)(address, &mut range) == VRALLOC_OK).then_some(range)
    }

    /// Whether `address` is in a block or a hole of `pool`.
    pub fn holds(&self, device: Device, pool: u64, address: usize) -> bool {
        let mut is_held = false;
        self.visit(device, pool, |range| {
            is_held |= address.wrapping_sub(range.ptr as usize) < range.size
        });
        is_held
    }

    /// Takes time in proportion to the number of blocks on the device.
    #[cold]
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
