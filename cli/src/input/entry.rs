//! What a reader hands to the tracker: calls, with blocks and streams named as in the file.

use std::sync::Arc;

use vralloc::trace::MAX_TAG_BYTES;
use vralloc::units::StreamHandle;

use super::{Order, Request, Tag};

#[derive(Clone)]
pub struct Entry {
    /// In nanoseconds, from any origin.
    pub time: Option<u64>,
    pub call: Call,
}

/// A `key` is a block's address or id.
#[derive(Clone)]
pub enum Call {
    Allocate(Allocation),
    Free { key: u64, order: Order<StreamName> },
    Use { key: u64, stream: StreamName },
    Finish { stream: StreamName },
    Wait { only_for: Option<StreamName> },
    Refused(Request),
    Trim { keep_bytes: u64 },
    Step,
}

#[derive(Clone)]
pub struct Allocation {
    pub key: u64,
    pub bytes: u64,
    pub stream: StreamName,
    pub tag: Tag,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum StreamName {
    None,
    Handle(u64),
    DefaultOfThread(u64),
    /// Stands in for a stream that the file does not name, but whose progress it shows.
    Unnamed(usize),
}

impl StreamName {
    pub fn new(handle: u64, thread: u64) -> StreamName {
        match StreamHandle::from_raw(handle as usize) {
            StreamHandle::NONE => StreamName::None,
            StreamHandle::PER_THREAD => StreamName::DefaultOfThread(thread),
            other => StreamName::Handle(other.0 as u64),
        }
    }
}

pub fn tag(text: &str) -> Tag {
    (!text.is_empty()).then(|| Arc::from(&text[..text.floor_char_boundary(MAX_TAG_BYTES)]))
}
