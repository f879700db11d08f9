//! What has left a heap's ranges but stays mapped, since the heap's stream may still use it.

use crate::memory::Extent;
use crate::order::Timeline;
use crate::range::Stamp;
use crate::units::Span;

/// Each may go once the stream has passed its stamp.
#[derive(Default)]
pub struct Leftovers {
    /// Where moved pages were.
    mappings: Vec<(Span, Stamp)>,
    /// The overflow pages of freed blocks.
    host_pages: Vec<(Extent, Stamp)>,
}

fn take_passed<T>(stamped: &mut Vec<(T, Stamp)>, timeline: &Timeline) -> Vec<T> {
    stamped.extract_if(.., |(_, stamp)| timeline.has_passed(*stamp)).map(|(item, _)| item).collect()
}

impl Leftovers {
    pub fn is_empty(&self) -> bool {
        self.mappings.is_empty() && self.host_pages.is_empty()
    }

    pub fn bytes(&self) -> u64 {
        self.mappings.iter().map(|(span, _)| span.len).sum::<u64>() + self.host_page_bytes()
    }

    pub fn host_page_bytes(&self) -> u64 {
        self.host_pages.iter().map(|(extent, _)| extent.span.len).sum()
    }

    pub fn add_mapping(&mut self, span: Span, stamp: Stamp) {
        self.mappings.push((span, stamp));
    }

    pub fn add_host_pages(&mut self, extents: impl IntoIterator<Item = Extent>, stamp: Stamp) {
        self.host_pages.extend(extents.into_iter().map(|extent| (extent, stamp)));
    }

    pub fn take_passed_mappings(&mut self, timeline: &Timeline) -> Vec<Span> {
        take_passed(&mut self.mappings, timeline)
    }

    pub fn take_passed_host_pages(&mut self, timeline: &Timeline) -> Vec<Extent> {
        take_passed(&mut self.host_pages, timeline)
    }

    /// Host pages that come to `most` at most, longest first, for the heap's own stream.
    pub fn take_host_pages(&mut self, mut most: u64) -> Vec<(Extent, Stamp)> {
        self.host_pages.sort_by_key(|(extent, _)| std::cmp::Reverse(extent.span.len));
        let fits = |(extent, _): &mut (Extent, Stamp)| {
            most.checked_sub(extent.span.len).inspect(|&rest| most = rest).is_some()
        };
        self.host_pages.extract_if(.., fits).collect()
    }
}
