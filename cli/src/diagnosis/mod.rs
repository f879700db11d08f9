//! What a trace says about the job itself: why it ran out of memory, and what leaks. `replay`
//! prints this and `report` draws it, in the same words.

mod cause;
mod extent;
mod failure;
mod growth;
mod holder;
mod run;
mod watch;

pub use extent::Extent;
pub use failure::Failure;
pub use growth::{Growth, Trend};
pub use holder::Holder;
pub use watch::Watch;

pub fn plural(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
