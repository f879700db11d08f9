//! Pools that sleep on host pages.

use vralloc::device::Trim;
use vralloc::stats::{Gauge, HostFigure};
use vralloc::units::{GIB, KIB, MIB, StreamHandle};

use crate::rig::Rig;

const LEGACY: StreamHandle = StreamHandle::LEGACY;

#[test]
fn later_cycles_reuse_the_host_pages_though_the_pool_changes() {
    let rig = Rig::roomy("");
    let pool = rig.gpu().create_pool("", false).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let mut allocate = || rig.allocate_in(pool, random.u64(KIB..200 * MIB), LEGACY);
    let mut blocks: Vec<_> = (0..80).map(|_| allocate()).collect();
    let cycle = || {
        rig.gpu().sleep(pool, true).unwrap();
        let asleep = rig.gpu().stats()[HostFigure::AsleepBytes];
        rig.gpu().wake(pool).unwrap();
        rig.gpu().trim(None, Trim::to(1)).unwrap();
        (asleep, rig.calls("create_host_page"))
    };
    let (mut most, made) = cycle();
    assert_eq!(cycle(), (most, made));
    for block in &mut blocks[..40] {
        rig.free(std::mem::replace(block, allocate()));
        most = most.max(cycle().0);
    }
    assert!(rig.sim.host_page_bytes() < most + most / 8);
    rig.gpu().trim(Some(pool), Trim::to(0)).unwrap();
    assert_eq!(rig.sim.host_page_bytes(), 0);
    rig.assert_sound();
}

#[test]
fn a_kernel_may_use_what_sleeps_and_the_wake_waits_for_it() {
    let rig = Rig::new("");
    let pool = rig.gpu().create_pool("", false).unwrap();
    let block = rig.allocate_in(pool, 300 * MIB, LEGACY);
    let pages = rig.gpu().stats()[Gauge::Segment].current;
    rig.gpu().sleep(pool, true).unwrap();
    rig.sim.launch(LEGACY, 1, block);
    let stats = rig.gpu().pool_stats(pool).unwrap();
    assert!(stats.is_asleep && !rig.gpu().stats().is_asleep);
    assert_eq!([stats[HostFigure::AsleepBytes], stats[HostFigure::HostBytes]], [block.len; 2]);
    assert_eq!([rig.sim.held_bytes(0), stats[HostFigure::OverflowBytes]], [0; 2]);
    rig.gpu().wake(pool).unwrap();
    assert_eq!(rig.gpu().stats()[Gauge::Segment].current, pages);
    rig.assert_sound();
}

#[test]
fn without_host_pages_or_room_for_them_the_contents_are_copied() {
    for host_bytes in [None, Some(MIB)] {
        let rig = Rig::new("");
        rig.sim.set_host_bytes(host_bytes);
        let block = rig.allocate(8 * MIB, LEGACY);
        let pool = rig.gpu().default_pool().unwrap();
        rig.gpu().sleep(pool, true).unwrap();
        assert_eq!(rig.sim.held_bytes(0), 0);
        rig.gpu().wake(pool).unwrap();
        rig.sim.launch(LEGACY, 1, block);
        assert_eq!([rig.calls("read"), rig.calls("write")], [1, 1]);
        rig.assert_sound();
    }
}

#[test]
fn discarding_takes_no_host_memory_and_a_block_freed_asleep_gives_its_own_back() {
    let rig = Rig::roomy("");
    let [dropped, kept] = [0; 2].map(|_| rig.gpu().create_pool("", false).unwrap());
    let [_, block] = [dropped, kept].map(|pool| rig.allocate_in(pool, GIB, LEGACY));
    rig.gpu().sleep(dropped, false).unwrap();
    rig.gpu().sleep(kept, true).unwrap();
    assert_eq!(rig.sim.host_page_bytes(), GIB);
    rig.free(block);
    rig.gpu().trim(None, Trim::to(0)).unwrap();
    assert_eq!(rig.sim.host_page_bytes(), 0);
    rig.assert_sound();
}

#[test]
fn followers_sleep_with_their_contents_unless_they_cannot_sleep() {
    let rig = Rig::new("");
    let pools = [("", false), ("", true), ("strategy:segments", false)];
    let pools = pools
        .map(|(options, is_for_graphs)| rig.gpu().create_pool(options, is_for_graphs).unwrap());
    let blocks = pools.map(|pool| rig.allocate_in(pool, 32 * MIB, LEGACY));
    pools[1..].iter().for_each(|&pool| rig.gpu().sleep_with(pool, Some(pools[0])).unwrap());
    assert!(rig.gpu().sleep_with(pools[0], Some(pools[0])).is_err());
    let asleep = || pools.map(|pool| rig.gpu().pool_stats(pool).unwrap().is_asleep);
    rig.gpu().sleep(pools[0], false).unwrap();
    assert_eq!(asleep(), [true, true, false]);
    assert_eq!(blocks.map(|block| rig.sim.host_page_bytes_under(block)), [0, 32 * MIB, 0]);
    rig.gpu().wake(pools[0]).unwrap();
    assert_eq!(asleep(), [false; 3]);
    rig.gpu().sleep_with(pools[1], None).unwrap();
    rig.gpu().sleep(pools[0], false).unwrap();
    assert_eq!(asleep(), [true, false, false]);
    rig.assert_sound();
}

#[test]
fn a_follower_wakes_though_it_or_its_leader_was_released_or_overflow_does_not_fit() {
    for case in ["follower released", "leader released", "overflow"] {
        let rig = Rig::roomy("limit:128MiB,overflow:1GiB");
        let [leader, follower] =
            [false, true].map(|graphs| rig.gpu().create_pool("", graphs).unwrap());
        rig.gpu().sleep_with(follower, Some(leader)).unwrap();
        let output = rig.allocate_in(follower, 32 * MIB, LEGACY);
        rig.allocate_in(leader, if case == "overflow" { 160 * MIB } else { KIB }, LEGACY);
        rig.gpu().sleep(leader, true).unwrap();
        match case {
            "follower released" => {
                rig.gpu().release_pool(follower).and(rig.gpu().wake(leader)).unwrap()
            }
            "leader released" => rig.gpu().release_pool(leader).unwrap(),
            _ => assert!(rig.gpu().wake(leader).unwrap_err().is_out_of_memory()),
        }
        assert_eq!(rig.sim.host_page_bytes_under(output), 0, "{case}");
        rig.sim.launch(LEGACY, 1, output);
        rig.assert_sound();
    }
}

#[test]
fn a_wake_needs_no_room_for_what_was_freed_asleep() {
    for (keeps_contents, host_bytes) in [(true, Some(u64::MAX)), (true, None), (false, None)] {
        let rig = Rig::roomy("");
        rig.sim.set_host_bytes(host_bytes);
        let pool = rig.gpu().create_pool("", false).unwrap();
        let mut blocks: Vec<_> = (0..32).map(|_| rig.allocate_in(pool, 16 * MIB, LEGACY)).collect();
        rig.gpu().sleep(pool, keeps_contents).unwrap();
        let kept: Vec<_> =
            blocks.extract_if(.., |block| block.start.0 / (16 * MIB) % 4 == 1).collect();
        blocks.into_iter().for_each(|block| rig.free(block));
        rig.allocator.configure("limit:128MiB").unwrap();
        rig.gpu().wake(pool).unwrap();
        (0..).zip(kept).for_each(|(id, block)| rig.sim.launch(LEGACY, id, block));
        assert_eq!(rig.gpu().stats()[HostFigure::AsleepBytes], 0);
        rig.assert_sound();
    }
}

#[test]
fn idle_pages_for_sleep_outlast_the_cap_on_overflow_but_not_a_full_host() {
    let rig = Rig::new("overflow:16MiB");
    let pool = rig.gpu().create_pool("", false).unwrap();
    rig.allocate_in(pool, 512 * MIB, LEGACY);
    rig.gpu().sleep(pool, true).and(rig.gpu().wake(pool)).unwrap();
    rig.free(rig.allocate(500 * MIB, LEGACY));
    assert!(rig.sim.host_page_bytes() >= 512 * MIB);
    rig.sim.set_host_bytes(Some(600 * MIB));
    rig.allocator.configure("overflow:1GiB").unwrap();
    rig.allocate(800 * MIB, LEGACY);
    rig.assert_sound();
}

#[test]
fn a_wake_that_cannot_succeed_takes_no_memory() {
    for options in ["", "limit:900MiB"] {
        let rig = Rig::new(options);
        let pool = rig.gpu().create_pool("", false).unwrap();
        rig.allocate_in(pool, 600 * MIB, LEGACY);
        rig.gpu().sleep(pool, true).unwrap();
        let other = rig.allocate(500 * MIB, LEGACY);
        let error = rig.gpu().wake(pool).unwrap_err();
        assert!(error.is_out_of_memory() && error.to_string().contains("needs 600"), "{error}");
        assert_eq!(rig.gpu().reserved_bytes(), other.len);
        rig.free(other);
        rig.gpu().wake(pool).unwrap();
        rig.assert_sound();
    }
}
