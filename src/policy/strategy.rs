//! What each strategy can do, and how it turns a request into the hole that it needs. Other code asks
//! for the property that it depends on.

use std::sync::Arc;

use super::sizing::BinSizes;
use super::tuning::PROTECTED_SEGMENT;
use crate::options::{Options, Strategy as Name};
use crate::units::{GRANULE, MIN_ALIGNMENT, SizeClass};

/// What a caller asks of one block.
#[derive(Clone, Copy, Debug)]
pub struct BlockSpec {
    /// From 1 to [`crate::units::MAX_REQUEST`].
    pub bytes: u64,
    /// A power of two from [`MIN_ALIGNMENT`] to a granule.
    pub alignment: u64,
    pub tag: u32,
    /// It needs room for a guard zone after its bytes.
    pub is_padded: bool,
}

impl BlockSpec {
    /// A padded block has at least this many bytes after those asked for.
    pub const GUARD_BYTES: u64 = MIN_ALIGNMENT;

    pub fn of(bytes: u64) -> BlockSpec {
        BlockSpec { bytes, alignment: MIN_ALIGNMENT, tag: 0, is_padded: false }
    }
}

/// The shape of the hole that a block needs.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    pub class: SizeClass,
    pub block_len: u64,
    /// With room to align the block.
    pub hole_len: u64,
}

/// How freed memory serves a later block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reuse {
    /// Any hole that is long enough is split.
    Split,
    /// Only a whole driver allocation of the same length will do.
    Whole,
    /// It goes back to the driver.
    Never,
}

#[derive(Clone, Debug)]
pub struct Strategy {
    name: Name,
    reuse: Reuse,
    keeps_everything: bool,
    bins: Option<Arc<BinSizes>>,
}

impl Strategy {
    pub fn new(name: Name, options: &Options, driver_rounds_to_granules: bool) -> Strategy {
        let reuse = match name {
            Name::Pages | Name::Segments => Reuse::Split,
            Name::Bins => Reuse::Whole,
            Name::Direct => Reuse::Never,
        };
        let bins = || Arc::new(BinSizes::new(options, driver_rounds_to_granules));
        Strategy {
            name,
            reuse,
            keeps_everything: reuse == Reuse::Split && options.cache == u64::MAX,
            bins: (name == Name::Bins).then(bins),
        }
    }

    pub fn name(&self) -> Name {
        self.name
    }

    /// Whether its memory is pages, which can move, join, sleep and overflow. Else it is plain allocations.
    #[inline(always)]
    pub fn has_pages(&self) -> bool {
        self.name == Name::Pages
    }

    /// Whether its memory serves only one context, and dies with it.
    pub fn belongs_to_a_context(&self) -> bool {
        !self.has_pages()
    }

    /// Whether giving its memory back waits for the device, so that no allocation may do it unasked.
    pub fn is_slow_to_give_back(&self) -> bool {
        !self.has_pages()
    }

    /// No shorter range can hold a whole extent.
    pub fn shortest_extent(&self) -> u64 {
        if self.has_pages() { GRANULE } else { 1 }
    }

    /// Whether a block that needs `len` leaves alone an idle extent of `extent_len`, if it can.
    pub fn protects(&self, extent_len: u64, len: u64) -> bool {
        !self.has_pages() && extent_len > PROTECTED_SEGMENT.max(8 * len)
    }

    #[inline(always)]
    pub fn reuse(&self) -> Reuse {
        self.reuse
    }

    /// Whether no free ever has to give memory back.
    #[inline(always)]
    pub fn keeps_everything(&self) -> bool {
        self.keeps_everything
    }

    /// `is_tight` gives up rounding that only serves reuse.
    pub fn need(&self, spec: &BlockSpec, is_tight: bool) -> Need {
        let bytes = spec.bytes + if spec.is_padded { BlockSpec::GUARD_BYTES } else { 0 };
        let rounded = bytes.next_multiple_of(MIN_ALIGNMENT);
        // A plain allocation may itself be less aligned than a block.
        let padding = if spec.alignment > MIN_ALIGNMENT { spec.alignment } else { 0 };
        let (block_len, hole_len) = match (&self.bins, self.reuse) {
            _ if self.has_pages() => (rounded, rounded + spec.alignment - MIN_ALIGNMENT),
            (Some(bins), _) => {
                let len = rounded + padding;
                let bin = if is_tight { bins.exact(len) } else { bins.rounded(len) };
                (if padding == 0 { bin } else { rounded }, bin)
            }
            // No rounding, so that memory checkers see the true end.
            (None, Reuse::Never) => (bytes, bytes + padding),
            (None, _) => (rounded, rounded + padding),
        };
        Need { class: SizeClass::of(hole_len), block_len, hole_len }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hole_has_room_for_its_block_at_any_alignment() {
        for name in [Name::Pages, Name::Segments, Name::Bins, Name::Direct] {
            let strategy = Strategy::new(name, &Options::default(), true);
            for (bytes, alignment) in [(1, 512), (700, 4096), (3 << 20, 2 << 20)] {
                let need = strategy.need(&BlockSpec { alignment, ..BlockSpec::of(bytes) }, false);
                assert!(need.block_len >= bytes, "{name}");
                assert!(need.hole_len >= need.block_len + alignment - MIN_ALIGNMENT, "{name}");
            }
        }
    }
}
