//! A first pass over a trace. It makes no call on an allocator, so a file that is malformed or
//! past a limit is refused at the speed of reading it.

use anyhow::Result;

use crate::file::Trace;
use crate::input::Action;

/// Calls are numbered from 1.
#[derive(Default)]
pub struct Extent {
    pub calls: u64,
    pub steps: u64,
    /// The calls before the end of the last step.
    pub last_step_call: u64,
    pub last_allocation_call: u64,
    pub peak_live_bytes: u64,
    pub peak_live_blocks: u64,
    /// The first call that reaches the peak of live bytes.
    pub peak_call: u64,
}

impl Extent {
    pub fn of(trace: &mut Trace) -> Result<Extent> {
        let (mut extent, mut live) = (Extent::default(), 0);
        trace.pass("reading", |event| {
            extent.calls += u64::from(event.action.is_call());
            match event.action {
                Action::Allocate { block, bytes, .. } => {
                    live += bytes;
                    extent.last_allocation_call = extent.calls;
                    extent.peak_live_blocks = extent.peak_live_blocks.max(block as u64 + 1);
                    if live > extent.peak_live_bytes {
                        (extent.peak_live_bytes, extent.peak_call) = (live, extent.calls);
                    }
                }
                Action::Free { bytes, .. } => live -= bytes,
                Action::Step => {
                    (extent.steps, extent.last_step_call) = (extent.steps + 1, extent.calls)
                }
                _ => {}
            }
            Ok(())
        })?;
        Ok(extent)
    }
}
