//! A heap's state, and the verbs that change it. They keep its ranges, extents, pending frees and
//! counts in step.

use std::collections::HashMap;
use std::sync::Arc;

use super::bare::BareSpan;
use super::counts::Counts;
use super::extents::Extents;
use super::free_log::FreeLog;
use super::leftovers::Leftovers;
use super::notes::Notes;
use super::ordering::Order;
use super::pending::{Pending, PendingList};
use crate::memory::Extent;
use crate::order::{Capture, Hold, PlannedFence, Stream, Timeline};
use crate::policy::{BlockSpec, FenceSchedule, Need, Reuse, Strategy, is_worth_a_fence};
use crate::range::{Label, NodeId, Ranges, Stamp, State};
use crate::stats::Member;
use crate::units::{Address, MIN_ALIGNMENT, SizeClass, Span};

pub struct Heap {
    order: Order,
    strategy: Strategy,
    fence_schedule: FenceSchedule,
    stream: Arc<Stream>,
    ranges: Ranges,
    counts: Counts,
    timeline: Timeline,
    free_log: FreeLog,
    extents: Extents,
    pending: PendingList,
    leftovers: Leftovers,
    /// For the marked blocks.
    notes: HashMap<NodeId, Notes>,
    /// The graphs that keep an [`Order::Graph`] heap in place.
    captures: Vec<Arc<Capture>>,
    /// Some were live when its latest capture began, so work outside that may have used them.
    has_older_blocks: bool,
    /// It has had a [`super::FreeOrder::Cached`] free that could not touch its stream.
    has_spared_stream: bool,
}

/// A new block, and whether a ledger must now find the quota for it.
pub struct Placed {
    pub block: Span,
    pub node: NodeId,
    pub is_overdrawn: bool,
}

impl Heap {
    pub fn new(stream: Arc<Stream>, order: Order, strategy: Strategy, counts: Counts) -> Heap {
        Heap {
            order,
            fence_schedule: order.fence_schedule(&stream),
            stream,
            ranges: Ranges::new(strategy.has_pages()),
            strategy,
            counts,
            timeline: Timeline::default(),
            free_log: FreeLog::default(),
            extents: Extents::default(),
            pending: PendingList::default(),
            leftovers: Leftovers::default(),
            notes: HashMap::new(),
            captures: Vec::new(),
            has_older_blocks: false,
            has_spared_stream: false,
        }
    }

    // Views.

    #[inline(always)]
    pub fn order(&self) -> Order {
        self.order
    }

    #[inline(always)]
    pub fn stream(&self) -> &Arc<Stream> {
        &self.stream
    }

    /// Whether graphs keep its memory in place, and to itself.
    #[inline(always)]
    pub fn is_for_graphs(&self) -> bool {
        self.order == Order::Graph
    }

    pub fn strategy(&self) -> &Strategy {
        &self.strategy
    }

    pub fn ranges(&self) -> &Ranges {
        &self.ranges
    }

    pub fn extents(&self) -> &Extents {
        &self.extents
    }

    pub fn timeline(&self) -> &Timeline {
        &self.timeline
    }

    pub fn pending(&self) -> &PendingList {
        &self.pending
    }

    pub fn counts(&self) -> &Counts {
        &self.counts
    }

    pub fn notes(&self) -> &HashMap<NodeId, Notes> {
        &self.notes
    }

    pub fn parked_as(&self, block: NodeId) -> Option<u64> {
        self.notes.get(&block)?.parked_as
    }

    pub fn captures(&self) -> &[Arc<Capture>] {
        &self.captures
    }

    pub fn stream_of(&self, block: NodeId) -> &Arc<Stream> {
        self.notes.get(&block).and_then(|notes| notes.stream.as_ref()).unwrap_or(&self.stream)
    }

    pub fn leftovers(&self) -> &Leftovers {
        &self.leftovers
    }

    pub fn is_empty(&self) -> bool {
        self.extents.is_empty() && self.leftovers.is_empty()
    }

    /// Whether the stream has passed every free in `span`, though perhaps not the rest of its hole.
    pub(super) fn has_finished_with(&self, span: Span) -> bool {
        self.free_log.is_finished(span, &self.timeline)
    }

    pub fn can_serve(&self, stream: &Stream) -> bool {
        !self.strategy.belongs_to_a_context()
            || self.stream.context.handle.id == stream.context.handle.id
    }

    // Who uses it.

    pub fn set_order(&mut self, order: Order) {
        self.order = order;
        self.fence_schedule = order.fence_schedule(&self.stream);
    }

    pub fn has_older_blocks(&self) -> bool {
        self.has_older_blocks
    }

    pub fn note_spared_stream(&mut self) {
        self.has_spared_stream = true;
    }

    /// A framework's cache gives what a stream has left to the next one that has its handle. Nothing
    /// short of a drain could release that memory otherwise.
    pub fn leaves_memory_to(&self, stream: &Stream) -> bool {
        self.has_spared_stream && self.stream.handle == stream.handle
    }

    pub fn join_capture(&mut self, capture: Arc<Capture>) {
        if self.captures.iter().rev().all(|known| known.id != capture.id) {
            self.captures.push(capture);
            self.has_older_blocks = self.counts.active_bytes() > 0;
        }
    }

    pub fn drop_ended_captures(&mut self) {
        self.captures.retain(|capture| !capture.is_gone());
    }

    pub fn members(&mut self) -> impl Iterator<Item = &mut Member> {
        self.counts.members()
    }

    /// Whether a heap of the same pool has covered the overdraft of this one's lease.
    pub fn borrow_from(&mut self, sibling: &mut Heap) -> bool {
        self.counts.borrow_from(&mut sibling.counts)
    }

    // Making blocks.

    /// Places a block in a hole that the heap already has.
    #[inline(always)]
    pub fn place(&mut self, spec: BlockSpec) -> Option<Placed> {
        let BlockSpec { bytes, alignment, tag, is_padded } = spec;
        let is_usual = self.strategy.has_pages() && self.extents.bare().is_empty();
        if !is_usual || alignment != MIN_ALIGNMENT || is_padded {
            std::hint::cold_path();
            // A copy, so that the usual case can keep its own in registers.
            return self.place_unusual(BlockSpec { bytes, alignment, tag, is_padded });
        }
        let len = (bytes + MIN_ALIGNMENT - 1) & !(MIN_ALIGNMENT - 1);
        let (class, label) = (SizeClass::of(len), Label { requested: bytes, tag });
        let (node, start) = self.ranges.place_by_fit(class, len, label)?;
        let is_overdrawn = !self.counts.allocate(class, bytes, len);
        Some(Placed { block: Span { start, len }, node, is_overdrawn })
    }

    #[inline(never)]
    fn place_unusual(&mut self, spec: BlockSpec) -> Option<Placed> {
        let need = self.strategy.need(&spec, false);
        let Need { class, hole_len, .. } = need;
        let hole = match self.strategy.reuse() {
            Reuse::Split => self.ranges.good_fit(class, hole_len).filter(|&hole| {
                !(self.strategy.protects(self.ranges[hole].len, hole_len)
                    && self.ranges.is_whole_run(hole))
            }),
            Reuse::Whole => self.ranges.whole_fit(class, hole_len),
            Reuse::Never => None,
        }?;
        let is_ready = self.bare_under(hole, need).is_none() && !self.has_overdue_bare();
        (is_ready && self.reserve_bookkeeping()).then(|| self.place_in(hole, &spec, need))
    }

    /// The first bare span that a block would lie on in `hole`.
    pub fn bare_under(&self, hole: NodeId, need: Need) -> Option<Span> {
        let block = Span { start: self.ranges[hole].start, len: need.hole_len };
        self.extents.bare().starting_in(block).next().map(|bare| bare.span)
    }

    pub fn has_overdue_bare(&self) -> bool {
        self.extents.bare().is_overdue(self.counts.allocations())
    }

    /// Whether the host has the memory to describe another block.
    pub fn reserve_bookkeeping(&mut self) -> bool {
        self.ranges.reserve()
    }

    /// Any hole of `class` that will do and that `is_usable`, however long the search.
    pub fn search(
        &self,
        class: SizeClass,
        need: Need,
        is_usable: impl Fn(Stamp) -> bool,
    ) -> Option<NodeId> {
        self.ranges.holes(class, need.hole_len).find(|&hole| {
            let node = &self.ranges[hole];
            let is_whole = || node.len == need.hole_len && self.ranges.is_whole_run(hole);
            is_usable(node.stamp) && (self.strategy.reuse() == Reuse::Split || is_whole())
        })
    }

    /// Places a block at the low end of `hole`.
    pub fn place_in(&mut self, hole: NodeId, spec: &BlockSpec, need: Need) -> Placed {
        let mut start = self.ranges[hole].start;
        if spec.alignment > MIN_ALIGNMENT {
            start = Address(start.0.next_multiple_of(spec.alignment));
        }
        self.place_at(hole, Span { start, len: need.block_len }, spec)
    }

    pub fn place_at(&mut self, hole: NodeId, span: Span, spec: &BlockSpec) -> Placed {
        let before_end = Span::between(self.ranges[hole].start, span.end());
        assert!(self.extents.bare().starting_in(before_end).next().is_none(), "a block has memory");
        let node = self.ranges.place_at(hole, span, Label { requested: spec.bytes, tag: spec.tag });
        let is_overdrawn = !self.counts.allocate(self.ranges[node].class, spec.bytes, span.len);
        Placed { block: span, node, is_overdrawn }
    }

    /// Makes `stream`, which need not be the heap's own, the stream of a block.
    pub fn assign_stream(&mut self, block: NodeId, stream: &Arc<Stream>) {
        if !Arc::ptr_eq(stream, self.stream_of(block)) {
            self.notes_mut(block).stream = Some(stream.clone());
        }
    }

    pub fn notes_mut(&mut self, block: NodeId) -> &mut Notes {
        self.ranges.mark(block);
        self.notes.entry(block).or_default()
    }

    /// The blocks' contents are about to be dropped.
    pub fn forget_guards(&mut self) {
        self.notes.values_mut().for_each(|notes| notes.is_guarded = false);
    }

    // Freeing them.

    /// The block at `address`, if freeing it takes no more than the order of the heap's stream.
    #[inline(always)]
    pub fn usual_block(&self, address: Address) -> Option<NodeId> {
        let block = self.ranges.find_block(address)?;
        (!self.ranges[block].marked && self.strategy.keeps_everything()).then_some(block)
    }

    /// Whether the free of `block` on the heap's stream should record a fence.
    #[inline(always)]
    pub fn needs_fence(&self, block: NodeId, has_siblings: impl FnOnce() -> bool) -> bool {
        let node = &self.ranges[block];
        self.fence_schedule.is_due(node.len, self.counts.live_bytes())
            || (node.class == SizeClass::Large
                && has_siblings()
                && !self.is_for_graphs()
                && is_worth_a_fence(node.len, || self.ranges.merged_len(block)))
    }

    /// Frees a [`Heap::usual_block`], with the stamp of a planned fence if it has one.
    #[inline(always)]
    pub fn free_usual(&mut self, block: NodeId, stamp: Option<Stamp>) {
        let node = &self.ranges[block];
        let (class, requested, span) = (node.class, node.label.requested, node.span());
        let stamp = stamp.unwrap_or_else(|| {
            self.fence_schedule.note_unfenced(span.len);
            self.timeline.stamp()
        });
        self.counts.free_and_deactivate(class, requested, span.len);
        self.free_log.note(span, stamp);
        self.ranges.free(block, stamp);
    }

    /// Ends a block and counts its free. Its range stays set aside until [`Heap::release_ended`].
    pub fn end_block(&mut self, id: NodeId) -> Notes {
        let node = self.ranges[id];
        self.ranges.end(id);
        self.counts.free(node.class, node.label.requested, node.len);
        node.marked.then(|| self.notes.remove(&id)).flatten().unwrap_or_default()
    }

    /// Puts the free of an ended block in the order of the heap's stream.
    pub fn stamp_ended(&mut self, node: NodeId) {
        let stamp = self.timeline.stamp();
        self.ranges.restamp(node, stamp);
        self.fence_schedule.note_unfenced(self.ranges[node].len);
        self.free_log.note(self.ranges[node].span(), stamp);
    }

    /// Makes an ended block a hole, or pending if it has `holds`. Returns whether the pending
    /// ranges are due to be polled.
    pub fn release_ended(&mut self, node: NodeId, holds: Vec<Hold>) -> bool {
        let (class, span) = (self.ranges[node].class, self.ranges[node].span());
        if !holds.is_empty() {
            return self.pending.push(node, span.len, holds);
        }
        self.counts.deactivate(class, span.len);
        self.ranges.release(node, Stamp::default());
        self.shed_overflow(span);
        false
    }

    /// Makes holes of the pending ranges that, as of the last poll, nothing holds any more.
    pub fn collect_pending(&mut self) {
        let Heap { pending, ranges, counts, extents, .. } = self;
        let mut overflowed = Vec::new();
        pending.collect(|entry| {
            if entry.is_active {
                counts.deactivate(ranges[entry.node].class, entry.len);
            }
            let span = ranges[entry.node].span();
            overflowed.extend(extents.has_overflow_under(span).then_some(span));
            ranges.release(entry.node, Stamp::default());
        });
        overflowed.into_iter().for_each(|span| self.shed_overflow(span));
    }

    /// Moves the overflow pages under `span` that lie in holes to the leftovers. This follows each
    /// free at once, so that no later block lands on them. Graphs keep theirs.
    pub fn shed_overflow(&mut self, span: Span) {
        if self.extents.overflow_bytes() == 0 || self.is_for_graphs() {
            return;
        }
        let pages = self.extents.under(span).filter(|extent| extent.is_overflow());
        let pages = pages.filter(|extent| !self.extents.is_anchored(extent.span));
        for (page, class) in pages.map(|page| (page.span, page.class)).collect::<Vec<_>>() {
            if let Some(hole) = self.ranges.hole_covering(class, page) {
                let stamp = self.ranges[hole].stamp;
                let extents = self.cut_out(hole, None, page);
                self.leftovers.add_host_pages(extents, stamp);
            }
        }
    }

    fn remove_pending(&mut self, serial: u64, node: NodeId) -> Option<Pending> {
        let entry = self.pending.remove(serial, node)?;
        if entry.is_active {
            self.counts.deactivate(self.ranges[node].class, entry.len);
        }
        Some(entry)
    }

    /// Makes a hole of a pending range that the heap's stream has been made to wait for. Returns
    /// that hole and the range's other holds, or `None` if another thread was quicker.
    pub fn release_pending(&mut self, serial: u64, node: NodeId) -> Option<(NodeId, Vec<Hold>)> {
        let entry = self.remove_pending(serial, node)?;
        self.stamp_ended(node);
        Some((self.ranges.release(node, Stamp::default()), entry.holds))
    }

    // Fences.

    /// Plans a fence over all frees so far, and over whatever the stream was just made to wait for.
    pub fn plan_prompt_fence(&mut self) -> PlannedFence {
        self.fence_schedule.note_fence();
        self.timeline.stamp();
        self.timeline.plan_fence(true, self.has_anonymous_stream())
    }

    /// Plans a fence for the frees that have none, if there are any.
    pub fn plan_late_fence(&mut self) -> Option<PlannedFence> {
        let follows_last = self.has_anonymous_stream();
        self.timeline.has_unfenced().then(|| self.timeline.plan_fence(false, follows_last))
    }

    pub fn has_anonymous_stream(&self) -> bool {
        self.order.is_anonymous(&self.stream)
    }

    /// Has the stream's next frees record fences, if any so far has none.
    pub fn ask_for_fence(&mut self) {
        if self.timeline.has_unfenced() {
            self.fence_schedule.note_demand();
        }
    }

    pub fn fit_fences_to(&mut self, is_roomy: bool, may_skip: bool) {
        self.fence_schedule.fit_to(is_roomy, may_skip);
    }

    pub fn timeline_mut(&mut self) -> &mut Timeline {
        &mut self.timeline
    }

    // Gaining and losing memory.

    /// Adds `extents`, which are side by side and safe to use after `stamp`. Returns their hole.
    pub fn add_extents(&mut self, extents: Vec<Extent>, stamp: Stamp) -> NodeId {
        let len = extents.iter().map(|extent| extent.span.len).sum();
        let (span, class) = (Span { start: extents[0].span.start, len }, extents[0].class);
        extents.into_iter().for_each(|extent| self.extents.insert(extent));
        self.free_log.note(span, stamp);
        self.ranges.add(span, class, stamp)
    }

    /// Adds addresses with nothing mapped, which are now the heap's, to its holes.
    pub fn add_bare(&mut self, bare: BareSpan) {
        self.ranges.add(bare.span, bare.class, Stamp::default());
        self.extents.bare_mut().insert(bare);
    }

    /// Gives up `front`, the first part of a bare span in `hole`. Its addresses are the caller's.
    pub fn take_bare(&mut self, hole: NodeId, front: Span) {
        let bare = self.extents.bare_mut().remove(front.start);
        if let Some(bare) = bare.filter(|bare| bare.span != front) {
            let span = Span::between(front.end(), bare.span.end());
            self.extents.bare_mut().insert(BareSpan { span, ..bare });
        }
        self.cut_out(hole, None, front);
    }

    /// Likewise for whole spans.
    pub fn take_bare_if(&mut self, is_due: impl Fn(&BareSpan) -> bool) -> Vec<Span> {
        let removed = self.extents.bare_mut().remove_if(is_due);
        for &BareSpan { span, class, .. } in &removed {
            let hole = self.ranges.hole_covering(class, span).expect("only holes are bare");
            self.cut_out(hole, None, span);
        }
        removed.iter().map(|bare| bare.span).collect()
    }

    /// Removes the whole extents of `span` from a hole, or from the pending range with `serial`.
    pub(super) fn cut_out(&mut self, node: NodeId, serial: Option<u64>, span: Span) -> Vec<Extent> {
        let pending = serial.and_then(|serial| self.remove_pending(serial, node));
        if pending.is_none() {
            self.ranges.set_aside(node);
        }
        for node in self.ranges.cut(node, span) {
            match &pending {
                Some(Pending { serial, holds, .. }) => {
                    let (serial, len, holds) = (*serial, self.ranges[node].len, holds.clone());
                    self.pending.insert(Pending { serial, node, len, holds, is_active: false });
                }
                None => drop(self.ranges.release(node, Stamp::default())),
            }
        }
        self.extents.remove_within(span)
    }

    /// Keeps a hole from being used or merged until [`Heap::put_back`].
    pub fn set_aside(&mut self, hole: NodeId) {
        self.ranges.set_aside(hole);
    }

    pub fn put_back(&mut self, hole: NodeId) {
        self.ranges.release(hole, Stamp::default());
    }

    pub fn leftovers_mut(&mut self) -> (&mut Leftovers, &Timeline) {
        (&mut self.leftovers, &self.timeline)
    }

    /// Puts `extents` in place of those of `span`, whose addresses they cover exactly.
    pub fn replace_extents(&mut self, span: Span, extents: impl IntoIterator<Item = Extent>) {
        self.extents.remove_within(span);
        extents.into_iter().for_each(|extent| self.extents.insert(extent));
    }

    pub fn add_anchor(&mut self, span: Span) {
        self.extents.add_anchor(span);
    }

    /// False if there is no such anchor.
    pub fn remove_anchor(&mut self, span: Span) -> bool {
        self.extents.remove_anchor(span)
    }

    /// Declares all queued work and graphs gone, as they are once their context is.
    pub fn abandon_work(&mut self) {
        self.timeline.abandon();
        self.captures.clear();
    }

    /// Ends every block, and gives up all extents.
    pub fn remove_everything(&mut self) -> Vec<Extent> {
        let inactive = self.pending.remove_all().into_iter().filter(|entry| !entry.is_active);
        let inactive: Vec<_> = inactive.map(|entry| entry.node).collect();
        for id in self.ranges.walk().map(|(_, id)| id).collect::<Vec<_>>() {
            let node = self.ranges[id];
            if node.state == State::Live {
                self.end_block(id);
            }
            if node.state != State::Free && !inactive.contains(&id) {
                self.counts.deactivate(node.class, node.len);
            }
        }
        self.ranges.clear();
        self.extents.remove_all()
    }
}
