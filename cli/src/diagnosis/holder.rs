//! The groups into which live blocks are summed.

use std::fmt;
use std::sync::Arc;

use vralloc::units::Size;

use crate::input::Tag;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Holder {
    Tag(Arc<str>),
    /// Blocks with no tag are grouped by size, since one place in a program tends to repeat one.
    Size(u64),
    /// Those that are too many or too small to be named one by one.
    Many,
}

impl Holder {
    pub fn of(tag: Tag, bytes: u64) -> Holder {
        tag.map_or(Holder::Size(bytes), Holder::Tag)
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Holder::Tag(tag) => f.write_str(tag),
            Holder::Size(bytes) => write!(f, "untagged, {} each", Size(*bytes)),
            Holder::Many => f.write_str("many holders together"),
        }
    }
}
