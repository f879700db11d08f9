//! Finding the extents of a heap that no block uses, and taking them out of it.
//!
//! The heap is unlocked between the two, while the taker's stream is made to wait. So a take first
//! checks that what was found is still there, and has not been used since.

use std::sync::Arc;

use super::ordering::Order;
use super::pending::Pending;
use super::state::Heap;
use crate::memory::Extent;
use crate::order::Fence;
use crate::policy::Readiness;
use crate::range::{NodeId, Stamp, State};
use crate::units::{SizeClass, Span};

/// Who wants the memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Looker {
    /// The heap's own stream, which needs no fence to follow itself.
    OwnStream,
    OtherStream,
    /// Nobody who can wait.
    Driver,
}

/// Whole extents, side by side, in one hole or pending range.
#[derive(Clone, Copy, Debug)]
pub struct Idle {
    pub span: Span,
    /// The whole hole or pending range.
    pub around: Span,
    pub readiness: Readiness,
    /// More of the same hole may be found once this is gone.
    pub is_partial: bool,
    pub class: SizeClass,
    node: NodeId,
    stamp: Stamp,
    pending_serial: Option<u64>,
    looker: Looker,
}

pub struct Taken {
    pub extents: Vec<Extent>,
    /// On the timeline of the heap that they came from.
    pub stamp: Stamp,
    pub readiness: Readiness,
}

impl Taken {
    pub fn len(&self) -> u64 {
        self.extents.iter().map(|extent| extent.span.len).sum()
    }
}

impl Idle {
    /// The idle extents of `class`, as of the last poll. Linear in the holes that could hold one.
    pub fn find(heap: &Heap, class: SizeClass, looker: Looker) -> impl Iterator<Item = Idle> {
        Idle::among(
            heap,
            heap.ranges().holes(class, heap.strategy().shortest_extent()),
            class,
            looker,
        )
    }

    /// The same, if they lie in one of `holes` or in a pending range.
    pub fn among(
        heap: &Heap,
        holes: impl Iterator<Item = NodeId>,
        class: SizeClass,
        looker: Looker,
    ) -> impl Iterator<Item = Idle> {
        let (shortest, holes) = (heap.strategy().shortest_extent(), holes.map(|node| (node, None)));
        let pending = heap.pending().iter().map(|entry| (entry.node, Some(entry)));
        let candidates = holes.chain(pending).take_while(|_| !heap.is_for_graphs());
        candidates.filter_map(move |(id, entry)| {
            let (node, extents) = (&heap.ranges()[id], heap.extents());
            if node.class != class || node.len < shortest {
                return None;
            }
            let whole = extents.whole_part(node.span())?;
            let mut span = match extents.can_give(whole) {
                true => whole,
                false => extents.first_stretch(whole, |extent| extents.can_give(extent.span))?,
            };
            if looks_inside(heap, node.stamp, looker) {
                span = extents
                    .first_stretch(span, |extent| heap.has_finished_with(extent.span))
                    .unwrap_or(span);
            }
            Some(Idle {
                span,
                around: node.span(),
                readiness: readiness(heap, span, node.stamp, entry, looker),
                is_partial: span != whole || !extents.bare().is_empty(),
                node: id,
                class,
                stamp: node.stamp,
                pending_serial: entry.map(|entry| entry.serial),
                looker,
            })
        })
    }

    pub fn find_all(heap: &Heap, looker: Looker) -> impl Iterator<Item = Idle> {
        SizeClass::BOTH.into_iter().flat_map(move |class| Idle::find(heap, class, looker))
    }

    /// The fences that the taker's stream must wait for. `None` if that is no longer enough.
    pub fn fences(&self, heap: &Heap) -> Option<Vec<Arc<Fence>>> {
        let entry = self.entry(heap)?;
        if readiness(heap, self.span, self.stamp, entry, self.looker) > self.readiness {
            return None;
        }
        let of_stream =
            heap.timeline().fence_over(self.stamp).filter(|_| self.looker != Looker::OwnStream);
        Some(entry.into_iter().flat_map(Pending::fences).chain(of_stream).cloned().collect())
    }

    /// The outer `None` says that the pending range has gone.
    fn entry<'a>(&self, heap: &'a Heap) -> Option<Option<&'a Pending>> {
        match self.pending_serial {
            Some(serial) => heap.pending().find(serial, self.node).map(Some),
            None => Some(None),
        }
    }

    /// Removes `span`, whole extents of this. If its readiness needs a wait, the taker's stream has
    /// been made to wait for [`Idle::fences`]. `None` if it has been used since it was found.
    pub fn take(&self, heap: &mut Heap, span: Span) -> Option<Taken> {
        let (node, entry) = (*heap.ranges().get(self.node)?, self.entry(heap)?);
        let is_there = (node.state == State::Free || entry.is_some())
            && node.class == self.class
            && node.start <= span.start
            && span.end() <= node.span().end()
            && heap.extents().whole_part(span) == Some(span)
            && heap.extents().can_give(span);
        let readiness = readiness(heap, span, node.stamp, entry, self.looker);
        let is_waited_for = self.readiness > Readiness::InOrder
            && (node.stamp <= self.stamp || self.looker == Looker::OwnStream);
        let is_safe = is_waited_for || readiness <= self.readiness.min(Readiness::InOrder);
        (is_there && is_safe).then(|| {
            let extents = heap.cut_out(self.node, self.pending_serial, span);
            Taken { extents, stamp: node.stamp, readiness }
        })
    }
}

/// Whether `looker` is shown the finished part of a hole that a later free has joined, since it
/// cannot wait for the whole.
fn looks_inside(heap: &Heap, stamp: Stamp, looker: Looker) -> bool {
    match (looker, heap.timeline().readiness(stamp)) {
        (Looker::OwnStream, _) | (_, Readiness::Ready) => false,
        (Looker::OtherStream, readiness) => {
            readiness >= Readiness::Unfenced && heap.order() == Order::Ordinary
        }
        (Looker::Driver, _) => true,
    }
}

fn readiness(
    heap: &Heap,
    span: Span,
    stamp: Stamp,
    entry: Option<&Pending>,
    looker: Looker,
) -> Readiness {
    let of_stream = match (looker, heap.timeline().readiness(stamp)) {
        (Looker::OwnStream, readiness) => readiness.min(Readiness::InOrder),
        _ if looks_inside(heap, stamp, looker) && heap.has_finished_with(span) => Readiness::Ready,
        (_, readiness) => readiness,
    };
    of_stream.max(entry.map_or(Readiness::Ready, Pending::readiness))
}
