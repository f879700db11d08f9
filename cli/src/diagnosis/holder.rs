//! The groups into which live blocks are summed.

use std::fmt;
use std::sync::Arc;

use vralloc::units::Size;

use crate::input::Tag;
use crate::output::printable;

const MOST_CHARACTERS_IN_A_SENTENCE: usize = 120;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Holder {
    Tag(Arc<str>),
    /// Blocks with no tag are grouped by size, since one place in a program tends to repeat one.
    Size(u64),
    /// Blocks with no tag, whatever their size.
    Untagged,
    /// Those that are too many or too small to be named one by one.
    Many,
}

impl Holder {
    pub fn of(tag: Tag, bytes: u64) -> Holder {
        tag.map_or(Holder::Size(bytes), Holder::Tag)
    }

    pub fn is_untagged(&self) -> bool {
        matches!(self, Holder::Size(_) | Holder::Untagged)
    }

    pub fn brief(&self) -> String {
        brief(&self.to_string())
    }
}

/// A name that can neither swamp nor reorder the sentence around it.
pub fn brief(name: &str) -> String {
    match name.char_indices().nth(MOST_CHARACTERS_IN_A_SENTENCE) {
        Some((end, _)) => printable(&name[..end]) + "…",
        None => printable(name),
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Holder::Tag(tag) => f.write_str(tag),
            Holder::Size(bytes) => write!(f, "untagged, {} each", Size(*bytes)),
            Holder::Untagged => f.write_str("untagged, of many sizes"),
            Holder::Many => f.write_str("many holders together"),
        }
    }
}
