//! Memory that is held follows what is live, not what has come and gone.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use vralloc::allocator::Target;
use vralloc::device::{FreeOrder, Trim};
use vralloc::stats::Counter;
use vralloc::units::{GIB, KIB, MIB, StreamHandle};

use crate::rig::{Rig, on_another_thread};

#[test]
fn a_released_pool_keeps_nothing() {
    let rig = Rig::roomy("");
    for stream in [StreamHandle::LEGACY, rig.attached_stream(), rig.sim.create_stream(0)] {
        for _ in 0..8 {
            let pool = rig.gpu().create_pool("", false).unwrap();
            let block = rig.allocate_in(pool, GIB, stream);
            rig.sim.launch(stream, 1, block);
            rig.free(block);
            rig.sim.finish_all();
            rig.gpu().release_pool(pool).unwrap();
            assert_eq!(rig.sim.held_bytes(0), 0);
        }
    }
    rig.assert_sound();
}

#[test]
fn pools_released_behind_unfinished_work_do_not_pile_up() {
    let rig = Rig::roomy("");
    let stream = rig.attached_stream();
    rig.sim.hold(stream, true);
    for round in 0..20 {
        let pool = rig.gpu().create_pool("", false).unwrap();
        let block = rig.allocate_in(pool, GIB, stream);
        rig.sim.launch(stream, round, block);
        rig.free(block);
        rig.gpu().release_pool(pool).unwrap();
        rig.sim.finish_all();
    }
    assert_eq!(rig.sim.peak_held_bytes(0), GIB);
    rig.assert_sound();
}

#[test]
fn destroyed_graphs_leave_neither_memory_nor_heaps() {
    let rig = Rig::roomy("");
    let stream = rig.sim.create_stream(0);
    for round in 0..1000 {
        let graph = rig.sim.begin_capture(stream);
        let temporary = rig.allocate(4 * KIB, stream);
        rig.sim.launch(stream, round, temporary);
        rig.free(temporary);
        rig.sim.end_capture(stream);
        rig.sim.launch_graph(graph, stream);
        rig.sim.destroy_graph(graph);
        rig.sim.finish_all();
    }
    let (held, heaps) = (rig.sim.peak_held_bytes(0), rig.gpu().heap_slots());
    assert!(held <= 64 * MIB && heaps <= 32, "{held} bytes in {heaps} heaps");
    rig.assert_sound();
}

#[test]
fn frees_with_no_stream_pile_up_no_higher_in_a_pool_for_graphs() {
    let rig = Rig::roomy("");
    let pool = rig.gpu().create_pool("", true).unwrap();
    (0..600).for_each(|_| rig.free(rig.allocate_in(pool, 16 * MIB, StreamHandle::NONE)));
    assert!(rig.sim.peak_held_bytes(0) <= 144 * MIB);
    rig.assert_sound();
}

#[test]
fn a_buffer_that_keeps_growing_leaves_no_trail_of_plain_allocations() {
    for target in [Target::Pinned, Target::gpu(0)] {
        let rig = Rig::roomy("strategy:segments");
        let device = rig.allocator.device(target).unwrap();
        for mib in 2..=101 {
            rig.free(rig.allocator.allocate(device, mib * MIB, StreamHandle::LEGACY).unwrap());
            rig.sim.finish_all();
            assert!(rig.sim.pinned_bytes() + rig.sim.held_bytes(0) <= (3 * mib + 64) * MIB);
        }
    }
}

#[test]
fn pinned_buffers_that_keep_growing_are_seldom_pinned_anew() {
    let rig = Rig::roomy("");
    let device = rig.allocator.device(Target::Pinned).unwrap();
    for mib in 20..200 {
        let allocate = |_| rig.allocator.allocate(device, mib * MIB, StreamHandle::LEGACY).unwrap();
        [(); 4].map(allocate).into_iter().for_each(|block| rig.free(block));
        rig.sim.finish_all();
    }
    assert!(device.stats()[Counter::DeviceAllocs] <= 4 * 15);
}

#[test]
fn pinned_memory_that_has_served_the_longest_step_serves_the_shorter_ones() {
    for seed in 0..8 {
        let (rig, mut random) = (Rig::roomy(""), fastrand::Rng::with_seed(seed));
        let device = rig.allocator.device(Target::Pinned).unwrap();
        let step = |unit: u64| {
            let sizes = [unit, 3 * MIB, unit, unit, 4 * unit].repeat(16).into_iter();
            let allocate = |bytes| rig.allocator.allocate(device, bytes, StreamHandle::LEGACY);
            let blocks: Vec<_> = sizes.map(|bytes| allocate(bytes).unwrap()).collect();
            blocks.into_iter().for_each(|block| rig.free(block));
            rig.sim.finish_all();
            rig.sim.pinned_bytes()
        };
        let after_longest = step(32 * MIB);
        let most = (0..30).map(|_| step(random.u64(6 * MIB..26 * MIB))).max();
        assert_eq!(most, Some(after_longest), "seed {seed}");
    }
}

#[test]
fn a_trim_that_gives_up_counts_a_wait_even_if_its_first_look_took_all_its_time() {
    let rig = Rig::roomy("");
    let stream = rig.sim.create_stream(0);
    let block = rig.allocate(64 * MIB, stream);
    rig.sim.hold(stream, true);
    rig.sim.launch(stream, 1, block);
    rig.free(block);
    rig.sim.observe_calls(|call| {
        if call == "is_complete" {
            std::thread::sleep(std::time::Duration::from_millis(260));
        }
    });
    rig.gpu().trim(None, Trim::to(0)).unwrap();
    assert_eq!((rig.gpu().reserved_bytes(), rig.gpu().stats()[Counter::HostWaits]), (64 * MIB, 1));
    rig.sim.hold(stream, false);
}

#[test]
fn a_late_free_does_not_hide_finished_ones_from_a_trim() {
    let rig = Rig::new("");
    let stream = rig.sim.create_stream(0);
    let small = rig.allocate(4 * KIB, stream);
    for block in [4 * MIB; 12].map(|bytes| rig.allocate(bytes, stream)) {
        rig.sim.launch(stream, block.start.0, block);
        rig.free(block);
    }
    rig.sim.finish_all();
    rig.sim.hold(stream, true);
    rig.sim.launch(stream, 1, small);
    rig.free(small);
    rig.gpu().trim(None, Trim::to(0)).unwrap();
    assert_eq!(rig.sim.held_bytes(0), 2 * MIB);
    rig.assert_sound();
}

#[test]
fn idle_pages_that_the_driver_will_not_map_again_are_replaced() {
    let rig = Rig::roomy("prefer:memory");
    let (pool, stream) = (rig.gpu().default_pool().unwrap(), rig.attached_stream());
    rig.scatter_idle_pages(pool, stream);
    let (sim, is_replaced) = (Arc::downgrade(&rig.sim), AtomicBool::new(false));
    rig.sim.observe_calls(move |call| {
        if !is_replaced.fetch_or(call == "release_page", Ordering::Relaxed) && call == "map" {
            sim.upgrade().unwrap().fail_after(Some(0));
        }
    });
    rig.allocate(128 * MIB, stream);
    assert_eq!((rig.gpu().stats()[Counter::PageMoves], rig.sim.held_bytes(0)), (0, 256 * MIB));
    rig.assert_sound();
}

/// The most that is held while four workers replace their streams after so many calls, and a third
/// of the frees are on another worker's stream.
fn held_by_changing_streams(calls: u64, calls_of_a_stream: u64) -> u64 {
    let (rig, mut random) = (Rig::roomy(""), fastrand::Rng::with_seed(1));
    let mut workers = [0; 4].map(|_| (rig.sim.create_stream(0), Vec::new()));
    for call in 1..calls {
        let (other, (stream, blocks)) =
            (workers[random.usize(..4)].0, &mut workers[call as usize % 4]);
        let is_ending = call / 4 % calls_of_a_stream == 0;
        let block = rig.allocate(random.u64(1..=32) << random.u32(10..=20), *stream);
        rig.sim.launch(*stream, call, block);
        blocks.push(block);
        while blocks.len() > if is_ending { 0 } else { 16 } {
            let block = blocks.swap_remove(random.usize(..blocks.len()));
            let last = if random.u8(..3) == 0 { other } else { *stream };
            rig.sim.follow(last, *stream);
            rig.allocator.free(block.start, FreeOrder::On(last)).unwrap();
        }
        rig.sim.advance(*stream, if is_ending { 0 } else { 8 });
        if is_ending {
            rig.sim.destroy_stream(std::mem::replace(stream, rig.sim.create_stream(0)));
        }
    }
    assert_eq!(rig.calls("drain"), 0);
    rig.assert_sound();
    rig.sim.peak_held_bytes(0)
}

#[test]
fn held_memory_levels_off_while_streams_come_and_go() {
    for calls_of_a_stream in [75, 600] {
        let [short, long] =
            [10_000, 100_000].map(|calls| held_by_changing_streams(calls, calls_of_a_stream));
        assert!(long <= short + short / 4, "{short} bytes, and {long} at ten times the length");
    }
}

#[test]
fn held_memory_levels_off_while_threads_come_and_go() {
    let rig = Rig::roomy("");
    let host = rig.allocator.device(Target::Host).unwrap();
    for _ in 0..4000 {
        on_another_thread(|| {
            rig.free(rig.allocator.allocate(host, 4 * KIB, StreamHandle::PER_THREAD).unwrap());
        });
    }
    assert!(host.reserved_bytes() <= 64 * MIB, "{}", host.reserved_bytes());
}
