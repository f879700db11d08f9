//! From handles, which drivers reuse, to the contexts, streams and captures behind them.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};

use super::stream::StreamKey;
use super::{Attachment, Barrier, Capture, Context, Fence, Hold, Stream, ThreadId};
use crate::driver::{CaptureStatus, ContextHandle, Driver};
use crate::error::{Error, Result};
use crate::options::NoStreamFence;
use crate::sync::atomic::{AtomicU32, Ordering};
use crate::sync::{Mutex, RwLock};
use crate::units::{DeviceId, Kind, StreamHandle};

/// A stream as a call found it.
pub struct ResolvedStream {
    pub stream: Arc<Stream>,
    pub status: CaptureStatus,
}

/// The streams that one device's calls can name, which may be another GPU's.
pub struct Streams {
    device: DeviceId,
    driver: Arc<dyn Driver>,
    own: Arc<Registry>,
    /// By GPU.
    registries: Vec<Arc<Registry>>,
}

/// What is known of one GPU's contexts, streams and captures.
#[derive(Default)]
pub struct Registry {
    /// Changed only under `announcer`, so that holding that lock keeps a capture from starting.
    announced_captures: AtomicU32,
    announcer: RwLock<()>,
    /// The length of [`Known::attached`], for frees to read under no lock.
    attached_count: AtomicUsize,
    /// Never held over a driver call, since every uncached call takes it.
    known: Mutex<Known>,
    /// Held while a new capture's graph is told to report its end.
    captures: Mutex<Captures>,
}

type KnownStream = (StreamKey, Weak<Stream>);

#[derive(Default)]
struct Known {
    contexts: Vec<Arc<Context>>,
    /// By context id and handle. Drivers reuse handles, so one may name several.
    streams: HashMap<(u64, StreamHandle), Vec<KnownStream>>,
    /// The size at which `streams` is next cleared of dead entries.
    prune_at: usize,
    /// By context id and handle, with the number of attachments.
    attached: HashMap<(u64, StreamHandle), (Arc<Stream>, u32)>,
}

#[derive(Default)]
struct Captures {
    by_id: HashMap<u64, Arc<Capture>>,
    /// The size at which those that are gone are next dropped.
    prune_at: usize,
}

impl Registry {
    #[inline]
    pub fn has_announced_capture(&self) -> bool {
        self.announced_captures.load(Ordering::Acquire) != 0
    }

    pub fn begin_capture(&self) {
        let _announcer = self.announcer.write();
        self.announced_captures.fetch_add(1, Ordering::AcqRel);
    }

    pub fn end_capture(&self) -> Result<()> {
        let _announcer = self.announcer.write();
        self.announced_captures
            .fetch_update(Ordering::AcqRel, Ordering::Acquire, |count| count.checked_sub(1))
            .map(drop)
            .map_err(|_| Error::invalid_state("no capture has been announced on this device"))
    }

    /// Runs `action` unless a capture is announced, and keeps any from starting meanwhile.
    fn between_captures<T>(&self, action: impl FnOnce() -> T) -> Option<T> {
        let _announcer = self.announcer.read();
        (!self.has_announced_capture()).then(action)
    }

    #[inline]
    pub fn attached_count(&self) -> usize {
        self.attached_count.load(Ordering::Relaxed)
    }

    pub fn contexts(&self) -> Vec<Arc<Context>> {
        self.known.lock().contexts.clone()
    }

    fn count_attached(&self, known: &Known) {
        self.attached_count.store(known.attached.len(), Ordering::Relaxed);
    }
}

impl Streams {
    pub fn new(device: DeviceId, driver: Arc<dyn Driver>, registries: &[Arc<Registry>]) -> Streams {
        let own = registries[device.index as usize].clone();
        Streams { device, driver, own, registries: registries.to_vec() }
    }

    pub fn device(&self) -> DeviceId {
        self.device
    }

    #[inline(always)]
    pub fn driver(&self) -> &Arc<dyn Driver> {
        &self.driver
    }

    #[inline(always)]
    pub fn registry(&self) -> &Registry {
        &self.own
    }

    pub fn registry_of(&self, gpu: u32) -> &Registry {
        &self.registries[gpu as usize]
    }

    /// The GPU whose default streams a call means. Pinned memory belongs to none.
    fn gpu(&self) -> Result<u32> {
        match self.device.kind {
            Kind::Pinned => self.driver.current_device(),
            _ => Ok(self.device.index),
        }
    }

    /// The stream that a call names for more work.
    pub fn resolve(&self, handle: StreamHandle) -> Result<ResolvedStream> {
        // The host has no queued work, so one heap serves both.
        let is_same = self.device.kind == Kind::Host && handle == StreamHandle::NONE;
        let handle = if is_same { StreamHandle::LEGACY } else { handle };
        self.identify(self.gpu()?, handle).inspect(|resolved| resolved.stream.resume())
    }

    pub fn own_context(&self) -> Result<Arc<Context>> {
        self.context_for(self.gpu()?)
    }

    /// The caller's context if it is on `device`, else the primary one.
    pub fn context_for(&self, device: u32) -> Result<Arc<Context>> {
        Ok(self.context(self.driver.context_for(device)?))
    }

    fn context(&self, handle: ContextHandle) -> Arc<Context> {
        let registry = self.registry_of(handle.device);
        let mut known = registry.known.lock();
        if let Some(context) = known.contexts.iter().find(|known| known.handle.id == handle.id) {
            return context.clone();
        }
        let context = Arc::new(Context::new(self.driver.clone(), handle));
        known.contexts.push(context.clone());
        drop(known);
        // A new context often follows the reset of an old one.
        if registry.contexts().iter().filter(|context| !context.is_alive()).count() > 0 {
            let mut known = registry.known.lock();
            known.contexts.retain(|context| !context.is_known_dead());
            known.attached.retain(|_, (stream, _)| !stream.context.is_known_dead());
            registry.count_attached(&known);
        }
        context
    }

    fn context_of(&self, device: u32, handle: StreamHandle) -> Result<Arc<Context>> {
        match handle {
            StreamHandle::LEGACY | StreamHandle::PER_THREAD | StreamHandle::NONE => {
                self.context_for(device)
            }
            _ => match self.driver.stream_context(handle)? {
                Some(context) => Ok(self.context(context)),
                // Cleanup after a failed capture must still work.
                None => self.context_for(device),
            },
        }
    }

    /// Finds the live stream that `handle` names now. The default streams are those of `device`.
    pub fn identify(&self, device: u32, handle: StreamHandle) -> Result<ResolvedStream> {
        let context = self.context_of(device, handle)?;
        let _entry = context.enter()?;
        let status = match handle {
            StreamHandle::NONE => CaptureStatus::None,
            _ => self.driver.capture_status(handle)?,
        };
        let registry = self.registry_of(context.handle.device);
        let attached = registry.known.lock().attached.get(&(context.handle.id, handle)).cloned();
        if let Some((stream, _)) = attached {
            return Ok(ResolvedStream { stream, status });
        }
        let has_id = !matches!(handle, StreamHandle::LEGACY | StreamHandle::NONE);
        let may_ask = has_id && status == CaptureStatus::None;
        let key = StreamKey {
            context: context.handle.id,
            handle,
            id: if may_ask { self.driver.stream_id(handle)? } else { None },
            thread: (handle == StreamHandle::PER_THREAD).then(ThreadId::current),
        };
        let stream = registry.known.lock().stream(key, &context);
        Ok(ResolvedStream { stream, status })
    }

    pub fn attach(&self, stream: &Arc<Stream>, announces_captures: bool) -> Result<()> {
        if matches!(stream.handle, StreamHandle::PER_THREAD | StreamHandle::NONE) {
            return Err(Error::invalid_argument(
                "the per-thread stream and VRALLOC_NO_STREAM cannot be attached",
            ));
        }
        let context = stream.context.handle;
        let registry = self.registry_of(context.device);
        stream.change_attachment(|old| {
            let mut known = registry.known.lock();
            let (_, count) =
                known.attached.entry((context.id, stream.handle)).or_insert((stream.clone(), 0));
            *count += 1;
            // Only a promise that every attacher makes can be relied on.
            let others_announce =
                *count == 1 || matches!(old, Attachment::Attached { announces_captures: true });
            registry.count_attached(&known);
            Some(Attachment::Attached { announces_captures: announces_captures && others_announce })
        });
        Ok(())
    }

    /// Undoes one [`Streams::attach`].
    pub fn detach(&self, ResolvedStream { stream, status }: &ResolvedStream) -> Result<()> {
        let key = (stream.context.handle.id, stream.handle);
        let may_ask = stream.id.is_none()
            && !matches!(stream.handle, StreamHandle::LEGACY | StreamHandle::NONE)
            && *status == CaptureStatus::None;
        let id = if may_ask { self.driver.stream_id(stream.handle)? } else { stream.id };
        let registry = self.registry_of(stream.context.handle.device);
        let mut known = registry.known.lock();
        match known.attached.get_mut(&key) {
            Some((_, 1)) => drop(known.attached.remove(&key)),
            Some((_, count)) => {
                *count -= 1;
                return Ok(());
            }
            None if stream.handle == StreamHandle::LEGACY => {}
            None => return Err(Error::invalid_argument("the stream is not attached")),
        }
        registry.count_attached(&known);
        if stream.handle == StreamHandle::LEGACY {
            return Ok(());
        }
        // A capture may have met the same stream without its id. One with another id is dead.
        let named = known.streams.entry(key).or_default();
        let namesakes = named.iter().filter(|(other, _)| other.id.is_none() || other.id == id);
        let namesakes: Vec<Arc<Stream>> =
            namesakes.filter_map(|(_, weak)| weak.upgrade()).collect();
        // With no id, whatever has this handle next must count as another stream.
        named.retain(|(other, _)| other.id.is_some());
        drop(known);
        let cover = || {
            let fence = stream.while_eager(|| stream.fence(Barrier::Avoid).ok()).flatten();
            fence.unwrap_or_else(|| Hold::until_drained(&stream.context))
        };
        namesakes.iter().for_each(|namesake| namesake.detach(cover));
        Ok(())
    }

    /// The capture that `stream`, which is alive and reachable, is in.
    pub fn capture_of(&self, stream: &Stream) -> Result<Arc<Capture>> {
        let _entry = stream.context.enter()?;
        let id = self.driver.capture_id(stream.handle)?;
        let mut captures = self.registry_of(stream.context.handle.device).captures.lock();
        if let Some(capture) = captures.by_id.get(&id) {
            return Ok(capture.clone());
        }
        let gone = Arc::new(AtomicBool::new(false));
        self.driver.watch_graph(stream.handle, gone.clone())?;
        let capture = Arc::new(Capture { id, gone });
        if captures.by_id.len() >= captures.prune_at {
            captures.by_id.retain(|_, capture| !capture.is_gone());
            captures.prune_at = 2 * captures.by_id.len();
        }
        captures.by_id.insert(id, capture.clone());
        Ok(capture)
    }

    /// The capture that `stream` is in, if its handle may still be asked.
    pub fn capture_on(&self, stream: &Stream) -> Result<Option<Arc<Capture>>> {
        let attachment = stream.attachment();
        if stream.handle == StreamHandle::LEGACY
            || !stream.is_reachable()
            || !stream.context.is_alive()
            || matches!(*attachment, Attachment::Detached(_))
        {
            return Ok(None);
        }
        let _entry = stream.context.enter()?;
        let is_capturing = self.driver.capture_status(stream.handle)? == CaptureStatus::Active;
        is_capturing.then(|| self.capture_of(stream)).transpose()
    }

    /// A hold on the work queued on `stream` so far, unless its context is dead. It cannot fail:
    /// what cannot be fenced waits for a drain.
    pub fn hold_work(
        &self,
        stream: &Stream,
        barrier: Barrier,
        no_stream: NoStreamFence,
    ) -> Option<Hold> {
        let attachment = stream.attachment();
        if let Attachment::Detached(hold) = &*attachment {
            return Some(hold.clone());
        }
        let context = Some(&stream.context).filter(|context| context.is_alive())?;
        let fence = if stream.is_reachable() {
            stream.while_eager(|| stream.fence(barrier).ok()).flatten()
        } else if no_stream == NoStreamFence::Event {
            let record = || Fence::new(context).ok().filter(|fence| fence.record_context().is_ok());
            let fence = self.registry_of(context.handle.device).between_captures(record).flatten();
            fence.map(|fence| Hold::Fence(Arc::new(fence)))
        } else {
            None
        };
        Some(fence.unwrap_or_else(|| Hold::until_drained(context)))
    }
}

impl Known {
    fn stream(&mut self, key: StreamKey, context: &Arc<Context>) -> Arc<Stream> {
        let is_in_use = |(_, stream): &(StreamKey, Weak<Stream>)| stream.strong_count() > 0;
        if self.streams.len() >= self.prune_at {
            self.streams.retain(|_, named| named.iter().any(is_in_use));
            self.prune_at = 2 * self.streams.len() + 64;
        }
        let named = self.streams.entry((key.context, key.handle)).or_default();
        let mut same = named.iter().rev().filter(|(other, _)| *other == key);
        if let Some(stream) = same.find_map(|(_, stream)| stream.upgrade()) {
            return stream;
        }
        let stream = Arc::new(Stream::new(key, context.clone()));
        named.retain(is_in_use);
        named.push((key, Arc::downgrade(&stream)));
        stream
    }
}
