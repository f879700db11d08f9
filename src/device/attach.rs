//! Attaching and detaching streams, and bringing their heaps into line.

use super::parts::Parts;
use super::route::check_home;
use crate::error::Result;
use crate::heap::Order;
use crate::order::{Attachment, ResolvedStream};
use crate::units::StreamHandle;

pub fn attach(parts: &Parts, handle: StreamHandle, announces_captures: bool) -> Result<()> {
    parts.streams.attach(&identify_own(parts, handle)?.stream, announces_captures)?;
    follow_attachment(parts, handle);
    Ok(())
}

/// Once it returns, no call uses the handle any more.
pub fn detach(parts: &Parts, handle: StreamHandle) -> Result<()> {
    parts.streams.detach(&identify_own(parts, handle)?)?;
    follow_attachment(parts, handle);
    Ok(())
}

fn identify_own(parts: &Parts, handle: StreamHandle) -> Result<ResolvedStream> {
    let resolved = parts.streams.identify(parts.id.index, handle)?;
    check_home(parts, &resolved.stream).map(|()| resolved)
}

fn follow_attachment(parts: &Parts, handle: StreamHandle) {
    let heaps = parts.pools.heaps();
    for id in parts.pools.heaps_on(handle) {
        let Some(stream) = heaps.reopen(id).map(|heap| heap.stream().clone()) else { continue };
        let attachment = stream.attachment();
        let Some(mut heap) = heaps.reopen(id) else { continue };
        let (order, follows_a_stream) = (heap.order(), heap.order().follows_a_stream());
        let has_lost_stream = match &*attachment {
            Attachment::Detached(hold) => {
                heap.timeline_mut().close(hold.clone());
                true
            }
            Attachment::Attached { .. } => heap.may_be_a_dead_streams(),
            Attachment::Plain => false,
        };
        if has_lost_stream {
            heap.close(if follows_a_stream { Order::Orphan } else { order });
            drop((heap, attachment));
            heaps.wait_for_visitors(id);
        } else if follows_a_stream && order != Order::of(&stream) {
            heap.set_order(Order::of(&stream));
            heap.void_shortcuts();
        }
    }
}
