//! The owners of a device's state, which every step of the device works through.

use std::sync::Arc;

use crate::driver::{Driver, MemoryInfo, Place};
use crate::error::Result;
use crate::memory::{Memory, Owner};
use crate::order::{Context, Registry, ResolvedStream, Streams};
use crate::policy::BlockSpec;
use crate::pools::{Pool, PoolChoice, Pools};
use crate::stats::Counter;
use crate::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use crate::units::{DeviceId, Kind, Span, StreamHandle};

pub type Block = Span;

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub block: BlockSpec,
    pub stream: StreamHandle,
    pub pool: PoolChoice,
    /// If its pool allows that too.
    pub may_overflow: bool,
}

/// Each part guards its own state, and none is ever replaced.
pub struct Parts {
    pub id: DeviceId,
    /// Its place among the allocator's devices.
    pub slot: usize,
    pub total_bytes: u64,
    pub driver: Arc<dyn Driver>,
    pub streams: Arc<Streams>,
    pub registry: Arc<Registry>,
    pub memory: Memory,
    pub pools: Pools,
    pub turns: Turns,
}

/// Whoever moves memory into or out of a heap has a turn, until that memory is in another heap or
/// in the queue of returns. Turns are usually shared, so threads grow side by side.
#[derive(Default)]
pub struct Turns(RwLock<()>);

/// A thread has one at most, and does not wait for the device meanwhile.
pub struct Turn<'a> {
    _shared: Option<RwLockReadGuard<'a, ()>>,
    _alone: Option<RwLockWriteGuard<'a, ()>>,
}

impl Turns {
    pub fn shared(&self) -> Turn<'_> {
        Turn { _shared: Some(self.0.read()), _alone: None }
    }

    /// While this lasts no memory is between owners, so what cannot be found is really not there.
    pub fn alone(&self) -> Turn<'_> {
        Turn { _shared: None, _alone: Some(self.0.write()) }
    }
}

impl Parts {
    pub fn owner(&self, heap: usize) -> Owner {
        Owner::new(self.slot, heap)
    }

    /// The GPU whose default streams a call means. Pinned memory belongs to none.
    fn gpu(&self) -> Result<u32> {
        match self.memory.place() {
            Place::Pinned => self.driver.current_device(),
            Place::Device => Ok(self.id.index),
        }
    }

    pub fn resolve(&self, handle: StreamHandle) -> Result<ResolvedStream> {
        // The host has no queued work, so one heap serves both.
        let is_same = self.id.kind == Kind::Host && handle == StreamHandle::NONE;
        let handle = if is_same { StreamHandle::LEGACY } else { handle };
        self.streams.identify(self.gpu()?, handle).inspect(|resolved| resolved.stream.resume())
    }

    /// The caller's context if it is on this device, else the primary one.
    pub fn context(&self) -> Result<Arc<Context>> {
        self.streams.context_for(self.gpu()?)
    }

    /// What the driver says is free. For pinned memory, what this device has not taken.
    pub fn memory_info(&self) -> Result<MemoryInfo> {
        if self.memory.place() == Place::Pinned {
            let total = self.total_bytes;
            return Ok(MemoryInfo {
                free: total.saturating_sub(self.memory.budget().reserved()),
                total,
            });
        }
        self.context()?.enter().and_then(|_entry| self.driver.memory_info())
    }

    /// Whether [`super::overflow`] will get its turn if the device has no room for `request`.
    pub fn may_overflow(&self, pool: &Pool, request: &Request) -> bool {
        request.may_overflow
            && pool.strategy().has_pages()
            && self.memory.host_pages().overflow_cap(pool.budget()) > 0
    }

    /// Blocks the host until the work queued in `contexts` is done. No lock or turn is held.
    pub fn drain(&self, contexts: &[Arc<Context>]) -> Result<()> {
        for context in contexts {
            context.drain()?;
            self.memory.budget().in_book(|book| {
                book.count(Counter::Drains, 1);
                book.count(Counter::HostWaits, 1);
            });
        }
        Ok(())
    }

    /// Like [`Parts::drain`], but the caller polls for the end. False if an earlier one still runs.
    pub fn drain_aside(&self, context: &Arc<Context>) -> bool {
        self.memory.budget().in_book(|book| book.count(Counter::Drains, 1));
        context.drain_aside()
    }

    /// Every context whose work could use this device's memory.
    pub fn all_contexts(&self) -> Vec<Arc<Context>> {
        [self.registry.contexts(), self.memory.access().peers()].concat()
    }
}
