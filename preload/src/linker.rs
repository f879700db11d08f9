//! Finds functions without passing through our own hooks.
//!
//! Nothing here takes a lock: the caller may be a constructor that holds the dynamic linker's.
//! Threads that race do the same look-up and store the same answer.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

pub type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

#[cfg(target_arch = "x86_64")]
const OLDEST_GLIBC: &CStr = c"GLIBC_2.2.5";
#[cfg(target_arch = "aarch64")]
const OLDEST_GLIBC: &CStr = c"GLIBC_2.17";

/// An address that is looked up until it is found.
pub struct Found(AtomicUsize);

impl Found {
    pub const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    #[inline(always)]
    pub fn get_or(&self, find: impl FnOnce() -> Option<usize>) -> Option<usize> {
        match self.0.load(Ordering::Acquire) {
            0 => self.fill(find),
            address => Some(address),
        }
    }

    #[cold]
    fn fill(&self, find: impl FnOnce() -> Option<usize>) -> Option<usize> {
        find().inspect(|&address| self.0.store(address, Ordering::Release))
    }
}

/// The C library's own `dlsym`. Asking by version skips other preloads.
pub fn libc_dlsym() -> Dlsym {
    static ADDRESS: Found = Found::new();
    as_dlsym(ADDRESS.get_or(|| {
        // SAFETY: both strings end in a zero.
        present(unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), OLDEST_GLIBC.as_ptr()) })
    }))
}

/// The `dlsym` that the program would call without us, which may be a later preload's.
pub fn next_dlsym() -> Dlsym {
    static ADDRESS: Found = Found::new();
    as_dlsym(ADDRESS.get_or(|| find(libc::RTLD_NEXT, c"dlsym")))
}

fn as_dlsym(address: Option<usize>) -> Dlsym {
    match address {
        // SAFETY: it is the address of a function named `dlsym`.
        Some(address) => unsafe { std::mem::transmute::<usize, Dlsym>(address) },
        // This library is linked against it, so the process could not have started.
        None => std::process::abort(),
    }
}

fn present(address: *mut c_void) -> Option<usize> {
    if address.is_null() {
        // SAFETY: it has no preconditions. Our failure is not for the program to find.
        unsafe { libc::dlerror() };
        return None;
    }
    Some(address as usize)
}

/// `handle` is `RTLD_DEFAULT`, `RTLD_NEXT` (after this library) or a result of [`open`].
pub fn find(handle: *mut c_void, name: &CStr) -> Option<usize> {
    // SAFETY: we never close a handle, and the name ends in a zero.
    present(unsafe { libc_dlsym()(handle, name.as_ptr()) })
}

/// Unlike `RTLD_DEFAULT`, this leaves us out if we were loaded by `dlopen`.
pub fn find_in_program(name: &CStr) -> Option<usize> {
    // SAFETY: a null path names the program.
    find(unsafe { libc::dlopen(std::ptr::null(), libc::RTLD_LAZY) }, name)
}

pub fn open(path: &CStr, flags: c_int) -> Option<usize> {
    // SAFETY: the path ends in a zero, and names the allocator or a library that is loaded.
    present(unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | flags) })
}

/// The folder of this library's file, after following links. The first call comes at load, since
/// `LD_PRELOAD` may name the file from a folder that the program then leaves.
pub fn own_folder() -> Option<&'static Path> {
    static FOLDER: OnceLock<Option<PathBuf>> = OnceLock::new();
    if FOLDER.get().is_none() {
        let _ = FOLDER.set(find_own_folder());
    }
    FOLDER.get()?.as_deref()
}

/// What the linker knows of the library around `address`.
fn library_at(address: usize) -> Option<libc::Dl_info> {
    // SAFETY: `Dl_info` is plain data, and the address is not followed.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address as *const c_void, &mut info) != 0).then_some(info)
    }
}

fn own_library() -> Option<libc::Dl_info> {
    library_at(own_library as *const () as usize)
}

/// Whether `address` is in this copy of this library.
pub fn is_ours(address: usize) -> bool {
    let base = |library: libc::Dl_info| library.dli_fbase;
    library_at(address).map(base) == own_library().map(base)
}

fn find_own_folder() -> Option<PathBuf> {
    // SAFETY: the name ends in a zero, and lives as long as this library.
    let name = unsafe { CStr::from_ptr(own_library()?.dli_fname) };
    let file = Path::new(OsStr::from_bytes(name.to_bytes())).canonicalize();
    Some(file.ok()?.parent()?.to_owned())
}

/// A vendor's library. It is used if the program has loaded it, and never loaded by us.
pub struct Library {
    /// How its file name begins.
    prefix: &'static str,
    handle: Found,
}

impl Library {
    pub const fn new(prefix: &'static str) -> Self {
        let handle = Found::new();
        Self { prefix, handle }
    }

    pub fn handle(&self) -> Option<usize> {
        let is_ours = |path: &Path| {
            path.file_name().is_some_and(|name| name.as_bytes().starts_with(self.prefix.as_bytes()))
        };
        (self.handle).get_or(|| open(&loaded_file(&is_ours)?, libc::RTLD_NOLOAD))
    }
}

/// Whether the path of a loaded library holds `text`.
pub fn is_loaded(text: &str) -> bool {
    loaded_file(&|path| path.to_string_lossy().contains(text)).is_some()
}

fn loaded_file(is_wanted: &dyn Fn(&Path) -> bool) -> Option<CString> {
    type Search<'a> = (&'a dyn Fn(&Path) -> bool, Option<CString>);
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, to: *mut c_void) -> c_int {
        // SAFETY: the linker passes a valid entry, and the `Search` given below.
        let (path, (is_wanted, found)) =
            unsafe { (CStr::from_ptr((*info).dlpi_name), &mut *to.cast::<Search>()) };
        if is_wanted(Path::new(OsStr::from_bytes(path.to_bytes()))) {
            *found = Some(path.to_owned());
        }
        found.is_some().into()
    }
    let mut search: Search = (is_wanted, None);
    // SAFETY: `search` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.1
}

/// A function of a vendor's library.
pub struct Symbol {
    library: &'static Library,
    pub name: &'static CStr,
    own: Found,
    next: Found,
}

impl Symbol {
    /// `name` ends in its only zero.
    pub const fn new(library: &'static Library, name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else {
            panic!("a symbol's name ends in its only zero");
        };
        Self { library, name, own: Found::new(), next: Found::new() }
    }

    /// The vendor's own definition.
    #[inline]
    pub fn own(&self) -> Option<usize> {
        (self.own).get_or(|| find(self.library.handle()? as *mut c_void, self.name))
    }

    /// The definition that our export hides: a later preload's, or else the vendor's.
    #[inline]
    pub fn next(&self) -> Option<usize> {
        (self.next).get_or(|| find(libc::RTLD_NEXT, self.name).or_else(|| self.own()))
    }
}
