//! Checking and converting what C passes: outputs, strings, arrays and structs that can grow.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;

use crate::error::{Error, Result};
use crate::units::{Address, StreamHandle};

/// No struct will ever be this large; a larger `struct_size` was never set.
const LARGEST_STRUCT: usize = 1 << 16;

/// Where to write one value: null, or memory that may not be initialised.
pub(super) struct Output<'a, T>(&'a mut MaybeUninit<T>);

#[cold]
pub(super) fn null(name: &str) -> Error {
    Error::invalid_argument(format!("'{name}' is null"))
}

impl<T> Output<'_, T> {
    /// # Safety
    /// `pointer` is null, or valid for a write.
    #[inline(always)]
    pub unsafe fn optional(pointer: *mut T) -> Option<Self> {
        // SAFETY: the caller's promise.
        unsafe { pointer.cast::<MaybeUninit<T>>().as_mut() }.map(Output)
    }

    /// # Safety
    /// As for [`Output::optional`].
    #[inline(always)]
    pub unsafe fn new(pointer: *mut T, name: &str) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Output::optional(pointer) }.ok_or_else(|| null(name))
    }

    #[inline(always)]
    pub fn set(self, value: T) -> Result<()> {
        self.0.write(value);
        Ok(())
    }
}

/// The `struct_size` of a caller's struct.
///
/// # Safety
/// `pointer` is null, or points to a struct that starts with its size.
#[inline(always)]
unsafe fn declared_size<T>(pointer: *const T, name: &str) -> Result<usize> {
    // SAFETY: the caller's promise.
    let size = *unsafe { pointer.cast::<usize>().as_ref() }.ok_or_else(|| null(name))?;
    if !(size_of::<usize>() + 1..=LARGEST_STRUCT).contains(&size) {
        return Err(Error::invalid_argument(format!(
            "'{name}' has a struct_size of {size}; set it to the size of the struct"
        )));
    }
    Ok(size)
}

/// Fills as much of a caller's struct as it has, and zeroes any fields newer than this library.
///
/// # Safety
/// `out` is null, or points to as many writable bytes as its leading size says. So does `T` start.
pub(super) unsafe fn write_sized<T>(out: *mut T, make: impl FnOnce() -> Result<T>) -> Result<()> {
    // SAFETY: the caller's promise; no more than `size` bytes are written or `T`'s read.
    unsafe {
        let size = declared_size(out, "out")?;
        let value = make()?;
        out.cast::<u8>().write_bytes(0, size);
        out.cast::<u8>().copy_from((&raw const value).cast(), size.min(size_of::<T>()));
        out.cast::<usize>().write(size);
    }
    Ok(())
}

/// Reads a caller's struct. Fields that it lacks are zero.
///
/// # Safety
/// As for [`write_sized`], and all zeros are a valid `T`.
#[inline(always)]
pub(super) unsafe fn read_sized<T>(from: *const T, name: &str) -> Result<T> {
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: the caller's promise; no more than `size` bytes are read or `T`'s written.
    unsafe {
        let size = declared_size(from, name)?;
        if size >= size_of::<T>() {
            return Ok(from.read());
        }
        value.as_mut_ptr().cast::<u8>().copy_from(from.cast(), size);
        Ok(value.assume_init())
    }
}

/// # Safety
/// `text` is null or a C string.
pub(super) unsafe fn optional_text<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}

/// # Safety
/// As for [`optional_text`].
pub(super) unsafe fn text<'a>(
    text: *const c_char,
    name: &str,
) -> Result<std::borrow::Cow<'a, str>> {
    // SAFETY: the caller's promise.
    unsafe { optional_text(text) }.map(CStr::to_string_lossy).ok_or_else(|| null(name))
}

/// # Safety
/// `items` is null, or points to `count` items.
pub(super) unsafe fn array<'a, T>(items: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if items.is_null() => Err(null(name)),
        _ if count > u32::MAX as usize => {
            Err(Error::invalid_argument(format!("'{name}' cannot have {count} items")))
        }
        // SAFETY: the caller's promise.
        _ => Ok(unsafe { std::slice::from_raw_parts(items, count) }),
    }
}

/// Copies `items` out, unless the caller passed null to learn only how many there are.
///
/// # Safety
/// `out` is null, or has room for `capacity` items.
pub(super) unsafe fn write_array<T: Copy>(items: &[T], out: *mut T, capacity: usize) -> Result<()> {
    if out.is_null() {
        return Ok(());
    }
    if capacity < items.len() {
        let count = items.len();
        return Err(Error::invalid_argument(format!(
            "the capacity is {capacity}, and there are {count} items"
        )));
    }
    // SAFETY: the caller's promise, and the check above.
    unsafe { out.copy_from(items.as_ptr(), items.len()) };
    Ok(())
}

/// `text` as a C string in an array, cut short if need be.
pub(super) fn text_array<const N: usize>(text: &str) -> [c_char; N] {
    let mut array = [0; N];
    array[..N - 1].iter_mut().zip(text.bytes()).for_each(|(slot, byte)| *slot = byte as c_char);
    array
}

#[inline(always)]
pub(super) fn check_flags(flags: u32, known: u32) -> Result<()> {
    match flags & !known {
        0 => Ok(()),
        unknown => Err(Error::invalid_argument(format!("unknown flags {unknown:#x}"))),
    }
}

#[inline(always)]
pub(super) fn address(pointer: *const c_void) -> Address {
    Address(pointer as u64)
}

#[inline(always)]
pub(super) fn pointer(address: Address) -> *mut c_void {
    address.0 as *mut c_void
}

#[inline(always)]
pub(super) fn handle(stream: *mut c_void) -> StreamHandle {
    StreamHandle::from_raw(stream as usize)
}

/// A caller's `user` pointer, which is only ever handed back.
#[derive(Clone, Copy)]
pub(super) struct User(usize);

impl User {
    pub fn new(user: *mut c_void) -> User {
        User(user.expose_provenance())
    }

    pub fn get(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}
