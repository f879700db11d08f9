//! Attaching and detaching streams, and bringing their heaps into line.

use super::fencing;
use super::route::check_home;
use crate::error::Result;
use crate::heap::Order;
use crate::order::{Attachment, Hold, ResolvedStream, Stream, Streams};
use crate::pools::{HeapId, Pools};
use crate::units::StreamHandle;

pub fn attach(
    streams: &Streams,
    pools: &Pools,
    handle: StreamHandle,
    announces_captures: bool,
) -> Result<()> {
    let resolved = identify_own(streams, handle)?;
    streams.attach(&resolved.stream, announces_captures)?;
    follow_attachment(pools, &resolved.stream);
    Ok(())
}

/// Once it returns, no call uses the handle any more.
pub fn detach(streams: &Streams, pools: &Pools, handle: StreamHandle) -> Result<()> {
    let resolved = identify_own(streams, handle)?;
    streams.detach(&resolved)?;
    follow_attachment(pools, &resolved.stream);
    Ok(())
}

fn identify_own(streams: &Streams, handle: StreamHandle) -> Result<ResolvedStream> {
    let resolved = streams.identify(streams.device().index, handle)?;
    check_home(streams, &resolved.stream).map(|()| resolved)
}

fn follow_attachment(pools: &Pools, named: &Stream) {
    let heaps = pools.heaps();
    for id in pools.heaps_on(named.handle) {
        let Some(stream) = heaps.reopen(id).map(|heap| heap.stream().clone()) else { continue };
        let attachment = stream.attachment();
        let Some(mut heap) = heaps.reopen(id) else { continue };
        let (order, follows_a_stream) = (heap.order(), heap.order().follows_a_stream());
        let is_detached = matches!(*attachment, Attachment::Detached(_));
        let is_attached = matches!(*attachment, Attachment::Attached { .. });
        if is_detached || (is_attached && heap.has_anonymous_stream()) {
            heap.close(if follows_a_stream { Order::Orphan } else { order });
            drop((heap, attachment));
            heaps.wait_for_visitors(id);
            if is_detached {
                cover_last_frees(pools, id, named);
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
fn cover_last_frees(pools: &Pools, id: HeapId, stream: &Stream) {
    stream.while_eager(|| fencing::fence_late(pools, id, stream));
    if let Some(mut heap) = pools.heaps().reopen(id) {
        heap.timeline_mut().close(Hold::until_drained(&stream.context));
    }
    pools.forget_handle(id);
}
