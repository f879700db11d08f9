//! What a trace says, whatever its format.

use std::sync::Arc;

pub type Tag = Option<Arc<str>>;
/// Small, and reused after a free, so that it can index a table of live blocks.
pub type BlockId = usize;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// Nanoseconds since the first call, never decreasing; 0 in a trace without times.
    pub time: u64,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// A stream's first appearance. Streams are numbered from 0 in this order.
    OpenStream {
        /// The trace says when its work is done, by an [`Action::Finish`] for each use.
        is_paced: bool,
    },
    Allocate {
        block: BlockId,
        bytes: u64,
        stream: Stream,
        tag: Tag,
    },
    Free {
        block: BlockId,
        bytes: u64,
        order: Order<Stream>,
    },
    Use {
        block: BlockId,
        stream: Stream,
    },
    /// The oldest work queued on a paced stream is done.
    Finish {
        stream: Stream,
    },
    /// The program waited for the queued work of one stream, or else of all.
    Wait {
        only_for: Stream,
    },
    Trim {
        keep_bytes: u64,
    },
    /// The end of a step of the job.
    Step,
}

/// What a file says of the job beside its steps. Of a model's job it would show the steps, so with
/// none it probably lies within one.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Job {
    #[default]
    Unknown,
    RunsModel,
    TrainsModel,
}

/// A request that ran out of memory when it was recorded.
#[derive(Clone, Default)]
pub struct Request {
    pub bytes: u64,
    pub tag: Tag,
    /// What the driver had left, if the file says.
    pub device_free_bytes: Option<u64>,
    pub device_total_bytes: Option<u64>,
    /// What the program's allocator held, if the file says.
    pub held_bytes: Option<u64>,
}

/// The last refused request of a trace, and where it lies.
#[derive(Clone)]
pub struct Refusal {
    pub request: Request,
    pub calls_before: u64,
    pub live_bytes: u64,
    /// The part of those that is older than the trace.
    pub inherited_bytes: u64,
    /// The most that had been live.
    pub earlier_peak_bytes: u64,
    /// How many requests were refused before this one.
    pub earlier: u64,
    pub allocations_after: u64,
}

/// The lines of Python that led to an allocation, outermost first.
pub type Stack = Vec<Frame>;

#[derive(Clone, Debug, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Frame {
    pub text: String,
    /// Whether it is the program's own code, and not a library's.
    pub is_own: bool,
}

/// A stream's number, or `None` for `VRALLOC_NO_STREAM`.
pub type Stream = Option<usize>;

/// The work that a free has to follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order<S> {
    /// That of the allocating stream.
    Own,
    On(S),
    Idle,
}

impl Action {
    /// Whether this is an allocation or a free. Positions in a trace count those.
    pub fn is_call(&self) -> bool {
        matches!(self, Action::Allocate { .. } | Action::Free { .. })
    }
}
