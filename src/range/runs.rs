//! Runs: adding addresses to a heap, cutting them out, and walking what it has.

use super::{Node, NodeId, Ranges, Stamp, State};
use crate::units::{Address, SizeClass, Span};

/// A run's edge nodes. Each one's `start` is the address of that end.
#[derive(Clone, Copy, Debug)]
pub(super) struct Run {
    head: NodeId,
    tail: NodeId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Below,
    Above,
}

/// One end of a run, where it could be extended.
#[derive(Clone, Copy, Debug)]
pub struct RunEnd {
    pub run: Span,
    /// The side on which the addresses beyond the run lie.
    pub side: Side,
    /// The hole that reaches this end, if one does.
    pub hole: Option<NodeId>,
}

impl RunEnd {
    pub fn address(&self) -> Address {
        if self.side == Side::Above { self.run.end() } else { self.run.start }
    }
}

impl Ranges {
    /// Adds `span`, joined to the runs of its class that it touches if runs join. Returns the hole around it.
    pub fn add(&mut self, span: Span, class: SizeClass, stamp: Stamp) -> NodeId {
        let (start, len) = (span.start, span.len);
        let aside =
            self.nodes.insert(Node { start, len, class, state: State::Aside, ..Node::default() });
        let run = Run { head: self.add_edge(start, class), tail: self.add_edge(span.end(), class) };
        self.link(run.head, aside);
        self.link(aside, run.tail);
        self.runs.insert(start, run);
        if self.runs_join {
            self.join_at(span.end());
            self.join_at(span.start);
        }
        self.release(aside, stamp)
    }

    fn add_edge(&mut self, start: Address, class: SizeClass) -> NodeId {
        self.nodes.insert(Node { start, class, ..Node::default() })
    }

    fn link(&mut self, before: NodeId, after: NodeId) {
        self.nodes[before].after = after;
        self.nodes[after].before = before;
    }

    fn join_at(&mut self, seam: Address) {
        let below = self.runs.range(..seam).next_back();
        let (Some((&start, &below)), Some(&above)) = (below, self.runs.get(&seam)) else { return };
        if self[below.tail].start == seam && self[below.tail].class == self[above.head].class {
            self.link(self[below.tail].before, self[above.head].after);
            self.nodes.remove(below.tail);
            self.nodes.remove(above.head);
            self.runs.remove(&seam);
            self.runs.insert(start, Run { head: below.head, tail: above.tail });
        }
    }

    /// Removes `span`, which lies in the range `id` that is set aside. Returns what is left on each side.
    pub fn cut(&mut self, id: NodeId, span: Span) -> impl Iterator<Item = NodeId> + use<> {
        let whole = self[id].span();
        let below =
            (span.start > whole.start).then(|| self.split_front(id, span.start - whole.start));
        let above = (span.end() < whole.end()).then_some(id);
        let gone = if above.is_some() { self.split_front(id, span.len) } else { id };
        let Node { before, after, class, .. } = self[gone];
        self.nodes.remove(gone);

        let (&start, &run) = self.runs.range(..=span.start).next_back().expect("a range has a run");
        self.runs.remove(&start);
        if before == run.head {
            self.nodes.remove(run.head);
        } else {
            let tail = self.add_edge(span.start, class);
            self.link(before, tail);
            self.runs.insert(start, Run { head: run.head, tail });
        }
        if after == run.tail {
            self.nodes.remove(run.tail);
        } else {
            let head = self.add_edge(span.end(), class);
            self.link(head, after);
            self.runs.insert(span.end(), Run { head, tail: run.tail });
        }
        below.into_iter().chain(above)
    }

    /// Both ends of every run of `class`.
    pub fn run_ends(&self, class: SizeClass) -> impl Iterator<Item = RunEnd> {
        let runs = self.runs.values().filter(move |run| self[run.head].class == class);
        runs.flat_map(|&Run { head, tail }| {
            let run = Span::between(self[head].start, self[tail].start);
            [(Side::Below, self[head].after), (Side::Above, self[tail].before)].map(
                |(side, inner)| RunEnd {
                    run,
                    side,
                    hole: (self[inner].state == State::Free).then_some(inner),
                },
            )
        })
    }

    pub fn run_around(&self, address: Address) -> Option<Span> {
        let (&start, run) = self.runs.range(..=address).next_back()?;
        Some(Span::between(start, self[run.tail].start)).filter(|span| span.contains(address))
    }

    /// Every range with its run, in address order.
    pub fn walk(&self) -> impl Iterator<Item = (Span, NodeId)> {
        self.runs.iter().flat_map(move |(&start, &run)| {
            let span = Span::between(start, self[run.tail].start);
            std::iter::successors(Some(self[run.head].after), |&id| Some(self[id].after))
                .take_while(move |&id| id != run.tail)
                .map(move |id| (span, id))
        })
    }

    /// Rechecks every link and total, naming the rule that broke.
    pub fn validate(&self) -> Result<(), &'static str> {
        let check = |holds: bool, rule| if holds { Ok(()) } else { Err(rule) };
        let (mut blocks, mut holes, mut end) = (0, [0; 2], Address(0));
        for (run, id) in self.walk() {
            let node = &self[id];
            let (before, after) = (&self[node.before], &self[node.after]);
            check(node.len > 0 && node.start >= end, "ranges are disjoint and not empty")?;
            check(run.contains(node.start), "a range lies in its run")?;
            check(before.after == id && after.before == id, "neighbours link both ways")?;
            check(before.span().end() == node.start, "a run has no gaps")?;
            check(after.start == node.span().end(), "a run has no gaps")?;
            check(before.class == node.class, "a run has one size class")?;
            end = node.span().end();
            match node.state {
                State::Edge => return Err("edges are at the ends of runs"),
                State::Aside => {}
                State::Live => {
                    blocks += 1;
                    check(self.find_block(node.start) == Some(id), "a block is in the index")?;
                }
                State::Free => {
                    holes[node.class as usize] += 1;
                    check(before.state != State::Free, "holes are merged")?;
                    check(
                        self.bins.is_filed_right(&self.nodes, id),
                        "a hole is in its size's bin",
                    )?;
                }
            }
        }
        let binned = SizeClass::BOTH.map(|class| self.holes(class, 0).count() as u64);
        check(blocks == self.index.len(), "the index has only blocks")?;
        check(
            holes == SizeClass::BOTH.map(|class| self.hole_count(class)) && holes == binned,
            "the bins have exactly the holes",
        )
    }
}
