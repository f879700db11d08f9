//! Taking idle extents of other heaps as they lie. Nothing is mapped, since the heaps of a device
//! share its addresses.

use super::attempt::Attempt;
use super::survey::survey;
use crate::device::request::Block;
use crate::device::returning::Found;
use crate::error::Result;
use crate::heap::{Idle, Taken};
use crate::policy::Readiness;
use crate::pools::HeapId;
use crate::units::GRANULE;

/// Picks, from what is idle in address order, extents side by side that are long enough.
type Choice = for<'a> fn(&Attempt<'_>, &'a [(HeapId, Idle)]) -> &'a [(HeapId, Idle)];

pub fn idle_extents(attempt: &mut Attempt<'_>, best_stretch: Choice) -> Result<Option<Block>> {
    let (need, heap) = (attempt.need(), attempt.heap());
    let is_alone =
        attempt.family().heaps == 1 && !heap.is_for_graphs() && heap.pending().is_empty();
    drop(heap);
    let growth = need.hole_len.next_multiple_of(GRANULE);
    if is_alone || attempt.may_grow_by(growth) {
        return Ok(None);
    }
    let has_enough = |found: &mut Found| {
        found.sort_by_key(|(_, idle)| idle.span.start);
        !best_stretch(attempt, found).is_empty()
    };
    let found = survey(attempt, need.class, attempt.tolerance(), need.hole_len, has_enough);
    let stretch = best_stretch(attempt, &found);
    if stretch.is_empty() || attempt.try_raise(growth) {
        return Ok(None);
    }
    let mut taken = Vec::new();
    let outcome = take_stretch(attempt, stretch, &mut taken);
    if taken.is_empty() {
        return outcome.map(|()| None);
    }
    let mut heap = attempt.heap();
    let (stamp, planned) = Attempt::stamp_of(&mut heap, &taken);
    let extents = taken.into_iter().flat_map(|taken| taken.extents).collect();
    let hole = attempt.add_extents(&mut heap, extents, stamp);
    // A donor's own thread may have used a part of the stretch meanwhile.
    let fits = outcome.is_ok() && heap.ranges()[hole].len >= need.hole_len;
    let block = Some(heap).filter(|_| fits).map(|heap| attempt.place(heap, hole));
    attempt.record(planned);
    outcome.map(|()| block)
}

/// The lowest pages, like holes, among those that are the least trouble to take.
pub fn best_pages<'a>(
    attempt: &Attempt<'_>,
    by_address: &'a [(HeapId, Idle)],
) -> &'a [(HeapId, Idle)] {
    let stretch_from = |first: usize| {
        let rest = &by_address[first..];
        let (start, len) = (rest[0].1.span.start, attempt.need().hole_len);
        let touching =
            rest.chunk_by(|(_, below), (_, above)| below.span.end() == above.span.start).next()?;
        let last = touching.iter().position(|(_, idle)| idle.span.end() - start >= len)?;
        Some(&rest[..=last])
    };
    let trouble = |stretch: &&[(HeapId, Idle)]| {
        stretch.iter().map(|(_, idle)| idle.readiness.max(Readiness::InOrder)).max()
    };
    (0..by_address.len()).filter_map(stretch_from).min_by_key(trouble).unwrap_or_default()
}

/// What it takes is added to `taken`, even on failure.
fn take_stretch(
    attempt: &Attempt<'_>,
    stretch: &[(HeapId, Idle)],
    taken: &mut Vec<Taken>,
) -> Result<()> {
    let (mut missing, mut is_contested) = (attempt.need().hole_len, false);
    for (donor, idle) in stretch {
        // A heap that has gone quiet will not miss the rest, and it saves coming back.
        let part = attempt.take(*donor, idle, |heap, has_come_back| {
            is_contested |= has_come_back == Some(true);
            match has_come_back {
                Some(false) => idle.span,
                Some(true) | None => heap.extents().end_of(idle.span, missing, false),
            }
        })?;
        let Some(part) = part else { break };
        missing = missing.saturating_sub(part.len());
        taken.push(part);
    }
    attempt.pool().growth().note_moves(is_contested.into());
    Ok(())
}
