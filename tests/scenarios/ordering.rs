//! Stream order in cases that the model's random programs cannot reach.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use vralloc::allocator::Allocator;
use vralloc::device::{FreeOrder, Trim};
use vralloc::driver::sim::Sim;
use vralloc::error::ErrorKind;
use vralloc::options::Options;
use vralloc::stats::Counter;
use vralloc::units::{GIB, KIB, MIB, StreamHandle};

use crate::rig::{Rig, on_another_thread};

#[test]
fn detaching_no_stream_never_shows_its_handle_to_the_driver() {
    let rig = Rig::new("");
    let refusal = rig.gpu().detach(StreamHandle::NONE).unwrap_err();
    rig.assert_sound();
    assert_eq!(refusal.kind(), ErrorKind::InvalidArgument);
}

#[test]
fn a_refused_detach_leaves_the_stream_detached() {
    let rig = Rig::new("");
    let stream = rig.attached_stream();
    let block = rig.allocate(MIB, stream);
    rig.gpu().detach(stream).unwrap();
    rig.gpu().detach(stream).unwrap_err();
    rig.sim.destroy_stream(stream);
    rig.free(block);
    rig.assert_sound();
}

#[test]
fn a_free_straight_after_a_reset_touches_nothing_of_the_dead_context() {
    for strategy in ["pages", "segments"] {
        let rig = Rig::new(&format!("strategy:{strategy}"));
        // With a second heap, large frees are fenced.
        let streams = [StreamHandle::LEGACY, StreamHandle::PER_THREAD];
        let blocks = streams.map(|stream| rig.allocate(32 * MIB, stream));
        rig.sim.reset(0);
        blocks.into_iter().for_each(|block| rig.free(block));
        rig.assert_sound();
    }
}

#[test]
fn an_event_that_a_new_capture_has_swallowed_is_never_read() {
    let rig = Rig::new("");
    let stream = rig.attached_stream();
    rig.free(rig.allocate(32 * MIB, stream));
    let sim = Arc::downgrade(&rig.sim);
    rig.sim.observe_calls(move |call| {
        (call == "record").then(|| sim.upgrade().unwrap().begin_capture(stream));
    });
    on_another_thread(|| rig.gpu().trim(None, Trim::to(0)).unwrap());
    assert_eq!((rig.calls("record"), rig.sim.held_bytes(0)), (1, 32 * MIB));
    rig.assert_sound();
}

#[test]
fn per_thread_streams_in_one_capture_do_not_reuse_each_others_blocks() {
    let (rig, stream) = (Rig::new(""), StreamHandle::PER_THREAD);
    let graph = rig.sim.begin_capture(stream);
    let freed = rig.allocate(MIB, stream);
    rig.free(freed);
    let on_branch = on_another_thread(|| {
        rig.sim.join_capture(graph, stream);
        rig.allocate(MIB, stream)
    });
    assert!(!on_branch.overlaps(freed));
    rig.assert_sound();
}

#[test]
fn a_free_on_another_threads_branch_of_a_capture_is_not_reused_at_once() {
    let (rig, stream) = (Rig::new(""), StreamHandle::PER_THREAD);
    let graph = rig.sim.begin_capture(stream);
    let lent = rig.allocate(MIB, stream);
    on_another_thread(|| {
        rig.sim.join_capture(graph, stream);
        rig.allocator.free(lent.start, FreeOrder::On(stream)).unwrap();
    });
    assert!(!rig.allocate(MIB, stream).overlaps(lent));
    rig.assert_sound();
}

#[test]
fn a_restore_waits_for_other_streams_even_while_a_capture_is_announced() {
    let rig = Rig::new("");
    let pool = rig.gpu().create_pool("", true).unwrap();
    let (own, other) = (rig.attached_stream(), rig.attached_stream());
    let block = rig.allocate_in(pool, MIB, own);
    rig.allocator.mark_used(block.start, other).unwrap();
    rig.sim.launch(other, 1, block);
    rig.gpu().begin_capture();
    rig.allocator.restore_pool(pool, &[]).unwrap();
    rig.sim.launch(own, 2, rig.allocate_in(pool, MIB, own));
    rig.assert_sound();
}

#[test]
fn a_restore_waits_for_blocks_that_no_stream_orders() {
    let rig = Rig::new("");
    let pool = rig.gpu().create_pool("", true).unwrap();
    rig.sim.launch(StreamHandle::LEGACY, 1, rig.allocate_in(pool, MIB, StreamHandle::NONE));
    rig.allocator.restore_pool(pool, &[]).unwrap();
    rig.sim.touch(2, rig.allocate_in(pool, MIB, StreamHandle::NONE));
    rig.assert_sound();
}

#[test]
fn holes_of_a_sleeping_pool_do_not_count_as_memory_given_back() {
    let rig = Rig::new("");
    let pool = rig.gpu().create_pool("", false).unwrap();
    let block = rig.allocate_in(pool, 800 * MIB, StreamHandle::LEGACY);
    rig.gpu().sleep(pool, false).unwrap();
    rig.free(block);
    rig.free(rig.allocate(64 * MIB, StreamHandle::LEGACY));
    rig.gpu().trim(None, Trim::to(0)).unwrap();
    assert_eq!(rig.sim.held_bytes(0), 0);
    rig.assert_sound();
}

#[test]
fn releasing_a_sleeping_pool_drops_what_it_had_parked() {
    let rig = Rig::new("");
    let pool = rig.gpu().create_pool("", false).unwrap();
    let block = rig.allocate_in(pool, 4 * MIB, StreamHandle::LEGACY);
    rig.gpu().sleep(pool, true).unwrap();
    rig.allocator.free(block.start, FreeOrder::Idle).unwrap();
    rig.gpu().release_pool(pool).unwrap();
    assert_eq!(rig.gpu().ranges().len(), 0);
    rig.assert_sound();
}

#[test]
fn a_restore_keeps_the_pages_of_a_graph_that_only_used_the_pools_blocks() {
    for is_freed_first in [false, true] {
        let rig = Rig::new("");
        let pool = rig.gpu().create_pool("", true).unwrap();
        let (own, other) = (rig.attached_stream(), rig.sim.create_stream(0));
        let block = rig.allocate_in(pool, 4 * MIB, own);
        let graph = rig.sim.begin_capture(other);
        rig.allocator.mark_used(block.start, other).unwrap();
        rig.sim.launch(other, 1, block);
        rig.sim.end_capture(other);
        if is_freed_first {
            rig.free(block);
        }
        rig.allocator.restore_pool(pool, &[]).unwrap();
        rig.gpu().release_pool(pool).unwrap();
        rig.gpu().trim(None, Trim::to(0)).unwrap();
        rig.sim.launch_graph(graph, other);
        rig.assert_sound();

        rig.sim.finish_all();
        rig.sim.destroy_graph(graph);
        rig.gpu().trim(None, Trim::to(0)).unwrap();
        assert_eq!(rig.sim.held_bytes(0), 0);
    }
}

#[test]
fn a_captured_free_in_a_pool_for_graphs_still_waits_for_work_before_the_capture() {
    let rig = Rig::new("");
    let (pool, stream) = (rig.gpu().create_pool("", true).unwrap(), rig.attached_stream());
    let block = rig.allocate_in(pool, 4 * MIB, stream);
    rig.sim.hold(stream, true);
    rig.sim.launch(stream, 1, block);
    rig.gpu().begin_capture();
    let graph = rig.sim.begin_capture(stream);
    rig.free(block);
    rig.sim.end_capture(stream);
    rig.gpu().end_capture().unwrap();
    rig.sim.destroy_graph(graph);
    rig.gpu().release_pool(pool).unwrap();
    rig.assert_sound();
}

#[test]
fn a_capture_on_the_per_thread_stream_is_seen_by_a_free_from_another_device() {
    let sim = Arc::new(Sim::new(2, GIB));
    let rig = Rig { allocator: Allocator::with_gpu(sim.clone(), Options::default()), sim };
    let stream = StreamHandle::PER_THREAD;
    rig.make_busy(None, stream);
    let block = rig.allocate(4 * MIB, stream);
    rig.sim.begin_capture(stream);
    rig.sim.launch(stream, 1, block);
    rig.sim.set_device(1);
    rig.free(block);
    rig.sim.set_device(0);
    rig.sim.end_capture(stream);
    assert!(!rig.allocate(4 * MIB, stream).overlaps(block));
    rig.assert_sound();
}

#[test]
fn a_free_that_races_with_a_detach_is_not_left_to_an_earlier_fence() {
    let rig = Arc::new(Rig::new(""));
    let stream = rig.attached_stream();
    rig.free(rig.allocate(4 * MIB, stream));
    let (weak, has_raced) = (Arc::downgrade(&rig), Arc::new(AtomicBool::new(false)));
    let (has_recorded, is_done) = (AtomicBool::new(false), has_raced.clone());
    rig.sim.observe_calls(move |call| {
        has_recorded.fetch_or(call == "record", SeqCst);
        if call == "leave" && has_recorded.load(SeqCst) && !is_done.swap(true, SeqCst) {
            // What a second thread could do now, on the cached path.
            let rig = weak.upgrade().unwrap();
            let block = rig.allocate(4 * MIB, stream);
            rig.sim.hold(stream, true);
            rig.sim.launch(stream, 1, block);
            rig.allocator.free(block.start, FreeOrder::On(stream)).unwrap();
        }
    });
    rig.gpu().detach(stream).unwrap();
    rig.gpu().trim(None, Trim::to(0)).unwrap();
    assert!(has_raced.load(SeqCst));
    rig.assert_sound();
}

#[test]
fn a_plain_streams_last_frees_never_make_the_caller_wait_without_bound() {
    let (rig, caller) = (Rig::roomy(""), std::thread::current().id());
    let has_drained = Arc::new(AtomicBool::new(false));
    let seen = has_drained.clone();
    rig.sim.observe_calls(move |call| {
        seen.fetch_or(call == "drain" && std::thread::current().id() == caller, SeqCst);
    });
    let stream = rig.sim.create_stream(0);
    for _ in 0..20 {
        let pool = rig.gpu().create_pool("", false).unwrap();
        rig.make_busy(Some(pool), stream);
        rig.gpu().release_pool(pool).unwrap();
    }
    rig.gpu().trim(None, Trim::to(0)).unwrap();
    assert!(!has_drained.load(SeqCst));
}

#[test]
fn a_plain_streams_large_free_needs_no_drain_when_memory_is_short_or_nobody_may_wait() {
    for (options, live, wanted) in [("", 900, 64), ("oom_wait_ms:0", 700, 300)] {
        let rig = Rig::new(options);
        let [busy, other] = [0, 0].map(|device| rig.sim.create_stream(device));
        rig.allocate(live * MIB, busy);
        let freed = rig.allocate(80 * MIB, busy);
        rig.make_busy(None, busy);
        rig.free(freed);
        rig.sim.finish_all();
        rig.allocate(wanted * MIB, other);
        assert_eq!(rig.sim.calls().get("drain"), None);
    }
}

#[test]
fn a_trim_drains_for_a_plain_stream_only_if_that_can_bring_back_a_page_soon() {
    for is_known_busy in [false, true] {
        let rig = Rig::new("");
        let stream = rig.sim.create_stream(0);
        let block = rig.allocate(KIB, stream);
        rig.sim.hold(stream, is_known_busy);
        rig.sim.launch(stream, 1, block);
        rig.make_busy(None, stream);
        if is_known_busy {
            rig.free(block);
        }
        rig.gpu().trim(None, Trim::to(0)).unwrap();
        assert_eq!(rig.gpu().stats()[Counter::Drains], 0);
    }
}
