//! One stream's memory in one pool: its blocks and holes, the frees that are pending, and its
//! statistics.
//!
//! A heap lives under a spin lock, so nothing here calls the driver. Where the driver is needed, a
//! heap hands out the fences to ask about and is told the answers. It knows no other heap.

mod bare;
mod counts;
mod extents;
mod free_log;
mod idle;
mod leftovers;
mod notes;
mod ordering;
mod pending;
mod state;
mod validate;

pub use bare::BareSpan;
pub use counts::Counts;
pub use idle::{Idle, Looker, Taken};
pub use notes::Notes;
pub use ordering::{FreeOrder, Order, StreamCheck};
pub use state::{Heap, Placed};
pub use validate::validate;
