//! Waiting for a whole context, for frees that no fence covers.

use std::sync::Arc;
use std::time::Instant;

use super::parts::Parts;
use crate::error::Result;
use crate::heap::Order;
use crate::order::{Context, Hold, add_contexts};
use crate::policy::tuning::{DRAIN_WAIT, POLL_PAUSE};
use crate::pools::HeapId;

/// Drains for the frees of `heaps`. The caller holds no turn and visits no heap.
///
/// A plain stream's last frees need a drain only because it may have been destroyed. It may as well
/// be waiting for this thread, so that drain runs aside. Returns those that this call has started.
pub fn begin(parts: &Parts, heaps: &[HeapId]) -> Result<Vec<Hold>> {
    let (at_once, mut of_plain) = cover(parts, heaps);
    parts.drain(&at_once)?;
    of_plain.retain(|context| !at_once.iter().any(|drained| Arc::ptr_eq(drained, context)));
    let start = |context: &Arc<Context>| {
        Some(Hold::until_drained(context)).filter(|_| parts.drain_aside(context))
    };
    Ok(of_plain.iter().filter_map(start).collect())
}

/// Like [`begin`], and gives the drains aside the time that they need on an idle device.
pub fn briefly(parts: &Parts, heaps: &[HeapId]) -> Result<()> {
    let (aside, start) = (begin(parts, heaps)?, Instant::now());
    while !aside.iter().all(Hold::is_known_done) && start.elapsed() < DRAIN_WAIT {
        parts.driver.pause(POLL_PAUSE);
    }
    Ok(())
}

/// Leaves the unfenced frees of `heaps` to the next drain. Returns the contexts to drain at once,
/// and those that only plain streams need drained.
fn cover(parts: &Parts, heaps: &[HeapId]) -> (Vec<Arc<Context>>, Vec<Arc<Context>>) {
    let (mut at_once, mut of_plain) = (Vec::new(), Vec::new());
    let is_open = |hold: &&Hold| !hold.is_known_done();
    for mut heap in heaps.iter().filter_map(|&id| parts.pools.heaps().reopen(id)) {
        if heap.order() != Order::Graph {
            let drain = Hold::until_drained(&heap.stream().context);
            heap.timeline_mut().close(drain);
        }
        let holds = heap.pending().passing_holds().filter(is_open);
        add_contexts(&mut at_once, holds.filter_map(Hold::context_to_drain));
        let closing = heap.timeline().closing_hold().filter(is_open);
        let is_plain = heap.stream().announces_captures().is_none();
        let contexts = if is_plain { &mut of_plain } else { &mut at_once };
        add_contexts(contexts, closing.and_then(Hold::context_to_drain));
    }
    (at_once, of_plain)
}
