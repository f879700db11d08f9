//! The simulator as a [`Driver`].

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::Sim;
use super::memory::Home;
use super::state::State;
use super::work::Clock;
use crate::driver::{
    CaptureStatus, ContextHandle, Driver, Entered, EventHandle, MemoryInfo, PageHandle, Place,
    Properties, Transfer,
};
use crate::error::{Error, Result};
use crate::sync::{MutexGuard, SpinLockUse};
use crate::units::{Address, Kind, Span, StreamHandle};

/// The block that the allocator's own reads and writes belong to.
const NO_BLOCK: u64 = u64::MAX;

impl Sim {
    fn call(&self, name: &'static str) -> Result<MutexGuard<'_, State>> {
        let mut state = self.infallible_call(name);
        state.count(name)?;
        Ok(state)
    }

    fn infallible_call(&self, name: &'static str) -> MutexGuard<'_, State> {
        let is_under_spin_lock = SpinLockUse::current().held > 0
            && !matches!(name, "capture_status" | "stream_id" | "current_context_id");
        if let Some(observe) = self.observer.get() {
            observe(name);
        }
        let mut state = self.state.lock();
        if is_under_spin_lock {
            state.violation(format!("{name} was called under a spin lock"));
        }
        state
    }

    /// A call that could ruin other threads' captures if it were made outside `enter`.
    fn entered_call(&self, name: &'static str) -> Result<MutexGuard<'_, State>> {
        let mut state = self.call(name)?;
        if state.thread().depth == 0 {
            return Err(state.violation(format!("{name} was called with no context entered")));
        }
        Ok(state)
    }

    fn copy(&self, name: &'static str, start: Address, len: usize) -> Result<()> {
        self.entered_call(name)?.use_at_once(Span { start, len: len as u64 })
    }
}

impl State {
    fn use_at_once(&mut self, span: Span) -> Result<()> {
        let access = self.access(NO_BLOCK, span)?;
        self.check_race(&access, &Clock::default());
        Ok(())
    }

    fn recorded(&mut self, event: EventHandle) -> Result<Clock> {
        match self.events[event.0].clone() {
            (context, Some(clock)) if self.contexts.contains(&context) => Ok(clock),
            _ => Err(self.violation("an event that is dead or was never recorded was read")),
        }
    }

    fn record(&mut self, event: EventHandle, device: u32, clock: Clock) -> Result<()> {
        let is_same = self.events[event.0].0 == self.context(device).id;
        self.require(is_same, "an event was recorded in another context")?;
        self.events[event.0].1 = Some(clock);
        Ok(())
    }

    fn capture(&mut self, stream: StreamHandle) -> Result<u64> {
        self.stream(stream)?.capture.ok_or_else(|| self.violation("the stream is not capturing"))
    }
}

impl Driver for Sim {
    fn kind(&self) -> Kind {
        Kind::Cuda
    }

    fn device_count(&self) -> u32 {
        self.devices
    }

    fn properties(&self, device: u32) -> Result<Properties> {
        Ok(Properties {
            name: "simulated GPU".into(),
            total_bytes: self.device_bytes,
            has_virtual_memory: true,
            prefers_pages: true,
            knows_host_pages: true,
            uuid: self.first_uuid + u128::from(device),
            ..Properties::default()
        })
    }

    fn can_access_peer(&self, device: u32, peer: u32) -> Result<bool> {
        Ok(device != peer)
    }

    fn current_device(&self) -> Result<u32> {
        Ok(self.infallible_call("current_device").thread().device)
    }

    fn current_context_id(&self) -> u64 {
        self.infallible_call("current_context_id").current_context().id
    }

    fn is_alive(&self, context: ContextHandle) -> bool {
        self.infallible_call("is_alive").context(context.device) == context
    }

    fn capture_status(&self, stream: StreamHandle) -> Result<CaptureStatus> {
        let capture = self.call("capture_status")?.stream(stream)?.capture;
        Ok(capture.map_or(CaptureStatus::None, |_| CaptureStatus::Active))
    }

    fn stream_id(&self, stream: StreamHandle) -> Result<Option<u64>> {
        Ok(Some(self.call("stream_id")?.eager_stream(stream)?.id))
    }

    fn stream_context(&self, stream: StreamHandle) -> Result<Option<ContextHandle>> {
        let mut state = self.call("stream_context")?;
        state.stream(stream).map(|stream| Some(state.context(stream.device)))
    }

    fn record(&self, event: EventHandle, stream: StreamHandle) -> Result<()> {
        let mut state = self.call("record")?;
        let stream = state.stream(stream)?;
        if stream.capture.is_some() {
            state.events[event.0].1 = None;
            return Ok(());
        }
        let clock = state.work.now(stream.id);
        let clock = state.ordered_by("record", clock);
        state.record(event, stream.device, clock)
    }

    fn context_for(&self, device: u32) -> Result<ContextHandle> {
        Ok(self.call("context_for")?.context(device))
    }

    fn enter(&self, context: ContextHandle) -> Result<Entered> {
        let mut state = self.call("enter")?;
        let is_alive = state.context(context.device) == context;
        state.require(is_alive, "a dead context was entered")?;
        let thread = state.thread();
        thread.depth += 1;
        let previous = std::mem::replace(&mut thread.device, context.device);
        Ok(Entered { previous: Some(previous as usize), capture_mode: 0 })
    }

    fn leave(&self, entered: Entered) {
        self.observer.get().inspect(|observe| observe("leave"));
        let mut state = self.state.lock();
        let thread = state.thread();
        thread.depth -= 1;
        thread.device = entered.previous.unwrap_or_default() as u32;
    }

    fn capture_id(&self, stream: StreamHandle) -> Result<u64> {
        self.entered_call("capture_id")?.capture(stream)
    }

    fn watch_graph(&self, stream: StreamHandle, gone: Arc<AtomicBool>) -> Result<()> {
        let mut state = self.entered_call("watch_graph")?;
        let graph = state.capture(stream)?;
        state.graphs.entry(graph).or_default().watchers.push(gone);
        Ok(())
    }

    fn open_stream(&self) -> Result<StreamHandle> {
        let device = self.entered_call("open_stream")?.thread().device;
        Ok(self.create_stream(device))
    }

    fn create_event(&self) -> Result<EventHandle> {
        let mut state = self.entered_call("create_event")?;
        let context = state.current_context().id;
        state.events.push((context, None));
        Ok(EventHandle(state.events.len() - 1))
    }

    fn is_complete(&self, event: EventHandle) -> Result<bool> {
        let mut state = self.entered_call("is_complete")?;
        state.recorded(event).map(|clock| state.work.has_passed(&clock))
    }

    fn wait_on_device(&self, stream: StreamHandle, event: EventHandle) -> Result<()> {
        let mut state = self.entered_call("wait_on_device")?;
        let (stream, clock) = (state.eager_stream(stream)?, state.recorded(event)?);
        let clock = state.ordered_by("wait_on_device", clock);
        state.work.wait(stream.id, &clock);
        Ok(())
    }

    fn record_context(&self, event: EventHandle, context: ContextHandle) -> Result<()> {
        let mut state = self.entered_call("record_context")?;
        let is_capturing = state
            .streams
            .values()
            .any(|stream| stream.device == context.device && stream.capture.is_some());
        state.require(!is_capturing, "a capture was ruined")?;
        let clock = state.work.all_of(context.device);
        state.record(event, context.device, clock)
    }

    fn drain(&self) -> Result<()> {
        let mut state = self.entered_call("drain")?;
        let device = state.thread().device;
        let clock = state.work.all_of(device);
        state.work.finish(&clock);
        state.catch_up();
        Ok(())
    }

    fn pause(&self, _time: std::time::Duration) {
        let mut state = self.infallible_call("pause");
        state.work.advance_unheld();
        state.catch_up();
    }

    fn memory_info(&self) -> Result<MemoryInfo> {
        let mut state = self.entered_call("memory_info")?;
        let device = state.thread().device;
        let free = self.device_bytes - state.memory.held(Home::Device(device));
        Ok(MemoryInfo { free, total: self.device_bytes })
    }

    fn allocate(&self, place: Place, bytes: u64) -> Result<Address> {
        let mut state = self.entered_call("allocate")?;
        let context = state.current_context();
        let home = if place == Place::Device { Home::Device(context.device) } else { Home::Pinned };
        state.memory.allocate(home, bytes, context.id)
    }

    fn free(&self, _place: Place, span: Span) -> Result<()> {
        self.entered_call("free")?.unmap(span, true)
    }

    fn enable_peer(&self, _owner: ContextHandle) -> Result<()> {
        self.entered_call("enable_peer").map(drop)
    }

    fn reserve(&self, bytes: u64) -> Result<Address> {
        Ok(self.entered_call("reserve")?.memory.reserve(bytes))
    }

    fn unreserve(&self, span: Span) -> Result<()> {
        let mut state = self.entered_call("unreserve")?;
        let is_empty = state.memory.unreserve(span).is_some();
        state.require(is_empty, "what was unreserved is not one empty reservation")
    }

    fn create_page(&self, device: u32, bytes: u64) -> Result<PageHandle> {
        self.entered_call("create_page")?.memory.create(Home::Device(device), bytes)
    }

    fn release_page(&self, page: PageHandle, _bytes: u64) -> Result<()> {
        let mut state = self.entered_call("release_page")?;
        let is_known = state.memory.release(page).is_some();
        state.require(is_known, "an unknown page was released")
    }

    fn map(&self, span: Span, page: PageHandle) -> Result<()> {
        let mut state = self.entered_call("map")?;
        let is_mapped = state.memory.map(span, page).is_some();
        state.require(is_mapped, "a page was not mapped whole at unused, reserved addresses")
    }

    fn grant_access(&self, span: Span, _devices: &[u32]) -> Result<()> {
        let mut state = self.entered_call("grant_access")?;
        let is_mapped = state.memory.grant_access(span).is_some();
        state.require(is_mapped, "access was granted to other than whole mappings")
    }

    fn unmap(&self, span: Span) -> Result<()> {
        self.entered_call("unmap")?.unmap(span, false)
    }

    fn create_host_page(&self, _device: u32, bytes: u64) -> Result<PageHandle> {
        let mut state = self.entered_call("create_host_page")?;
        let most =
            state.host_bytes.ok_or_else(|| Error::unsupported("it was told to have none"))?;
        let fits = state.memory.held(Home::HostPages) + bytes <= most;
        state.require(fits, "more was asked of the host than it has")?;
        state.memory.create(Home::HostPages, bytes)
    }

    fn host_room(&self, _held: u64) -> u64 {
        let state = self.infallible_call("host_room");
        let held = state.memory.held(Home::HostPages) + state.memory.held(Home::Pinned);
        state.host_bytes.unwrap_or(u64::MAX).saturating_sub(held)
    }

    fn copy_all(&self, transfers: &[Transfer], meanwhile: &mut dyn FnMut()) -> Result<()> {
        // First, so that whatever it unmaps is found missing.
        meanwhile();
        let mut state = self.entered_call("copy_all")?;
        transfers.iter().try_for_each(|&Transfer { from, to, len }| {
            [from, to].into_iter().try_for_each(|start| state.use_at_once(Span { start, len }))
        })
    }

    fn read(&self, from: Address, into: &mut [u8]) -> Result<()> {
        self.copy("read", from, into.len())
    }

    fn write(&self, to: Address, from: &[u8]) -> Result<()> {
        self.copy("write", to, from.len())
    }

    fn queue_copy(&self, transfer: Transfer, stream: StreamHandle) -> Result<()> {
        let mut state = self.entered_call("queue_copy")?;
        // As a block of its own, it races with any work that is not ordered before or after it.
        let (stream, block) = (state.eager_stream(stream)?, NO_BLOCK - state.calls["queue_copy"]);
        let mut access = |start| state.access(block, Span { start, len: transfer.len });
        let accesses = vec![access(transfer.from)?, access(transfer.to)?];
        state.run(stream.id, accesses);
        state.copies.push(transfer);
        Ok(())
    }

    fn fill(&self, span: Span, _byte: u8, stream: StreamHandle) -> Result<()> {
        drop(self.entered_call("fill")?);
        self.launch(stream, NO_BLOCK, span);
        Ok(())
    }
}
