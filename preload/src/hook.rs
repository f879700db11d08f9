//! Declares the functions that we export in place of a vendor's.

use std::cell::Cell;

use crate::linker::Symbol;
use crate::vendor::{NOT_INITIALIZED, Status};

pub struct Hook {
    pub symbol: &'static Symbol,
    /// Not that of the export, which an earlier preload may have taken over.
    pub address: fn() -> usize,
    /// A function of the same type that only forwards.
    pub bypass: fn() -> usize,
    /// The version from which `cuGetProcAddress` gives this form of the function.
    pub since: i32,
}

thread_local! {
    /// The symbol whose call this thread has passed on to a later preload.
    static PASSED_ON: Cell<*const Symbol> = const { Cell::new(std::ptr::null()) };
    static MEMORY_CALLS: Cell<u32> = const { Cell::new(0) };
}

/// Also says whether `action` asked the driver for memory, as the allocator does through our bypasses.
#[inline]
pub fn noting_growth<T>(action: impl FnOnce() -> T) -> (T, bool) {
    MEMORY_CALLS.with(|calls| {
        let before = calls.get();
        (action(), calls.get() != before)
    })
}

#[inline(always)]
pub fn count_if_for_memory(name: &str) {
    let for_cuda = matches!(name, "cuMemAlloc_v2" | "cuMemHostAlloc" | "cuMemCreate");
    if for_cuda || matches!(name, "hipMalloc" | "hipHostMalloc" | "hipMemCreate") {
        MEMORY_CALLS.set(MEMORY_CALLS.get().wrapping_add(1));
    }
}

/// Whether a later preload, taking our hook for the vendor's function, has called back.
pub fn is_called_back(symbol: &Symbol) -> bool {
    std::ptr::eq(PASSED_ON.get(), symbol)
}

/// Runs `call` with the address of the function that our export hides.
#[inline]
pub fn forward(symbol: &Symbol, call: impl FnOnce(usize) -> Status) -> Status {
    if is_called_back(symbol) {
        return symbol.own().map_or(NOT_INITIALIZED, call);
    }
    let outer = PASSED_ON.replace(symbol);
    let status = symbol.next().map_or(NOT_INITIALIZED, call);
    PASSED_ON.set(outer);
    status
}

/// Exports each function and lists them in `HOOKS`. A body names a closure that forwards a call.
/// Parameters that we only pass along are `usize`, which fits any integer or pointer.
macro_rules! hooks {
    ($library:path; $(
        fn $name:ident($($argument:ident: $type:ty),*) $(since $since:literal)?
            => |$forward:ident| $body:expr;
    )*) => {
        pub static HOOKS: &[$crate::hook::Hook] = &[$($crate::hook::Hook {
            symbol: &$name::SYMBOL,
            address: || $name::hooked as *const () as usize,
            bypass: || $name::bypass as *const () as usize,
            since: 0 $(+ $since)?,
        },)*];
        $(
            #[allow(non_snake_case, unused_imports)]
            mod $name {
                use super::*;
                use $crate::linker::Symbol;

                pub static SYMBOL: Symbol = Symbol::new(&$library, concat!(stringify!($name), "\0"));

                #[inline]
                pub unsafe extern "C" fn bypass($($argument: $type),*) -> $crate::vendor::Status {
                    type Function = unsafe extern "C" fn($($type),*) -> $crate::vendor::Status;
                    $crate::hook::count_if_for_memory(stringify!($name));
                    // SAFETY: it has this type, and its arguments are as valid as the caller's.
                    $crate::hook::forward(&SYMBOL, |address| unsafe {
                        std::mem::transmute::<usize, Function>(address)($($argument),*)
                    })
                }

                pub unsafe extern "C" fn hooked($($argument: $type),*) -> $crate::vendor::Status {
                    // SAFETY: its arguments are as valid as the program's.
                    let $forward = |$($argument: $type),*| unsafe { bypass($($argument),*) };
                    if !$crate::process::intercepts() || $crate::hook::is_called_back(&SYMBOL) {
                        return $forward($($argument),*);
                    }
                    $body
                }
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($argument: $type),*) -> $crate::vendor::Status {
                // SAFETY: the arguments are the program's.
                unsafe { $name::hooked($($argument),*) }
            }
        )*
    };
}
pub(crate) use hooks;

/// Hooks whose calls go to the driver inside `$wrapper`, a function of [`crate::cache`].
macro_rules! wrapped_hooks {
    ($library:path, $vendor:expr; $(
        $wrapper:ident $name:ident($($argument:ident),*) $(since $since:literal)?;
    )*) => {
        $crate::hook::hooks! { $library; $(
            fn $name($($argument: usize),*) $(since $since)?
                => |forward| $crate::cache::$wrapper($vendor, || forward($($argument),*));
        )* }
    };
}
pub(crate) use wrapped_hooks;
