//! The reasons why a freed range cannot be reused yet.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Context, Fence};
use crate::policy::Readiness;

/// One capture, and the graph that it became.
#[derive(Debug)]
pub struct Capture {
    pub id: u64,
    pub(super) gone: Arc<AtomicBool>,
}

impl Capture {
    pub fn is_gone(&self) -> bool {
        self.gone.load(Ordering::Acquire)
    }
}

#[derive(Clone)]
pub enum Hold {
    Fence(Arc<Fence>),
    /// Until that drain of the context ends. It needs no driver call now, so it also stands in
    /// for any fence that cannot be recorded.
    Drain(Arc<Context>, u64),
    Graph(Arc<Capture>),
}

impl Hold {
    pub fn until_drained(context: &Arc<Context>) -> Hold {
        Hold::Drain(context.clone(), context.next_drain())
    }

    /// Asks the driver whether it has ended.
    pub fn query(&self) -> bool {
        match self {
            Hold::Fence(fence) => fence.query(),
            Hold::Drain(context, _) => self.is_known_done() || !context.is_alive(),
            Hold::Graph(_) => self.is_known_done(),
        }
    }

    /// As of the last query. No driver call.
    pub fn is_known_done(&self) -> bool {
        match self {
            Hold::Fence(fence) => fence.is_known_done(),
            Hold::Drain(context, drain) => context.has_drained(*drain) || context.is_known_dead(),
            Hold::Graph(capture) => capture.is_gone(),
        }
    }

    /// Assumes that it is not done.
    pub fn readiness(&self) -> Readiness {
        match self {
            Hold::Fence(_) => Readiness::Prompt,
            Hold::Drain(..) => Readiness::NeedsDrain,
            Hold::Graph(_) => Readiness::InGraph,
        }
    }

    pub fn context_to_drain(&self) -> Option<&Arc<Context>> {
        match self {
            Hold::Drain(context, _) => Some(context),
            Hold::Fence(_) | Hold::Graph(_) => None,
        }
    }

    /// The id of its capture.
    pub fn graph(&self) -> Option<u64> {
        if let Hold::Graph(capture) = self { Some(capture.id) } else { None }
    }

    pub fn fence(&self) -> Option<&Arc<Fence>> {
        match self {
            Hold::Fence(fence) => Some(fence),
            Hold::Drain(..) | Hold::Graph(_) => None,
        }
    }
}
