//! What only a few blocks need remembered. It is kept apart from their nodes, so that a node stays
//! small.

use std::sync::Arc;

use crate::order::{Capture, Hold, Stream};

#[derive(Default)]
pub struct Notes {
    /// Its own stream, if that is not the heap's.
    pub stream: Option<Arc<Stream>>,
    /// Other streams that use the block.
    pub uses: Vec<Arc<Stream>>,
    /// Graphs that use it.
    pub holds: Vec<Hold>,
    /// What other processes must show in order to open it.
    pub export: Option<u128>,
    /// The processes that have mapped its pages, once for each mapping.
    pub importers: Vec<i32>,
    /// The handle under which it is parked. Until that ends, the program cannot free it.
    pub parked_as: Option<u64>,
    /// Its guard zone has been filled, and can be checked.
    pub is_guarded: bool,
    /// It was placed on host pages, which a wake may be swapping.
    pub has_overflowed: bool,
}

impl Notes {
    pub fn add_use(&mut self, stream: Arc<Stream>) {
        if !self.uses.iter().any(|used| Arc::ptr_eq(used, &stream)) {
            self.uses.push(stream);
        }
    }

    pub fn add_graph(&mut self, capture: Arc<Capture>) {
        if !matches!(self.holds.last(), Some(Hold::Graph(last)) if last.id == capture.id) {
            self.holds.retain(|hold| !hold.is_known_done());
            self.holds.push(Hold::Graph(capture));
        }
    }
}
