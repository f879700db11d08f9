//! Stream order: when the device has finished with a range, and how to make a stream wait for it.
//! It knows streams, events and captures, but no addresses.

mod context;
mod hold;
mod registry;
mod stream;
mod timeline;

pub use context::{Context, Fence, add_contexts};
pub use hold::{Capture, Hold};
pub use registry::{Registry, ResolvedStream, Streams};
pub use stream::{Attachment, Barrier, Stream, ThreadId};
pub use timeline::{PlannedFence, Timeline};
