//! Makes a trace's calls on an allocator of its own.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use vralloc::allocator::{self, Allocator};
use vralloc::device::{Device, FreeOrder, Trim};
use vralloc::diagnostics::snapshot_format;
use vralloc::driver::sim::Sim;
use vralloc::driver::{Driver, Entered};
use vralloc::options::Strategy;
use vralloc::stats::Gauge;
use vralloc::units::{Address, StreamHandle};

use super::lag::Lag;
use super::outcome::{Failure, Outcome};
use super::target::SIM_BYTES;
use super::{Setup, Target};
use crate::file::Trace;
use crate::input::{Action, Event, Order, Stream, Tag, snapshot};

/// Events are read this many at a time, so that reading is not timed.
const BATCH: usize = 4096;

pub struct Player<'a> {
    setup: &'a Setup,
    allocator: Allocator,
    // After the allocator, which is dropped first and may still need the streams.
    gpu: Gpu,
    /// By block id; zero where none is live.
    addresses: Vec<Address>,
    /// The stream of each block.
    homes: Vec<Stream>,
    recorded_streams: u64,
    calls: u64,
    elapsed: Duration,
    /// That of the latest call; zero in a trace without times.
    recorded_time: Duration,
    failure: Option<Failure>,
}

/// The device, with its context current and the replay's streams on it.
struct Gpu {
    driver: Arc<dyn Driver>,
    target: allocator::Target,
    entered: Entered,
    streams: Vec<StreamHandle>,
    /// On the simulator only.
    lag: Option<Lag>,
}

impl Drop for Gpu {
    fn drop(&mut self) {
        for &stream in self.streams.iter().filter(|_| self.lag.is_none()) {
            // A stream that stays goes with the process.
            let _ = self.driver.close_stream(stream);
        }
        self.driver.leave(self.entered);
    }
}

impl<'a> Player<'a> {
    pub fn new(setup: &'a Setup) -> Result<Player<'a>> {
        let (driver, index, lag): (Arc<dyn Driver>, _, _) = match &setup.target {
            Target::Gpu { driver, index, .. } => (driver.clone(), *index, None),
            Target::Sim => {
                let sim = Arc::new(Sim::new(1, SIM_BYTES));
                (sim.clone(), 0, Some(Lag::new(sim, setup.lag)))
            }
        };
        let entered = driver.enter(driver.context_for(index)?)?;
        let target = allocator::Target::gpu(index);
        Ok(Player {
            setup,
            allocator: Allocator::with_gpu(driver.clone(), setup.options.clone()),
            gpu: Gpu { driver, target, entered, streams: Vec::new(), lag },
            addresses: Vec::new(),
            homes: Vec::new(),
            recorded_streams: 0,
            calls: 0,
            elapsed: Duration::ZERO,
            recorded_time: Duration::ZERO,
            failure: None,
        })
    }

    /// Plays the whole trace `passes` times, freeing what is live between them.
    pub fn time(
        mut self,
        trace: &mut Trace,
        activity: &str,
        passes: NonZeroU32,
    ) -> Result<Outcome> {
        let mut batch = Vec::with_capacity(BATCH);
        for pass in 0..passes.get() {
            if pass > 0 && !self.has_failed() {
                self.start_again()?;
            }
            trace.pass(activity, |event| {
                if let Action::OpenStream { .. } = event.action {
                    return if pass == 0 { self.play(&event) } else { Ok(()) };
                }
                batch.push(event);
                if batch.len() == BATCH { self.play_timed(&mut batch) } else { Ok(()) }
            })?;
            self.play_timed(&mut batch)?;
        }
        self.outcome()
    }

    fn play_timed(&mut self, batch: &mut Vec<Event>) -> Result<()> {
        let start = Instant::now();
        batch.iter().try_for_each(|event| self.play(event))?;
        self.elapsed += start.elapsed();
        batch.clear();
        Ok(())
    }

    fn start_again(&mut self) -> Result<()> {
        for address in self.addresses.drain(..) {
            self.allocator.free(address, FreeOrder::Allocating)?;
        }
        self.homes.clear();
        self.device()?.reset_stats(false, true);
        (self.calls, self.elapsed) = (0, Duration::ZERO);
        Ok(())
    }

    /// Does nothing once memory has run out.
    pub fn play(&mut self, event: &Event) -> Result<()> {
        if self.has_failed() {
            return Ok(());
        }
        if event.action.is_call() {
            self.calls += 1;
            self.recorded_time = Duration::from_nanos(event.time);
            self.gpu.lag.iter_mut().for_each(|lag| lag.tick(event.time));
        }
        match event.action {
            Action::OpenStream { is_paced } => self.open_stream(is_paced)?,
            Action::Allocate { block, bytes, stream, ref tag } => {
                self.allocate(block, bytes, stream, tag)?
            }
            Action::Free { block, order, .. } => {
                let order = match order {
                    Order::Own => {
                        self.work_on(self.homes[block]);
                        FreeOrder::Allocating
                    }
                    Order::On(stream) => FreeOrder::On(self.work_on(stream)),
                    Order::Idle => FreeOrder::Idle,
                };
                self.allocator.free(std::mem::take(&mut self.addresses[block]), order)?;
            }
            Action::Use { block, stream } => {
                let stream = self.work_on(stream);
                self.allocator.mark_used(self.addresses[block], stream)?;
            }
            Action::Finish { stream } => {
                if let (Some(lag), Some(stream)) = (&mut self.gpu.lag, stream) {
                    lag.finish_oldest(stream);
                }
            }
            Action::Wait { only_for } => self.gpu.lag.iter_mut().for_each(|lag| lag.wait(only_for)),
            Action::Trim { keep_bytes } => self.device()?.trim(None, Trim::to(keep_bytes))?,
            Action::Step => {}
        }
        Ok(())
    }

    fn open_stream(&mut self, is_paced: bool) -> Result<()> {
        let handle = match &mut self.gpu.lag {
            Some(lag) => lag.add_stream(is_paced),
            None => self.gpu.driver.open_stream()?,
        };
        self.gpu.streams.push(handle);
        self.recorded_streams += u64::from(!is_paced);
        if self.setup.attaches_streams {
            // A replay makes no captures, so it has announced them all.
            self.device()?.attach(handle, true)?;
        }
        Ok(())
    }

    fn allocate(&mut self, block: usize, bytes: u64, stream: Stream, tag: &Tag) -> Result<()> {
        let handle = self.handle(stream);
        let address = match self.allocator.allocate(self.device()?, bytes, handle) {
            Ok(block) => block.start,
            Err(error) if error.is_out_of_memory() => {
                // The other lines are advice for a live program, and know nothing of the trace.
                let text = error.to_string();
                let of_overflow = text.lines().filter(|line| line.starts_with("Overflow "));
                let message = Vec::from_iter(text.lines().take(1).chain(of_overflow)).join(" ");
                let live_bytes = self.device()?.stats()[Gauge::RequestedBytes].current;
                self.failure = Some(Failure {
                    call: self.calls,
                    message,
                    bytes,
                    tag: tag.clone(),
                    live_bytes,
                });
                return Ok(());
            }
            Err(error) => bail!("call {}: {error}", self.calls),
        };
        if block == self.addresses.len() {
            self.addresses.push(address);
            self.homes.push(stream);
        } else {
            (self.addresses[block], self.homes[block]) = (address, stream);
        }
        Ok(())
    }

    fn handle(&self, stream: Stream) -> StreamHandle {
        stream.map_or(StreamHandle::NONE, |stream| self.gpu.streams[stream])
    }

    /// Gives the stream the work that a free or a use comes after.
    fn work_on(&mut self, stream: Stream) -> StreamHandle {
        if let (Some(lag), Some(stream)) = (&mut self.gpu.lag, stream) {
            lag.queue_work(stream);
        }
        self.handle(stream)
    }

    pub fn device(&self) -> Result<&Device> {
        Ok(self.allocator.device(self.gpu.target)?)
    }

    /// The allocator's memory now, with the tags of the blocks by their ids.
    pub fn snapshot(&self, tags: &[Tag]) -> Result<snapshot_format::Device> {
        let mut device = snapshot::read(self.allocator.snapshot().as_bytes(), None)?.device;
        let addresses = self.addresses.iter().map(|address| address.0);
        let tags: HashMap<u64, &Tag> = addresses.zip(tags).collect();
        for block in device.heaps.iter_mut().flat_map(|heap| &mut heap.blocks) {
            block.tag =
                tags.get(&block.address.0).and_then(|tag| tag.as_deref().map(str::to_owned));
        }
        Ok(device)
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub fn outcome(&self) -> Result<Outcome> {
        let violations = self.gpu.lag.as_ref().map(|lag| lag.sim.violations()).unwrap_or_default();
        ensure!(violations.is_empty(), "a fault in vralloc: {}", violations[0]);
        ensure!(self.calls > 0, "the file holds no allocations");
        let device = self.device()?;
        let stats = device.stats();
        let has_pages = device.properties.prefers_pages && !stats.strategy_fallback;
        let usual = if has_pages { Strategy::Pages } else { Strategy::Segments };
        let limit = self.setup.options.limit.bytes(device.properties.total_bytes);
        Ok(Outcome {
            strategy: self.setup.options.strategy.unwrap_or(usual),
            limit_bytes: Some(limit).filter(|&limit| limit != u64::MAX),
            streams: self.recorded_streams,
            peak_live_bytes: stats[Gauge::RequestedBytes].peak,
            peak_held_bytes: stats[Gauge::ReservedBytes].peak,
            failure: self.failure.clone(),
            recorded_time: Some(self.recorded_time).filter(|time| !time.is_zero()),
            calls: self.calls,
            elapsed: self.elapsed,
            stats,
        })
    }
}
