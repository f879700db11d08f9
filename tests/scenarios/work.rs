//! The work of a call does not grow with the number of heaps. It is counted in locks taken.
#![cfg(debug_assertions)]

use vralloc::sync::SpinLockUse;
use vralloc::units::{KIB, MIB, StreamHandle};

use crate::rig::Rig;

fn locks_for_each(calls: u64, mut call: impl FnMut(u64)) -> u64 {
    let before = SpinLockUse::current().ever_taken;
    (0..calls).for_each(&mut call);
    (SpinLockUse::current().ever_taken - before).div_ceil(calls)
}

#[test]
fn a_rising_peak_costs_no_more_beside_idle_streams() {
    let [alone, beside] = [0, 500].map(|idle| {
        let rig = Rig::roomy("");
        let blocks: Vec<_> = (0..idle).map(|_| rig.allocate(KIB, rig.attached_stream())).collect();
        blocks.into_iter().for_each(|block| rig.free(block));
        let stream = rig.attached_stream();
        locks_for_each(50_000, |_| _ = rig.allocate(4 * KIB, stream))
    });
    assert!(beside <= 2 * alone, "{beside} against {alone}");
}

#[test]
fn streams_in_turn_cost_no_more_for_being_thousands() {
    let [hundreds, thousands] = [500, 5000].map(|count| {
        let rig = Rig::roomy("");
        let streams: Vec<StreamHandle> = (0..count).map(|_| rig.attached_stream()).collect();
        let pair = |call: u64| rig.free(rig.allocate(4 * KIB, streams[call as usize % count]));
        locks_for_each(10_000, pair)
    });
    assert!(thousands <= 2 * hundreds, "{thousands} against {hundreds}");
}

#[test]
fn pools_in_turn_cost_no_more_for_being_thousands() {
    let [hundreds, thousands] = [400, 4000].map(|count| {
        let rig = Rig::roomy("");
        let stream = rig.attached_stream();
        let pools: Vec<_> = (0..count).map(|_| rig.gpu().create_pool("", false).unwrap()).collect();
        locks_for_each(5 * count as u64, |call| {
            rig.free(rig.allocate_in(pools[call as usize % count], 4 * KIB, stream));
        })
    });
    assert!(thousands <= 2 * hundreds, "{thousands} against {hundreds}");
}

#[test]
fn a_detach_costs_no_more_for_all_the_streams_that_have_had_its_handle() {
    let [few, many] = [500, 2000].map(|count| {
        let rig = Rig::roomy("");
        locks_for_each(count, |_| {
            let stream = rig.attached_stream();
            rig.allocate(2 * MIB, stream);
            rig.gpu().detach(stream).unwrap();
            rig.sim.destroy_stream(stream);
        })
    });
    assert!(many <= 2 * few, "{many} against {few}");
}

#[test]
fn a_free_in_a_released_pool_costs_no_more_for_its_other_streams() {
    let [few, many] = [50, 500].map(|count| {
        let rig = Rig::roomy("");
        let pool = rig.gpu().create_pool("", false).unwrap();
        let block = |_| rig.allocate_in(pool, 2 * MIB, rig.sim.create_stream(0));
        let blocks: Vec<_> = (0..count).map(block).collect();
        rig.gpu().release_pool(pool).unwrap();
        locks_for_each(count, |call| rig.free(blocks[call as usize]))
    });
    assert!(many <= 2 * few, "{many} against {few}");
}
