//! Looking through a pool's heaps for idle extents.

use super::attempt::Attempt;
use crate::device::fencing;
use crate::device::returning::Found;
use crate::heap::{Idle, Looker};
use crate::policy::Readiness;
use crate::policy::tuning::{HEAPS_IN_A_SURVEY, HOLES_IN_A_SURVEY};
use crate::pools::HeapId;
use crate::units::{GRANULE, SizeClass};

pub fn total_len(found: &[(HeapId, Idle)]) -> u64 {
    found.iter().map(|(_, idle)| idle.span.len).sum()
}

/// The heaps that may have memory to give, the request's own first.
pub fn candidates(attempt: &Attempt<'_>) -> Vec<usize> {
    let (pool, own) = (attempt.pool(), attempt.route().index());
    // The list of donors can be a moment behind other threads, which a last attempt cannot afford.
    let mut heaps = if attempt.is_tight() {
        attempt.pools().heaps_of(pool.id())
    } else {
        pool.family().donors()
    };
    heaps.retain(|&index| index != own);
    heaps.insert(0, own);
    heaps
}

/// The idle extents of `class` that need no more than `tolerance`. It looks at a few heaps at a
/// time, until it `has_enough`. Where it finds less than `wanted`, it fences the streams that it
/// safely can and looks again.
pub fn survey(
    attempt: &Attempt<'_>,
    class: SizeClass,
    tolerance: Readiness,
    wanted: u64,
    mut has_enough: impl FnMut(&mut Found) -> bool,
) -> Found {
    let mut usable = Found::new();
    for heaps in candidates(attempt).chunks_mut(HEAPS_IN_A_SURVEY) {
        heaps.sort_unstable();
        let mut found: Found =
            heaps.iter().flat_map(|&index| look(attempt, index, class)).collect();
        let is_usable = |(_, idle): &(HeapId, Idle)| idle.readiness <= tolerance;
        let here: u64 =
            found.iter().filter(|one| is_usable(one)).map(|(_, idle)| idle.span.len).sum();
        if total_len(&usable) + here < wanted {
            let unfenced = found.iter().filter(|(_, idle)| idle.readiness == Readiness::Unfenced);
            let mut unfenced: Vec<HeapId> = unfenced.map(|&(heap, _)| heap).collect();
            unfenced.dedup();
            fence_briefly(attempt, &unfenced);
            found.retain(|(heap, _)| !unfenced.contains(heap));
            found.extend(unfenced.iter().flat_map(|heap| look(attempt, heap.index, class)));
        }
        usable.extend(found.into_iter().filter(is_usable));
        if has_enough(&mut usable) {
            break;
        }
    }
    usable
}

fn look(attempt: &Attempt<'_>, index: usize, class: SizeClass) -> Found {
    let (pools, route) = (attempt.pools(), attempt.route());
    fencing::poll_timeline(pools, index);
    let heap = pools.heaps().open(index);
    if heap.pool().id() != attempt.pool().id() || !heap.can_serve(attempt.stream()) {
        return Found::new();
    }
    let is_own = index == route.index() || heap.leaves_memory_to(attempt.stream());
    let is_own = is_own && class == attempt.need().class && route.is_in_order();
    let looker = if is_own { Looker::OwnStream } else { Looker::OtherStream };
    let most = HOLES_IN_A_SURVEY + attempt.need().hole_len / GRANULE;
    let has_few_holes = |class| {
        heap.ranges().hole_count(class) <= most
            || attempt.is_tight()
            || !heap.strategy().has_pages()
    };
    let of_heap = |idle| (heap.id(), idle);
    let found: Found = if has_few_holes(class) {
        Idle::find(&heap, class, looker).map(of_heap).collect()
    } else {
        let longest = heap.ranges().longest_holes(class).take(most as usize);
        Idle::among(&heap, longest, class, looker).map(of_heap).collect()
    };
    let has_none = || Idle::find_all(&heap, looker).next().is_none();
    if found.is_empty() && has_few_holes(SizeClass::Large) && has_none() {
        heap.unlist_as_donor();
    }
    found
}

fn fence_briefly(attempt: &Attempt<'_>, heaps: &[HeapId]) {
    let (pools, route) = (attempt.pools(), attempt.route());
    for &heap in heaps {
        if heap.index == route.index() && route.is_in_order() {
            fencing::fence_late(pools, heap, attempt.stream());
        }
        fencing::fence_from_outside(pools, heap);
    }
    fencing::poll_briefly(pools, heaps);
}
