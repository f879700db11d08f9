//! The simulated machine, and the rules whose breach it notes.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::memory::Memory;
use super::work::{Clock, Ticket, Work};
use crate::driver::{ContextHandle, Transfer};
use crate::error::{Error, ErrorKind, Result};
use crate::sync::thread::{self, ThreadId};
use crate::units::{Span, StreamHandle};

/// Memory that a kernel reads or writes, on behalf of one block.
#[derive(Clone)]
pub(super) struct Access {
    pub block: u64,
    pub addresses: Span,
    pub physical: Vec<Span>,
}

#[derive(Clone, Copy)]
pub(super) struct Stream {
    pub id: u64,
    pub device: u32,
    /// The graph that it is capturing.
    pub capture: Option<u64>,
}

#[derive(Default)]
pub(super) struct Graph {
    pub accesses: Vec<Access>,
    pub watchers: Vec<Arc<AtomicBool>>,
    pub launches: Clock,
    pub is_destroyed: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Thread {
    pub device: u32,
    /// How deep it is in `enter`.
    pub depth: u32,
}

/// A handle, with the device and thread that a default stream's handle needs beside it.
type StreamName = (StreamHandle, Option<u32>, Option<ThreadId>);

pub(super) struct State {
    pub memory: Memory,
    pub work: Work,
    /// Each device's context id.
    pub contexts: Vec<u64>,
    pub threads: HashMap<ThreadId, Thread>,
    pub streams: HashMap<StreamName, Stream>,
    /// By handle: the context, and what was last recorded.
    pub events: Vec<(u64, Option<Clock>)>,
    pub graphs: BTreeMap<u64, Graph>,
    pub graphs_made: u64,
    pub unfinished: Vec<(Ticket, Access)>,
    /// The queued copies that no test has looked at yet.
    pub copies: Vec<Transfer>,
    pub calls: BTreeMap<&'static str, u64>,
    /// How many more calls succeed before one fails.
    pub failure_in: Option<u64>,
    pub sabotaged: Option<&'static str>,
    pub violations: Vec<String>,
    /// What host pages may take in all; `None` if there are no such pages.
    pub host_bytes: Option<u64>,
}

impl State {
    pub fn new(devices: u32, device_bytes: u64) -> State {
        State {
            memory: Memory::new(device_bytes),
            work: Work::default(),
            contexts: (1..=devices.into()).collect(),
            threads: HashMap::new(),
            streams: HashMap::new(),
            events: Vec::new(),
            graphs: BTreeMap::new(),
            graphs_made: 0,
            unfinished: Vec::new(),
            copies: Vec::new(),
            calls: BTreeMap::new(),
            failure_in: None,
            sabotaged: None,
            violations: Vec::new(),
            host_bytes: Some(u64::MAX),
        }
    }

    /// Counts a call, and fails it if its turn has come.
    pub fn count(&mut self, call: &'static str) -> Result<()> {
        *self.calls.entry(call).or_default() += 1;
        let has_failed = self.failure_in == Some(0);
        self.failure_in = self.failure_in.and_then(|calls| calls.checked_sub(1));
        if has_failed {
            return Err(Error::new(ErrorKind::Driver, format!("{call} failed, as it was told to")));
        }
        Ok(())
    }

    /// What `call` orders, which is nothing if it has been sabotaged.
    pub fn ordered_by(&self, call: &str, clock: Clock) -> Clock {
        if self.sabotaged == Some(call) { Clock::default() } else { clock }
    }

    pub fn violation(&mut self, what: impl Into<String>) -> Error {
        let what = what.into();
        self.violations.push(what.clone());
        Error::new(ErrorKind::Driver, what)
    }

    pub fn require(&mut self, holds: bool, what: &str) -> Result<()> {
        if holds { Ok(()) } else { Err(self.violation(what)) }
    }

    pub fn thread(&mut self) -> &mut Thread {
        self.threads.entry(thread::current().id()).or_default()
    }

    pub fn context(&self, device: u32) -> ContextHandle {
        ContextHandle { raw: device as usize, id: self.contexts[device as usize], device }
    }

    pub fn current_context(&mut self) -> ContextHandle {
        let device = self.thread().device;
        self.context(device)
    }

    pub fn name(&mut self, handle: StreamHandle) -> StreamName {
        match handle {
            StreamHandle::LEGACY => (handle, Some(self.thread().device), None),
            StreamHandle::PER_THREAD => {
                (handle, Some(self.thread().device), Some(thread::current().id()))
            }
            _ => (handle, None, None),
        }
    }

    pub fn stream(&mut self, handle: StreamHandle) -> Result<Stream> {
        let name = self.name(handle);
        match (self.streams.get(&name), name.1) {
            (Some(&stream), _) => Ok(stream),
            (None, Some(device)) => {
                let stream = Stream { id: self.work.add_stream(device), device, capture: None };
                self.streams.insert(name, stream);
                Ok(stream)
            }
            (None, None) => Err(self.violation("a destroyed stream was used")),
        }
    }

    /// The stream, for a call that would ruin its capture.
    pub fn eager_stream(&mut self, handle: StreamHandle) -> Result<Stream> {
        let stream = self.stream(handle)?;
        self.require(stream.capture.is_none(), "a capture was ruined").map(|()| stream)
    }

    /// Forgets finished kernels, and announces the graphs that are gone.
    pub fn catch_up(&mut self) {
        self.unfinished.retain(|&(ticket, _)| !self.work.is_finished(ticket));
        self.graphs.retain(|_, graph| {
            let is_gone = graph.is_destroyed && self.work.has_passed(&graph.launches);
            graph.watchers.iter().for_each(|gone| gone.store(is_gone, Ordering::Release));
            !is_gone
        });
    }

    pub fn access(&mut self, block: u64, addresses: Span) -> Result<Access> {
        let physical = self.memory.resolve(addresses);
        let physical = physical.ok_or_else(|| self.violation("a block has no memory under it"))?;
        Ok(Access { block, addresses, physical })
    }

    /// Notes a violation if another block's unfinished kernel, not in `before`, shares memory.
    pub fn check_race(&mut self, access: &Access, before: &Clock) {
        let races = self.unfinished.iter().any(|(ticket, other)| {
            let is_shared = |own: &Span| other.physical.iter().any(|their| own.overlaps(*their));
            other.block != access.block
                && !before.covers(*ticket)
                && access.physical.iter().any(is_shared)
        });
        if races {
            self.violation(format!("early reuse at {}", access.addresses.start));
        }
    }

    pub fn run(&mut self, stream: u64, accesses: Vec<Access>) {
        let before = self.work.now(stream);
        let ticket = self.work.enqueue(stream);
        accesses.iter().for_each(|access| self.check_race(access, &before));
        self.unfinished.extend(accesses.into_iter().map(|access| (ticket, access)));
    }

    pub fn unmap(&mut self, span: Span, is_plain: bool) -> Result<()> {
        if self.unfinished.iter().any(|(_, access)| access.addresses.overlaps(span)) {
            self.violation(format!("early unmap at {}", span.start));
        }
        let is_known = self.memory.unmap(span, is_plain).is_some();
        self.require(is_known, "what was unmapped or freed is not one whole mapping")
    }
}
