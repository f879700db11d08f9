//! What each fuzz target checks. libFuzzer and the seeded tests call the same functions, which
//! panic on a fault and return whether the input was accepted.

mod calls;
mod options;
mod readers;

pub use calls::calls;
pub use options::options;
pub use readers::{csv, pickle, profiler, recording, snapshot, xz};
