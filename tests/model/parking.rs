//! Random programs that park blocks. The simulator checks the order of the copies, and this follows
//! the bytes through them.

use std::collections::BTreeMap;

use vralloc::allocator::{Placement, Target};
use vralloc::device::{Device, FreeOrder, PoolChoice, PoolId, Trim};
use vralloc::driver::sim::GraphId;
use vralloc::error::{ErrorKind, Result};
use vralloc::parking::{Order, ParkedId};
use vralloc::stats::{Gauge, HostFigure};
use vralloc::units::{Address, MIB, Span, StreamHandle};

use super::world::{Choices, Machine, new_id};
use super::{Named, count};

const MOST_BLOCKS: usize = 24;
const CAP: u64 = 96 * MIB;

#[derive(Clone, Copy)]
enum State {
    Live(Address),
    Parked(ParkedId),
    Borrowed(ParkedId, Address),
}

#[derive(Clone, Copy)]
struct Block {
    id: u64,
    bytes: u64,
    /// Changed by each write.
    value: u64,
    state: State,
    /// The stream that has it now.
    stream: StreamHandle,
    has_changed: bool,
}

struct Program<'a> {
    machine: &'a Machine,
    choices: Choices,
    expects_failures: bool,
    streams: Vec<StreamHandle>,
    pool: Option<PoolId>,
    blocks: Vec<Block>,
    /// The value and the offset of the first byte of each MiB that has been written.
    memory: BTreeMap<Address, (u64, u64)>,
}

fn offsets(bytes: u64) -> impl Iterator<Item = u64> {
    (0..bytes).step_by(MIB as usize)
}

impl<'a> Program<'a> {
    fn new(machine: &'a Machine, seed: u64) -> Program<'a> {
        let streams = [0, 0].map(|device| machine.sim.create_stream(device));
        let mut program = Program {
            machine,
            choices: Choices::new(seed),
            expects_failures: false,
            streams: [StreamHandle::LEGACY].into_iter().chain(streams).collect(),
            pool: None,
            blocks: Vec::new(),
            memory: BTreeMap::new(),
        };
        program.streams.truncate(1 + seed as usize % 3);
        program.pool = program.gpu().create_pool("limit:40MiB,strategy:pages", false).ok();
        program
    }

    fn gpu(&self) -> &'a Device {
        self.machine.allocator.device(Target::gpu(0)).unwrap()
    }

    fn allow<T>(&self, outcome: Result<T>) -> Option<T> {
        let check = |error: &vralloc::error::Error| {
            // A stream whose status cannot be had counts as capturing.
            let is_injected = self.expects_failures
                && ["told to", "has just begun"]
                    .iter()
                    .any(|words| error.to_string().contains(words));
            assert!(is_injected || error.kind() == ErrorKind::OutOfMemory, "{error}");
        };
        outcome.inspect_err(check).ok()
    }

    fn overwrite(&mut self, span: Span, contents: Vec<(u64, (u64, u64))>) {
        self.memory.extract_if(span.start..span.end(), |_, _| true).for_each(drop);
        self.memory.extend(contents.into_iter().map(|(offset, what)| (span.start + offset, what)));
    }

    fn follow_copies(&mut self) {
        for copy in self.machine.sim.take_copies() {
            let read = |offset| Some((offset, *self.memory.get(&(copy.from + offset))?));
            let contents = offsets(copy.len).filter_map(read).collect();
            self.overwrite(Span { start: copy.to, len: copy.len }, contents);
        }
    }

    fn read(&mut self, block: Block, start: Address) {
        self.follow_copies();
        self.machine.sim.launch(block.stream, block.id, Span { start, len: block.bytes });
        for offset in offsets(block.bytes) {
            assert_eq!(self.memory.get(&(start + offset)), Some(&(block.value, offset)));
        }
    }

    fn write(&mut self, block: &mut Block, start: Address) {
        self.follow_copies();
        (block.value, block.has_changed) = (new_id(), true);
        let span = Span { start, len: block.bytes };
        self.machine.sim.launch(block.stream, block.id, span);
        self.overwrite(span, offsets(block.bytes).map(|at| (at, (block.value, at))).collect());
    }

    fn step(&mut self) {
        let stream = self.choices.pick(self.streams.clone()).unwrap();
        let (allocator, sim) = (&self.machine.allocator, &self.machine.sim);
        match self.choices.below(100) {
            0..25 if self.blocks.len() < MOST_BLOCKS => self.allocate(stream),
            0..85 if !self.blocks.is_empty() => {
                let index = self.choices.below(self.blocks.len() as u64) as usize;
                let block = self.blocks.swap_remove(index);
                let left = self.work_on(block, stream);
                self.blocks.extend(left);
            }
            0..96 => sim.advance(stream, self.choices.below(3) as usize),
            96..98 => drop(self.allow(allocator.trim(self.gpu(), Trim::to(0)))),
            _ => self.sleep_and_wake(stream),
        }
    }

    fn allocate(&mut self, stream: StreamHandle) {
        let bytes = 1 + self.choices.below(16 * MIB);
        let pool = self.pool.filter(|_| self.choices.one_in(5)).map(PoolChoice::exactly);
        let placement = Placement::new(pool, 0).unwrap();
        let allocated = self.machine.allocator.allocate_with(self.gpu(), bytes, stream, placement);
        let Some(Span { start, .. }) = self.allow(allocated) else { return };
        let state = State::Live(start);
        let mut block = Block { id: new_id(), bytes, value: 0, state, stream, has_changed: true };
        self.write(&mut block, start);
        self.blocks.push(block);
    }

    /// `None` once it is freed.
    fn work_on(&mut self, mut block: Block, stream: StreamHandle) -> Option<Block> {
        let allocator = &self.machine.allocator;
        match (block.state, self.choices.below(10)) {
            (State::Live(start) | State::Borrowed(_, start), 0..2) => self.write(&mut block, start),
            (State::Live(start), 2) => {
                let freed = allocator.free(start, FreeOrder::On(block.stream));
                return self.allow(freed).is_none().then_some(block);
            }
            (State::Live(start), choice) => {
                let order = if choice < 7 { Order::Stacked } else { Order::InTurn };
                let parked = self.allow(allocator.park(start, block.stream, order));
                block.state = parked.map_or(block.state, State::Parked);
            }
            (State::Borrowed(id, _), _) => {
                let returned = allocator.return_parked(id, block.stream, block.has_changed);
                block.state = self.allow(returned).map_or(block.state, |()| State::Parked(id));
            }
            (State::Parked(id), 0) => {
                return self.allow(allocator.free_parked(id)).is_none().then_some(block);
            }
            (State::Parked(id), 1) => drop(self.allow(allocator.prefetch_parked(id, stream))),
            (State::Parked(id), choice) => {
                let is_for_good = choice < 5;
                let may_capture = is_for_good && stream != StreamHandle::LEGACY;
                let capture: Option<GraphId> = (may_capture && self.choices.one_in(4))
                    .then(|| self.machine.sim.begin_capture(stream));
                let back = match is_for_good {
                    true => allocator.unpark(id, stream),
                    false => allocator.borrow_parked(id, stream),
                };
                if let Some(graph) = capture {
                    self.machine.sim.end_capture(stream);
                    self.machine.sim.destroy_graph(graph);
                }
                if let Some((_, Span { start, .. })) = self.allow(back) {
                    block.state =
                        if is_for_good { State::Live(start) } else { State::Borrowed(id, start) };
                    (block.stream, block.has_changed) = (stream, false);
                    self.read(block, start);
                }
            }
        }
        Some(block)
    }

    /// Others run short while the pool's parked blocks are asleep.
    fn sleep_and_wake(&mut self, stream: StreamHandle) {
        let allocator = &self.machine.allocator;
        let Some(pool) = self.pool.filter(|_| !self.expects_failures) else { return };
        self.allow(allocator.sleep(pool, true));
        if let Some(block) = self.allow(allocator.allocate(self.gpu(), 60 * MIB, stream)) {
            allocator.free(block.start, FreeOrder::Allocating).unwrap();
        }
        allocator.set_limit(self.gpu(), vralloc::options::Limit::None).unwrap();
        // What has overflowed the pool's own limit stays on the host.
        self.allow(allocator.wake(pool));
        allocator.set_limit(self.gpu(), allocator.options().unwrap().limit).unwrap();
    }

    fn check_figures(&self) {
        let parked = self.blocks.iter().filter(|block| matches!(block.state, State::Parked(_)));
        let stats = self.gpu().stats();
        assert_eq!(stats[HostFigure::ParkedBytes], parked.map(|block| block.bytes).sum::<u64>());
        let in_all = stats[Gauge::RequestedBytes].current + stats[HostFigure::ParkedHostBytes];
        assert_eq!(in_all, self.blocks.iter().map(|block| block.bytes).sum::<u64>());
        let has_cap =
            self.machine.allocator.options().unwrap().overflow != vralloc::options::Limit::None;
        assert!(!has_cap || self.machine.sim.pinned_bytes() <= CAP);
    }

    /// With room again, every byte comes back. Returns the most that was on the host.
    fn finish(mut self) -> u64 {
        let allocator = &self.machine.allocator;
        self.machine.sim.fail_after(None);
        let most = self.gpu().stats()[HostFigure::PeakParkedHostBytes];
        self.pool.inspect(|&pool| self.gpu().release_pool(pool).unwrap());
        allocator.set_limit(self.gpu(), vralloc::options::Limit::None).unwrap();
        for block in std::mem::take(&mut self.blocks) {
            if let State::Borrowed(id, _) = block.state {
                allocator.return_parked(id, block.stream, block.has_changed).unwrap();
            }
            let start = match block.state {
                State::Live(start) => start,
                State::Parked(id) | State::Borrowed(id, _) => {
                    allocator.unpark(id, block.stream).unwrap().1.start
                }
            };
            self.read(block, start);
            allocator.free(start, FreeOrder::On(block.stream)).unwrap();
        }
        allocator.trim(self.gpu(), Trim::to(0)).unwrap();
        self.machine.assert_empty();
        most
    }
}

fn machine(seed: u64, limit: &str) -> Machine {
    let rest =
        ["overflow:none", "overflow:96MiB", "strategy:segments", "poison:true"][seed as usize % 4];
    Machine::new(&format!("limit:{limit},oom_wait_ms:5,{rest}"))
}

#[test]
fn no_byte_is_lost_whatever_fails() {
    for seed in 0..count("MODEL_SEEDS", 24) {
        let _named = Named(format!("seed {seed}"));
        let machine = machine(seed, "96MiB");
        let mut program = Program::new(&machine, seed);
        // Poison is written at once, out of order, if the driver will not tell of a capture.
        program.expects_failures = seed % 8 >= 4 && seed % 4 != 3;
        for _ in 0..800 {
            let scale = 1 << program.choices.below(9);
            machine.sim.fail_after(program.expects_failures.then(|| program.choices.below(scale)));
            program.step();
            machine.validate();
            program.check_figures();
        }
        assert!(program.finish() > 0, "nothing ever left the GPU");
    }
}

#[test]
fn any_driver_call_may_fail() {
    for seed in (0..count("MODEL_SWEEPS", 2)).filter(|seed| seed % 4 != 3) {
        for successes in 0.. {
            let _named = Named(format!("seed {seed}, failing after {successes} calls"));
            let machine = machine(seed, "40MiB");
            let mut program = Program::new(&machine, seed);
            program.expects_failures = true;
            machine.sim.fail_after(Some(successes));
            (0..60).for_each(|_| program.step());
            machine.validate();
            program.check_figures();
            let is_past_the_last_call = machine.sim.fail_after(None);
            let most_on_host = program.finish();
            if is_past_the_last_call {
                assert!(most_on_host > 0 || seed > 1, "nothing ever left the GPU");
                break;
            }
        }
    }
}
