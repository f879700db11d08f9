//! The streams that parked blocks are copied on, and the order between those and the program's.

use std::sync::Arc;
use std::time::Duration;

use crate::device::Device;
use crate::driver::{CaptureStatus, Transfer};
use crate::error::{Error, Result};
use crate::order::{Barrier, Hold, Stream};
use crate::units::StreamHandle;

const POLL: Duration = Duration::from_micros(100);

/// The stream that a call has named. It is alive until the call returns.
pub struct Caller<'a> {
    pub device: &'a Device,
    pub stream: Arc<Stream>,
    /// It is in no capture.
    pub is_eager: bool,
}

impl<'a> Caller<'a> {
    pub fn on(device: &'a Device, handle: StreamHandle) -> Result<Caller<'a>> {
        let resolved = device.resolve(handle)?;
        let is_eager = resolved.status == CaptureStatus::None;
        Ok(Caller { device, stream: resolved.stream, is_eager })
    }

    /// Refuses what has no order, or is on another GPU.
    pub fn named(device: &'a Device, handle: StreamHandle) -> Result<Caller<'a>> {
        let caller = Caller::on(device, handle)?;
        if handle == StreamHandle::NONE || caller.stream.context.handle.device != device.id.index {
            let message = format!("a parked block needs a stream of its own GPU, {}", device.id);
            return Err(Error::invalid_argument(message));
        }
        Ok(caller)
    }

    /// The end of the work that it has queued.
    pub(super) fn now(&self) -> Result<Point> {
        if !self.is_eager {
            return Err(Error::invalid_state(
                "a block cannot be parked on a capturing stream, since the graph keeps its address",
            ));
        }
        Ok(Point { hold: fence(&self.stream)?, owner: self.stream.clone(), is_a_copy: false })
    }

    /// Whether some stream can be made to wait for `point` now.
    pub(super) fn can_order(&self, point: &Point) -> bool {
        let is_source_safe = point.is_a_copy
            || self.device.driver.can_wait_across_streams()
            || (self.is_eager && point.is_of(&self.stream));
        (is_source_safe && point.hold.fence().is_some()) || point.hold.query()
    }

    /// Puts its later work after `point`. False if only a wait by the host can.
    pub(super) fn follow(&self, point: &Point) -> Result<bool> {
        if !point.is_a_copy && point.is_of(&self.stream) {
            return Ok(true);
        }
        if !(self.is_eager && self.can_order(point)) {
            return Ok(point.hold.query());
        }
        point.delay(&self.stream).map(|()| true)
    }
}

fn fence(stream: &Stream) -> Result<Hold> {
    stream.context.enter().and_then(|_entry| stream.fence(Barrier::Make))
}

/// The end of some queued work.
#[derive(Clone)]
pub struct Point {
    hold: Hold,
    /// The program's stream that the work is on, or that the copy is made for.
    owner: Arc<Stream>,
    is_a_copy: bool,
}

impl Point {
    pub(super) fn is_of(&self, stream: &Arc<Stream>) -> bool {
        Arc::ptr_eq(&self.owner, stream)
    }

    pub(super) fn owner(&self) -> &Arc<Stream> {
        &self.owner
    }

    /// Covers whatever copies a failure has left queued.
    pub(super) fn after_everything(owner: &Arc<Stream>) -> Point {
        Point { hold: Hold::until_drained(&owner.context), owner: owner.clone(), is_a_copy: true }
    }

    pub(super) fn is_passed(&self) -> bool {
        self.hold.query()
    }

    pub(super) fn has_an_event(&self) -> bool {
        self.hold.fence().is_some()
    }

    pub(super) fn is_same(&self, other: &Point) -> bool {
        self.hold.fence().zip(other.hold.fence()).is_some_and(|(a, b)| Arc::ptr_eq(a, b))
    }

    /// The point has an event, or has been seen to be passed.
    fn delay(&self, stream: &Stream) -> Result<()> {
        let Some(fence) = self.hold.fence().filter(|_| !self.hold.is_known_done()) else {
            return Ok(());
        };
        stream.context.enter().and_then(|_entry| fence.make_stream_wait(stream.handle))
    }

    /// Whether it was passed within `time`.
    pub(super) fn poll_for(&self, time: Duration) -> bool {
        let mut polls = 0..time.as_micros() / POLL.as_micros();
        while !self.is_passed() {
            if !self.has_an_event() || polls.next().is_none() {
                return false;
            }
            self.owner.context.driver.pause(POLL);
        }
        true
    }

    /// Blocks the host. It ends in a drain because that, unlike a poll, reports a broken GPU.
    pub fn wait(&self) -> Result<()> {
        if self.poll_for(Duration::from_secs(5)) { Ok(()) } else { self.owner.context.drain() }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Direction {
    ToHost,
    ToGpu,
}

/// A stream for each direction, since the bus carries both at once. They die with their context.
struct Lane {
    owner: Arc<Stream>,
    streams: [Option<Arc<Stream>>; 2],
    ends: [Option<Point>; 2],
}

/// Each of the program's streams has a lane to itself, so that none waits for another's work.
#[derive(Default)]
pub(super) struct Lanes(Vec<Lane>);

impl Lanes {
    /// Queues `transfers` behind each of `after`, which [can be ordered](Caller::can_order), and
    /// returns their end. If it fails, some may have been queued.
    pub fn copy(
        &mut self,
        (device, owner, direction): (&Device, &Arc<Stream>, Direction),
        after: &[Point],
        transfers: &[Transfer],
    ) -> Result<Point> {
        let stream = self.stream(device, owner, direction)?;
        let _entry = stream.context.enter()?;
        let queue = || {
            after.iter().try_for_each(|point| point.delay(&stream))?;
            transfers.iter().try_for_each(|&one| device.driver.queue_copy(one, stream.handle))?;
            Ok(Point { hold: fence(&stream)?, owner: owner.clone(), is_a_copy: true })
        };
        let queued = queue();
        let end = queued.clone().unwrap_or_else(|_| Point::after_everything(owner));
        self.lane_of(owner).ends[direction as usize] = Some(end);
        queued
    }

    pub fn stream(
        &mut self,
        device: &Device,
        owner: &Arc<Stream>,
        direction: Direction,
    ) -> Result<Arc<Stream>> {
        let known = &mut self.lane_of(owner).streams[direction as usize];
        if let Some(stream) = known {
            return Ok(stream.clone());
        }
        let _entry = owner.context.enter()?;
        let handle = device.driver.open_stream()?;
        let opened = device.resolve(handle).inspect_err(|_| {
            // The first failure is the one to report.
            let _ = device.driver.close_stream(handle);
        })?;
        Ok(known.insert(opened.stream).clone())
    }

    /// Streams come and go, so an idle lane passes to a new one.
    fn lane_of(&mut self, owner: &Arc<Stream>) -> &mut Lane {
        if let Some(own) = self.0.iter().position(|lane| Arc::ptr_eq(&lane.owner, owner)) {
            return &mut self.0[own];
        }
        self.0.retain(|lane| lane.owner.context.is_alive());
        let is_free = |lane: &Lane| {
            Arc::ptr_eq(&lane.owner.context, &owner.context)
                && lane.ends.iter().flatten().all(Point::is_passed)
        };
        let index = self.0.iter().position(is_free).unwrap_or_else(|| {
            self.0.push(Lane { owner: owner.clone(), streams: [None, None], ends: [None, None] });
            self.0.len() - 1
        });
        self.0[index].owner = owner.clone();
        &mut self.0[index]
    }
}
