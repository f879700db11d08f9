//! The C interface, and cbindgen's only input: the doc comments of its public items are the
//! header's. Bodies convert and delegate.
//!
//! Every pointer argument must be what the header says it is. That one contract is the safety
//! condition of every function here, so they do not each repeat it.
#![allow(unsafe_code, non_camel_case_types, clippy::missing_safety_doc)]

pub mod types;

pub mod status;

pub mod device;

pub mod blocks;

pub mod streams;

pub mod stats;

pub mod options;

pub mod callbacks;

pub mod pools;

pub mod ranges;

mod hooks;

mod parking;

mod sharing;

mod diagnostics;

mod arguments;
mod process;

#[cfg(test)]
mod tests;
