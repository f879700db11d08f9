//! Two allocators on one simulated card, as two processes would be.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use vralloc::stats::{Counter, HostFigure};
use vralloc::units::{GIB, MIB, StreamHandle};

use crate::rig::Rig;

const LEGACY: StreamHandle = StreamHandle::LEGACY;

fn pair(first: &str, second: &str) -> [Rig; 2] {
    let first = Rig::of_size(10 * GIB, first);
    let second = Rig::on(first.sim.clone(), second);
    [first, second]
}

fn eventually(is_so: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < Duration::from_secs(30));
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[test]
fn each_takes_most_of_the_card_in_turn_and_neither_overflows() {
    let rigs = pair("neighbours:true", "neighbors:true,overflow:8GiB");
    let kept = rigs[0].allocate(GIB, LEGACY);
    for (id, rig) in (1..7).zip(rigs.iter().cycle()) {
        let stream = rig.sim.create_stream(0);
        rig.make_busy(None, stream);
        let block = rig.allocate(7 * GIB, stream);
        rig.sim.launch(stream, id, block);
        rig.free(block);
        rig.sim.launch(LEGACY, 0, kept);
    }
    assert_eq!(rigs[1].gpu().stats()[HostFigure::PeakOverflowBytes], 0);
    assert_eq!(rigs[0].sim.violations(), [""; 0]);
}

#[test]
fn both_must_opt_in_and_live_memory_is_never_taken() {
    for (first, second) in [("", "neighbours:true"), ("neighbours:true", "")] {
        let [holder, asker] = pair(first, second);
        holder.free(holder.allocate(7 * GIB, LEGACY));
        asker.refusal(7 * GIB, LEGACY);
        [&holder, &asker]
            .into_iter()
            .for_each(|rig| rig.allocator.configure("neighbours:true").unwrap());
        let live = asker.allocate(7 * GIB, LEGACY);
        holder.refusal(7 * GIB, LEGACY);
        asker.free(live);
        asker.allocator.configure("neighbours:false").unwrap();
        holder.refusal(7 * GIB, LEGACY);
    }
}

#[test]
fn a_limit_of_ones_own_is_no_reason_to_ask() {
    let [holder, asker] = pair("neighbours:true", "neighbours:true,limit:1GiB");
    holder.free(holder.allocate(4 * GIB, LEGACY));
    asker.refusal(2 * GIB, LEGACY);
    assert_eq!(holder.gpu().reserved_bytes(), 4 * GIB);
}

#[test]
fn a_neighbour_that_hangs_is_given_up_on_and_then_not_asked_before_each_overflow() {
    let [holder, asker] = pair("neighbours:true", "neighbours:true,overflow:8GiB");
    holder.free(holder.allocate(9 * GIB, LEGACY));
    let (resume, stopped) = mpsc::channel::<()>();
    let stopped = std::sync::Mutex::new(stopped);
    holder.sim.observe_calls(move |_| {
        if std::thread::current().name() == Some("vralloc-idle") {
            let _ = stopped.lock().unwrap().recv();
        }
    });
    // Waiting for it each time would outlast the test's patience many times over.
    let start = Instant::now();
    (0..200).for_each(|_| asker.free(asker.allocate(GIB, LEGACY)));
    assert!(start.elapsed() < Duration::from_secs(50));
    assert!(asker.gpu().stats()[HostFigure::PeakOverflowBytes] > 0);
    drop(resume);
}

#[test]
fn a_wake_asks_too() {
    let [holder, sleeper] = pair("neighbours:true", "neighbours:true");
    let pool = sleeper.gpu().default_pool().unwrap();
    sleeper.allocate(7 * GIB, LEGACY);
    sleeper.gpu().sleep(pool, true).unwrap();
    holder.free(holder.allocate(7 * GIB, LEGACY));
    sleeper.allocator.wake(pool).unwrap();
}

#[test]
fn an_idle_process_gives_its_cache_back_once_the_device_has_finished_with_it() {
    let rig = Rig::new("");
    let stream = rig.attached_stream();
    let [live, idle, in_use] = [0; 3].map(|_| rig.allocate(64 * MIB, stream));
    rig.free(idle);
    rig.allocator.configure("idle_release_ms:20").unwrap();
    eventually(|| rig.gpu().reserved_bytes() == 128 * MIB);
    rig.sim.hold(stream, true);
    rig.sim.launch(stream, 1, in_use);
    rig.free(in_use);
    let waits = || rig.gpu().stats()[Counter::HostWaits];
    let before = waits();
    eventually(|| waits() > before + 1);
    assert_eq!(rig.gpu().reserved_bytes(), 128 * MIB);
    rig.sim.hold(stream, false);
    eventually(|| rig.gpu().reserved_bytes() == live.len);
    assert_eq!(rig.sim.violations(), [""; 0]);
}
