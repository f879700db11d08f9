//! What must hold of random programs that run side by side.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use vralloc::allocator::{Placement, Target};
use vralloc::device::{FreeOrder, PoolChoice};
use vralloc::sync::SpinLockUse;
use vralloc::units::{GIB, MIB, StreamHandle};

use super::world::{Choices, DEVICE_BYTES, Machine, Program};
use super::{Named, count};

const THREADS: u64 = 3;

/// Runs a new program on each of [`THREADS`] new threads.
fn side_by_side(machine: &Machine, seed: u64, run: impl Fn(&mut Program<'_>) + Sync) {
    std::thread::scope(|scope| {
        for seed in seed * THREADS..(seed + 1) * THREADS {
            let run = &run;
            scope.spawn(move || {
                let _named = Named(format!("seed {seed}"));
                let mut program = Program::new(machine, Choices::new(seed), false);
                run(&mut program);
                program.finish();
            });
        }
    });
}

#[test]
fn programs_that_fit_together_never_run_out() {
    for seed in 0..count("MODEL_SEEDS", 12) {
        let machine = Machine::new("");
        side_by_side(&machine, seed, |program| {
            program.budget = Some(DEVICE_BYTES / THREADS);
            (0..3000).for_each(|_| program.step_with_large_blocks());
        });
        machine.assert_empty();
    }
}

#[test]
fn held_memory_is_bounded_by_what_was_live_whatever_comes_and_goes() {
    const BUDGET: u64 = 256 * MIB;
    let machine = Machine::of_size(256 * GIB, "");
    let most_pinned = AtomicU64::new(0);
    for round in 0..count("MODEL_SEEDS", 40) {
        side_by_side(&machine, round, |program| {
            (program.budget, program.may_trim) = (Some(BUDGET), false);
            for _ in 0..1000 {
                program.step();
                most_pinned.fetch_max(machine.sim.pinned_bytes(), Ordering::Relaxed);
            }
        });
    }
    let held = [machine.sim.peak_held_bytes(0), most_pinned.into_inner()];
    assert!(held.iter().all(|&held| held <= 2 * THREADS * BUDGET), "{held:?}");
    machine.assert_empty();
}

/// Each driver call of the programs is stalled until a bystander has made a cached call.
#[test]
fn a_cached_call_waits_for_no_driver_call_of_another_thread() {
    thread_local!(static IS_STALLED: Cell<bool> = const { Cell::new(false) });
    let machine = Machine::of_size(64 * GIB, "");
    let (ask, asked) = mpsc::channel::<Option<mpsc::Sender<()>>>();
    let (stop, blocked) = (ask.clone(), Arc::new(OnceLock::new()));
    let first_blocked = blocked.clone();
    machine.sim.observe_calls(move |call| {
        let is_question = ["current_context_id", "is_alive", "enter", "leave"].contains(&call);
        if IS_STALLED.get() && !is_question && first_blocked.get().is_none() {
            let (answer, answered) = mpsc::channel();
            ask.send(Some(answer)).unwrap();
            if answered.recv_timeout(Duration::from_secs(20)).is_err() {
                first_blocked.get_or_init(|| call);
            }
        }
    });
    let (device, stream) =
        (machine.allocator.device(Target::gpu(0)).unwrap(), machine.sim.create_stream(0));
    device.attach(stream, true).unwrap();
    let allocate = || machine.allocator.allocate(device, 512, stream).unwrap().start;
    let free = |block| machine.allocator.free(block, FreeOrder::Allocating).unwrap();
    // It keeps the bystander's page from being taken.
    let kept = allocate();
    let calls = std::thread::scope(|scope| {
        let bystander = scope.spawn(move || {
            let mut calls = 0;
            while let Ok(Some(answer)) = asked.recv() {
                free(allocate());
                calls += u64::from(answer.send(()).is_ok());
            }
            calls
        });
        side_by_side(&machine, 0, |program| {
            IS_STALLED.set(true);
            (0..1000).for_each(|_| program.step());
        });
        stop.send(None).unwrap();
        bystander.join().unwrap()
    });
    assert_eq!((blocked.get(), calls > 1000), (None, true));
    free(kept);
}

/// The locks that the calling thread takes for each cached pair, going round `places`.
fn locks_for_a_pair(machine: &Machine, places: &[(StreamHandle, Option<PoolChoice>)]) -> f64 {
    let device = machine.allocator.device(Target::gpu(0)).unwrap();
    let round = || {
        for &(stream, pool) in places {
            let placement = Placement::new(pool, 0).unwrap();
            let block = machine.allocator.allocate_with(device, 4096, stream, placement).unwrap();
            machine.allocator.free(block.start, FreeOrder::Allocating).unwrap();
        }
    };
    (0..100).for_each(|_| round());
    let before = SpinLockUse::current().ever_taken;
    (0..100).for_each(|_| round());
    (SpinLockUse::current().ever_taken - before) as f64 / (100 * places.len()) as f64
}

/// Time is for the benchmark. A call that leaves the cached path takes ten times the locks.
#[test]
#[cfg_attr(not(debug_assertions), ignore = "only debug builds count locks")]
fn a_cached_call_stays_cached_among_many_streams_pools_and_idle_heaps() {
    let machine = Machine::of_size(64 * GIB, "");
    let device = machine.allocator.device(Target::gpu(0)).unwrap();
    let new_stream = || {
        let stream = machine.sim.create_stream(0);
        device.attach(stream, true).unwrap();
        stream
    };
    let new_pool = || Some(PoolChoice::exactly(device.create_pool("", false).unwrap()));
    let simplest = locks_for_a_pair(&machine, &[(new_stream(), None)]);
    for _ in 0..5000 {
        machine.allocator.allocate(device, 512, new_stream()).unwrap();
    }
    let stream = new_stream();
    let cases: [Vec<_>; 3] = [
        vec![(new_stream(), None)],
        (0..64).map(|_| (new_stream(), None)).collect(),
        (0..64).map(|_| (stream, new_pool())).collect(),
    ];
    std::thread::scope(|scope| {
        for places in &cases {
            let machine = &machine;
            scope.spawn(move || {
                let locks = locks_for_a_pair(machine, places);
                assert!(
                    locks <= 2.0 * simplest,
                    "{locks} among {}, {simplest} alone",
                    places.len()
                );
            });
        }
    });
}
