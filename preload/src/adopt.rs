//! Puts the hooks under one library of a process that was started without them.

use std::ffi::{CStr, c_char};

use plt_rs::DynamicLibrary;

use crate::{dlsym, process};

/// Redirects the `dlsym` calls of the loaded library at `path`, which must have made none for the
/// driver yet. Only its stream-ordered calls are served. False if that cannot be done.
///
/// # Safety
/// `path` ends in a zero, and no other thread is inside that library.
#[unsafe(no_mangle)]
unsafe extern "C" fn vralloc_preload_adopt(path: *const c_char) -> bool {
    if dlsym::is_preloaded() {
        return true;
    }
    // SAFETY: the caller's promise.
    let path = unsafe { CStr::from_ptr(path) }.to_string_lossy();
    let slots = slots_of_dlsym(&path).unwrap_or_default();
    process::see_only_one_library();
    // SAFETY: each is where the library finds `dlsym`, whose contract our own has.
    !slots.is_empty() && slots.into_iter().all(|slot| unsafe { overwrite(slot, dlsym::address()) })
}

fn slots_of_dlsym(path: &str) -> Option<Vec<usize>> {
    let loaded = plt_rs::collect_modules().into_iter().find(|module| module.name() == path)?;
    let library = DynamicLibrary::initialize(loaded).ok()?;
    let (symbols, names) = (library.symbols()?, library.string_table());
    let tables = [library.addend_relocs(), library.plt_rela()].into_iter().flatten();
    let slots = tables.flat_map(|table| table.entries()).filter(|entry| {
        symbols
            .resolve_name(entry.symbol_index() as usize, names)
            .is_some_and(|name| name == "dlsym")
    });
    Some(slots.map(|entry| library.base_addr() + entry.r_offset as usize).collect())
}

/// The page stays writable, since it may hold the library's variables too.
///
/// # Safety
/// `slot` is a word of a library's data that may take `value`.
unsafe fn overwrite(slot: usize, value: usize) -> bool {
    // SAFETY: the caller's promise; the page is the one around the slot.
    unsafe {
        let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let flags = libc::PROT_READ | libc::PROT_WRITE;
        let is_writable = libc::mprotect((slot / page * page) as _, page, flags) == 0;
        if is_writable {
            (slot as *mut usize).write(value);
        }
        is_writable
    }
}
