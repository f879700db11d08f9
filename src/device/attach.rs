//! Attaching and detaching streams, and bringing their heaps into line.

use super::fencing;
use super::parts::Parts;
use super::route::check_home;
use crate::error::Result;
use crate::heap::Order;
use crate::order::{Attachment, Hold, ResolvedStream, Stream};
use crate::pools::HeapId;
use crate::units::StreamHandle;

pub fn attach(parts: &Parts, handle: StreamHandle, announces_captures: bool) -> Result<()> {
    let resolved = identify_own(parts, handle)?;
    parts.streams.attach(&resolved.stream, announces_captures)?;
    follow_attachment(parts, &resolved.stream);
    Ok(())
}

/// Once it returns, no call uses the handle any more.
pub fn detach(parts: &Parts, handle: StreamHandle) -> Result<()> {
    let resolved = identify_own(parts, handle)?;
    parts.streams.detach(&resolved)?;
    follow_attachment(parts, &resolved.stream);
    Ok(())
}

fn identify_own(parts: &Parts, handle: StreamHandle) -> Result<ResolvedStream> {
    let resolved = parts.streams.identify(parts.id.index, handle)?;
    check_home(parts, &resolved.stream).map(|()| resolved)
}

fn follow_attachment(parts: &Parts, named: &Stream) {
    let heaps = parts.pools.heaps();
    for id in parts.pools.heaps_on(named.handle) {
        let Some(stream) = heaps.reopen(id).map(|heap| heap.stream().clone()) else { continue };
        let attachment = stream.attachment();
        let Some(mut heap) = heaps.reopen(id) else { continue };
        let (order, follows_a_stream) = (heap.order(), heap.order().follows_a_stream());
        let is_detached = matches!(*attachment, Attachment::Detached(_));
        let is_attached = matches!(*attachment, Attachment::Attached { .. });
        if is_detached || (is_attached && heap.may_be_a_dead_streams()) {
            heap.close(if follows_a_stream { Order::Orphan } else { order });
            drop((heap, attachment));
            heaps.wait_for_visitors(id);
            if is_detached {
                cover_last_frees(parts, id, named);
            }
            continue;
        }
        if follows_a_stream && order != Order::of(&stream) {
            heap.set_order(Order::of(&stream));
        }
        heap.void_shortcuts();
    }
}

/// The heap is closed. The stream's own hold would not do: another thread may have freed a block
/// since that was recorded.
fn cover_last_frees(parts: &Parts, id: HeapId, stream: &Stream) {
    stream.while_eager(|| fencing::fence_late(parts, id, stream));
    if let Some(mut heap) = parts.pools.heaps().reopen(id) {
        heap.timeline_mut().close(Hold::until_drained(&stream.context));
    }
    parts.pools.forget_handle(id);
}
