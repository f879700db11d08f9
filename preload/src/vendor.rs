//! What the cache needs from CUDA or HIP, beyond what the allocator does for it.

pub use crate::allocator::Memory;
use crate::allocator::{self, Allocator, Device};

/// A vendor's result code. These few are the same for both.
pub type Status = i32;
pub const SUCCESS: Status = 0;
pub const OUT_OF_MEMORY: Status = 2;
pub const NOT_INITIALIZED: Status = 3;
pub const PEER_ACCESS_ALREADY_ENABLED: Status = 704;
pub const NOT_SUPPORTED: Status = 801;

/// An address that no allocation has. A call about a block that the program has freed is forwarded
/// with this one, so that the driver gives, and remembers, its own answer to a stray pointer.
pub const STRAY_ADDRESS: usize = 0x1000;

const PER_THREAD_STREAM: usize = 2;
const RELAXED_CAPTURE_MODE: u32 = 2;

/// Whether `stream` is the legacy or the per-thread stream of the caller's context.
pub fn is_default_stream(stream: usize) -> bool {
    stream <= PER_THREAD_STREAM
}

/// What `stream` means to the per-thread form of a function.
pub fn or_per_thread(stream: usize) -> usize {
    if stream == 0 { PER_THREAD_STREAM } else { stream }
}

/// The owner of plain allocations, which die with it: a CUDA context or a HIP device.
#[derive(Clone, Copy, PartialEq)]
pub struct Context {
    pub handle: usize,
    /// A CUDA context that is reset keeps its handle and gets a new id.
    pub id: u64,
    pub device: i32,
}

/// Methods act on the thread's context and go straight to the vendor's library.
pub trait Vendor: Sync {
    /// As `vralloc.h` numbers it.
    fn kind(&self) -> i32;
    /// Says why the library cannot be cached for, if so.
    fn check(&self) -> Result<(), String>;
    /// `None` if the thread has no context that works.
    fn current(&self) -> Option<Context>;
    /// Tells the thread's contexts apart at little cost, until one of them ends.
    fn context_handle(&self) -> usize;
    fn has_context(&self, device: i32) -> bool;
    fn is_destroyed(&self, context: Context) -> bool;
    /// Runs `action` with `context` current.
    fn within(&self, context: Context, action: &mut dyn FnMut() -> Status) -> Status;

    /// Blocks until all queued work is done. It ruins any capture.
    fn synchronize(&self) -> Status;
    /// Runs `action` on a new stream that waits for the work queued on `stream` so far.
    fn with_stream_behind(&self, stream: usize, action: &mut dyn FnMut(usize)) -> Status;
    /// Whether all queued work is done, if the library can tell. It ruins any capture.
    fn is_idle(&self, context: Context) -> Option<bool>;
    /// Whether `stream` is capturing, or `None` if it cannot be used.
    fn capture_status(&self, stream: usize) -> Option<bool>;
    fn exchange_capture_mode(&self, mode: &mut u32);
    fn stream_device(&self, stream: usize) -> Option<i32>;

    /// The handles of the device's memory pools.
    fn default_pool(&self, device: i32) -> Option<usize>;
    fn current_pool(&self, device: i32) -> Option<usize>;

    fn memory(&self) -> Option<Memory>;
    fn allocate(&self, bytes: usize, is_pinned: bool) -> Result<usize, Status>;
    fn free(&self, address: usize, is_pinned: bool) -> Status;

    /// Whether the thread has an error that the program has yet to read.
    fn has_error(&self) -> bool {
        false
    }
    /// Hides from the program a failure that we have dealt with.
    fn clear_error(&self) {}

    /// The allocator, if it can serve that device, or why not.
    fn allocator(&self, index: i32) -> Result<&'static Allocator, String> {
        self.check()?;
        let allocator = allocator::load()?;
        if (allocator.gpu_kind)() != self.kind() {
            // Asking for the device says best why not.
            allocator.create_pool(Device { kind: self.kind(), index }, "")?;
        }
        Ok(allocator)
    }

    /// Runs `action` in the mode in which allocating and freeing leave captures intact.
    fn relaxed(&self, action: &mut dyn FnMut()) {
        let mut mode = RELAXED_CAPTURE_MODE;
        self.exchange_capture_mode(&mut mode);
        action();
        self.exchange_capture_mode(&mut mode);
    }
}

/// The functions for [`Vendor::with_stream_behind`], which CUDA and HIP have in the same form.
pub struct StreamCalls {
    pub create_stream: fn(&mut usize, u32) -> Status,
    pub destroy_stream: fn(usize) -> Status,
    pub create_event: fn(&mut usize, u32) -> Status,
    pub destroy_event: fn(usize) -> Status,
    pub record: fn(usize, usize) -> Status,
    pub wait: fn(usize, usize, u32) -> Status,
}

impl StreamCalls {
    pub fn with_stream_behind(&self, stream: usize, action: &mut dyn FnMut(usize)) -> Status {
        const NON_BLOCKING: u32 = 1;
        let (mut behind, mut event) = (0, 0);
        let then = |status, next: &mut dyn FnMut() -> Status| {
            if status == SUCCESS { next() } else { status }
        };
        let mut status = (self.create_stream)(&mut behind, NON_BLOCKING);
        status = then(status, &mut || (self.create_event)(&mut event, 0));
        status = then(status, &mut || (self.record)(event, stream));
        status = then(status, &mut || (self.wait)(behind, event, 0));
        (status == SUCCESS).then(|| action(behind));
        (event != 0).then(|| (self.destroy_event)(event));
        (behind != 0).then(|| (self.destroy_stream)(behind));
        status
    }
}

/// Declares functions of a vendor's library. Each returns a status, and is safe to call with any
/// arguments of the types given.
macro_rules! imports {
    ($library:ident; $(fn $name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[allow(non_snake_case)]
        #[inline]
        fn $name($($argument: $type),*) -> $crate::vendor::Status {
            use $crate::{linker::Symbol, vendor};
            type Function = extern "C" fn($($type),*) -> vendor::Status;
            static SYMBOL: Symbol = Symbol::new(&$library, concat!(stringify!($name), "\0"));
            let Some(address) = SYMBOL.own() else {
                return vendor::NOT_SUPPORTED;
            };
            // SAFETY: the vendor's header gives the function this type.
            let function = unsafe { std::mem::transmute::<usize, Function>(address) };
            function($($argument),*)
        }
    )*};
}
pub(crate) use imports;
