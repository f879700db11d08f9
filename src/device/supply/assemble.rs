//! Making a hole out of pages: idle ones mapped again side by side, and new ones for the rest.

use super::attempt::Attempt;
use super::host_part::HostPart;
use super::survey::{survey, total_len};
use crate::device::fencing;
use crate::device::request::Block;
use crate::device::returning::{Found, passed_mappings, take_for_driver};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Idle, Taken};
use crate::memory::{Extent, Lineup, Page, Site};
use crate::policy::tuning::{PAGES_IN_A_POOL, UNUSABLE_TAIL};
use crate::policy::{Effort, LARGEST_OVERSHOOT, Need, Readiness, is_round};
use crate::pools::HeapGuard;
use crate::range::{NodeId, RunEnd, Side, Stamp, State};
use crate::units::{Address, GRANULE, SizeClass, Span};

/// The end of a run that the new pages will extend.
#[derive(Clone, Copy)]
struct Stub {
    end: RunEnd,
    /// The hole there, which is set aside meanwhile and becomes part of the new one. It may be empty.
    hole: Span,
    /// The part of that, at its inner end, which the block leaves so as to start on a page border.
    skipped: u64,
}

impl Stub {
    fn used(&self) -> u64 {
        self.hole.len - self.skipped
    }
}

pub fn from_pages(attempt: &mut Attempt<'_>) -> Result<Block> {
    let (need, heap) = (attempt.need(), attempt.heap());
    // Another thread on this stream may have freed a block since the last look.
    if let Some(hole) = heap.search(need.class, need, |_| true) {
        return Ok(attempt.place(heap, hole));
    }
    drop(heap);
    let (stub, site) = claim_stub(attempt).unzip();
    let missing = (need.hole_len - stub.map_or(0, |stub| stub.used())).next_multiple_of(GRANULE);
    let (mut moved, mut on_host) = (Vec::new(), HostPart::default());
    let may_grow = attempt.may_grow_by(missing) && missing <= attempt.free_bytes();
    let extended = stub.map(|stub| stub.end.run);
    let taken =
        if may_grow { Ok(()) } else { take_idle_pages(attempt, extended, missing, &mut moved) };
    let mapped = taken.and_then(|()| map_pages(attempt, site, missing, &moved, &mut on_host));
    if mapped.is_err() {
        std::mem::take(&mut on_host).give_back(attempt);
    }

    let mut heap = attempt.heap();
    let (stamp, planned) = Attempt::stamp_of(&mut heap, &moved);
    if let Some(hole) = stub.and_then(|stub| stub.end.hole) {
        heap.put_back(hole);
    }
    let block = match mapped {
        Ok(extents) => {
            let first_on_host = extents.iter().find(|extent| extent.is_overflow());
            let end = extents[extents.len() - 1].span.end();
            let host_span = first_on_host.map(|first| Span::between(first.span.start, end));
            let hole = attempt.add_extents(&mut heap, extents, stamp.max(on_host.stamp()));
            list_old_mappings(&mut heap, &moved, stamp);
            on_host.list_old_mappings(&mut heap);
            Ok(match host_span {
                Some(span) => place_over_host_pages(attempt, heap, hole, span),
                None => place_against_run(attempt, heap, hole, stub),
            })
        }
        Err(error) => {
            // They are still mapped where they were, and now in this stream's order.
            for taken in moved.drain(..) {
                attempt.add_extents(&mut heap, taken.extents, stamp);
            }
            drop(heap);
            Err(error)
        }
    };
    attempt.record(planned);
    if !moved.is_empty() {
        unmap_when_passed(attempt, stamp);
    }
    block
}

/// A block lies against the run that it extends, which leaves the rest of the hole at the run's
/// end, to be extended in its turn.
fn place_against_run(
    attempt: &Attempt<'_>,
    mut heap: HeapGuard<'_>,
    hole: NodeId,
    stub: Option<Stub>,
) -> Block {
    let (Need { block_len: len, hole_len, .. }, spec) = (attempt.need(), attempt.spec());
    let around = heap.ranges()[hole].span();
    let start = match stub {
        Some(stub) if stub.end.side == Side::Below => around.end() - stub.skipped - len,
        Some(stub) if stub.skipped > 0 && len == hole_len => around.start + stub.skipped,
        _ => return attempt.place(heap, hole),
    };
    let placed =
        heap.place_at(hole, Span { start: Address(start.0 & !(spec.alignment - 1)), len }, spec);
    attempt.finish(heap, placed)
}

/// A large block takes all of `host_pages`, which end its run, so that they leave with it.
fn place_over_host_pages(
    attempt: &Attempt<'_>,
    mut heap: HeapGuard<'_>,
    hole: NodeId,
    host_pages: Span,
) -> Block {
    let (need, spec) = (attempt.need(), attempt.spec());
    if need.class == SizeClass::Small || heap.is_for_graphs() {
        return attempt.place(heap, hole);
    }
    let start = Address((host_pages.end() - need.block_len).0 & !(spec.alignment - 1));
    let span = Span::between(start.min(host_pages.start), host_pages.end());
    let placed = heap.place_at(hole, span, spec);
    attempt.finish(heap, placed)
}

/// Claims the run end with the longest hole, and enough unused addresses beyond it.
fn claim_stub<'a>(attempt: &Attempt<'a>) -> Option<(Stub, Site<'a>)> {
    let (memory, need, heap) = (attempt.memory(), attempt.need(), attempt.heap());
    let stub_at = |end: RunEnd| {
        let none = Span { start: end.address(), len: 0 };
        let hole = end.hole.map_or(none, |hole| heap.ranges()[hole].span());
        let whole = || heap.extents().whole_part(hole).map_or(0, |part| part.len);
        let may_skip = is_round(need.hole_len) && !attempt.is_tight();
        Stub { end, hole, skipped: if may_skip { hole.len - whole() } else { 0 } }
    };
    let stubs: Vec<Stub> = heap
        .ranges()
        .run_ends(need.class)
        .map(stub_at)
        .filter(|stub| stub.hole.len < need.hole_len)
        .filter(|stub| stub.end.side == Side::Above || !attempt.reach().to_host)
        .collect();
    drop(heap);
    let overshoot = if need.class == SizeClass::Large { LARGEST_OVERSHOOT } else { 0 };
    let wanted = |stub: &Stub| (need.hole_len - stub.used()).next_multiple_of(GRANULE) + overshoot;
    let rooms = memory.room_beside(stubs.iter().map(|stub| (stub.end.address(), stub.end.side)));
    let roomy = stubs.into_iter().zip(rooms).filter(|(stub, room)| *room >= wanted(stub));
    let (stub, _) =
        roomy.max_by_key(|(stub, room)| (stub.used(), stub.end.side == Side::Above, *room))?;
    let site = memory.claim_beside(stub.end.address(), stub.end.side, wanted(&stub))?;
    if let Some(hole) = stub.end.hole {
        let mut heap = attempt.heap();
        let is_unchanged = heap.ranges().get(hole).is_some_and(|node| {
            (node.state, node.class, node.span()) == (State::Free, need.class, stub.hole)
        });
        is_unchanged.then(|| heap.set_aside(hole))?;
    }
    Some((stub, site))
}

/// Maps at least `missing` bytes at `site`. Host pages are added to `on_host`, even on failure.
fn map_pages(
    attempt: &mut Attempt<'_>,
    site: Option<Site<'_>>,
    missing: u64,
    moved: &[Taken],
    on_host: &mut HostPart,
) -> Result<Vec<Extent>> {
    let pages: Vec<Page> =
        moved.iter().flat_map(|taken| &taken.extents).filter_map(Extent::page).collect();
    let short = missing.saturating_sub(pages.iter().map(|page| page.len).sum());
    let (memory, pool) = (attempt.memory(), attempt.pool());
    let mapped = new_page_sizes(attempt, short).and_then(|new_sizes| {
        on_host.gather(attempt, short.saturating_sub(new_sizes.iter().sum()))?;
        let lineup = Lineup { moved: &pages, new_sizes: &new_sizes, on_host: on_host.pages() };
        memory.map_pages(pool.budget(), site, attempt.need().class, lineup)
    });
    // The driver may refuse for good to map a page again. The last resort replaces idle pages.
    let is_final = attempt.effort() == Effort::Last && attempt.reach().headroom <= UNUSABLE_TAIL;
    let is_curable = !pages.is_empty() && !is_final;
    mapped.inspect_err(|_| attempt.note_lack(short)).map_err(|error| match error.kind() {
        ErrorKind::Driver if is_curable => Error::new(ErrorKind::OutOfMemory, error.to_string()),
        _ => error,
    })
}

/// What it takes is added to `moved`, even on failure.
fn take_idle_pages(
    attempt: &mut Attempt<'_>,
    extended: Option<Span>,
    mut missing: u64,
    moved: &mut Vec<Taken>,
) -> Result<()> {
    let has_enough = |found: &mut Found| total_len(found) >= missing;
    let mut found = survey(attempt, attempt.need().class, attempt.tolerance(), missing, has_enough);
    if found.is_empty() || attempt.try_raise(missing) {
        return Ok(());
    }
    // Pages from other runs gather idle memory in one, which then serves any size. Those of the
    // extended run only shift it, and are missed at the next step. Emptying a hole strands its partly
    // used pages, so the holes with the least share of them go first.
    found.sort_by_key(|(_, Idle { readiness, span, around, .. })| {
        let is_in_extended = extended.is_some_and(|run| run.overlaps(*span));
        (Readiness::InOrder.max(*readiness), is_in_extended, around.len * 1024 / span.len)
    });
    let mut again = 0;
    for (donor, idle) in found {
        // Cutting from the end with less of a partly used page leaves the longer hole.
        let from_top = idle.around.end() - idle.span.end() <= idle.span.start - idle.around.start;
        if let Some(taken) = attempt
            .take(donor, &idle, |heap, _| heap.extents().end_of(idle.span, missing, from_top))?
        {
            missing = missing.saturating_sub(taken.len());
            again += taken.extents.iter().filter(|extent| extent.has_moved).count() as u64;
            moved.push(taken);
            if missing == 0 {
                break;
            }
        }
    }
    attempt.pool().growth().note_moves(again);
    Ok(())
}

/// They come to less than `bytes` only if the attempt may go to the host.
fn new_page_sizes(attempt: &mut Attempt<'_>, bytes: u64) -> Result<Vec<u64>> {
    if bytes == 0 {
        return Ok(Vec::new());
    }
    let mut free = attempt.free_bytes();
    if !attempt.may_grow_by(bytes) && release_other_class(attempt, bytes) > 0 {
        free = attempt.free_bytes_now();
    }
    let (room, reach) = (attempt.room_under_limits(), attempt.reach());
    // Some systems count memory as used that they would give up when asked.
    let memory = attempt.memory();
    if (free + 1..=room).contains(&bytes) && reach.headroom == 0 && memory.could_create(bytes) {
        free = attempt.memory().total_bytes().saturating_sub(memory.budget().reserved()).max(bytes);
    }
    let fitting = bytes.min(room.min(free) / GRANULE * GRANULE);
    match fitting {
        0 if reach.to_host => Ok(Vec::new()),
        _ if reach.to_host => Ok(attempt.page_request(fitting, room.min(free)).sizes()),
        _ if bytes > room.min(free) => {
            Err(Error::new(ErrorKind::OutOfMemory, "the device is full"))
        }
        _ => Ok(attempt.page_request(bytes, room.min(free)).sizes()),
    }
}

/// Gives back about `bytes` of the other size class's idle pages, which are the wrong size to be
/// moved. Returns how much.
fn release_other_class(attempt: &mut Attempt<'_>, bytes: u64) -> u64 {
    let other = match attempt.need().class {
        SizeClass::Small => SizeClass::Large,
        SizeClass::Large => SizeClass::Small,
    };
    // A few pages would only have to be made again.
    let few = if attempt.is_tight() { 0 } else { attempt.family().reserved / PAGES_IN_A_POOL };
    let found =
        survey(attempt, other, Readiness::Ready, bytes, |found| total_len(found) > bytes.max(few));
    if total_len(&found) <= few || attempt.try_raise(bytes) {
        return 0;
    }
    let (pools, memory) = (attempt.pools(), attempt.memory());
    let (turn, mut left) = (attempt.turn(), bytes);
    let returns = found.iter().flat_map(|one| take_for_driver(pools, memory, turn, one, &mut left));
    let returns: Vec<_> = returns.collect();
    let released = returns.iter().map(|one| one.span.len).sum();
    attempt.pool().growth().note_moves(returns.len() as u64);
    // A page that the driver refuses is offered again at the next trim.
    memory.give_back(returns).map_or(0, |()| released)
}

/// Until the stream passes `stamp` a moved page is mapped twice, which stream order makes safe.
fn list_old_mappings(heap: &mut HeapGuard<'_>, moved: &[Taken], stamp: Stamp) {
    for taken in moved {
        let stamp = if taken.readiness == Readiness::Ready { Stamp::default() } else { stamp };
        taken
            .extents
            .iter()
            .for_each(|extent| heap.leftovers_mut().0.add_mapping(extent.span, stamp));
    }
}

/// Unmaps the old mappings that are passed already, and fences the rest for a later call.
fn unmap_when_passed(attempt: &Attempt<'_>, stamp: Stamp) {
    let (pools, memory, mut heap) = (attempt.pools(), attempt.memory(), attempt.heap());
    let (id, is_unfenced) = (heap.id(), heap.timeline().readiness(stamp) == Readiness::Unfenced);
    let returns = passed_mappings(attempt.turn(), &mut heap);
    drop(heap);
    if is_unfenced && attempt.route().is_in_order() {
        fencing::fence_late(pools, id, attempt.stream());
    }
    // What the driver refuses is offered again at the next trim.
    let _ = memory.give_back(returns);
}
