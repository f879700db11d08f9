//! Whose order a heap follows, and what the driver must confirm before a call relies on that.

use crate::driver::Driver;
use crate::order::{Barrier, Stream};
use crate::policy::FenceSchedule;
use crate::units::StreamHandle;

/// When a heap's holes may be used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// At once, by its stream, which can be fenced later.
    Attached { announces_captures: bool },
    /// At once, by its stream, which can be fenced only in a call that names it.
    Ordinary,
    /// By anyone: a range becomes a hole only when the device has finished with it.
    Completed,
    /// By its captures alone. Its pages stay where they are while a graph may replay.
    Graph,
    /// By no stream of its own: other heaps take its memory as that comes free.
    Orphan,
    /// It has no memory, and its slot is free.
    Vacant,
}

/// The work that comes before a free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FreeOrder {
    /// That of the allocating stream.
    Allocating,
    /// The same, as a framework's own cache would have it: the free makes no barrier, and does not
    /// touch an ordinary stream, which may be gone.
    Cached,
    On(StreamHandle),
    /// None.
    Idle,
}

impl FreeOrder {
    #[inline(always)]
    pub fn barrier(self) -> Barrier {
        if self == FreeOrder::Cached { Barrier::Avoid } else { Barrier::Make }
    }

    pub fn follows_allocating_stream(self) -> bool {
        matches!(self, FreeOrder::Allocating | FreeOrder::Cached)
    }

    /// Whether the handle of `stream`, the block's own, must not be used.
    #[inline(always)]
    pub fn spares(self, stream: &Stream) -> bool {
        self == FreeOrder::Cached
            && stream.announces_captures().is_none()
            && !matches!(stream.handle, StreamHandle::PER_THREAD | StreamHandle::NONE)
    }
}

/// A question that the driver answers in about 10 ns.
#[derive(Clone, Copy, Debug)]
pub enum StreamCheck {
    None,
    NotCapturing,
    /// The stream is not capturing and has this id.
    SameStream(u64),
    /// The thread's context has this id.
    SameContext(u64),
}

impl StreamCheck {
    #[inline(always)]
    pub fn passes(self, driver: &dyn Driver, stream: StreamHandle) -> bool {
        match self {
            StreamCheck::None => true,
            StreamCheck::NotCapturing => driver.is_eager(stream),
            StreamCheck::SameStream(id) => driver.is_eager_with_id(stream, id),
            StreamCheck::SameContext(id) => driver.current_context_id() == id,
        }
    }
}

impl Order {
    /// The order of a heap that follows `stream`.
    pub fn of(stream: &Stream) -> Order {
        let attached = |announces_captures| Order::Attached { announces_captures };
        stream.announces_captures().map_or(Order::Ordinary, attached)
    }

    pub fn follows_a_stream(self) -> bool {
        matches!(self, Order::Attached { .. } | Order::Ordinary)
    }

    /// `stream` has no id, so a heap's fences may be those of a destroyed one that had its handle.
    pub(super) fn is_anonymous(self, stream: &Stream) -> bool {
        self == Order::Ordinary && stream.id.is_none() && stream.handle != StreamHandle::LEGACY
    }

    pub(super) fn fence_schedule(self, stream: &Stream) -> FenceSchedule {
        match self.is_anonymous(stream) {
            true => FenceSchedule::ALWAYS,
            false => FenceSchedule::new(self == Order::Ordinary),
        }
    }

    /// What shows that a free is in the order of `stream`, the heap's own. `None` if nothing can.
    #[inline(always)]
    pub fn check_for_free(
        self,
        stream: &Stream,
        free: FreeOrder,
        has_announced_capture: impl FnOnce() -> bool,
    ) -> Option<StreamCheck> {
        let is_named = match free {
            FreeOrder::Allocating | FreeOrder::Cached => false,
            FreeOrder::On(handle) if handle == stream.handle => true,
            FreeOrder::On(_) | FreeOrder::Idle => return None,
        };
        match self {
            Order::Attached { .. } if stream.handle == StreamHandle::LEGACY => {
                Some(match is_named {
                    true => StreamCheck::SameContext(stream.context.handle.id),
                    false => StreamCheck::None,
                })
            }
            Order::Attached { announces_captures: true } if !has_announced_capture() => {
                Some(StreamCheck::None)
            }
            Order::Attached { .. } => Some(StreamCheck::NotCapturing),
            Order::Ordinary if !stream.is_reachable() || free.spares(stream) => None,
            // The handle may by now name a newer stream, or that of another context.
            Order::Ordinary if is_named || stream.handle == StreamHandle::PER_THREAD => {
                stream.id.map(StreamCheck::SameStream)
            }
            Order::Ordinary => Some(StreamCheck::NotCapturing),
            Order::Completed | Order::Graph | Order::Orphan | Order::Vacant => None,
        }
    }
}
