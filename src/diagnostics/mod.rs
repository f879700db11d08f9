//! Telling people where their memory went: the out-of-memory report, snapshots and recordings.
//!
//! This layer reads devices and writes text and files. It knows a tag by its number, and is given
//! the names.

mod blame;
mod output;
mod recorder;
mod shortage;
mod shortage_message;
mod snapshot;
pub mod snapshot_format;
mod tape;

pub use blame::{leak_list, show_overrun};
pub use output::OutputFile;
pub use recorder::Recorder;
pub use shortage::{Cause, Shortage};
pub use shortage_message::shortage_message;
pub use snapshot::snapshot;

/// The text of a tag number; `None` for no tag.
pub type TagNames<'a> = &'a dyn Fn(u32) -> Option<&'a str>;
