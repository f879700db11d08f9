//! Blocks that get their missing pages from the host.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use vralloc::allocator::Placement;
use vralloc::device::{FreeOrder, PoolChoice, Trim};
use vralloc::error::ErrorKind;
use vralloc::options::Limit;
use vralloc::stats::{Counter, Gauge, HostFigure};
use vralloc::units::{Address, GIB, KIB, MIB, Span, StreamHandle};

use crate::rig::Rig;

const LEGACY: StreamHandle = StreamHandle::LEGACY;

fn on_host(rig: &Rig, block: Span) -> u64 {
    rig.sim.host_page_bytes_under(block)
}

fn figures(rig: &Rig) -> [u64; 3] {
    let stats = rig.gpu().stats();
    let (now, peak) = (stats[HostFigure::OverflowBytes], stats[HostFigure::PeakOverflowBytes]);
    [stats[Gauge::ReservedBytes].current, now, peak].map(|bytes| bytes / MIB)
}

#[test]
fn only_the_missing_pages_come_from_the_host_and_they_come_last() {
    let rig = Rig::roomy("limit:256MiB,overflow:1GiB");
    rig.scatter_idle_pages(rig.gpu().default_pool().unwrap(), LEGACY);
    let block = rig.allocate(160 * MIB, LEGACY);
    assert_eq!(on_host(&rig, Span { len: 128 * MIB, ..block }), 0);
    assert_eq!((on_host(&rig, block), figures(&rig)), (32 * MIB, [256, 32, 32]));
    rig.assert_sound();
}

#[test]
fn after_the_spike_blocks_are_on_the_device_again_and_a_trim_empties_the_host() {
    let rig = Rig::roomy("limit:64MiB,overflow:1GiB");
    let spike = [100 * MIB, 3 * MIB, KIB].map(|bytes| rig.allocate(bytes, LEGACY));
    assert!(spike.iter().all(|&block| on_host(&rig, block) > 0));
    spike.into_iter().for_each(|block| rig.free(block));
    assert_eq!(figures(&rig), [64, 0, 42]);
    for bytes in [KIB, 3 * MIB, 50 * MIB] {
        assert_eq!(on_host(&rig, rig.allocate(bytes, LEGACY)), 0);
    }
    rig.gpu().trim(None, Trim::to(0)).unwrap();
    assert_eq!(rig.sim.host_page_bytes(), 0);
    rig.assert_sound();
}

#[test]
fn a_job_that_overflows_in_every_step_makes_no_pages_and_never_waits_after_the_first() {
    let rig = Rig::roomy("limit:256MiB,overflow:1GiB");
    let stream = rig.attached_stream();
    rig.sim.hold(stream, true);
    let costs = |step: u64| {
        for (id, block) in (2 * step..).zip([200, 100].map(|mib| rig.allocate(mib * MIB, stream))) {
            rig.sim.launch(stream, id, block);
            rig.free(block);
        }
        [rig.calls("create_page"), rig.calls("create_host_page")]
    };
    let first = costs(0);
    assert!((1..20).all(|step| costs(step) == first));
    assert_eq!(rig.gpu().stats()[Counter::HostWaits], 0);
    rig.assert_sound();
}

#[test]
fn another_stream_never_gets_host_pages_that_are_still_in_use() {
    let rig = Rig::roomy("limit:0,overflow:64MiB");
    let (busy, other) = (rig.attached_stream(), rig.attached_stream());
    for (id, stream) in (0..).zip([busy, other, busy]) {
        let block = rig.allocate(64 * MIB, stream);
        rig.sim.launch(stream, id, block);
        rig.free(block);
    }
    assert_eq!(rig.sim.host_page_bytes(), 64 * MIB);
    rig.assert_sound();
}

#[test]
fn small_blocks_share_host_pages_which_no_block_gets_once_the_device_has_room() {
    let rig = Rig::roomy("limit:8MiB,overflow:8MiB");
    let large = rig.allocate(8 * MIB, LEGACY);
    let small: Vec<Span> = (0..1000).map(|_| rig.allocate(KIB, LEGACY)).collect();
    assert_eq!(figures(&rig), [8, 2, 2]);
    rig.free(small[0]);
    rig.free(large);
    assert_eq!(on_host(&rig, rig.allocate(KIB, LEGACY)), 0);
    assert_eq!(on_host(&rig, rig.allocate(KIB, rig.attached_stream())), 0);
    rig.assert_sound();
}

#[test]
fn caches_pending_frees_and_callbacks_all_come_first() {
    let rig = Arc::new(Rig::roomy("limit:128MiB,overflow:1GiB"));
    let (pool, other) = (rig.gpu().create_pool("", false).unwrap(), rig.attached_stream());
    rig.free(rig.allocate_in(pool, 64 * MIB, LEGACY));
    let pending = rig.allocate(32 * MIB, other);
    rig.sim.launch(other, 1, pending);
    rig.allocator.free(pending.start, FreeOrder::On(StreamHandle::NONE)).unwrap();
    let (spare, owner) =
        (AtomicU64::new(rig.allocate(32 * MIB, LEGACY).start.0), Arc::downgrade(&rig));
    rig.allocator.add_pressure_callback(Box::new(move |_, _| {
        let address = Address(spare.swap(0, Ordering::Relaxed));
        owner.upgrade().unwrap().allocator.free(address, FreeOrder::Allocating).unwrap();
    }));
    assert_eq!(on_host(&rig, rig.allocate(128 * MIB, LEGACY)), 0);
    rig.assert_sound();
}

#[test]
fn a_full_card_keeps_some_for_libraries_until_the_cap_is_reached() {
    let rig = Rig::new("overflow:128MiB");
    let mut total = 0;
    while figures(&rig)[1] == 0 {
        total += rig.allocate(16 * MIB, LEGACY).len;
    }
    assert_eq!(GIB - rig.sim.held_bytes(0), 64 * MIB);
    while let Ok(block) = rig.allocator.allocate(rig.gpu(), 16 * MIB, LEGACY) {
        total += block.len;
    }
    assert_eq!((total, figures(&rig)), (GIB + 128 * MIB, [1024, 128, 128]));
    rig.assert_sound();
}

#[test]
fn past_the_cap_or_the_hosts_memory_the_error_says_which_and_nothing_is_lost() {
    let rig = Rig::roomy("limit:32MiB,overflow:64MiB");
    let kept = rig.allocate(64 * MIB, LEGACY);
    assert!(rig.refusal(40 * MIB, LEGACY).contains("its cap of 64.0"));
    rig.sim.set_host_bytes(Some(40 * MIB));
    assert!(rig.refusal(16 * MIB, LEGACY).contains("the machine or the cgroup can spare only 8.0"));
    assert!(rig.refusal(1 << 46, LEGACY).contains("more than the whole device"));
    assert_eq!((figures(&rig), rig.gpu().stats()[Counter::Ooms]), ([32, 32, 32], 3));
    rig.sim.launch(LEGACY, 1, kept);
    rig.assert_sound();
}

#[test]
fn a_pool_shares_the_devices_cap_unless_it_has_its_own_and_a_request_can_opt_out() {
    let rig = Rig::roomy("limit:0");
    let fits = |options, placement: fn(Placement) -> Placement| {
        let pool = PoolChoice::exactly(rig.gpu().create_pool(options, false).unwrap());
        let placement = placement(Placement::new(Some(pool), 0).unwrap());
        rig.allocator.allocate_with(rig.gpu(), 16 * MIB, LEGACY, placement).is_ok()
    };
    assert_eq!([fits("", |it| it), fits("overflow:16MiB", |it| it)], [false, true]);
    rig.allocator.configure("overflow:32MiB").unwrap();
    assert!(!fits("overflow:none", |it| it) && !fits("", Placement::without_overflow));
    assert_eq!([fits("", |it| it), fits("", |it| it)], [true, false]);
    rig.assert_sound();
}

#[test]
fn where_it_cannot_work_setting_it_says_why() {
    let why = |error: vralloc::error::Error| {
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        error.to_string()
    };
    let rig = Rig::new("");
    assert!(
        why(rig.gpu().create_pool("strategy:bins,overflow:1G", false).unwrap_err())
            .contains("not bins")
    );
    rig.sim.set_host_bytes(None);
    assert!(why(rig.allocator.configure("overflow:1G").unwrap_err()).contains("host pages"));
    assert_eq!(rig.allocator.options().unwrap().overflow, Limit::None);
    let rig = Rig::new("strategy:segments,overflow:1G");
    assert!(
        why(rig.allocator.allocate(rig.gpu(), 1, LEGACY).unwrap_err()).contains("not segments")
    );
}

#[test]
fn a_wake_brings_back_what_fits_and_says_what_does_not() {
    let rig = Rig::roomy("limit:128MiB,overflow:1GiB");
    let pool = rig.gpu().default_pool().unwrap();
    let spike = rig.allocate(128 * MIB, LEGACY);
    let lasting = [192 * MIB, KIB].map(|bytes| rig.allocate(bytes, LEGACY));
    rig.sim.launch(LEGACY, 1, lasting[0]);
    rig.free(spike);
    let error = rig.allocator.wake(pool).unwrap_err();
    assert!(error.is_out_of_memory() && error.to_string().contains("66.0"), "{error}");
    assert_eq!(figures(&rig)[..2], [128, 66]);
    rig.allocator.set_limit(rig.gpu(), Limit::None).unwrap();
    rig.allocator.wake(pool).unwrap();
    assert_eq!((lasting.map(|block| on_host(&rig, block)), figures(&rig)[1]), ([0, 0], 0));
    rig.assert_sound();
}

#[test]
fn a_graph_keeps_its_host_pages_until_it_is_gone() {
    let rig = Rig::roomy("limit:16MiB,overflow:1GiB");
    let stream = rig.sim.create_stream(0);
    let graph = rig.sim.begin_capture(stream);
    let blocks = [48 * MIB, KIB].map(|bytes| rig.allocate(bytes, stream));
    for (id, block) in (0..).zip(blocks) {
        rig.sim.launch(stream, id, block);
        rig.free(block);
    }
    rig.sim.end_capture(stream);
    rig.gpu().trim(None, Trim::to(0)).unwrap();
    rig.sim.launch_graph(graph, stream);
    assert_eq!(figures(&rig), [16, 34, 34]);
    rig.sim.destroy_graph(graph);
    rig.sim.finish_all();
    rig.gpu().trim(None, Trim::to(0)).unwrap();
    assert_eq!((figures(&rig), rig.sim.host_page_bytes()), ([0, 0, 34], 0));
    rig.assert_sound();
}

#[test]
fn another_pools_cache_is_used_even_if_it_is_not_enough() {
    let rig = Rig::roomy("limit:1GiB,overflow:8GiB");
    let (pool, stream) = (rig.gpu().create_pool("", false).unwrap(), rig.attached_stream());
    rig.free(rig.allocate_in(pool, 960 * MIB, stream));
    rig.allocate(32 * MIB, stream);
    assert_eq!(on_host(&rig, rig.allocate(1008 * MIB, stream)), 16 * MIB);
}

#[test]
fn a_page_that_the_driver_will_not_map_again_is_replaced() {
    for mib in [128, 160] {
        let rig = Rig::roomy("overflow:1GiB");
        rig.scatter_idle_pages(rig.gpu().default_pool().unwrap(), LEGACY);
        rig.allocator.set_limit(rig.gpu(), Limit::Bytes(256 * MIB)).unwrap();
        let (sim, released) = (Arc::downgrade(&rig.sim), AtomicU64::new(0));
        rig.sim.observe_calls(move |call| match call {
            "release_page" => _ = released.fetch_add(1, Ordering::Relaxed),
            "grant_access" if released.load(Ordering::Relaxed) < 2 => {
                sim.upgrade().unwrap().fail_after(Some(0));
            }
            _ => {}
        });
        assert_eq!(on_host(&rig, rig.allocate(mib * MIB, LEGACY)), (mib - 128) * MIB);
    }
}

#[test]
fn a_released_pool_keeps_no_host_pages_however_late_they_come_back() {
    let rig = Rig::roomy("limit:16MiB,overflow:1GiB");
    let (pool, stream) = (rig.gpu().create_pool("", true).unwrap(), rig.attached_stream());
    let graph = rig.sim.begin_capture(stream);
    rig.free(rig.allocate_in(pool, 256 * MIB, stream));
    rig.sim.end_capture(stream);
    rig.gpu().release_pool(pool).unwrap();
    rig.sim.destroy_graph(graph);
    rig.gpu().trim(None, Trim::to(1)).unwrap();
    assert_eq!(rig.sim.host_page_bytes(), 0);
}

#[test]
fn a_wake_leaves_the_libraries_their_part_of_the_card() {
    let rig = Rig::new("overflow:1GiB");
    let (first, pool) = (rig.allocate(200 * MIB, LEGACY), rig.gpu().default_pool().unwrap());
    rig.allocate(1000 * MIB, LEGACY);
    let left = GIB - rig.sim.held_bytes(0);
    assert!(!rig.gpu().overflow_and_room().1);
    rig.free(first);
    assert!(rig.gpu().wake(pool).unwrap_err().is_out_of_memory());
    assert!(GIB - rig.sim.held_bytes(0) >= left);
    rig.assert_sound();
}

#[test]
fn a_cache_counts_as_room_for_what_a_spike_has_left_on_the_host() {
    let rig = Rig::new("overflow:1GiB");
    let [first, _] = [0; 2].map(|_| rig.allocate(600 * MIB, LEGACY));
    rig.free(first);
    assert!(matches!(rig.gpu().overflow_and_room(), (1.., true)));
    rig.gpu().wake(rig.gpu().default_pool().unwrap()).unwrap();
    assert_eq!(rig.gpu().overflow_and_room(), (0, true));
}

#[test]
fn a_job_that_just_fits_stays_on_the_device_once_its_libraries_have_started() {
    for (taken_by_others, may_overflow) in [(240 * MIB, false), (0, true), (2 * GIB, true)] {
        let rig = Rig::of_size(16 * GIB, "overflow:1GiB");
        rig.allocate(GIB, LEGACY);
        let others = Rig::on(rig.sim.clone(), "strategy:direct");
        others.allocate(taken_by_others, LEGACY);
        rig.allocate(16 * GIB - rig.sim.held_bytes(0) - 200 * MIB, LEGACY);
        assert_eq!(rig.sim.host_page_bytes() > 0, may_overflow, "{taken_by_others}");
        assert!(16 * GIB - rig.sim.held_bytes(0) >= 200 * MIB);
    }
}
