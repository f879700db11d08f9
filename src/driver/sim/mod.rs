//! A GPU of addresses only, for tests and for replay without one.
//!
//! Work finishes when it is told to, or when the host waits for it. Early reuse, early unmapping,
//! ruined captures, uses of destroyed streams and calls under a spin lock are noted as violations.

mod calls;
mod memory;
mod state;
mod work;

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::OnceLock;

use memory::Home;
use state::{Graph, State, Stream};
use work::Clock;

use super::Transfer;
use crate::error::Result;
use crate::sync::Mutex;
use crate::units::{Span, StreamHandle};

pub struct Sim {
    devices: u32,
    device_bytes: u64,
    /// Random, so that the devices of two simulators are not neighbours.
    first_uuid: u128,
    state: Mutex<State>,
    observer: OnceLock<Box<Observer>>,
}

type Observer = dyn Fn(&'static str) + Send + Sync;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GraphId(u64);

impl Sim {
    pub fn new(devices: u32, device_bytes: u64) -> Sim {
        let state = Mutex::new(State::new(devices, device_bytes));
        let first_uuid = u128::from(RandomState::new().hash_one(())) << 64;
        Sim { devices, device_bytes, first_uuid, state, observer: OnceLock::new() }
    }

    /// A failure here is a violation, which [`Sim::violations`] will tell.
    fn act(&self, action: impl FnOnce(&mut State) -> Result<()>) {
        let mut state = self.state.lock();
        let _ = action(&mut state);
        state.catch_up();
    }

    pub fn set_device(&self, device: u32) {
        self.state.lock().thread().device = device;
    }

    /// Like a real driver, it reuses the handles of destroyed streams.
    pub fn create_stream(&self, device: u32) -> StreamHandle {
        let mut state = self.state.lock();
        let mut handle = StreamHandle(0x1000);
        while state.streams.contains_key(&(handle, None, None)) {
            handle.0 += 0x100;
        }
        let stream = Stream { id: state.work.add_stream(device), device, capture: None };
        state.streams.insert((handle, None, None), stream);
        handle
    }

    /// Its queued work goes on.
    pub fn destroy_stream(&self, handle: StreamHandle) {
        self.act(|state| {
            let stream = state.eager_stream(handle)?;
            state.streams.remove(&(handle, None, None));
            state.work.destroy_stream(stream.id);
            Ok(())
        });
    }

    /// Queues a kernel that uses no memory.
    pub fn enqueue(&self, stream: StreamHandle) {
        self.act(|state| state.eager_stream(stream).map(|stream| state.run(stream.id, Vec::new())));
    }

    /// Queues, or captures, a kernel that uses `span`. `block` tells its owners apart.
    pub fn launch(&self, stream: StreamHandle, block: u64, span: Span) {
        self.act(|state| {
            let (stream, access) = (state.stream(stream)?, state.access(block, span)?);
            match stream.capture {
                Some(graph) => state.graphs.entry(graph).or_default().accesses.push(access),
                None => state.run(stream.id, vec![access]),
            }
            Ok(())
        });
    }

    /// Uses `span` at once, as the host does with pinned memory.
    pub fn touch(&self, block: u64, span: Span) {
        self.act(|state| {
            state.access(block, span).map(|access| state.check_race(&access, &Clock::default()))
        });
    }

    /// Makes `stream` wait for the work queued so far on `earlier`.
    pub fn follow(&self, stream: StreamHandle, earlier: StreamHandle) {
        self.act(|state| {
            let (stream, earlier) = (state.eager_stream(stream)?, state.eager_stream(earlier)?);
            let clock = state.work.now(earlier.id);
            state.work.wait(stream.id, &clock);
            Ok(())
        });
    }

    /// Finishes all but the last `left` kernels of `stream`, and whatever they wait for.
    pub fn advance(&self, stream: StreamHandle, left: usize) {
        self.act(|state| state.stream(stream).map(|stream| state.work.advance(stream.id, left)));
    }

    /// A held stream makes no progress while the host polls. A drain still finishes it.
    pub fn hold(&self, stream: StreamHandle, is_held: bool) {
        self.act(|state| state.stream(stream).map(|stream| state.work.hold(stream.id, is_held)));
    }

    pub fn finish_all(&self) {
        for device in 0..self.devices {
            self.act(|state| {
                state.work.finish(&state.work.all_of(device));
                Ok(())
            });
        }
    }

    pub fn begin_capture(&self, stream: StreamHandle) -> GraphId {
        let mut state = self.state.lock();
        state.graphs_made += 1;
        let id = state.graphs_made;
        state.graphs.insert(id, Graph::default());
        drop(state);
        self.join_capture(GraphId(id), stream);
        GraphId(id)
    }

    /// Makes `stream` a branch of a capture, until [`Sim::end_capture`] of that stream.
    pub fn join_capture(&self, GraphId(id): GraphId, stream: StreamHandle) {
        self.act(|state| {
            let (name, stream) = (state.name(stream), state.stream(stream)?);
            state.streams.insert(name, Stream { capture: Some(id), ..stream });
            Ok(())
        });
    }

    pub fn end_capture(&self, stream: StreamHandle) {
        let mut state = self.state.lock();
        let name = state.name(stream);
        state.streams.entry(name).and_modify(|stream| stream.capture = None);
    }

    /// Its addresses must still be mapped, though a pool that has slept has other pages there.
    pub fn launch_graph(&self, GraphId(id): GraphId, stream: StreamHandle) {
        self.act(|state| {
            let stream = state.eager_stream(stream)?;
            let captured = state.graphs[&id].accesses.clone().into_iter();
            let accesses = captured.map(|access| state.access(access.block, access.addresses));
            let accesses = accesses.collect::<Result<_>>()?;
            state.run(stream.id, accesses);
            let launched = state.work.now(stream.id);
            state.graphs.entry(id).or_default().launches.join(&launched);
            Ok(())
        });
    }

    pub fn destroy_graph(&self, GraphId(id): GraphId) {
        self.act(|state| {
            state.graphs.entry(id).or_default().is_destroyed = true;
            Ok(())
        });
    }

    /// Replaces the device's context. Its streams, events and plain allocations die.
    pub fn reset(&self, device: u32) {
        self.act(|state| {
            state.work.finish(&state.work.all_of(device));
            for (_, stream) in state.streams.extract_if(|_, stream| stream.device == device) {
                state.work.destroy_stream(stream.id);
            }
            state.memory.free_all_of(state.contexts[device as usize]);
            state.contexts[device as usize] += u64::from(self.devices);
            Ok(())
        });
    }

    /// Fails the driver call that follows `successes` more, or with `None` no call.
    /// Returns whether an earlier failure was still to come.
    pub fn fail_after(&self, successes: Option<u64>) -> bool {
        std::mem::replace(&mut self.state.lock().failure_in, successes).is_some()
    }

    /// Makes `record` or `wait_on_device` order nothing, to show that the checks can fail.
    pub fn sabotage(&self, call: &'static str) {
        self.state.lock().sabotaged = Some(call);
    }

    /// Runs `observe` at the start of every driver call, so that a test can stall one. The first
    /// observer stays for good.
    pub fn observe_calls(&self, observe: impl Fn(&'static str) + Send + Sync + 'static) {
        self.observer.get_or_init(|| Box::new(observe));
    }

    pub fn violations(&self) -> Vec<String> {
        self.state.lock().violations.clone()
    }

    /// How often each driver method has been called.
    pub fn calls(&self) -> BTreeMap<&'static str, u64> {
        self.state.lock().calls.clone()
    }

    /// The copies that have been queued since the last call.
    pub fn take_copies(&self) -> Vec<Transfer> {
        std::mem::take(&mut self.state.lock().copies)
    }

    /// Whether all that is queued on `stream` can finish while the held streams do not.
    pub fn finishes_unheld(&self, stream: StreamHandle) -> bool {
        let mut state = self.state.lock();
        state.work.advance_unheld();
        state.stream(stream).is_ok_and(|stream| {
            let queued = state.work.now(stream.id);
            state.work.has_passed(&queued)
        })
    }

    pub fn held_bytes(&self, device: u32) -> u64 {
        self.state.lock().memory.held(Home::Device(device))
    }

    pub fn peak_held_bytes(&self, device: u32) -> u64 {
        self.state.lock().memory.peak(Home::Device(device))
    }

    pub fn pinned_bytes(&self) -> u64 {
        self.state.lock().memory.held(Home::Pinned)
    }

    pub fn host_page_bytes(&self) -> u64 {
        self.state.lock().memory.held(Home::HostPages)
    }

    pub fn host_page_bytes_under(&self, span: Span) -> u64 {
        self.state.lock().memory.host_page_bytes_under(span)
    }

    /// Sets what host pages may take in all, or with `None` makes them unsupported.
    pub fn set_host_bytes(&self, bytes: Option<u64>) {
        self.state.lock().host_bytes = bytes;
    }

    pub fn reserved_addresses(&self) -> u64 {
        self.state.lock().memory.reserved_addresses()
    }

    pub fn event_count(&self) -> usize {
        self.state.lock().events.len()
    }
}
