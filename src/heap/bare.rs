//! The parts of a heap's holes whose pages a trim has taken. They keep their addresses, so that
//! blocks go where they would have gone without the trim.

use std::collections::BTreeMap;

use crate::units::{Address, SizeClass, Span};

#[derive(Clone, Copy, Debug)]
pub struct BareSpan {
    pub span: Span,
    pub class: SizeClass,
    /// The heap's count of allocations at which it is given up.
    pub deadline: u64,
}

#[derive(Debug, Default)]
pub struct Bare {
    by_start: BTreeMap<Address, BareSpan>,
    /// No deadline is earlier.
    first_deadline: u64,
}

impl Bare {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.by_start.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = BareSpan> {
        self.by_start.values().copied()
    }

    /// `range` is a hole, or starts where one does.
    pub fn starting_in(&self, range: Span) -> impl Iterator<Item = BareSpan> {
        self.by_start.range(range.start..range.end()).map(|(_, bare)| *bare)
    }

    /// The parts of a block or hole that are not bare.
    pub fn split(&self, range: Span) -> impl Iterator<Item = Span> {
        let starts = self.starting_in(range).map(|bare| bare.span.end());
        let ends = self.starting_in(range).map(|bare| bare.span.start).chain([range.end()]);
        let parts = [range.start].into_iter().chain(starts).zip(ends);
        parts.map(|(start, end)| Span::between(start, end)).filter(|part| part.len > 0)
    }

    /// The part of `run` that lies between the bare spans on each side of `address`.
    pub fn between(&self, run: Span, address: Address) -> Span {
        let below = self.by_start.range(run.start..address).next_back();
        let above = self.by_start.range(address..run.end()).next();
        let start = below.map_or(run.start, |(_, bare)| bare.span.end());
        Span::between(start, above.map_or(run.end(), |(&start, _)| start))
    }

    pub fn is_overdue(&self, allocations: u64) -> bool {
        !self.is_empty() && self.first_deadline <= allocations
    }

    pub(super) fn insert(&mut self, bare: BareSpan) {
        let others = if self.is_empty() { u64::MAX } else { self.first_deadline };
        self.first_deadline = others.min(bare.deadline);
        self.by_start.insert(bare.span.start, bare);
    }

    pub(super) fn remove(&mut self, start: Address) -> Option<BareSpan> {
        self.by_start.remove(&start)
    }

    pub(super) fn remove_if(&mut self, is_due: impl Fn(&BareSpan) -> bool) -> Vec<BareSpan> {
        let removed = self.by_start.extract_if(.., |_, bare| is_due(bare));
        let removed = removed.map(|(_, bare)| bare).collect();
        self.first_deadline = self.iter().map(|bare| bare.deadline).min().unwrap_or(0);
        removed
    }
}
