//! One stream gets memory that another has freed, while that one's work on it is still queued.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use vralloc::driver::EventHandle;
use vralloc::stats::Counter;
use vralloc::units::{MIB, Span, StreamHandle};

use crate::check::gpu::{Gpu, happens_within};
use crate::check::outcome::Outcome;
use crate::check::plan::Strategy;

/// The memory that changes streams.
const CONTESTED: u64 = 16 * MIB;
/// A gate then opens by itself, so a call that waits for the held stream does not deadlock.
const LONGEST_HOLD: Duration = Duration::from_secs(3);
/// Far more than a fill takes, if nothing holds it back.
const HEAD_START: Duration = Duration::from_millis(100);
const OLD_BYTE: u8 = 0x0d;
const NEW_BYTE: u8 = 0xe3;

pub fn check(gpu: &Gpu, strategy: Strategy) -> Result<String> {
    // Pages must move out of two holes, so they are mapped twice under the queued work.
    let holes = if strategy == Strategy::Pages { 2 } else { 1 };
    let len = CONTESTED / u64::from(holes);
    // The limit leaves the second stream no other memory to take.
    let pool = gpu.pool_with(strategy, &format!("limit:{}", 2 * CONTESTED))?;
    let (slow, fast, aside) = (gpu.stream()?, gpu.stream()?, gpu.pool(strategy)?);
    let mut blocks = Vec::new();
    for seed in 0..holes {
        let (block, kept) = (gpu.allocate(pool, len, slow)?, gpu.allocate(pool, len, slow)?);
        let copy = gpu.allocate(aside, len, slow)?;
        // The first fill or copy of its kind may load code, which waits for the whole GPU.
        gpu.fill(block, 0, slow)?;
        gpu.copy(block, copy, slow)?;
        gpu.finish(slow)?;
        gpu.write(block, seed)?;
        gpu.write(kept, holes + seed)?;
        blocks.push((seed, block, kept, copy));
    }

    let gate = Gate::shut(gpu, slow)?;
    let (_, _, _, unused) = blocks[0];
    if !fills_within(gpu, unused, fast, LONGEST_HOLD / 3)? {
        bail!(Outcome::Skipped("the GPU runs no stream while another waits".into()));
    }
    for &(_, block, _, copy) in &blocks {
        gpu.copy(block, copy, slow)?;
        gpu.fill(block, OLD_BYTE, slow)?;
        gpu.free(block)?;
    }
    let queued = mark(gpu, slow)?;
    let host_waits = || gpu.device().stats()[Counter::HostWaits];
    let (was_behind_at_first, earlier_waits) = (gate.holds_back(gpu, queued)?, host_waits());
    let taken = gpu.allocate(pool, CONTESTED, fast)?;
    fills_within(gpu, taken, fast, HEAD_START)?;
    let was_behind = gate.holds_back(gpu, queued)?;
    drop(gate);
    gpu.finish(slow)?;
    gpu.finish(fast)?;

    for (seed, _, kept, copy) in blocks {
        gpu.expect(copy, seed, "what the first stream read before its free")?;
        gpu.expect(kept, holes + seed, "a block beside the freed one")?;
    }
    gpu.expect_filled(taken, NEW_BYTE, "the second stream's block")?;
    if !was_behind {
        // Where one stream cannot safely wait for another, the allocator waits until the gate opens.
        let has_waited = was_behind_at_first && host_waits() > earlier_waits;
        let reason = "the driver made the host wait, so no stream was behind";
        ensure!(has_waited, Outcome::Skipped(reason.into()));
        return Ok("the host waited for memory from a stream that was behind".to_owned());
    }
    let stats = gpu.stats(pool)?;
    let moves = stats[Counter::PageMoves];
    ensure!(stats[Counter::StreamWaits] > 0, "the second stream was not told to wait");
    ensure!(strategy != Strategy::Pages || moves > 0, "no page moved");
    Ok(match moves {
        0 => "a stream waited for memory from one that was behind".to_owned(),
        _ => format!("a stream waited for {moves} pages, moved from one that was behind"),
    })
}

/// Holds back the later work of a stream, until it is dropped.
struct Gate {
    /// A host function on the stream waits for this channel to close.
    _sender: Sender<()>,
    has_opened: Arc<AtomicBool>,
}

impl Gate {
    fn shut(gpu: &Gpu, stream: StreamHandle) -> Result<Gate> {
        let (sender, receiver) = mpsc::channel();
        let gate = Gate { _sender: sender, has_opened: Arc::default() };
        let has_opened = gate.has_opened.clone();
        let wait = move || {
            let _ = receiver.recv_timeout(LONGEST_HOLD);
            has_opened.store(true, Ordering::SeqCst);
        };
        gpu.with_queue(|queue| queue.call(wait, stream))?;
        Ok(gate)
    }

    /// Whether it is still shut. It fails if `event`, which is behind it, says otherwise.
    fn holds_back(&self, gpu: &Gpu, event: EventHandle) -> Result<bool> {
        let is_complete = gpu.with_driver(|driver| driver.is_complete(event))?;
        let is_shut = !self.has_opened.load(Ordering::SeqCst);
        ensure!(!(is_shut && is_complete), "an event completed before the work in front of it");
        Ok(is_shut)
    }
}

/// An event behind the work that `stream` has so far.
fn mark(gpu: &Gpu, stream: StreamHandle) -> Result<EventHandle> {
    gpu.with_driver(|driver| {
        let event = driver.create_event()?;
        driver.record(event, stream).map(|()| event)
    })
}

/// Queues a fill, and says whether it ran within `limit`.
fn fills_within(gpu: &Gpu, block: Span, stream: StreamHandle, limit: Duration) -> Result<bool> {
    gpu.fill(block, NEW_BYTE, stream)?;
    let filled = mark(gpu, stream)?;
    happens_within(limit, || gpu.with_driver(|driver| driver.is_complete(filled)))
}
