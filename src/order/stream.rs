//! A stream that the caller has named, and what may still be done through its handle.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::{Context, Fence, Hold};
use crate::driver::CaptureStatus;
use crate::error::Result;
use crate::sync::atomic::{AtomicU8, Ordering};
use crate::sync::{Mutex, thread_local};
use crate::units::StreamHandle;

/// Unlike the standard library's, it can be read while a thread is exiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ThreadId(pub u64);

impl ThreadId {
    pub fn current() -> ThreadId {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        thread_local!(static ID: Cell<u64> = const { Cell::new(0) });
        ID.with(|id| {
            if id.get() == 0 {
                id.set(NEXT.fetch_add(1, Ordering::Relaxed));
            }
            ThreadId(id.get())
        })
    }
}

/// Whether a fence of the legacy stream also orders the streams that have default flags. It does
/// exactly where the call that we replace would.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Barrier {
    Make,
    Avoid,
}

/// What the caller has promised about a stream's life.
#[derive(Clone)]
pub enum Attachment {
    /// It may be destroyed once its blocks are freed, so only a call that names it may touch it.
    Ordinary,
    /// It lives until it is detached, so it can be fenced at any time.
    Attached { announces_captures: bool },
    /// It may be gone. The hold covers all its work until it was detached.
    Detached(Hold),
}

impl Attachment {
    const ORDINARY: u8 = 0;
    const ATTACHED: u8 = 1;
    const ANNOUNCING: u8 = 2;
    const DETACHED: u8 = 3;

    fn kind(&self) -> u8 {
        match self {
            Attachment::Ordinary => Attachment::ORDINARY,
            Attachment::Attached { announces_captures: false } => Attachment::ATTACHED,
            Attachment::Attached { announces_captures: true } => Attachment::ANNOUNCING,
            Attachment::Detached(_) => Attachment::DETACHED,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct StreamKey {
    pub context: u64,
    pub handle: StreamHandle,
    /// Unknown where the driver has no ids, or may not be asked because of a capture.
    pub id: Option<u64>,
    /// Whose stream the per-thread handle names.
    pub thread: Option<ThreadId>,
}

pub struct Stream {
    /// What pools know it by.
    pub serial: u64,
    pub handle: StreamHandle,
    pub id: Option<u64>,
    pub context: Arc<Context>,
    /// It is the legacy stream, on which the driver's free orders all streams with default flags.
    pub is_barrier: bool,
    thread: Option<ThreadId>,
    attachment: Mutex<Attachment>,
    /// A copy of the attachment for routing, since its lock may be held while a fence is recorded.
    attachment_kind: AtomicU8,
}

impl Stream {
    pub(super) fn new(key: StreamKey, context: Arc<Context>) -> Stream {
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(1);
        let attachment = match key.handle {
            StreamHandle::LEGACY => Attachment::Attached { announces_captures: false },
            _ => Attachment::Ordinary,
        };
        Stream {
            serial: NEXT_SERIAL.fetch_add(1, Ordering::Relaxed),
            handle: key.handle,
            id: key.id,
            is_barrier: key.handle == StreamHandle::LEGACY && context.driver.has_legacy_barrier(),
            context,
            thread: key.thread,
            attachment_kind: AtomicU8::new(attachment.kind()),
            attachment: Mutex::new(attachment),
        }
    }

    /// Holding the guard keeps the stream from being detached, and so from being destroyed.
    pub fn attachment(&self) -> impl Deref<Target = Attachment> {
        self.attachment.lock()
    }

    /// `change` gives the new attachment, if there is to be one.
    pub(super) fn change_attachment(&self, change: impl FnOnce(&Attachment) -> Option<Attachment>) {
        let mut attachment = self.attachment.lock();
        if let Some(new) = change(&attachment) {
            self.attachment_kind.store(new.kind(), Ordering::Release);
            *attachment = new;
        }
    }

    /// A call that names the stream while `cover` runs waits for it, and then [resumes](Self::resume).
    pub(super) fn detach(&self, cover: impl FnOnce() -> Hold) {
        self.change_attachment(|_| {
            self.attachment_kind.store(Attachment::DETACHED, Ordering::SeqCst);
            Some(Attachment::Detached(cover()))
        });
    }

    /// `None` unless it is attached. It takes no lock.
    pub fn announces_captures(&self) -> Option<bool> {
        let kind = self.attachment_kind.load(Ordering::Acquire);
        matches!(kind, Attachment::ATTACHED | Attachment::ANNOUNCING)
            .then_some(kind == Attachment::ANNOUNCING)
    }

    /// A call has named it for more work, which the hold of an earlier detach does not cover.
    pub fn resume(&self) {
        if self.attachment_kind.load(Ordering::SeqCst) == Attachment::DETACHED {
            self.change_attachment(|old| {
                matches!(old, Attachment::Detached(_)).then_some(Attachment::Ordinary)
            });
        }
    }

    /// Whether the handle names this stream on the calling thread.
    #[inline]
    pub fn is_reachable(&self) -> bool {
        self.handle != StreamHandle::NONE
            && self.thread.is_none_or(|thread| thread == ThreadId::current())
    }

    /// The stream is alive and reachable, and its context is current.
    #[inline]
    pub fn capture_status(&self) -> CaptureStatus {
        self.context.driver.capture_status(self.handle).unwrap_or(CaptureStatus::Untouchable)
    }

    /// Runs `action` in the stream's context, unless that is dead or the stream is capturing. The
    /// stream is alive and reachable.
    pub fn while_eager<T>(&self, action: impl FnOnce() -> T) -> Option<T> {
        let _entry = self.context.is_alive().then(|| self.context.enter().ok())??;
        (self.capture_status() == CaptureStatus::None).then(action)
    }

    /// A hold on the work queued so far, for when the handle may not be used.
    pub fn hold_untouched(&self) -> Hold {
        match &*self.attachment() {
            Attachment::Detached(hold) => hold.clone(),
            Attachment::Ordinary | Attachment::Attached { .. } => {
                Hold::until_drained(&self.context)
            }
        }
    }

    /// Where to record an event that follows this stream's work.
    #[inline]
    pub(super) fn handle_for(&self, barrier: Barrier) -> Result<StreamHandle> {
        match barrier {
            Barrier::Avoid if self.is_barrier => self.context.legacy_follower(),
            Barrier::Avoid | Barrier::Make => Ok(self.handle),
        }
    }

    /// A hold on the work queued so far. The stream is alive and reachable, and not capturing.
    pub fn fence(&self, barrier: Barrier) -> Result<Hold> {
        let mut fence = Fence::new(&self.context)?;
        fence.record(self.handle_for(barrier)?)?;
        Ok(Hold::Fence(Arc::new(fence)))
    }
}
