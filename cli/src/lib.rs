//! The parts of the `vralloc` command. This is a library only so that they can be tested and fuzzed, and
//! nothing in it is stable.

pub mod check;
pub mod diagnosis;
mod file;
pub mod info;
pub mod input;
mod output;
pub mod replay;
pub mod report;
pub mod run;
