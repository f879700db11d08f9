//! Host memory that is quick to pin: huge pages, which several threads have made the kernel clear.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::thread;

use super::host::map_anywhere;
use crate::error::Result;
use crate::units::{Address, GRANULE, Span};

const MOST_THREADS: usize = 8;

/// Unmapped when it is dropped.
pub struct HugePages {
    mapping: Span,
    span: Span,
}

/// Whatever the kernel refuses only makes pinning slower.
fn advise(span: Span, advice: i32) {
    // SAFETY: the span is part of our own mapping, and none of this advice changes its contents.
    unsafe { libc::madvise(span.start.0 as *mut c_void, span.len as usize, advice) };
}

impl HugePages {
    pub fn new(len: u64) -> Result<HugePages> {
        let start = map_anywhere(len + GRANULE, libc::PROT_READ | libc::PROT_WRITE)?;
        let mapping = Span { start, len: len + GRANULE };
        let span = Span { start: Address(start.0.next_multiple_of(GRANULE)), len };
        advise(span, libc::MADV_HUGEPAGE);
        // A fork, as of a data loader's workers, would otherwise copy it.
        advise(span, libc::MADV_DONTFORK);
        let threads =
            thread::available_parallelism().map_or(1, |cores| cores.get().min(MOST_THREADS));
        let share = len.div_ceil(threads as u64).next_multiple_of(GRANULE);
        thread::scope(|scope| {
            for offset in (0..len).step_by(share as usize) {
                let part = Span { start: span.start + offset, len: share.min(len - offset) };
                let clear = move || advise(part, libc::MADV_POPULATE_WRITE);
                let _ = thread::Builder::new().spawn_scoped(scope, clear);
            }
        });
        Ok(HugePages { mapping, span })
    }

    pub fn span(&self) -> Span {
        self.span
    }
}

impl Drop for HugePages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours alone, and Rust holds no reference into it.
        unsafe { libc::munmap(self.mapping.start.0 as *mut c_void, self.mapping.len as usize) };
    }
}
