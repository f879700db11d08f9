//! Guard zones and poison: their contents on the host, and their order on the simulator.

use vralloc::allocator::{Placement, Target};
use vralloc::device::{Block, FreeOrder};
use vralloc::error::ErrorKind;
use vralloc::stats::{Counter, Gauge};
use vralloc::units::{Address, MIB, StreamHandle};

use crate::rig::{LEGACY, Rig, assert_has};

const STRATEGIES: [&str; 4] = ["pages", "segments", "bins", "direct"];

fn write(rig: &Rig, at: Address, len: u64) {
    rig.device().driver.write(at, &vec![0; len as usize]).unwrap();
}

fn is_all(rig: &Rig, block: Block, byte: u8) -> bool {
    let mut bytes = vec![!byte; block.len as usize];
    rig.device().driver.read(block.start, &mut bytes).unwrap();
    bytes.iter().all(|&found| found == byte)
}

#[track_caller]
fn overrun(rig: &Rig) -> String {
    let error = rig.allocator.check_guards().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Overrun, "{error}");
    error.to_string()
}

#[test]
fn one_byte_past_a_block_is_reported_with_the_block_and_its_tag() {
    for strategy in STRATEGIES {
        let rig = Rig::host(&format!("guards:true,poison:true,strategy:{strategy}"));
        for bytes in [1, 1000, 1024, MIB, 2 * MIB] {
            let (block, next) = (rig.tagged("weights", bytes), rig.allocate(bytes));
            assert_eq!(block.len, bytes);
            write(&rig, block.start, bytes);
            rig.allocator.check_guards().unwrap();
            write(&rig, block.end(), 1);
            rig.free(block);
            let start = block.start;
            let expected = format!(
                "overrun on host: the block of {bytes} bytes at {start} (\"weights\") was written at offset {bytes}"
            );
            assert_eq!(overrun(&rig), expected);
            rig.free(next);
            rig.allocator.check_guards().unwrap();
        }
    }
}

#[test]
fn live_blocks_can_be_checked_and_each_overrun_is_told_once() {
    let rig = Rig::host("guards:true");
    let aligned = Placement::new(None, 4096).unwrap();
    let blocks =
        [(); 2].map(|()| rig.allocator.allocate_with(rig.device(), 100, LEGACY, aligned).unwrap());
    for block in blocks {
        assert_eq!(block.start.0 % 4096, 0);
        write(&rig, block.end() + 500, 12);
    }
    assert_has(&overrun(&rig), "(untagged) was written at offsets 600 to 611 (the first of 2;");
    blocks.into_iter().for_each(|block| rig.free(block));
    rig.allocator.check_guards().unwrap();
}

#[test]
fn a_guard_counts_as_allocated_but_not_as_requested() {
    let rig = Rig::host("guards:true");
    rig.allocate(1024);
    let stats = rig.device().stats();
    assert_eq!(
        (stats[Gauge::RequestedBytes].current, stats[Gauge::AllocatedBytes].current),
        (1024, 1536)
    );
}

#[test]
fn new_and_freed_blocks_are_poisoned_and_their_neighbours_are_not() {
    let rig = Rig::host("poison:true");
    for order in [FreeOrder::Allocating, FreeOrder::On(LEGACY), FreeOrder::Idle] {
        for bytes in [512, 18 * MIB] {
            let [before, block, after] = [(); 3].map(|()| rig.allocate(bytes));
            assert!(is_all(&rig, block, 0xff));
            rig.allocator.free(block.start, order).unwrap();
            assert!(is_all(&rig, block, 0xfe));
            assert!(is_all(&rig, before, 0xff) && is_all(&rig, after, 0xff));
            [before, after].into_iter().for_each(|block| rig.free(block));
        }
    }
}

#[test]
fn a_bad_free_poisons_nothing() {
    let rig = Rig::host("guards:true,poison:true");
    let block = rig.allocate(4096);
    let error = rig.allocator.free(block.start + 512, FreeOrder::Allocating).unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidPointer && is_all(&rig, block, 0xff));
}

#[test]
fn sleep_keeps_an_overrun_with_the_contents_and_invents_none_without() {
    for keeps_contents in [true, false] {
        let rig = Rig::host("guards:true,poison:true");
        let pool = rig.device().create_pool("", false).unwrap();
        let [kept, freed] = [(); 2].map(|()| rig.try_in(pool, 1000).unwrap());
        write(&rig, kept.end(), 1);
        rig.device().sleep(pool, keeps_contents).unwrap();
        rig.free(freed);
        rig.allocator.check_guards().unwrap();
        rig.device().wake(pool).unwrap();
        assert_eq!(rig.allocator.check_guards().is_err(), keeps_contents);
    }
}

#[test]
fn checks_are_chosen_before_the_first_allocation_and_for_the_whole_process() {
    let rig = Rig::host("");
    assert_has(&rig.allocator.check_guards().unwrap_err().to_string(), "guards:true");
    rig.allocator.configure("poison:true").unwrap();
    assert!(is_all(&rig, rig.allocate(512), 0xff));
    for option in ["guards:true", "poison:false", "sanitizer:true"] {
        assert_eq!(rig.allocator.configure(option).unwrap_err().kind(), ErrorKind::InvalidState);
        assert_has(
            &rig.device().create_pool(option, false).unwrap_err().to_string(),
            "whole process",
        );
    }
}

#[test]
fn poison_alone_does_not_make_the_host_wait() {
    let rig = Rig::gpu("poison:true");
    let stream = rig.sim.create_stream(0);
    rig.sim.hold(stream, true);
    for owner in 0..10 {
        let block = rig.try_on(stream, MIB).unwrap();
        rig.sim.launch(stream, owner, block);
        rig.free(block);
    }
    assert_eq!((rig.sim.calls()["fill"], rig.device().stats()[Counter::HostWaits]), (20, 0));
    rig.assert_no_violation();
}

#[test]
fn poison_spoils_no_queued_work_whichever_driver_call_fails() {
    for successes in 0.. {
        let rig = Rig::gpu("poison:true");
        let stream = rig.sim.create_stream(0);
        rig.sim.hold(stream, true);
        let first = rig.try_on(stream, MIB).unwrap();
        rig.sim.launch(stream, 1, first);
        rig.sim.fail_after(Some(successes));
        let _ = rig.allocator.free(first.start, FreeOrder::Allocating);
        let second = rig.try_on(stream, MIB);
        let is_unspent = rig.sim.fail_after(None);
        second.into_iter().for_each(|second| rig.sim.launch(stream, 2, second));
        rig.assert_no_violation();
        if is_unspent {
            break;
        }
    }
}

#[test]
fn no_check_races_with_queued_work() {
    for (seed, options) in (0..).zip(["guards:true", "poison:true", "guards:true,poison:true"]) {
        let rig = Rig::gpu(options);
        let pinned = rig.allocator.device(Target::Pinned).unwrap();
        let streams = [LEGACY, rig.sim.create_stream(0), rig.sim.create_stream(0)];
        rig.device().attach(streams[2], false).unwrap();
        let (mut random, mut live) = (fastrand::Rng::with_seed(seed), Vec::new());
        for owner in 0..400 {
            let [stream, other] = [(); 2].map(|()| streams[random.usize(..3)]);
            let device = if random.u8(..8) == 0 { pinned } else { rig.device() };
            let named = if random.u8(..8) == 0 { StreamHandle::NONE } else { stream };
            let bytes = 1 + (random.u64(..4 * MIB) >> random.u32(..12));
            let block = rig.allocator.allocate(device, bytes, named).unwrap();
            rig.sim.launch(stream, owner, block);
            rig.sim.follow(other, stream);
            let order = match random.u8(..3) {
                0 => FreeOrder::Allocating,
                1 => FreeOrder::On(other),
                _ => {
                    rig.allocator.mark_used(block.start, other).unwrap();
                    rig.sim.launch(other, owner, block);
                    FreeOrder::Allocating
                }
            };
            live.push((block, order));
            if live.len() > 6 {
                let (block, order) = live.swap_remove(random.usize(..6));
                rig.allocator.free(block.start, order).unwrap();
            }
        }
        rig.assert_no_violation();
    }
}

#[test]
fn what_a_graph_may_use_is_never_filled() {
    let rig = Rig::gpu("guards:true,poison:true");
    let (stream, side) = (rig.sim.create_stream(0), rig.sim.create_stream(0));
    let [older, marked] = [stream, side].map(|stream| rig.try_on(stream, MIB).unwrap());
    let calls = || (rig.sim.calls()["fill"], rig.sim.calls()["write"]);
    let before = calls();
    rig.sim.begin_capture(stream);
    rig.free(rig.try_on(stream, MIB).unwrap());
    rig.allocator.mark_used(marked.start, stream).unwrap();
    rig.free(older);
    rig.allocator.check_guards().unwrap();
    rig.sim.end_capture(stream);
    rig.free(marked);
    assert_eq!(calls(), before);
    rig.assert_no_violation();
}

#[test]
fn a_driver_failure_during_the_checks_leaks_no_block() {
    for successes in 0.. {
        let rig = Rig::gpu("guards:true,poison:true");
        rig.free(rig.allocate(1000));
        rig.sim.fail_after(Some(successes));
        if let Ok(block) = rig.try_on(LEGACY, 1000)
            && rig.allocator.free(block.start, FreeOrder::Allocating).is_err()
        {
            rig.free(block);
        }
        let was_not_reached = rig.sim.fail_after(None);
        assert_eq!(rig.device().stats()[Gauge::Allocation].current, 0);
        if was_not_reached {
            return assert!(successes > 5);
        }
    }
}
