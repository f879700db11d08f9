//! A random program that obeys the stream rules, and the plain records that check its allocator.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use fastrand::Rng;
use vralloc::allocator::{Allocator, Target};
use vralloc::device::{Device, PoolId, Trim};
use vralloc::driver::sim::{GraphId, Sim};
use vralloc::error::{ErrorKind, Result};
use vralloc::options::{Options, Origin};
use vralloc::stats::{Gauge, HostFigure};
use vralloc::units::{Address, MIB, Span, StreamHandle};

pub const DEVICES: u32 = 2;
pub const DEVICE_BYTES: u64 = 1024 * MIB;
pub const STRATEGIES: [&str; 4] = ["pages", "segments", "bins", "direct"];

pub struct Machine {
    pub sim: Arc<Sim>,
    pub allocator: Allocator,
}

impl Machine {
    pub fn new(options: &str) -> Machine {
        Machine::of_size(DEVICE_BYTES, options)
    }

    pub fn of_size(device_bytes: u64, options: &str) -> Machine {
        let sim = Arc::new(Sim::new(DEVICES, device_bytes));
        let options = Options::default().with(options, Origin::Program).unwrap();
        Machine { allocator: Allocator::with_gpu(sim.clone(), options), sim }
    }

    /// No call may be in progress.
    pub fn validate(&self) {
        assert_eq!(self.sim.violations(), [""; 0]);
        self.allocator.devices().for_each(|device| device.validate().unwrap());
    }

    pub fn assert_empty(&self) {
        self.sim.fail_after(None);
        self.sim.finish_all();
        for device in self.allocator.devices() {
            device.trim(None, Trim::to(0)).unwrap();
            let stats = device.stats();
            let left = [Gauge::Allocation, Gauge::ActiveBytes, Gauge::ReservedBytes];
            assert_eq!(left.map(|gauge| stats[gauge].current), [0; 3], "{}", device.id);
        }
        let held: u64 = (0..DEVICES).map(|device| self.sim.held_bytes(device)).sum();
        assert_eq!(held + self.sim.pinned_bytes(), 0);
        assert_eq!(self.sim.host_page_bytes(), 0);
        self.validate();
    }
}

pub struct Choices(Rng);

impl Choices {
    pub fn new(seed: u64) -> Choices {
        Choices(Rng::with_seed(seed))
    }

    pub fn below(&mut self, bound: u64) -> u64 {
        self.0.u64(..bound)
    }

    pub fn one_in(&mut self, count: u64) -> bool {
        self.below(count) == 0
    }

    pub fn pick<T>(&mut self, items: impl IntoIterator<Item = T>) -> Option<T> {
        let mut items: Vec<T> = items.into_iter().collect();
        (!items.is_empty()).then(|| items.swap_remove(self.below(items.len() as u64) as usize))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Stream {
    pub id: u64,
    pub handle: StreamHandle,
    pub device: u32,
    /// Whether it announces captures, if it is attached.
    pub attachment: Option<bool>,
    pub capture: Option<GraphId>,
}

impl Stream {
    pub fn is_default(&self) -> bool {
        matches!(self.handle, StreamHandle::LEGACY | StreamHandle::PER_THREAD)
    }
}

#[derive(Clone, Debug)]
pub struct Block {
    pub id: u64,
    pub span: Span,
    pub target: Target,
    /// The device whose context it was allocated in.
    pub device: u32,
    /// The stream that its kernels run on, if it has one left.
    pub stream: Option<u64>,
    /// Its allocating stream is gone, so its free has to name `stream`.
    pub is_inherited: bool,
    pub is_unordered: bool,
    pub other_users: Vec<u64>,
    pub pool: Option<Pool>,
    pub is_on_pages: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pool {
    pub id: PoolId,
    pub device: u32,
    pub is_for_graphs: bool,
}

pub struct Graph {
    pub id: GraphId,
    pub stream: Stream,
    /// What it may touch when it is replayed, with the shared pool that it came from.
    pub spans: Vec<(Span, Option<Pool>)>,
}

pub struct Program<'a> {
    pub sim: &'a Sim,
    pub allocator: &'a Allocator,
    pub choices: Choices,
    /// No other program runs on the machine, so it can check totals and use the whole device.
    pub is_alone: bool,
    pub expects_failures: bool,
    /// It keeps its [`Program::claim`] within this, so none of its allocations may fail.
    pub budget: Option<u64>,
    pub may_trim: bool,
    pub streams: BTreeMap<u64, Stream>,
    pub blocks: BTreeMap<Address, Block>,
    pub pools: Vec<Pool>,
    pub graphs: Vec<Graph>,
    pub anchors: Vec<(u32, Span)>,
}

/// A block keeps the pages at both its ends in place too.
pub fn claim_of(len: u64) -> u64 {
    len + if len <= MIB { 4 * MIB } else { 32 * MIB }
}

pub fn new_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl<'a> Program<'a> {
    pub fn new(machine: &'a Machine, choices: Choices, is_alone: bool) -> Program<'a> {
        let mut program = Program {
            sim: &machine.sim,
            allocator: &machine.allocator,
            choices,
            is_alone,
            expects_failures: false,
            budget: None,
            may_trim: true,
            streams: BTreeMap::new(),
            blocks: BTreeMap::new(),
            pools: Vec::new(),
            graphs: Vec::new(),
            anchors: Vec::new(),
        };
        for device in 0..DEVICES {
            program.add_stream(StreamHandle::LEGACY, device);
            program.add_stream(StreamHandle::PER_THREAD, device);
        }
        program
    }

    pub fn log(&self, line: std::fmt::Arguments<'_>) {
        static IS_WANTED: LazyLock<bool> =
            LazyLock::new(|| std::env::var_os("MODEL_LOG").is_some());
        if *IS_WANTED {
            println!("{line}");
        }
    }

    pub fn add_stream(&mut self, handle: StreamHandle, device: u32) {
        let id = new_id();
        self.streams.insert(id, Stream { id, handle, device, attachment: None, capture: None });
    }

    pub fn gpu(&self, index: u32) -> &'a Device {
        self.allocator.device(Target::gpu(index)).unwrap()
    }

    /// The handle, with the thread on the device that makes it name this stream.
    pub fn on(&self, stream: Stream) -> StreamHandle {
        self.sim.set_device(stream.device);
        stream.handle
    }

    pub fn pick_stream(&mut self, is_wanted: impl Fn(&Stream) -> bool) -> Option<Stream> {
        self.choices.pick(self.streams.values().copied().filter(is_wanted))
    }

    pub fn eager_stream(&mut self, device: u32) -> Stream {
        self.pick_stream(|stream| stream.device == device && stream.capture.is_none()).unwrap()
    }

    pub fn pick_block(&mut self) -> Option<Block> {
        let index = self.choices.below(self.blocks.len().max(1) as u64);
        self.blocks.values().nth(index as usize).cloned()
    }

    /// The most memory that its blocks, graphs and anchors can keep from others.
    pub fn claim(&self) -> u64 {
        let blocks = self.blocks.values().map(|block| block.span);
        let captured = self.graphs.iter().flat_map(|graph| &graph.spans).map(|&(span, _)| span);
        let anchored = self.anchors.iter().map(|&(_, span)| span);
        blocks.chain(captured).chain(anchored).map(|span| claim_of(span.len)).sum()
    }

    /// Memory may run out unless it has a budget; the driver may fail only when it has been told to.
    pub fn allow<T>(&self, outcome: Result<T>) -> Option<T> {
        let check = |error: &vralloc::error::Error| {
            let is_injected =
                self.expects_failures && error.to_string().contains("as it was told to");
            let may_be_full = self.budget.is_none() && error.kind() == ErrorKind::OutOfMemory;
            assert!(is_injected || may_be_full, "{error}");
        };
        outcome.inspect_err(check).ok()
    }

    pub fn check_totals(&self) {
        for device in self.allocator.devices() {
            let is_here =
                |block: &&Block| self.allocator.device(block.target).unwrap().id == device.id;
            let own = self.blocks.values().filter(is_here);
            let expected =
                own.fold((0, 0), |(count, bytes), block| (count + 1, bytes + block.span.len));
            let stats = device.stats();
            assert_eq!(
                (stats[Gauge::Allocation].current, stats[Gauge::AllocatedBytes].current),
                expected
            );
            assert!(stats[Gauge::AllocatedBytes].peak >= expected.1);
            let on_host = self.blocks.values().filter(is_here);
            let on_host: u64 =
                on_host.map(|block| self.sim.host_page_bytes_under(block.span)).sum();
            let counted = stats[HostFigure::OverflowBytes] + stats[HostFigure::AsleepBytes];
            assert!(on_host <= counted, "blocks are on the host, and no figure says so");
        }
    }
}
