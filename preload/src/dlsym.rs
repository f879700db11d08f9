//! Our `dlsym`, through which runtimes and libraries find the driver.
//!
//! glibc tells the scope of `RTLD_NEXT` and `RTLD_DEFAULT` from the return address, so any call
//! that we do not answer ourselves goes on by a jump. That path neither allocates nor locks: it can
//! run before our constructor, from inside another preload's `malloc`.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};

use crate::hook::Hook;
use crate::linker::{self, Dlsym};
use crate::{cuda, hip, process};

#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("jmp {}", sym our_dlsym);
    #[cfg(target_arch = "aarch64")]
    naked_asm!("b {}", sym our_dlsym);
}

/// Not that of the export, which is the C library's unless we were preloaded.
pub fn address() -> usize {
    our_dlsym as *const () as usize
}

/// Jumps to the function that [`choose`] returns.
#[unsafe(naked)]
unsafe extern "C" fn our_dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        "push rdi", "push rsi", "push rax",
        "call {}",
        "pop rsi", "pop rsi", "pop rdi",
        "jmp rax",
        sym choose,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        "stp x29, x30, [sp, #-32]!", "stp x0, x1, [sp, #16]",
        "bl {}",
        "mov x16, x0",
        "ldp x0, x1, [sp, #16]", "ldp x29, x30, [sp], #32",
        "br x16",
        sym choose,
    );
}

/// `dlsym` without our hooks, through which the allocator finds the driver. Later preloads, such as
/// one that enforces a quota, still see its calls.
///
/// # Safety
/// As for `dlsym`, with the handle of a library.
#[unsafe(no_mangle)]
unsafe extern "C" fn vralloc_preload_dlsym(
    handle: *mut c_void,
    name: *const c_char,
) -> *mut c_void {
    // SAFETY: the caller's promise.
    let (found, hook) = unsafe { (linker::next_dlsym()(handle, name), hook_named(name)) };
    let hook = hook.filter(|hook| hook.symbol.own() == Some(found as usize));
    hook.map_or(found, |hook| (hook.bypass)() as *mut c_void)
}

/// Whether no other copy of this library comes earlier in the process.
pub fn is_first_copy() -> bool {
    let first = linker::find(libc::RTLD_DEFAULT, c"vralloc_preload_dlsym");
    first.is_none_or(linker::is_ours)
}

/// Whether a copy of this library sees the whole process's calls.
pub fn is_preloaded() -> bool {
    linker::find_in_program(c"vralloc_preload_dlsym").is_some()
}

/// # Safety
/// As for `dlsym`.
unsafe extern "C" fn choose(handle: *mut c_void, name: *const c_char) -> Dlsym {
    // SAFETY: the caller's promise.
    if handle != libc::RTLD_NEXT && unsafe { hook_named(name) }.is_some() {
        return look_up_hooked;
    }
    linker::next_dlsym()
}

/// # Safety
/// `name` is null or ends in a zero.
unsafe fn hook_named(name: *const c_char) -> Option<&'static Hook> {
    // SAFETY: the caller's promise.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) })?;
    match name.to_bytes() {
        [b'c', b'u', ..] => cuda::hooks().find(|hook| hook.symbol.name == name),
        [b'h', b'i', b'p', ..] => hip::hooks().find(|hook| hook.symbol.name == name),
        _ => None,
    }
}

/// The program's own look-up comes last, so that `dlerror` speaks of that one.
///
/// # Safety
/// As for `dlsym`.
unsafe extern "C" fn look_up_hooked(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the arguments are the program's, and go to functions with the same contract.
    unsafe {
        let Some(hook) = hook_named(name) else {
            return linker::next_dlsym()(handle, name);
        };
        let (ours, vendors, hidden) = ((hook.address)(), hook.symbol.own(), hook.symbol.next());
        let found = linker::next_dlsym()(handle, name);
        if hidden.is_none() && linker::is_ours(found as usize) {
            // Our export must not pass for a driver. This fails, and leaves the message.
            let missing = linker::libc_dlsym()(libc::RTLD_NEXT, name);
            // Not a tail call, which would search from the program's place.
            return std::hint::black_box(missing);
        }
        if Some(found as usize) == vendors && !process::is_off() {
            return ours as *mut c_void;
        }
        found
    }
}
