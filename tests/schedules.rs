//! Threads under the shuttle model checker, which tries many orders of their locks, atomics and
//! driver calls, and reports deadlocks. It does not model weak memory.
//!
//! `RUSTFLAGS="--cfg shuttle" cargo test --test schedules`
#![cfg(shuttle)]
#![allow(clippy::unwrap_used)]

#[allow(dead_code, reason = "these runs are short, so they take every kind of step often")]
#[path = "model/steps.rs"]
mod steps;
#[allow(dead_code, reason = "totals cannot be checked beside other threads")]
#[path = "model/world.rs"]
mod world;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, MaxSteps, Runner, thread};
use vralloc::allocator::Target;
use vralloc::device::{FreeOrder, Trim};
use vralloc::stats::Gauge;
use vralloc::units::{MIB, Span, StreamHandle};
use world::{Choices, Machine, Program, new_id};

/// Runs `threads` copies of `body` on one machine under many schedules, then `verify`.
fn explore<T: Send + Sync + 'static>(
    schedules: usize,
    threads: u64,
    prepare: fn(&Machine) -> T,
    body: fn(&Machine, &T, u64),
    verify: fn(&Machine),
) {
    let run = move || {
        let machine = Arc::new(Machine::new(""));
        for target in [Target::gpu(0), Target::gpu(1), Target::Pinned] {
            machine.allocator.device(target).unwrap();
        }
        let shared = Arc::new(prepare(&machine));
        let spawn = |index| {
            let (machine, shared) = (machine.clone(), shared.clone());
            thread::spawn(move || body(&machine, &shared, index))
        };
        let running: Vec<_> = (0..threads).map(spawn).collect();
        running.into_iter().for_each(|thread| thread.join().unwrap());
        machine.validate();
        verify(&machine);
        machine.assert_empty();
    };
    let mut config = Config::new();
    (config.stack_size, config.max_steps, config.silence_warnings) =
        (1 << 20, MaxSteps::None, true);
    let schedules =
        schedules * std::env::var("SCHEDULES_TIMES").map_or(1, |times| times.parse().unwrap());
    Runner::new(RandomScheduler::new_from_seed(1, schedules), config.clone()).run(run);
    Runner::new(PctScheduler::new_from_seed(1, 8, schedules), config).run(run);
}

fn use_and_free(machine: &Machine, bytes: u64, stream: StreamHandle) {
    let device = machine.allocator.device(Target::gpu(0)).unwrap();
    let block = machine.allocator.allocate(device, bytes, stream).unwrap();
    machine.sim.launch(stream, new_id(), block);
    machine.allocator.free(block.start, FreeOrder::Allocating).unwrap();
}

#[test]
fn random_programs_side_by_side() {
    let body = |machine: &Machine, (): &(), _| {
        let mut program = Program::new(machine, Choices::new(shuttle_seed()), false);
        (0..60).for_each(|_| program.step());
        program.finish();
    };
    explore(40, 3, |_| (), body, |_| {});
}

fn shuttle_seed() -> u64 {
    use shuttle::rand::Rng;
    shuttle::rand::thread_rng().r#gen()
}

#[test]
fn pages_change_heaps_while_their_owners_use_them() {
    // Two threads share the first stream, and the device just holds three of the largest blocks.
    let prepare = |machine: &Machine| {
        let streams = [0, 0].map(|device| machine.sim.create_stream(device));
        machine.allocator.device(Target::gpu(0)).unwrap().attach(streams[0], true).unwrap();
        [streams[0], streams[0], streams[1]]
    };
    let body = |machine: &Machine, streams: &[StreamHandle; 3], index: u64| {
        for mib in [100, 1, 300, 40, 310] {
            use_and_free(machine, (mib + index) * MIB, streams[index as usize]);
        }
        machine.allocator.device(Target::gpu(0)).unwrap().trim(None, Trim::to(0)).unwrap();
    };
    explore(100, 3, prepare, body, |_| {});
}

#[test]
fn what_fits_is_served_while_others_trim_and_race_for_it() {
    let body = |machine: &Machine, (): &(), index: u64| {
        for _ in 0..3 {
            use_and_free(machine, 320 * MIB, StreamHandle::PER_THREAD);
            if index == 0 {
                machine.allocator.device(Target::gpu(0)).unwrap().trim(None, Trim::to(0)).unwrap();
            }
            let device = machine.allocator.device(Target::gpu(0)).unwrap();
            let block = machine.allocator.allocate(device, 320 * MIB, StreamHandle::NONE).unwrap();
            machine.allocator.free(block.start, FreeOrder::Allocating).unwrap();
        }
    };
    explore(60, 3, |_| (), body, |_| {});
}

#[test]
fn the_peak_is_exact_though_no_counter_is_shared() {
    let body = |machine: &Machine, barrier: &shuttle::sync::Barrier, _| {
        let (device, stream) =
            (machine.allocator.device(Target::gpu(0)).unwrap(), machine.sim.create_stream(0));
        (0..3).for_each(|_| use_and_free(machine, 1024, stream));
        let kept = [0; 2].map(|_| machine.allocator.allocate(device, 1024, stream).unwrap());
        barrier.wait();
        kept.iter()
            .for_each(|block| machine.allocator.free(block.start, FreeOrder::Allocating).unwrap());
    };
    let verify = |machine: &Machine| {
        let stats = machine.allocator.stats(Target::gpu(0)).unwrap();
        assert_eq!(
            (stats[Gauge::Allocation].peak, stats[Gauge::AllocatedBytes].peak),
            (6, 6 * 1024)
        );
    };
    explore(100, 3, |_| shuttle::sync::Barrier::new(3), body, verify);
}

#[test]
fn a_failed_sleep_does_not_reopen_a_pool_that_another_thread_put_to_sleep() {
    let prepare = |machine: &Machine| {
        let device = machine.allocator.device(Target::gpu(0)).unwrap();
        let kept = machine.allocator.allocate(device, 1024, StreamHandle::LEGACY).unwrap();
        machine.sim.fail_after(Some(0));
        (kept, shuttle::sync::Barrier::new(2))
    };
    let body = |machine: &Machine, (kept, barrier): &(Span, shuttle::sync::Barrier), _| {
        let device = machine.allocator.device(Target::gpu(0)).unwrap();
        let pool = device.default_pool().unwrap();
        let _ = device.sleep(pool, false);
        if barrier.wait().is_leader() {
            if let Ok(block) = machine.allocator.allocate(device, 1024, StreamHandle::LEGACY) {
                machine.sim.touch(new_id(), block);
                machine.allocator.free(block.start, FreeOrder::Idle).unwrap();
            }
            device.wake(pool).unwrap();
            machine.allocator.free(kept.start, FreeOrder::Idle).unwrap();
        }
    };
    explore(100, 2, prepare, body, |_| {});
}

#[test]
fn no_reporter_runs_once_it_is_removed() {
    let body = |machine: &Machine, (): &(), index| {
        if index > 0 {
            return (0..4).for_each(|_| use_and_free(machine, 1024, StreamHandle::PER_THREAD));
        }
        let removals = Arc::new(AtomicU64::new(0));
        let seen = removals.clone();
        let report = move |_: &vralloc::allocator::Event<'_>| {
            thread::yield_now();
            assert_eq!(seen.load(Ordering::SeqCst), 0);
        };
        let token = machine.allocator.add_reporter(Box::new(report), false);
        use_and_free(machine, 1024, StreamHandle::PER_THREAD);
        machine.allocator.remove_reporter(token).unwrap();
        removals.fetch_add(1, Ordering::SeqCst);
    };
    explore(100, 3, |_| (), body, |_| {});
}
