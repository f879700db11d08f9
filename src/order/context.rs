//! A driver context, with its spare events and its count of drains.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crossbeam_queue::SegQueue;

use crate::driver::system::BackgroundWork;
use crate::driver::{ContextHandle, Driver, Entered, EventHandle};
use crate::error::{Error, Result};
use crate::sync::atomic::{AtomicU64, Ordering};
use crate::sync::{Mutex, thread};
use crate::units::StreamHandle;

pub struct Context {
    pub handle: ContextHandle,
    pub driver: Arc<dyn Driver>,
    /// Events are reused, never destroyed: they die with the context.
    spare_events: SegQueue<EventHandle>,
    /// Made when it is first needed. It dies with the context too.
    legacy_follower: Mutex<Option<StreamHandle>>,
    drains_begun: AtomicU64,
    drains_ended: AtomicU64,
    /// Calls of [`Context::drain_aside`] that its thread has not yet answered.
    drains_asked_aside: AtomicU64,
    is_known_dead: AtomicBool,
}

/// While it lives, its context is current and the thread is in relaxed capture mode.
pub struct Entry<'a> {
    driver: &'a dyn Driver,
    entered: Entered,
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        self.driver.leave(self.entered);
    }
}

impl Context {
    pub(super) fn new(driver: Arc<dyn Driver>, handle: ContextHandle) -> Context {
        Context {
            handle,
            driver,
            spare_events: SegQueue::new(),
            legacy_follower: Mutex::new(None),
            drains_begun: AtomicU64::new(0),
            drains_ended: AtomicU64::new(0),
            drains_asked_aside: AtomicU64::new(0),
            is_known_dead: AtomicBool::new(false),
        }
    }

    pub fn is_alive(&self) -> bool {
        let is_alive = self.driver.is_alive(self.handle);
        if !is_alive {
            self.is_known_dead.store(true, Ordering::Release);
        }
        is_alive
    }

    /// As of the last [`Context::is_alive`]. No driver call.
    pub fn is_known_dead(&self) -> bool {
        self.is_known_dead.load(Ordering::Acquire)
    }

    pub fn enter(&self) -> Result<Entry<'_>> {
        Ok(Entry { driver: &*self.driver, entered: self.driver.enter(self.handle)? })
    }

    /// See [`Driver::open_legacy_follower`].
    pub(super) fn legacy_follower(&self) -> Result<StreamHandle> {
        let mut known = self.legacy_follower.lock();
        let open = || self.enter().and_then(|_entry| self.driver.open_legacy_follower());
        known.map_or_else(open, Ok).inspect(|&follower| *known = Some(follower))
    }

    /// The number of the next drain to begin, which will cover all work queued so far.
    pub(super) fn next_drain(&self) -> u64 {
        self.drains_begun.load(Ordering::SeqCst) + 1
    }

    pub(super) fn has_drained(&self, drain: u64) -> bool {
        self.drains_ended.load(Ordering::SeqCst) >= drain
    }

    /// Blocks the host until all work queued so far is done.
    pub fn drain(&self) -> Result<()> {
        let drain = self.drains_begun.fetch_add(1, Ordering::SeqCst) + 1;
        if self.is_alive() {
            let _entry = self.enter()?;
            self.driver.drain()?;
        }
        self.drains_ended.fetch_max(drain, Ordering::SeqCst);
        Ok(())
    }

    /// Has a drain begin on a thread of its own, so that the caller can stop waiting for it. If that
    /// fails, what it would have released stays pending. False if it cannot begin at once.
    pub fn drain_aside(self: &Arc<Context>) -> bool {
        if self.drains_asked_aside.fetch_add(1, Ordering::SeqCst) > 0 {
            return false;
        }
        let context = self.clone();
        let drain_until_answered = move || {
            let (_work, mut asked) = (BackgroundWork::begin(), 1);
            while asked > 0 {
                let _ = context.drain();
                // A call that came during the drain needs another, which one drain can answer.
                asked = context.drains_asked_aside.fetch_sub(asked, Ordering::SeqCst) - asked;
            }
        };
        let thread = thread::Builder::new().name("vralloc-drain".into());
        let started = thread.spawn(drain_until_answered);
        started.inspect_err(|_| self.drains_asked_aside.store(0, Ordering::SeqCst)).is_ok()
    }
}

/// Adds those of `more` that `contexts` lacks.
pub fn add_contexts<'a>(
    contexts: &mut Vec<Arc<Context>>,
    more: impl IntoIterator<Item = &'a Arc<Context>>,
) {
    for context in more {
        if !contexts.iter().any(|known| Arc::ptr_eq(known, context)) {
            contexts.push(context.clone());
        }
    }
}

/// An event. It must be recorded before it is read.
///
/// It remembers the answer to its last query, so that the driver can be asked under no lock and
/// the answer used under one.
pub struct Fence {
    event: EventHandle,
    context: Arc<Context>,
    is_known_done: AtomicBool,
}

impl Fence {
    pub(super) fn new(context: &Arc<Context>) -> Result<Fence> {
        let event = match context.spare_events.pop() {
            Some(event) => event,
            None => context.enter().and_then(|_entry| context.driver.create_event())?,
        };
        Ok(Fence { event, context: context.clone(), is_known_done: AtomicBool::new(false) })
    }

    /// The fence's context is current, and `stream` was not capturing a moment ago. It fails if
    /// another thread has begun a capture since, which may have swallowed the event.
    #[inline]
    pub(super) fn record(&mut self, stream: StreamHandle) -> Result<()> {
        *self.is_known_done.get_mut() = false;
        let driver = &self.context.driver;
        driver.record(self.event, stream)?;
        let is_eager = stream == StreamHandle::LEGACY || driver.is_eager(stream);
        is_eager.then_some(()).ok_or_else(|| Error::invalid_state("a capture has just begun"))
    }

    pub(super) fn record_context(&self) -> Result<()> {
        let _entry = self.context.enter()?;
        self.context.driver.record_context(self.event, self.context.handle)
    }

    /// A dead context has no work left. A query that fails proves nothing, so it counts as no.
    pub fn query(&self) -> bool {
        let ask = |_entry| self.context.driver.is_complete(self.event);
        let is_done = self.is_known_done()
            || !self.context.is_alive()
            || self.context.enter().and_then(ask).unwrap_or(false);
        if is_done {
            self.is_known_done.store(true, Ordering::Release);
        }
        is_done
    }

    pub(super) fn is_known_done(&self) -> bool {
        self.is_known_done.load(Ordering::Acquire)
    }

    /// Makes `stream`, of the current context, wait for this fence.
    pub fn make_stream_wait(&self, stream: StreamHandle) -> Result<()> {
        if !self.context.is_alive() {
            return Ok(());
        }
        self.context.driver.wait_on_device(stream, self.event)
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        self.context.spare_events.push(self.event);
    }
}
