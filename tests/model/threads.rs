//! What must hold of random programs that run side by side.

use std::cell::Cell;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use vralloc::allocator::Target;
use vralloc::device::FreeOrder;
use vralloc::units::GIB;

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
