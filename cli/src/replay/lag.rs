//! When the simulated GPU finishes its work. A trace holds no kernels, so each free or use is
//! taken to follow some work on its stream, which finishes a fixed number of calls later.

use std::collections::VecDeque;
use std::sync::Arc;

use vralloc::driver::sim::Sim;
use vralloc::units::StreamHandle;

/// In nanoseconds of a trace's own time. A program that pauses this long is taken to be waiting for
/// the GPU, or to have left it idle.
const LONGEST_DELAY: u64 = 100_000_000;
/// Calls share kernels, this many to the length of the lag, so that simulating them costs little.
const KERNELS_PER_LAG: u64 = 16;

pub struct Lag {
    pub sim: Arc<Sim>,
    calls_behind: u64,
    now: Moment,
    streams: Vec<Progress>,
    /// Unfinished kernels, oldest first, with their streams. Those of paced streams are not here.
    kernels: VecDeque<(Moment, usize)>,
}

#[derive(Clone, Copy, Default)]
struct Moment {
    call: u64,
    time: u64,
}

struct Progress {
    handle: StreamHandle,
    is_paced: bool,
    unfinished: usize,
    /// The call at which its last kernel was queued.
    last_call: u64,
}

impl Lag {
    pub fn new(sim: Arc<Sim>, calls_behind: u64) -> Lag {
        let (streams, kernels) = (Vec::new(), VecDeque::new());
        Lag { sim, calls_behind, now: Moment::default(), streams, kernels }
    }

    pub fn add_stream(&mut self, is_paced: bool) -> StreamHandle {
        let handle = self.sim.create_stream(0);
        self.streams.push(Progress { handle, is_paced, unfinished: 0, last_call: 0 });
        handle
    }

    /// Moves on to the next call, finishing the work that is due.
    pub fn tick(&mut self, time: u64) {
        self.now = Moment { call: self.now.call + 1, time };
        while let Some(&(queued, stream)) = self.kernels.front()
            && (self.now.call - queued.call >= self.calls_behind
                // Times start again with each pass.
                || time.abs_diff(queued.time) >= LONGEST_DELAY)
        {
            self.kernels.pop_front();
            self.finish_oldest(stream);
        }
    }

    pub fn queue_work(&mut self, stream: usize) {
        let progress = &mut self.streams[stream];
        let is_recent = self.now.call - progress.last_call <= self.calls_behind / KERNELS_PER_LAG;
        if self.calls_behind == 0 || (is_recent && progress.unfinished > 0 && !progress.is_paced) {
            return;
        }
        self.sim.enqueue(progress.handle);
        (progress.unfinished, progress.last_call) = (progress.unfinished + 1, self.now.call);
        if !progress.is_paced {
            self.kernels.push_back((self.now, stream));
        }
    }

    /// Finishes the work of one stream, or else of all. Paced streams keep to the trace's own word.
    pub fn wait(&mut self, only_for: Option<usize>) {
        for (queued, stream) in std::mem::take(&mut self.kernels) {
            if only_for.is_none_or(|wanted| wanted == stream) {
                self.finish_oldest(stream);
            } else {
                self.kernels.push_back((queued, stream));
            }
        }
    }

    pub fn finish_oldest(&mut self, stream: usize) {
        let progress = &mut self.streams[stream];
        progress.unfinished = progress.unfinished.saturating_sub(1);
        self.sim.advance(progress.handle, progress.unfinished);
    }
}
