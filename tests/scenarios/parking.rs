//! What parked blocks cost, and what they refuse.

use vralloc::device::{FreeOrder, Trim};
use vralloc::error::ErrorKind;
use vralloc::parking::{Order, ParkedId};
use vralloc::stats::{Counter, HostFigure};
use vralloc::units::{MIB, StreamHandle};

use crate::rig::Rig;

const BLOCK: u64 = 16 * MIB;

fn park(rig: &Rig, bytes: u64, stream: StreamHandle, order: Order) -> ParkedId {
    let block = rig.allocate(bytes, stream);
    rig.sim.launch(stream, block.start.0, block);
    rig.allocator.park(block.start, stream, order).unwrap()
}

fn park_many(rig: &Rig, count: u64, stream: StreamHandle, order: Order) -> Vec<ParkedId> {
    (0..count).map(|_| park(rig, BLOCK, stream, order)).collect()
}

fn unpark_all(rig: &Rig, parked: Vec<ParkedId>, stream: StreamHandle) {
    for id in parked.into_iter().rev() {
        rig.free(rig.allocator.unpark(id, stream).unwrap().1);
    }
}

fn figure(rig: &Rig, figure: HostFigure) -> u64 {
    rig.gpu().stats()[figure]
}

fn copied(rig: &Rig) -> u64 {
    rig.sim.take_copies().iter().map(|copy| copy.len).sum()
}

#[test]
fn with_room_nothing_is_copied_and_blocks_keep_their_addresses() {
    let rig = Rig::new("limit:320MiB,overflow:1GiB");
    let stream = rig.attached_stream();
    let block = rig.allocate(BLOCK, stream);
    let id = rig.allocator.park(block.start, stream, Order::Stacked).unwrap();
    unpark_all(&rig, park_many(&rig, 19, stream, Order::Stacked), stream);
    assert_eq!(rig.allocator.unpark(id, stream).unwrap().1, block);
    assert_eq!((copied(&rig), figure(&rig, HostFigure::HostBytes)), (0, 0));
}

#[test]
fn a_repeated_shortage_is_copied_ahead_and_fetched_ahead_with_no_wait_by_the_host() {
    let rig = Rig::new("limit:640MiB,overflow:1GiB");
    let stream = rig.attached_stream();
    unpark_all(&rig, park_many(&rig, 50, stream, Order::Stacked), stream);
    let (before, _) = (rig.gpu().stats(), copied(&rig));

    let mut parked = park_many(&rig, 20, stream, Order::Stacked);
    assert_eq!(figure(&rig, HostFigure::ParkedHostBytes), 0);
    assert_eq!(copied(&rig), 11 * BLOCK);
    parked.extend(park_many(&rig, 30, stream, Order::Stacked));
    assert_eq!((figure(&rig, HostFigure::ParkedHostBytes), copied(&rig)), (10 * BLOCK, 0));
    unpark_all(&rig, parked.split_off(35), stream);
    assert_eq!((figure(&rig, HostFigure::ParkedHostBytes), copied(&rig)), (0, 10 * BLOCK));
    unpark_all(&rig, parked, stream);

    let after = rig.gpu().stats();
    for counter in [Counter::HostWaits, Counter::AllocRetries, Counter::DeviceAllocs] {
        assert_eq!(after[counter], before[counter], "{counter:?}");
    }
    assert_eq!(after[HostFigure::PeakOverflowBytes], 0);
    rig.allocator.trim(rig.gpu(), Trim::to(0)).unwrap();
    assert_eq!(figure(&rig, HostFigure::HostBytes), 0);
    rig.assert_sound();
}

#[test]
fn a_small_request_evicts_one_block() {
    let rig = Rig::new("limit:640MiB,overflow:1GiB");
    let stream = rig.attached_stream();
    park_many(&rig, 50, stream, Order::Stacked);
    rig.allocate(512, stream);
    assert_eq!(figure(&rig, HostFigure::ParkedHostBytes), 11 * BLOCK);
}

#[test]
fn a_sleeping_pool_takes_no_room_from_parked_blocks() {
    let rig = Rig::new("limit:640MiB");
    let (stream, pool) = (rig.attached_stream(), rig.gpu().create_pool("", false).unwrap());
    rig.allocate_in(pool, 512 * MIB, stream);
    rig.allocator.sleep(pool, true).unwrap();
    let mut parked = park_many(&rig, 50, stream, Order::Stacked);
    assert_eq!(figure(&rig, HostFigure::ParkedHostBytes), 10 * BLOCK);
    unpark_all(&rig, parked.split_off(35), stream);
    assert_eq!(figure(&rig, HostFigure::ParkedHostBytes), 0);
}

#[test]
fn blocks_in_turn_come_early_and_only_as_many_leave_as_must() {
    let rig = Rig::new("limit:640MiB");
    let stream = rig.attached_stream();
    let parked = park_many(&rig, 50, stream, Order::InTurn);
    for pass in 0..4 {
        let mut in_all = 0;
        for &id in &parked {
            rig.allocator.borrow_parked(id, stream).unwrap();
            assert!(pass < 2 || copied(&rig) == 0, "a block came late");
            rig.allocator.return_parked(id, stream, false).unwrap();
            in_all += copied(&rig);
        }
        assert!(pass < 2 || in_all == 13 * BLOCK, "{} blocks moved", in_all / BLOCK);
    }
    assert!(figure(&rig, HostFigure::HostBytes) <= 16 * BLOCK);
    rig.assert_sound();
}

#[test]
fn a_changed_block_keeps_its_seat_while_it_is_copied_out() {
    let rig = Rig::new("limit:640MiB");
    let stream = rig.attached_stream();
    let parked = park_many(&rig, 50, stream, Order::InTurn);
    let mut leaving = None;
    for (step, &id) in parked.iter().cycle().take(200).enumerate() {
        let block = rig.allocator.borrow_parked(id, stream).unwrap().1;
        rig.allocator.return_parked(id, stream, true).unwrap();
        let copies = rig.sim.take_copies();
        if copies.iter().any(|copy| copy.from == block.start) {
            leaving = Some(block.start);
        }
        assert!(step < 100 || copies.iter().all(|copy| Some(copy.to) != leaving));
    }
    assert!(leaving.is_some());
}

#[test]
fn the_cap_is_shared_with_overflow_and_a_full_host_loses_nothing() {
    let rig = Rig::new("limit:64MiB,overflow:32MiB");
    let stream = rig.attached_stream();
    let parked = park_many(&rig, 6, stream, Order::Stacked);
    assert!(rig.refusal(BLOCK, stream).contains("Parked blocks could not leave"));
    unpark_all(&rig, parked, stream);
    // Idle pinned memory makes way for host pages, and those for it.
    rig.sim.finish_all();
    rig.free(rig.allocate(96 * MIB, stream));
    rig.sim.finish_all();
    unpark_all(&rig, park_many(&rig, 6, stream, Order::Stacked), stream);

    rig.allocator.trim(rig.gpu(), Trim::to(0)).unwrap();
    rig.sim.set_host_bytes(Some(0));
    let parked = park_many(&rig, 4, stream, Order::Stacked);
    assert!(rig.refusal(BLOCK, stream).contains("can spare only"));
    unpark_all(&rig, parked, stream);
    rig.assert_sound();
}

#[test]
fn a_held_stream_does_not_hold_up_anothers_blocks() {
    let rig = Rig::new("limit:128MiB,overflow:1GiB,stream_waits:false,oom_wait_ms:1");
    let [held, free] = [0; 2].map(|_| rig.attached_stream());
    rig.sim.hold(held, true);
    park_many(&rig, 3, held, Order::Stacked);
    unpark_all(&rig, park_many(&rig, 12, free, Order::Stacked), free);
    let last = rig.allocate(BLOCK, free);
    rig.sim.launch(free, 1, last);
    assert!(rig.sim.finishes_unheld(free));
    rig.assert_sound();
}

#[test]
fn threads_that_fit_only_by_parking_never_fail() {
    let rig = Rig::new("limit:256MiB");
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let stream = rig.attached_stream();
                (0..20).for_each(|_| {
                    unpark_all(&rig, park_many(&rig, 12, stream, Order::Stacked), stream)
                });
            });
        }
    });
    rig.assert_sound();
}

#[test]
fn misuse_is_refused_and_changes_nothing() {
    let rig = Rig::new("");
    let (allocator, stream) = (&rig.allocator, rig.attached_stream());
    let start = rig.allocate(BLOCK, stream).start;
    let refusal = |start, stream| allocator.park(start, stream, Order::InTurn).unwrap_err().kind();
    assert_eq!(refusal(start + 256, stream), ErrorKind::InvalidPointer);
    assert_eq!(refusal(start, StreamHandle::NONE), ErrorKind::InvalidArgument);
    rig.sim.begin_capture(stream);
    assert_eq!(refusal(start, stream), ErrorKind::InvalidState);
    rig.sim.end_capture(stream);

    let id = allocator.park(start, stream, Order::InTurn).unwrap();
    assert_eq!(refusal(start, stream), ErrorKind::InvalidState);
    assert!(allocator.return_parked(id, stream, true).is_err());
    allocator.borrow_parked(id, stream).unwrap();
    assert!(allocator.borrow_parked(id, stream).is_err() && allocator.free_parked(id).is_err());
    allocator.return_parked(id, stream, true).unwrap();
    allocator.free_parked(id).unwrap();
    assert_eq!(allocator.free_parked(id).unwrap_err().kind(), ErrorKind::InvalidArgument);
    rig.assert_sound();
}

#[test]
fn a_reset_gpu_has_lost_the_copies_and_says_so() {
    let rig = Rig::new("limit:64MiB");
    let stream = StreamHandle::LEGACY;
    let parked = park_many(&rig, 6, stream, Order::Stacked);
    rig.sim.reset(0);
    let Err(error) = rig.allocator.unpark(parked[0], stream) else { panic!("it came back") };
    assert!(error.to_string().contains("reset"), "{error}");
    parked.into_iter().for_each(|id| rig.allocator.free_parked(id).unwrap());
    unpark_all(&rig, park_many(&rig, 6, stream, Order::Stacked), stream);
    rig.assert_sound();
}

#[test]
fn a_parked_block_is_freed_only_by_its_handle_and_one_that_two_streams_use_is_not_parked() {
    let rig = Rig::new("");
    let [stream, side] = [0; 2].map(|_| rig.attached_stream());
    let [block, shared] = [0; 2].map(|_| rig.allocate(BLOCK, stream));
    let id = rig.allocator.park(block.start, stream, Order::Stacked).unwrap();
    let refusal = rig.allocator.free(block.start, FreeOrder::Allocating).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::InvalidState);
    rig.allocator.free_parked(id).unwrap();
    rig.allocator.mark_used(shared.start, side).unwrap();
    let refusal = rig.allocator.park(shared.start, stream, Order::Stacked).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Unsupported);
    rig.free(shared);
    rig.assert_sound();
}

#[test]
fn an_unparked_block_belongs_to_the_stream_that_asked_though_another_fetched_it() {
    let rig = Rig::new("limit:64MiB");
    let [stream, passing] = [0; 2].map(|_| rig.sim.create_stream(0));
    let id = park(&rig, BLOCK, stream, Order::Stacked);
    rig.free(rig.allocate(60 * MIB, stream));
    rig.sim.finish_all();
    rig.allocator.prefetch_parked(id, passing).unwrap();
    assert_eq!(figure(&rig, HostFigure::ParkedHostBytes), 0);
    rig.sim.destroy_stream(passing);
    rig.free(rig.allocator.unpark(id, stream).unwrap().1);
    rig.assert_sound();
}

#[test]
fn after_a_reset_a_block_on_pages_is_copied_again_and_a_plain_one_is_reported_lost() {
    const LEGACY: StreamHandle = StreamHandle::LEGACY;
    for strategy in ["pages", "segments"] {
        let rig = Rig::new(&format!("limit:64MiB,strategy:{strategy}"));
        let id = park(&rig, BLOCK, LEGACY, Order::Stacked);
        let run_short = || rig.free(rig.allocate(60 * MIB, LEGACY));
        let use_it = || {
            rig.allocator.borrow_parked(id, LEGACY)?;
            rig.allocator.return_parked(id, LEGACY, false)
        };
        run_short();
        use_it().unwrap();
        rig.sim.reset(0);
        if strategy == "pages" {
            use_it().unwrap();
            run_short();
            use_it().unwrap();
        } else {
            let successor = rig.allocate(BLOCK, LEGACY);
            assert!(use_it().unwrap_err().to_string().contains("lost"));
            rig.allocator.free_parked(id).unwrap();
            rig.free(successor);
        }
        rig.assert_sound();
    }
}
