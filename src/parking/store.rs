//! The pinned memory that holds copies of parked blocks.
//!
//! Pinning is slow, so it is kept until a trim. It is handed out in chunks of one size, of which a
//! copy takes any, so it cannot fragment.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::lanes::Point;
use crate::device::Device;
use crate::driver::{Pinned, Transfer};
use crate::error::Result;
use crate::order::{Context, Stream};
use crate::units::{Address, MIB, Span};

const CHUNK: u64 = MIB;
/// What one driver call pins, at least if the cap allows, and at most.
const SLAB: (u64, u64) = (64 * MIB, 256 * MIB);
/// How long a trim waits for the last copy from a slab.
const COPY_WAIT: Duration = Duration::from_millis(200);

/// One allocation from the driver, which dies with its context.
struct Slab {
    memory: Pinned,
    context: Arc<Context>,
}

struct Chunk {
    start: Address,
    slab: Arc<Slab>,
}

pub(super) struct HostCopy {
    chunks: Vec<Chunk>,
    /// The end of the last copy to or from it.
    pub last: Point,
}

impl HostCopy {
    /// The copies from a block to here. One copy cannot cross from one slab to the next.
    pub fn transfers_from(&self, block: Span) -> Vec<Transfer> {
        let adjoin =
            |a: &Chunk, b: &Chunk| a.start + CHUNK == b.start && Arc::ptr_eq(&a.slab, &b.slab);
        let mut from = block.start;
        let transfer = |run: &[Chunk]| {
            let len = (run.len() as u64 * CHUNK).min(block.end() - from);
            from = from + len;
            Transfer { from: from - len, to: run[0].start, len }
        };
        self.chunks.chunk_by(adjoin).map(transfer).collect()
    }

    pub fn is_lost(&self) -> bool {
        let mut runs = self.chunks.chunk_by(|a, b| Arc::ptr_eq(&a.slab, &b.slab));
        runs.any(|run| !run[0].slab.context.is_alive())
    }
}

#[derive(Default)]
pub(super) struct Store {
    slabs: Vec<Arc<Slab>>,
    /// With the end of the last copy that used each.
    idle: BTreeMap<Address, (Chunk, Option<Point>)>,
}

impl Store {
    /// Room for `bytes`, and the points that a copy to there must follow. Those are all of the same
    /// owner as `last`, or passed.
    pub fn take(
        &mut self,
        device: &Device,
        bytes: u64,
        last: &Point,
    ) -> Result<(HostCopy, Vec<Point>)> {
        self.forget_dead_slabs(device);
        let count = bytes.div_ceil(CHUNK) as usize;
        let mut starts = self.usable(last.owner(), count);
        while starts.len() < count {
            let slab = self.grow(device, last.owner(), (count - starts.len()) as u64 * CHUNK)?;
            starts.extend(chunk_starts(slab).take(count - starts.len()));
        }
        let taken = starts.iter().filter_map(|start| self.idle.remove(start));
        let (chunks, after): (Vec<Chunk>, Vec<Option<Point>>) = taken.unzip();
        let mut after: Vec<Point> = after.into_iter().flatten().collect();
        after.dedup_by(|a, b| a.is_same(b));
        Ok((HostCopy { chunks, last: last.clone() }, after))
    }

    pub fn put_back(&mut self, HostCopy { chunks, last }: HostCopy) {
        let alive = chunks.into_iter().filter(|chunk| !chunk.slab.context.is_known_dead());
        self.idle.extend(alive.map(|chunk| (chunk.start, (chunk, Some(last.clone())))));
    }

    /// The lowest, since neighbours need only one copy.
    fn usable(&self, owner: &Arc<Stream>, count: usize) -> Vec<Address> {
        let mut busy: Option<&Point> = None;
        let usable = self.idle.iter().filter(|(_, (_, last))| {
            let Some(last) = last else { return true };
            let is_usable = (last.is_of(owner) && last.has_an_event())
                || (!busy.is_some_and(|busy| busy.is_same(last)) && last.is_passed());
            busy = (!is_usable).then_some(last);
            is_usable
        });
        usable.map(|(&start, _)| start).take(count).collect()
    }

    fn grow(&mut self, device: &Device, owner: &Stream, missing: u64) -> Result<Span> {
        let count = |len: u64| device.count_parking_memory(len as i64).map(|()| len);
        let _entry = owner.context.enter()?;
        let len = count(missing.clamp(SLAB.0, SLAB.1)).or_else(|_| count(missing.min(SLAB.1)))?;
        let memory = device.driver.pin(len).inspect_err(|_| uncount(device, len))?;
        let span = memory.span;
        let slab = Arc::new(Slab { memory, context: owner.context.clone() });
        let chunks = chunk_starts(span).map(|start| Chunk { start, slab: slab.clone() });
        self.idle.extend(chunks.map(|chunk| (chunk.start, (chunk, None))));
        self.slabs.push(slab);
        Ok(span)
    }

    fn forget_dead_slabs(&mut self, device: &Device) {
        // Slabs of one context follow each other, and the driver is asked once for those.
        for run in self.slabs.chunk_by(|a, b| Arc::ptr_eq(&a.context, &b.context)) {
            run[0].context.is_alive();
        }
        for slab in self.slabs.extract_if(.., |slab| slab.context.is_known_dead()) {
            self.idle.retain(|_, (chunk, _)| !Arc::ptr_eq(&chunk.slab, &slab));
            uncount(device, slab.memory.span.len);
        }
    }

    /// Takes out the slabs that hold no copy.
    pub fn take_idle_slabs(&mut self, device: &Device) -> IdleSlabs {
        self.forget_dead_slabs(device);
        let (mut taken, idle) = (Vec::new(), &mut self.idle);
        self.slabs.retain(|slab| {
            let range = slab.memory.span.start..slab.memory.span.end();
            let is_idle = idle.range(range.clone()).count() as u64 * CHUNK == slab.memory.span.len;
            if is_idle {
                taken.push((slab.clone(), idle.extract_if(range, |_, _| true).collect()));
            }
            !is_idle
        });
        IdleSlabs(taken)
    }

    pub fn keep(&mut self, IdleSlabs(slabs): IdleSlabs) {
        for (slab, chunks) in slabs {
            self.slabs.push(slab);
            self.idle.extend(chunks);
        }
    }
}

fn chunk_starts(slab: Span) -> impl Iterator<Item = Address> {
    (0..slab.len / CHUNK).map(move |index| slab.start + index * CHUNK)
}

fn uncount(device: &Device, len: u64) {
    device.count_parking_memory(-(len as i64)).expect("only a rise can be refused");
}

type IdleChunks = Vec<(Address, (Chunk, Option<Point>))>;

pub struct IdleSlabs(Vec<(Arc<Slab>, IdleChunks)>);

impl IdleSlabs {
    /// Returns whether it has released any. It may block the host, so no lock is held. What is still
    /// in use, or the driver refuses, stays.
    pub fn release(&mut self, device: &Device) -> bool {
        let (before, mut wait) = (self.0.len(), COPY_WAIT);
        self.0.retain(|(slab, chunks)| {
            let mut points = chunks.iter().filter_map(|(_, (_, last))| last.as_ref());
            let is_over = |last: &Point| match last.has_an_event() {
                true => last.poll_for(wait),
                false => last.wait().is_ok(),
            };
            if !points.all(is_over) {
                wait = Duration::ZERO;
                return true;
            }
            let free = |_entry| device.driver.unpin(&slab.memory);
            slab.context
                .enter()
                .and_then(free)
                .map(|()| uncount(device, slab.memory.span.len))
                .is_err()
        });
        self.0.len() < before
    }
}
