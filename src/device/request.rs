//! What a caller asks of a device, and what it gets.

use crate::policy::BlockSpec;
use crate::pools::PoolChoice;
use crate::units::{Span, StreamHandle};

pub type Block = Span;

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub block: BlockSpec,
    pub stream: StreamHandle,
    pub pool: PoolChoice,
    /// If its pool allows that too.
    pub may_overflow: bool,
    /// It fails rather than empty caches or wait.
    pub is_optional: bool,
}
