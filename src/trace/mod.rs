//! The layout of a recording, as `docs/formats.md` describes it. This layer opens no file and
//! reads no clock.
//!
//! A recording is a [`Header`] and then chunks. A thread fills a chunk of its own through a
//! [`ChunkWriter`], so that recording a call touches nothing shared. The [`Reader`] merges the
//! chunks by time.

mod header;
mod reader;
mod slot;
mod writer;

use std::sync::Arc;

pub use header::Header;
pub use reader::Reader;
pub use writer::ChunkWriter;

use crate::units::{Address, DeviceId, StreamHandle};

/// The size of the header and of every chunk.
pub const CHUNK_BYTES: usize = 4096;
pub const CHUNK_WORDS: usize = CHUNK_BYTES / size_of::<u64>();
/// A longer tag is cut, at a character boundary.
pub const MAX_TAG_BYTES: usize = 480;

/// One call of the recorded program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Allocate {
        device: DeviceId,
        address: Address,
        /// As requested, before rounding.
        bytes: u64,
        stream: StreamHandle,
    },
    /// A request that ran out of memory.
    Refused {
        device: DeviceId,
        bytes: u64,
        stream: StreamHandle,
    },
    /// A free ordered on the allocating stream.
    Free {
        address: Address,
    },
    FreeOn {
        address: Address,
        stream: StreamHandle,
    },
    /// A free of a block that no queued work uses.
    FreeIdle {
        address: Address,
    },
    /// The block is also used on `stream`.
    Use {
        address: Address,
        stream: StreamHandle,
    },
    Trim {
        device: DeviceId,
        keep_bytes: u64,
    },
    /// If the block leaves for the host, that is a free, and its return is an allocation.
    Park {
        address: Address,
    },
    /// The program has a parked block again, for good or on loan.
    Unpark {
        address: Address,
    },
}

/// A call as it is read back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// Nanoseconds since the recording began.
    pub time: u64,
    pub thread: u64,
    /// The thread's tag, on allocations and refusals.
    pub tag: Option<Arc<str>>,
    pub call: Call,
}

#[cfg(test)]
mod tests;
