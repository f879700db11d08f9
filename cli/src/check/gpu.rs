//! One GPU as a check uses it. It keeps track of what the check makes, and gives all of it back.

use std::cell::RefCell;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use vralloc::allocator::{Allocator, Placement, Target};
use vralloc::device::{Device, FreeOrder, PoolChoice, PoolId, RangeState, Trim};
use vralloc::driver::queue::Queue;
use vralloc::driver::{ContextHandle, Driver, Transfer};
use vralloc::error;
use vralloc::stats::{Gauge, Stats};
use vralloc::units::{MIB, Size, Span, StreamHandle};

use super::outcome::Outcome;
use super::pattern::{compare, pattern};
use super::plan::Strategy;

/// The free memory without which a check could fail through no fault of its subject.
const ROOM: u64 = 128 * MIB;

pub struct Gpu {
    allocator: &'static Allocator,
    device: &'static Device,
    context: ContextHandle,
    queue: Queue,
    streams: RefCell<Vec<StreamHandle>>,
    pools: RefCell<Vec<PoolId>>,
}

impl Gpu {
    pub fn open(allocator: &'static Allocator, index: u32) -> Result<Gpu> {
        let device = allocator.device(Target::gpu(index))?;
        // It is the first call that needs a context.
        match device.memory_info().map(|memory| memory.free) {
            Err(cause) => bail!(Outcome::NotRun(format!("cannot use {}: {cause}", device.id))),
            Ok(free @ ..ROOM) => {
                let (id, free, room) = (device.id, Size(free), Size(ROOM));
                bail!(Outcome::NotRun(format!("{id} has {free} free, and {room} are needed")));
            }
            Ok(_) => {}
        }
        Ok(Gpu {
            allocator,
            device,
            context: device.context()?.handle,
            queue: Queue::new(device.id.kind)?,
            streams: RefCell::default(),
            pools: RefCell::default(),
        })
    }

    pub fn close(self) -> Result<()> {
        self.streams.borrow().iter().try_for_each(|&stream| self.finish(stream))?;
        for range in self.device.ranges().iter().filter(|range| range.state == RangeState::Live) {
            self.free(range.span)?;
        }
        for pool in self.pools.take() {
            self.trim(pool)?;
            self.device.release_pool(pool)?;
        }
        let close = |stream| self.with_driver(|driver| driver.close_stream(stream));
        self.streams.take().into_iter().try_for_each(close)
    }

    pub fn allocator(&self) -> &'static Allocator {
        self.allocator
    }

    pub fn device(&self) -> &'static Device {
        self.device
    }

    pub fn context(&self) -> ContextHandle {
        self.context
    }

    /// Runs `action` with this GPU's context current, as a program's would be.
    pub fn with_driver<T>(
        &self,
        action: impl FnOnce(&dyn Driver) -> error::Result<T>,
    ) -> Result<T> {
        let driver = &*self.device.driver;
        let entered = driver.enter(self.context)?;
        let result = action(driver);
        driver.leave(entered);
        Ok(result?)
    }

    pub fn with_queue<T>(&self, action: impl FnOnce(&Queue) -> error::Result<T>) -> Result<T> {
        self.with_driver(|_| action(&self.queue))
    }

    // Pools and blocks.

    pub fn pool(&self, strategy: Strategy) -> Result<PoolId> {
        self.pool_with(strategy, "limit:none")
    }

    pub fn pool_with(&self, strategy: Strategy, options: &str) -> Result<PoolId> {
        let options = format!("strategy:{},{options}", strategy.name());
        let pool = self.with_driver(|_| self.device.create_pool(&options, false))?;
        self.pools.borrow_mut().push(pool);
        Ok(pool)
    }

    pub fn stats(&self, pool: PoolId) -> Result<Stats> {
        Ok(self.device.pool_stats(pool)?)
    }

    /// The GPU memory that `pool` has from the driver.
    pub fn held(&self, pool: PoolId) -> Result<u64> {
        Ok(self.stats(pool)?[Gauge::ReservedBytes].current)
    }

    /// Gives back the pool's idle memory, and returns what it still holds.
    pub fn trim(&self, pool: PoolId) -> Result<u64> {
        self.with_driver(|_| self.device.trim(Some(pool), Trim::to(0)))?;
        self.held(pool)
    }

    pub fn allocate(&self, pool: PoolId, len: u64, stream: StreamHandle) -> Result<Span> {
        let placement = Placement::new(Some(PoolChoice::exactly(pool)), 0)?;
        let allocate =
            |_: &dyn Driver| self.allocator.allocate_with(self.device, len, stream, placement);
        Ok(Span { start: self.with_driver(allocate)?.start, len })
    }

    pub fn free(&self, block: Span) -> Result<()> {
        self.with_driver(|_| self.allocator.free(block.start, FreeOrder::Allocating))
    }

    // Contents, from the host. These block it, and no queued work may be using the block.

    pub fn write(&self, block: Span, seed: u32) -> Result<()> {
        self.with_driver(|driver| driver.write(block.start, &pattern(seed, block.len)))
    }

    pub fn read(&self, block: Span) -> Result<Vec<u8>> {
        let mut bytes = vec![0; block.len as usize];
        self.with_driver(|driver| driver.read(block.start, &mut bytes))?;
        Ok(bytes)
    }

    /// Fails unless `block`, which the error calls `what`, holds what `write` gives for `seed`.
    pub fn expect(&self, block: Span, seed: u32, what: &str) -> Result<()> {
        compare(&self.read(block)?, &pattern(seed, block.len), what)
    }

    pub fn expect_filled(&self, block: Span, byte: u8, what: &str) -> Result<()> {
        compare(&self.read(block)?, &vec![byte; block.len as usize], what)
    }

    // Work on streams.

    pub fn stream(&self) -> Result<StreamHandle> {
        let stream = self.with_driver(|driver| driver.open_stream())?;
        self.streams.borrow_mut().push(stream);
        Ok(stream)
    }

    pub fn fill(&self, block: Span, byte: u8, stream: StreamHandle) -> Result<()> {
        self.with_driver(|driver| driver.fill(block, byte, stream))
    }

    pub fn copy(&self, from: Span, to: Span, stream: StreamHandle) -> Result<()> {
        self.with_queue(|queue| queue.copy(transfer(from, to), stream))
    }

    pub fn finish(&self, stream: StreamHandle) -> Result<()> {
        self.with_queue(|queue| queue.finish(stream))
    }
}

pub fn transfer(from: Span, to: Span) -> Transfer {
    assert_eq!(from.len, to.len);
    Transfer { from: from.start, to: to.start, len: from.len }
}

/// Polls `condition`, and says whether it came true within `limit`.
pub fn happens_within(
    limit: Duration,
    mut condition: impl FnMut() -> Result<bool>,
) -> Result<bool> {
    let started = Instant::now();
    while !condition()? {
        if started.elapsed() > limit {
            return Ok(false);
        }
        thread::sleep(Duration::from_millis(2));
    }
    Ok(true)
}
