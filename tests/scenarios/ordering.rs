//! Stream order in cases that the model's random programs cannot reach.

use vralloc::device::FreeOrder;
use vralloc::error::ErrorKind;
use vralloc::units::{MIB, StreamHandle};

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
fn no_stream_is_fenced_unasked_once_another_thread_has_announced_a_capture() {
    let rig = Rig::new("");
    rig.free(rig.allocate(32 * MIB, rig.attached_stream()));
    // Its capture may begin between any check of the stream and the record that follows.
    on_another_thread(|| rig.gpu().begin_capture());
    rig.gpu().trim(None, 0).unwrap();
    assert_eq!(rig.sim.calls().get("record"), None);
    assert_eq!(rig.sim.held_bytes(0), 0);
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
    rig.gpu().trim(None, 0).unwrap();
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
        rig.gpu().trim(None, 0).unwrap();
        rig.sim.launch_graph(graph, other);
        rig.assert_sound();

        rig.sim.finish_all();
        rig.sim.destroy_graph(graph);
        rig.gpu().trim(None, 0).unwrap();
        assert_eq!(rig.sim.held_bytes(0), 0);
    }
}
