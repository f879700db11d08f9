//! The text that users type in `VRALLOC_CONF` and `VRALLOC_PRELOAD`.
//!
//! It is a crate of its own because the preload must read that text as the library does, but
//! cannot link the library: a process has only one allocator. Nothing here knows any option.
#![doc(hidden)]

pub mod pairs;
pub mod path;
