//! Random programs on the simulator, which notes any early reuse, early unmap or ruined capture.
#![cfg(not(shuttle))]
#![allow(clippy::unwrap_used)]

mod checker;
mod parking;
mod steps;
mod threads;
mod world;

use std::sync::Barrier;

use world::{Choices, DEVICE_BYTES, DEVICES, Machine, Program, STRATEGIES};

fn options(seed: u64) -> String {
    let strategy = if seed.is_multiple_of(2) { "pages" } else { STRATEGIES[seed as usize / 2 % 4] };
    let fence = if seed.is_multiple_of(7) { "event" } else { "drain" };
    let waits = !seed.is_multiple_of(5);
    // The limit is low enough for the short runs of the sweep to overflow too.
    let overflow = if seed % 4 == 2 { "limit:64MiB,overflow:400MiB" } else { "overflow:none" };
    format!("strategy:{strategy},no_stream_fence:{fence},stream_waits:{waits},{overflow}")
}

fn count(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |text| text.parse().unwrap())
}

/// Says which run it was if that fails.
struct Named(String);

impl Drop for Named {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("in the run with {}", self.0);
        }
    }
}

#[test]
fn every_invariant_holds_after_every_step() {
    for seed in count("MODEL_FIRST_SEED", 0)..count("MODEL_SEEDS", 40) {
        let _named = Named(format!("seed {seed}"));
        let machine = Machine::new(&options(seed));
        let mut program = Program::new(&machine, Choices::new(seed), true);
        for _ in 0..1500 {
            program.step();
            machine.validate();
            program.check_totals();
        }
        program.finish();
        machine.assert_empty();
    }
}

#[test]
fn any_driver_call_may_fail() {
    for seed in 0..count("MODEL_SWEEPS", 8) {
        for successes in 0.. {
            let _named = Named(format!("seed {seed}, failing after {successes} calls"));
            let machine = Machine::new(&options(seed));
            let mut program = Program::new(&machine, Choices::new(seed), true);
            program.expects_failures = true;
            machine.sim.fail_after(Some(successes));
            (0..120).for_each(|_| program.step());
            machine.validate();
            program.check_totals();
            let is_past_the_last_call = machine.sim.fail_after(None);
            program.finish();
            machine.assert_empty();
            if is_past_the_last_call {
                break;
            }
        }
    }
}

/// The sweep's runs are short; these meet failures in the states that only long runs reach.
#[test]
fn failures_all_through_a_long_run_lose_nothing() {
    for seed in 0..count("MODEL_SEEDS", 40) {
        let _named = Named(format!("seed {seed}"));
        let machine = Machine::new(&options(seed));
        let mut program = Program::new(&machine, Choices::new(seed), true);
        program.expects_failures = true;
        for _ in 0..1500 {
            let scale = 1 << program.choices.below(8);
            machine.sim.fail_after(Some(program.choices.below(scale)));
            program.step();
            machine.validate();
        }
        program.finish();
        machine.assert_empty();
    }
}

/// `SOAK_STEPS=100000000 cargo test --release --test model soak -- --nocapture` is the long one.
#[test]
fn a_soak_on_several_threads_stays_bounded() {
    soak("oom_wait_ms:1");
}

#[test]
fn a_soak_that_overflows_stays_bounded() {
    soak("oom_wait_ms:1,limit:96MiB,overflow:256MiB");
}

fn soak(options: &str) {
    const THREADS: u64 = 3;
    const ROUNDS: u64 = 10;
    let machine = Machine::new(options);
    let steps = count("SOAK_STEPS", 60_000).div_ceil(THREADS * ROUNDS);
    let turn = Barrier::new(THREADS as usize);
    let run = |seed| {
        let mut program = Program::new(&machine, Choices::new(seed), false);
        for round in 1..=ROUNDS {
            (0..steps).for_each(|_| program.everyday_step());
            if turn.wait().is_leader() {
                machine.validate();
                let (events, addresses) =
                    (machine.sim.event_count(), machine.sim.reserved_addresses());
                let resident = resident_mib();
                let heaps =
                    machine.allocator.devices().map(|device| device.heap_slots()).max().unwrap();
                println!(
                    "{} steps: {heaps} heaps, {events} events, {} GiB of addresses, {resident} MiB resident",
                    round * steps * THREADS,
                    addresses >> 30
                );
                assert!(
                    heaps < 300
                        && events < 4000
                        && addresses <= 33 * DEVICE_BYTES * u64::from(DEVICES)
                        && resident < 512
                );
            }
            turn.wait();
        }
        program.finish();
    };
    std::thread::scope(|scope| {
        for seed in 0..THREADS {
            // The others would wait for a thread that has panicked.
            scope.spawn(move || {
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| run(seed)))
                    .unwrap_or_else(|_| std::process::abort())
            });
        }
    });
    machine.assert_empty();
}

fn resident_mib() -> u64 {
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
    statm.split(' ').nth(1).unwrap().parse::<u64>().unwrap() / 256
}
