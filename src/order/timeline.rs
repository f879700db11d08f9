//! One heap's view of its stream: which of its frees the device has passed.
//!
//! Every free takes a [`Stamp`], and a fence covers all stamps up to its own. So a free needs no
//! event until its memory has to leave the stream.
//!
//! A timeline lives under its heap's lock and never calls the driver. A fence is planned under
//! the lock, recorded outside it, and then added.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Barrier, Fence, Hold, Stream};
use crate::policy::Readiness;
use crate::policy::tuning::{FENCES_IN_A_POLL, MOST_FENCES};
use crate::range::Stamp;

/// A fence that will cover every stamp up to its own. Those frees were all called before it was
/// planned, so their work is queued by the time that it is recorded.
pub struct PlannedFence {
    through: Stamp,
    is_prompt: bool,
    /// A finished fence to record again.
    spare: Option<Arc<Fence>>,
    /// An earlier fence that the stream must wait for first.
    follows: Option<Arc<Fence>>,
}

pub struct RecordedFence {
    through: Stamp,
    /// Recorded at a free, so it covers no later work.
    is_prompt: bool,
    fence: Arc<Fence>,
}

impl PlannedFence {
    pub fn stamp(&self) -> Stamp {
        self.through
    }

    /// `stream` is reachable, in the current context and not capturing. If this fails the stamps
    /// stay unfenced, which is safe.
    pub fn record(self, stream: &Stream, barrier: Barrier) -> Option<RecordedFence> {
        let handle = stream.handle_for(barrier).ok()?;
        if let Some(earlier) = self.follows {
            earlier.make_stream_wait(handle).ok()?;
        }
        let mut fence = self.spare.or_else(|| Fence::new(&stream.context).ok().map(Arc::new))?;
        Arc::get_mut(&mut fence)?.record(handle).ok()?;
        Some(RecordedFence { through: self.through, is_prompt: self.is_prompt, fence })
    }
}

pub struct Timeline {
    /// The stamp of a free that happens now.
    now: Stamp,
    /// The highest stamp handed out.
    latest: Stamp,
    /// The device has passed this stamp and all before it.
    done: Stamp,
    /// In rising order, all above `done`.
    fences: VecDeque<RecordedFence>,
    /// Covers stamps that could not be fenced through the stream's handle.
    closing: Option<(Stamp, Hold)>,
    spare_fences: Vec<Arc<Fence>>,
    fences_since_poll: usize,
}

impl Default for Timeline {
    fn default() -> Timeline {
        Timeline {
            now: Stamp(1),
            latest: Stamp(0),
            done: Stamp(0),
            fences: VecDeque::new(),
            closing: None,
            spare_fences: Vec::new(),
            fences_since_poll: 0,
        }
    }
}

impl Timeline {
    /// The stamp of a free that happens now.
    #[inline(always)]
    pub fn stamp(&mut self) -> Stamp {
        self.latest = self.now;
        self.now
    }

    fn advance(&mut self) -> Stamp {
        let through = self.now;
        self.now = Stamp(through.0 + 1);
        through
    }

    /// `follows_last` is for a stream that may have a dead one's handle, and so its fences.
    pub fn plan_fence(&mut self, is_prompt: bool, follows_last: bool) -> PlannedFence {
        let follows = self.last_fence().filter(|_| follows_last).cloned();
        PlannedFence { through: self.advance(), is_prompt, spare: self.spare_fences.pop(), follows }
    }

    /// Returns whether a poll is due, which keeps the number of events small.
    pub fn add_fence(&mut self, fence: RecordedFence) -> bool {
        // A fence that was planned later, and added sooner, covers this one's stamps too.
        if fence.through > self.latest_fenced() {
            if self.fences.len() == MOST_FENCES {
                // The old ones will finish first, so they are the ones to keep.
                self.fences.pop_back();
            }
            self.fences.push_back(fence);
        }
        self.fences_since_poll += 1;
        self.fences_since_poll >= FENCES_IN_A_POLL
    }

    pub fn last_fence(&self) -> Option<&Arc<Fence>> {
        self.fences.back().map(|last| &last.fence)
    }

    /// Covers every stamp so far with `hold`.
    pub fn close(&mut self, hold: Hold) {
        if self.has_unfenced() {
            self.closing = Some((self.advance(), hold));
        }
    }

    pub fn closing_hold(&self) -> Option<&Hold> {
        self.closing.as_ref().map(|(_, hold)| hold)
    }

    /// The oldest fences before the last, for a poll that found the last one unfinished.
    pub fn oldest_fences(&self) -> Vec<Arc<Fence>> {
        let count = FENCES_IN_A_POLL.min(self.fences.len().saturating_sub(1));
        self.fences.range(..count).map(|recorded| recorded.fence.clone()).collect()
    }

    /// Takes in what queries of its fences have found.
    pub fn catch_up(&mut self) {
        self.fences_since_poll = 0;
        let closed = self.closing.take_if(|(_, hold)| hold.is_known_done());
        let passed = self.fences.iter().rev().find(|recorded| recorded.fence.is_known_done());
        let stamps = [closed.map(|(through, _)| through), passed.map(|passed| passed.through)];
        self.done = stamps.into_iter().flatten().fold(self.done, Stamp::max);
        self.closing.take_if(|(through, _)| *through <= self.done);
        while let Some(passed) = self.fences.pop_front_if(|oldest| oldest.through <= self.done) {
            let has_room = self.spare_fences.len() < FENCES_IN_A_POLL;
            if has_room && Arc::strong_count(&passed.fence) == 1 {
                self.spare_fences.push(passed.fence);
            }
        }
    }

    /// Declares all work done: the stream's context, or the graph that it captured, is gone.
    pub fn abandon(&mut self) {
        let done = self.advance();
        *self = Timeline { now: self.now, done, ..Timeline::default() };
    }

    pub fn latest(&self) -> Stamp {
        self.latest
    }

    /// The highest stamp that the device has passed, or that a fence covers.
    pub fn latest_fenced(&self) -> Stamp {
        self.fences.back().map_or(self.done, |last| last.through)
    }

    pub fn has_unfenced(&self) -> bool {
        self.readiness(self.latest) == Readiness::Unfenced
    }

    /// Whether the device had passed `stamp` at the last poll.
    pub fn has_passed(&self, stamp: Stamp) -> bool {
        stamp <= self.done
    }

    pub fn is_settled(&self) -> bool {
        self.has_passed(self.latest)
    }

    fn recorded_over(&self, stamp: Stamp) -> Option<&RecordedFence> {
        self.fences.get(self.fences.partition_point(|recorded| recorded.through < stamp))
    }

    fn closing_over(&self, stamp: Stamp) -> Option<&Hold> {
        self.closing.as_ref().filter(|(through, _)| stamp <= *through).map(|(_, hold)| hold)
    }

    /// What another stream would need in order to use a range with `stamp`, as of the last poll.
    pub fn readiness(&self, stamp: Stamp) -> Readiness {
        match self.recorded_over(stamp) {
            _ if self.has_passed(stamp) => Readiness::Ready,
            Some(recorded) if recorded.is_prompt => Readiness::Prompt,
            Some(_) => Readiness::Late,
            None => self
                .closing_over(stamp)
                .map_or(Readiness::Unfenced, |hold| hold.readiness().max(Readiness::Late)),
        }
    }

    /// The fence that another stream must wait for, unless `stamp` is passed or has none.
    pub fn fence_over(&self, stamp: Stamp) -> Option<&Arc<Fence>> {
        let recorded = self.recorded_over(stamp).map(|recorded| &recorded.fence);
        recorded.or_else(|| self.closing_over(stamp)?.fence()).filter(|_| !self.has_passed(stamp))
    }
}
