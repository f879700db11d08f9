//! Waiting for the frees that came before a trim.

use std::time::{Duration, Instant};

use crossbeam_utils::Backoff;

use super::{draining, fencing};
use crate::error::Result;
use crate::heap::{Idle, Looker};
use crate::memory::Memory;
use crate::order::Hold;
use crate::policy::tuning::POLL_PAUSE;
use crate::pools::{HeapId, Pools, Slot};
use crate::range::Stamp;
use crate::stats::Counter;

/// Which frees a trim may [drain](draining) for, from fewest to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Drains {
    None,
    /// Those that were left to a drain when they were made, such as frees with no stream, and
    /// those of an ordinary stream that has no block left whose free could bring a fence.
    Awaited,
    /// Also the latest ones of any ordinary stream.
    ForUnfenced,
    /// Also any that the wait was too short for.
    UntilDone,
}

pub struct Outstanding {
    drains: Drains,
    stamps: Vec<(HeapId, Stamp)>,
    holds: Vec<Hold>,
    /// Heaps with unfenced frees, to drain for once their fences have passed. A drain is not begun
    /// behind work that is known to be unfinished.
    to_drain: Vec<HeapId>,
}

/// Whether waiting for the heap's stream could bring the driver nothing.
pub fn has_nothing_to_give(heap: &Slot) -> bool {
    heap.pending().is_empty()
        && heap.leftovers().is_empty()
        && Idle::find_all(heap, Looker::Driver).next().is_none()
}

impl Outstanding {
    /// Sees to it that the frees so far will be found complete, given time, as far as `drains` allows.
    pub fn fence(
        pools: &Pools,
        memory: &Memory,
        indices: &[usize],
        drains: Drains,
    ) -> Result<Outstanding> {
        let (mut stamps, mut holds, mut to_drain, mut heaps) = (vec![], vec![], vec![], vec![]);
        for &index in indices {
            let heap = pools.heaps().open(index);
            // In a shortage a finished hole in a partly used page is worth having too.
            if drains != Drains::ForUnfenced && has_nothing_to_give(&heap) {
                continue;
            }
            let (id, latest) = (heap.id(), heap.timeline().latest());
            heaps.push(id);
            holds.extend(heap.pending().passing_holds().cloned());
            if heap.is_for_graphs() || heap.timeline().is_settled() {
                continue;
            }
            let is_stranded =
                heap.counts().live_bytes() == 0 && heap.stream().announces_captures().is_none();
            let least = if is_stranded { Drains::Awaited } else { Drains::ForUnfenced };
            drop(heap);
            fencing::fence_from_outside(pools, id);
            let fenced = pools.heaps().lock(index).timeline().latest_fenced();
            let needs_drain = fenced < latest && drains >= least;
            to_drain.extend(needs_drain.then_some(id));
            stamps.push((id, if needs_drain { latest } else { latest.min(fenced) }));
        }
        match drains {
            Drains::None => holds.retain(|hold| hold.context_to_drain().is_none()),
            _ => {
                let is_left_to_a_drain = |id: &HeapId| {
                    !to_drain.contains(id) || {
                        let heap = pools.heaps().lock(id.index);
                        heap.pending().passing_holds().any(|hold| hold.context_to_drain().is_some())
                    }
                };
                heaps.retain(is_left_to_a_drain);
                draining::contexts(memory, &draining::awaited(pools, &heaps))?;
            }
        }
        Ok(Outstanding { drains, stamps, holds, to_drain })
    }

    /// Polls rather than blocks in the driver, so that it can give up after `wait`.
    pub fn wait(mut self, pools: &Pools, memory: &Memory, wait: Duration) -> Result<()> {
        let (start, backoff, mut has_waited) = (Instant::now(), Backoff::new(), false);
        while !self.poll(pools, memory) {
            if has_waited && start.elapsed() > wait {
                if self.drains == Drains::UntilDone {
                    draining::cover_unfenced(pools, &self.to_drain);
                    return draining::everything(memory);
                }
                break;
            }
            has_waited = true;
            if backoff.is_completed() {
                memory.driver().pause(POLL_PAUSE)
            } else {
                backoff.snooze()
            }
        }
        memory.budget().in_book(|book| book.count(Counter::HostWaits, has_waited.into()));
        Ok(())
    }

    /// Whether all are done.
    fn poll(&mut self, pools: &Pools, memory: &Memory) -> bool {
        let heaps = pools.heaps();
        self.holds.retain(|hold| !hold.query());
        self.stamps.retain(|&(id, stamp)| {
            fencing::poll_timeline(pools, id.index);
            heaps.reopen(id).is_some_and(|heap| !heap.timeline().has_passed(stamp))
        });
        let has_no_fence = |id: &mut HeapId| heaps.lock(id.index).timeline().last_fence().is_none();
        let mut due: Vec<HeapId> = self.to_drain.extract_if(.., has_no_fence).collect();
        due.retain(|id| self.stamps.binary_search_by_key(&id.index, |(id, _)| id.index).is_ok());
        draining::cover_unfenced(pools, &due);
        draining::aside(pools, memory, &due);
        self.holds.is_empty() && self.stamps.is_empty()
    }
}
