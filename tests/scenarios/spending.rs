//! A pool spends memory to save time while the card has room, and is tight when it has not.

use vralloc::device::{Occasion, Trim};
use vralloc::units::{GIB, KIB, MIB, Span, StreamHandle};

use crate::rig::Rig;

fn calls(rig: &Rig, name: &str) -> u64 {
    rig.sim.calls().get(name).copied().unwrap_or(0)
}

/// Frees 16 MiB behind unfinished work, and counts the waits of a stream that then wants as much.
fn waits_beside_a_busy_stream(options: &str) -> u64 {
    let rig = Rig::roomy(options);
    let (busy, idle) = (rig.attached_stream(), rig.attached_stream());
    rig.sim.hold(busy, true);
    let block = rig.allocate(16 * MIB, busy);
    rig.sim.launch(busy, 1, block);
    rig.free(block);
    rig.sim.launch(idle, 2, rig.allocate(16 * MIB, idle));
    rig.sim.finish_all();
    rig.assert_sound();
    calls(&rig, "wait_on_device")
}

#[test]
fn an_idle_stream_waits_for_an_unrelated_one_only_when_memory_is_dear() {
    assert_eq!(["", "prefer:memory", "limit:20MiB"].map(waits_beside_a_busy_stream), [0, 1, 1]);
}

/// Serves batches of ever different sizes. Returns the most held, and the pages mapped.
fn serve(rig: &Rig) -> (u64, u64) {
    let (stream, mut random) = (rig.attached_stream(), fastrand::Rng::with_seed(1));
    for _ in 0..100 {
        let unit = random.u64(MIB..100 * MIB);
        let mut input = rig.allocate(unit, stream);
        for _layer in 0..12 {
            let [query, scores, wide] = [1, 6, 4].map(|units| rig.allocate(units * unit, stream));
            rig.free(scores);
            let output = rig.allocate(unit, stream);
            rig.free(query);
            rig.free(std::mem::replace(&mut input, output));
            rig.free(rig.allocate(7 * unit, stream));
            rig.free(wide);
        }
        rig.free(input);
        rig.sim.finish_all();
    }
    rig.assert_sound();
    (rig.sim.peak_held_bytes(0), calls(rig, "map"))
}

#[test]
fn the_preference_trades_memory_for_page_moves() {
    let [memory, balance, speed] =
        ["prefer:memory", "", "prefer:speed"].map(|options| serve(&Rig::roomy(options)));
    assert!(memory.0 < balance.0 && balance.0 <= speed.0, "{memory:?} {balance:?} {speed:?}");
    assert!(memory.1 > balance.1 && balance.1 >= speed.1, "{memory:?} {balance:?} {speed:?}");
}

#[test]
fn a_run_is_extended_with_the_idle_pages_of_another_before_its_own() {
    let rig = Rig::roomy("prefer:memory");
    let allocate = |mib: u64| rig.allocate(mib * MIB, StreamHandle::LEGACY);
    let [_, far, _, between, _, near, _] = [16, 151, 9, 256, 16, 160, 16].map(allocate);
    // Moving its pages splits the run in two.
    rig.free(between);
    let last = allocate(272);
    [far, near, last].into_iter().for_each(|block| rig.free(block));
    assert_eq!(allocate(400).start, last.start);
    assert_eq!(allocate(160), near);
}

#[test]
fn a_job_that_prefers_speed_still_fits_a_card_of_its_own_size() {
    serve(&Rig::of_size(1300 * MIB * 102 / 100, "prefer:speed"));
}

#[test]
fn round_blocks_fill_the_card_after_odd_ones() {
    let rig = Rig::of_size(22_400 * MIB, "");
    let (stream, mut live) = (rig.attached_stream(), 0);
    let allocate = |mib: u64| rig.allocator.allocate(rig.gpu(), mib * MIB, stream).ok();
    let _odd_blocks = [6912, 2304, 8320].map(|kib| rig.allocate(kib * KIB, stream));
    let mut keep = |mib: u64| allocate(mib).map(|_| live += mib);
    while let Some(temporaries) =
        [96, 96, 288].map(allocate).into_iter().collect::<Option<Vec<_>>>()
    {
        let kept = [96, 96, 384, 96, 384].into_iter().try_for_each(&mut keep);
        temporaries.into_iter().for_each(|block| rig.free(block));
        if kept.is_none() || 22_400 * MIB - rig.sim.held_bytes(0) < GIB {
            break;
        }
    }
    while keep(96).is_some() {}
    assert_eq!(live, 22_368);
}

/// Programs that unload a model in parts count on what they have freed.
#[test]
fn freeing_every_other_weight_makes_room_for_all_but_their_shared_granules() {
    let (rig, mut random) = (Rig::roomy("limit:24GiB"), fastrand::Rng::with_seed(3));
    let weights =
        [(); 200].map(|()| rig.allocate(random.u64(13 * MIB..72 * MIB), StreamHandle::LEGACY));
    weights.into_iter().skip(1).step_by(2).for_each(|weight| rig.free(weight));
    let live: u64 = weights.iter().step_by(2).map(|weight| weight.len).sum();
    rig.allocate(24 * GIB - live - 100 * 3 * MIB, StreamHandle::LEGACY);
    rig.assert_sound();
}

#[test]
fn the_same_requests_get_the_same_addresses_whatever_the_order_of_frees() {
    let (rig, mut random) = (Rig::roomy(""), fastrand::Rng::with_seed(2));
    let stream = rig.attached_stream();
    let mut round = || {
        let sizes = [512, 512, 512, 4 * KIB, 3 * MIB, 512, 3 * MIB, 40 * MIB];
        let blocks: [Span; 8] = sizes.map(|bytes| rig.allocate(bytes, stream));
        let mut shuffled = blocks;
        random.shuffle(&mut shuffled);
        shuffled.into_iter().for_each(|block| rig.free(block));
        blocks
    };
    round();
    let second = round();
    (0..50).for_each(|_| assert_eq!(round(), second));
}

#[test]
fn a_busy_plain_stream_records_few_events_and_a_trim_still_returns_everything() {
    for is_destroyed in [false, true] {
        let rig = Rig::roomy("");
        let stream = rig.sim.create_stream(0);
        let kept = rig.allocate(8 * MIB, stream);
        for round in 0..10_001 {
            let block = rig.allocate(4 * KIB, stream);
            rig.sim.launch(stream, round, block);
            rig.free(block);
        }
        assert!(calls(&rig, "record") < 1000);
        rig.free(kept);
        if is_destroyed {
            rig.sim.destroy_stream(stream);
        }
        rig.sim.finish_all();
        rig.gpu().trim(None, Trim::to(0)).unwrap();
        assert_eq!((rig.sim.held_bytes(0), calls(&rig, "drain")), (0, 0));
        rig.assert_sound();
    }
}

#[test]
fn a_job_that_trims_at_every_step_refills_with_fewer_pages() {
    let rig = Rig::roomy("");
    let _weights = rig.allocate(200 * MIB, StreamHandle::LEGACY);
    let step = |_| {
        let before = calls(&rig, "create_page");
        let blocks = [100 * MIB; 40].map(|bytes| rig.allocate(bytes, StreamHandle::LEGACY));
        blocks.into_iter().for_each(|block| rig.free(block));
        rig.gpu().trim(None, Trim::to(0)).unwrap();
        calls(&rig, "create_page") - before
    };
    let pages: Vec<u64> = (0..5).map(step).collect();
    assert!(2 * pages[4] < pages[0], "{pages:?}");
}

#[test]
fn a_pool_that_is_emptied_at_every_wait_makes_few_pages_even_on_a_full_card() {
    let rig = Rig::of_size(2500 * MIB, "");
    let round = |_| {
        let before = calls(&rig, "create_page");
        rig.free(rig.allocate(1024 * MIB, StreamHandle::LEGACY));
        rig.sim.finish_all();
        let of_finished = Trim { occasion: Occasion::WorkFinished, ..Trim::to(0) };
        rig.gpu().trim(None, of_finished).unwrap();
        calls(&rig, "create_page") - before
    };
    assert!((0..3).map(round).skip(1).all(|pages| (1..=16).contains(&pages)));
}
