//! The driver's units of memory under one heap. An extent moves, or goes back, whole.

use std::collections::BTreeMap;

use super::bare::Bare;
use crate::memory::Extent;
use crate::units::{Address, SizeClass, Span};

#[derive(Debug, Default)]
pub struct Extents {
    by_start: BTreeMap<Address, Extent>,
    /// The total length, by size class.
    bytes: [u64; 2],
    /// The parts of that which are not on the device.
    overflow_bytes: u64,
    asleep_bytes: u64,
    /// Ranges whose extents stay where they are.
    anchors: Vec<Span>,
    bare: Bare,
}

impl Extents {
    pub fn is_empty(&self) -> bool {
        self.by_start.is_empty() && self.bare.is_empty()
    }

    #[inline(always)]
    pub fn bare(&self) -> &Bare {
        &self.bare
    }

    pub(super) fn bare_mut(&mut self) -> &mut Bare {
        &mut self.bare
    }

    pub fn count(&self) -> u64 {
        self.by_start.len() as u64
    }

    pub fn bytes(&self) -> u64 {
        self.bytes[0] + self.bytes[1]
    }

    pub fn bytes_of(&self, class: SizeClass) -> u64 {
        self.bytes[class as usize]
    }

    pub fn overflow_bytes(&self) -> u64 {
        self.overflow_bytes
    }

    pub fn asleep_bytes(&self) -> u64 {
        self.asleep_bytes
    }

    pub fn off_device_bytes(&self) -> u64 {
        self.overflow_bytes() + self.asleep_bytes()
    }

    /// The totals that `extent` counts in.
    fn totals_of(&mut self, extent: &Extent) -> impl Iterator<Item = &mut u64> {
        let overflow = extent.is_overflow().then_some(&mut self.overflow_bytes);
        let asleep = extent.is_asleep().then_some(&mut self.asleep_bytes);
        [&mut self.bytes[extent.class as usize]].into_iter().chain(overflow).chain(asleep)
    }

    pub fn insert(&mut self, extent: Extent) {
        self.totals_of(&extent).for_each(|total| *total += extent.span.len);
        self.by_start.insert(extent.span.start, extent);
    }

    pub fn iter(&self) -> impl Iterator<Item = &Extent> {
        self.by_start.values()
    }

    /// The extents that lie wholly in `span`, in address order.
    pub fn within(&self, span: Span) -> impl DoubleEndedIterator<Item = &Extent> {
        let starting = self.by_start.range(span.start..span.end()).map(|(_, extent)| extent);
        starting.filter(move |extent| extent.span.end() <= span.end())
    }

    /// The part of `span` that whole extents cover, up to the next bare span, in logarithmic time.
    pub fn whole_part(&self, span: Span) -> Option<Span> {
        let first = self.within(span).next()?.span;
        let rest = Span::between(first.start, span.end());
        let end = self.bare.starting_in(rest).next().map_or(span.end(), |bare| bare.span.start);
        let last = self.within(Span::between(first.start, end)).next_back()?.span;
        Some(Span::between(first.start, last.end()))
    }

    /// The extents that hold any part of `span`, in address order.
    pub fn under(&self, span: Span) -> impl Iterator<Item = &Extent> {
        let first =
            self.by_start.range(..=span.start).next_back().map_or(span.start, |(&at, _)| at);
        let near = self.by_start.range(first..span.end()).map(|(_, extent)| extent);
        near.filter(move |extent| extent.span.overlaps(span))
    }

    /// The fewest extents at one end of `span` that add up to `len`, or all of them.
    pub fn end_of(&self, span: Span, len: u64, from_top: bool) -> Span {
        let mut spans = self.within(span).map(|extent| extent.span);
        let part = if from_top {
            spans.rev().map(|lowest| Span::between(lowest.start, span.end())).find(|s| s.len >= len)
        } else {
            spans
                .find(|top| top.end() - span.start >= len)
                .map(|top| Span::between(span.start, top.end()))
        };
        part.unwrap_or(span)
    }

    /// The first stretch of whole extents in `span` that are all `is_wanted`.
    pub fn first_stretch(&self, span: Span, is_wanted: impl Fn(&Extent) -> bool) -> Option<Span> {
        let from_first = self.within(span).skip_while(|extent| !is_wanted(extent));
        let stretch = from_first.take_while(|extent| is_wanted(extent)).map(|extent| extent.span);
        stretch.reduce(|first, last| Span::between(first.start, last.end()))
    }

    /// Whether the extents of `span` may leave the heap as idle memory. Overflow pages never do.
    pub fn can_give(&self, span: Span) -> bool {
        !self.is_anchored(span) && !self.has_overflow_under(span)
    }

    pub fn has_overflow_under(&self, span: Span) -> bool {
        self.overflow_bytes > 0 && self.under(span).any(Extent::is_overflow)
    }

    pub fn is_asleep_under(&self, span: Span) -> bool {
        self.under(span).any(Extent::is_asleep)
    }

    pub fn add_anchor(&mut self, span: Span) {
        self.anchors.push(span);
    }

    /// False if there is no such anchor.
    pub fn remove_anchor(&mut self, span: Span) -> bool {
        let position = self.anchors.iter().position(|&anchor| anchor == span);
        position.map(|position| self.anchors.swap_remove(position)).is_some()
    }

    pub fn has_anchors(&self) -> bool {
        !self.anchors.is_empty()
    }

    pub fn is_anchored(&self, span: Span) -> bool {
        self.anchors.iter().any(|anchor| anchor.overlaps(span))
    }

    pub fn remove_all(&mut self) -> Vec<Extent> {
        std::mem::take(self).by_start.into_values().collect()
    }

    pub fn remove_within(&mut self, span: Span) -> Vec<Extent> {
        let starts: Vec<Address> = self.within(span).map(|extent| extent.span.start).collect();
        let removed: Vec<Extent> =
            starts.iter().filter_map(|start| self.by_start.remove(start)).collect();
        for extent in &removed {
            self.totals_of(extent).for_each(|total| *total -= extent.span.len);
        }
        removed
    }
}
