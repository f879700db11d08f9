//! A GPU memory allocator that moves pages. Its interface is the C one, in `include/vralloc.h`.
//!
//! The layers follow from the bottom up, and each imports only from those before it. What is
//! `pub` here serves the `vralloc` command and the tests, and may change in any release.
#![doc(hidden)]

pub mod units;

pub mod error;
pub mod sync;

pub mod options;
pub mod trace;

mod policy;

pub mod stats;

mod range;

pub mod driver;

mod order;

mod memory;

mod heap;

mod pools;

pub mod device;

pub mod diagnostics;

mod neighbours;

pub mod parking;

pub mod allocator;

pub mod sharing;

pub mod ffi;
