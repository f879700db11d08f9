//! A temporary that is made and freed in a loop, without splitting and merging a hole each time.
//!
//! Freeing the block that was placed last brings back the holes as they were, so the same request
//! would get the same block again. It is therefore left unmerged until anything else happens.

use super::{Label, NodeId, Ranges, Stamp, State};
use crate::units::SizeClass;

#[derive(Default)]
pub(super) struct LastPlaced {
    /// [`NodeId::NIL`] if the holes may have changed since.
    block: NodeId,
    is_freed: bool,
}

impl Ranges {
    /// Makes a block where [`Ranges::good_fit`] says.
    #[inline(always)]
    pub fn place_cached(&mut self, class: SizeClass, len: u64, label: Label) -> Option<NodeId> {
        if self.last_placed.is_freed {
            let node = &mut self.nodes[self.last_placed.block];
            if node.len == len {
                (node.state, node.label, self.last_placed.is_freed) = (State::Live, label, false);
                return Some(self.last_placed.block);
            }
            self.merge_last_placed();
        }
        let block = self.place_by_fit(class, len, label)?;
        self.last_placed.block = block;
        Some(block)
    }

    /// Ends a block. Only [`Ranges::place_cached`] sees its hole until [`Ranges::settle`].
    #[inline(always)]
    pub fn free_cached(&mut self, block: NodeId, stamp: Stamp) {
        if block == self.last_placed.block {
            self.restamp(block, stamp);
            (self.nodes[block].state, self.last_placed.is_freed) = (State::Held, true);
        } else {
            self.settle();
            self.free(block, stamp);
        }
    }

    /// Must come between the two calls above and any other use of the holes.
    #[inline(always)]
    pub fn settle(&mut self) {
        if self.last_placed.is_freed {
            self.merge_last_placed();
        }
        self.last_placed.block = NodeId::NIL;
    }

    #[inline(never)]
    fn merge_last_placed(&mut self) {
        let block = std::mem::take(&mut self.last_placed).block;
        self.free(block, Stamp::default());
    }
}
