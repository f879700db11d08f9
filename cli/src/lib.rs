//! The parts of the `vralloc` command. This is a library only so that they can be fuzzed, and
//! nothing in it is stable.

pub mod check;
mod diagnosis;
mod file;
pub mod info;
pub mod input;
mod output;
pub mod replay;
pub mod report;
pub mod run;
