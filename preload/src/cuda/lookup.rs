//! `cuGetProcAddress`, through which the runtime finds every other function, and itself again.

use std::ffi::{CStr, c_char};

use super::driver::Cuda;
use crate::hook::{Hook, hooks};
use crate::vendor::{SUCCESS, Status};
use crate::{capture, process};

const LEGACY_STREAM: u64 = 1;
const PER_THREAD_STREAM: u64 = 2;
/// Forms older than this have 32-bit addresses, and cannot reach our blocks.
const FIRST_WIDE_VERSION: i32 = 4000;

hooks! { crate::cuda::driver::LIBRARY;
    fn cuGetProcAddress(name: *const c_char, out: *mut usize, version: i32, flags: u64) since 11030
    => |forward| {
        let status = forward(name, out, version, flags);
        let ask = |out: &mut usize, version, flags| forward(name, out, version, flags);
        // SAFETY: the arguments are those of the call that gave the status.
        unsafe { substitute(status, name, out, version, ask) }
    };
    fn cuGetProcAddress_v2(
        name: *const c_char, out: *mut usize, version: i32, flags: u64, result: usize
    ) since 12000 => |forward| {
        let status = forward(name, out, version, flags, result);
        let ask = |out: &mut usize, version, flags| forward(name, out, version, flags, 0);
        // SAFETY: the arguments are those of the call that gave the status.
        unsafe { substitute(status, name, out, version, ask) }
    };
}

fn is_form_of(hook: &Hook, name: &[u8]) -> bool {
    let suffix = hook.symbol.name.to_bytes().strip_prefix(name);
    matches!(suffix, Some([] | [b'_', ..]))
}

/// Replaces the driver's answer with our hook for that very form of the function. The form is told
/// by asking the driver for each that we know, since a later driver may have added another.
///
/// # Safety
/// If `status` is a success, `name` ends in a zero and the driver has written to `out`.
unsafe fn substitute(
    status: Status,
    name: *const c_char,
    out: *mut usize,
    version: i32,
    ask: impl Fn(&mut usize, i32, u64) -> Status,
) -> Status {
    if status != SUCCESS || name.is_null() || out.is_null() {
        return status;
    }
    // SAFETY: the caller's promise.
    let (name, out) = unsafe { (CStr::from_ptr(name), &mut *out) };
    if *out == 0 {
        return status;
    }
    let is_answer = |hook: &&Hook| {
        let form = hook.symbol.name.to_bytes();
        let per_thread = form.ends_with(b"_ptsz") || form.ends_with(b"_ptds");
        let flags = if per_thread { PER_THREAD_STREAM } else { LEGACY_STREAM };
        let mut address = 0;
        hook.since <= version
            && hook.symbol.next().is_some()
            && ask(&mut address, hook.since, flags) == SUCCESS
            && address == *out
    };
    let forms = super::hooks().filter(|hook| is_form_of(hook, name.to_bytes()));
    if let Some(hook) = forms.filter(is_answer).max_by_key(|hook| hook.since) {
        *out = (hook.address)();
    } else if begins_a_capture(name.to_bytes()) {
        capture::note_unseen_ways(&Cuda);
    } else if version >= FIRST_WIDE_VERSION && is_essential(name.to_bytes(), version) {
        process::give_up(&format!("{name:?} has an unknown form in CUDA {version}"));
    }
    status
}

fn begins_a_capture(name: &[u8]) -> bool {
    let name = String::from_utf8_lossy(name).to_ascii_lowercase();
    name.contains("begin") && name.contains("capture")
}

/// Whether missing a call of it could break the program.
fn is_essential(name: &[u8], version: i32) -> bool {
    let tables = [super::memory::HOOKS, super::state::HOOKS, super::ordered::HOOKS, HOOKS];
    let mut essential = tables.into_iter().flatten();
    essential.any(|hook| is_form_of(hook, name) && hook.since <= version)
}
