//! From a request to its pool and heap.

use std::sync::Arc;

use super::request::{Block, Request};
use crate::driver::CaptureStatus;
use crate::error::{Error, Result};
use crate::heap::{Order, Placed, StreamCheck};
use crate::order::{Capture, ResolvedStream, Stream, Streams, ThreadId};
use crate::pools::{
    HeapGuard, HeapKey, HeapWanted, Pool, Pools, Shortcut, ShortcutCheck, ShortcutKey, Shortcuts,
    Visit,
};
use crate::units::{Kind, SizeClass, StreamHandle};

pub struct Route<'a> {
    pool: Arc<Pool>,
    visit: Visit<'a>,
    /// The stream that the caller named, which need not be the heap's.
    stream: Arc<Stream>,
    is_in_order: bool,
    /// A graph that uses the block but does not hold its heap.
    graph: Option<Arc<Capture>>,
}

impl<'a> Route<'a> {
    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    pub fn index(&self) -> usize {
        self.visit.index()
    }

    pub fn heap(&self) -> HeapGuard<'a> {
        self.visit.heap()
    }

    /// Whether the stream is the heap's, and can be fenced and made to wait during this call.
    pub fn is_in_order(&self) -> bool {
        self.is_in_order
    }

    /// Completes an allocation, which may be in another heap of the pool.
    pub fn finish(&self, pools: &Pools, mut heap: HeapGuard<'_>, placed: Placed) -> Block {
        heap.assign_stream(placed.node, &self.stream);
        if let Some(capture) = &self.graph {
            heap.notes_mut(placed.node).add_graph(capture.clone());
        }
        if placed.is_overdrawn {
            pools.heaps().cover_overdraft(heap);
        }
        placed.block
    }

    /// Ends the visit, as it must be before any long wait.
    pub fn end(self) -> Arc<Pool> {
        self.pool
    }
}

/// It also leaves the thread a shortcut, where the next such request can take one.
pub fn route<'a>(
    streams: &'a Streams,
    pools: &'a Pools,
    shortcuts: &Shortcuts,
    request: &Request,
) -> Result<Route<'a>> {
    route_with(streams, pools, request, Some(shortcuts), |wanted| wanted)
}

/// To the heap in which the request gets host pages.
pub fn route_for_overflow<'a>(
    streams: &'a Streams,
    pools: &'a Pools,
    request: &Request,
) -> Result<Route<'a>> {
    let is_small =
        |pool: &Pool| pool.strategy().need(&request.block, true).class == SizeClass::Small;
    let is_small = is_small(&*pools.choose(request.pool, request.stream)?);
    route_with(streams, pools, request, None, |wanted| match wanted.key {
        HeapKey::Stream(serial) if is_small && wanted.order != Order::Graph => {
            HeapWanted { key: HeapKey::Overflow(serial), ..wanted }
        }
        _ => wanted,
    })
}

fn route_with<'a>(
    streams: &'a Streams,
    pools: &'a Pools,
    request: &Request,
    shortcuts: Option<&Shortcuts>,
    redirect: impl Fn(HeapWanted) -> HeapWanted,
) -> Result<Route<'a>> {
    // Read first, so that a change of routing from here on voids the shortcut.
    let key = ShortcutKey { epoch: pools.epoch(), stream: request.stream, pool: request.pool };
    let ResolvedStream { stream, status } = streams.resolve(request.stream)?;
    if streams.device().kind != Kind::Pinned {
        check_home(streams, &stream)?;
    }
    let is_capturing = status == CaptureStatus::Active;
    let mut graph = is_capturing.then(|| streams.capture_of(&stream)).transpose()?;
    let current_context = streams.driver().current_context_id();
    let (pool, visit, mut heap) = loop {
        let pool = pools.choose(request.pool, request.stream)?;
        let wanted = heap_wanted(streams, &pool, &stream, status, graph.as_deref())?;
        if let Some((visit, heap)) = pools.visit(&pool, redirect(wanted)) {
            break (pool, visit, heap);
        }
    };
    if let Some(capture) = graph.take_if(|_| heap.is_for_graphs()) {
        heap.join_capture(capture);
    }
    let check = shortcut_check(heap.order_of_frees(), &stream, current_context);
    let check = check.filter(|_| Arc::ptr_eq(&stream, heap.stream()));
    if let Some((shortcuts, check)) = shortcuts.zip(check) {
        shortcuts.remember(Shortcut {
            key,
            check,
            heap: heap.index() as u32,
            generation: heap.generation(),
        });
    }
    let is_in_order = heap.order().follows_a_stream() && status == CaptureStatus::None;
    let dead_streams_fence =
        heap.timeline().last_fence().filter(|_| heap.has_anonymous_stream()).cloned();
    drop(heap);
    if let Some(fence) = dead_streams_fence {
        stream.context.enter().and_then(|_entry| fence.make_stream_wait(stream.handle))?;
    }
    Ok(Route { pool, visit, stream, is_in_order, graph })
}

pub fn check_home(streams: &Streams, stream: &Stream) -> Result<()> {
    let (home, id) = (stream.context.handle.device, streams.device());
    if home != id.index {
        return Err(Error::invalid_argument(format!("the stream is gpu:{home}'s, not {id}'s")));
    }
    Ok(())
}

fn heap_wanted(
    streams: &Streams,
    pool: &Pool,
    stream: &Arc<Stream>,
    status: CaptureStatus,
    capture: Option<&Capture>,
) -> Result<HeapWanted> {
    let (handle, context) = (stream.handle, stream.context.handle);
    let is_ruined = status == CaptureStatus::Untouchable && handle != StreamHandle::LEGACY;
    // The host writes pinned memory at once, so stream order does not protect it.
    let is_unordered = streams.device().kind == Kind::Pinned || handle == StreamHandle::NONE;
    let thread = (handle == StreamHandle::PER_THREAD).then(ThreadId::current);
    let (key, order, stream) = if pool.is_for_graphs() && !is_unordered {
        (HeapKey::Graphs(context.id, handle, thread), Order::Graph, stream.clone())
    } else if is_unordered || is_ruined {
        let none = match handle {
            StreamHandle::NONE => stream.clone(),
            _ => streams.identify(context.device, StreamHandle::NONE)?.stream,
        };
        let order = if pool.is_for_graphs() { Order::Graph } else { Order::Completed };
        (HeapKey::Stream(none.serial), order, none)
    } else if let Some(capture) = capture {
        (HeapKey::Capture(capture.id, handle, thread), Order::Graph, stream.clone())
    } else {
        (HeapKey::Stream(stream.serial), Order::of(stream), stream.clone())
    };
    Ok(HeapWanted { key, order, stream })
}

/// What a later call must confirm to use the heap without being routed; `None` if it may not.
fn shortcut_check(order: Order, stream: &Stream, current_context: u64) -> Option<ShortcutCheck> {
    Some(match (order, stream.handle) {
        (Order::Graph, _) => return None,
        (_, StreamHandle::LEGACY | StreamHandle::NONE) => {
            match current_context == stream.context.handle.id {
                true => ShortcutCheck::Stream(StreamCheck::SameContext(current_context)),
                false => ShortcutCheck::OtherContext(current_context),
            }
        }
        (Order::Attached { announces_captures: true }, _) => ShortcutCheck::NoAnnouncedCapture,
        (Order::Attached { .. }, _) => ShortcutCheck::Stream(StreamCheck::NotCapturing),
        _ => ShortcutCheck::Stream(StreamCheck::SameStream(stream.id?)),
    })
}
