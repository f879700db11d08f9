//! Spaces out the looks for idle memory that follow a program's waits. With many holes or streams a
//! look is slow, and some programs wait all the time.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// So many looks in a row must have been in vain before any is left out.
const PATIENCE: u32 = 16;
/// From then on they take one part in so many of the program's time.
const TIME_PER_LOOK: u32 = 50;
/// A quicker look is not felt beside the wait that it follows.
const SLOW_LOOK: Duration = Duration::from_micros(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

pub struct Looks(Mutex<History>);

struct History {
    next: Instant,
    returns: u64,
    in_vain: u32,
}

impl Looks {
    pub fn new() -> Self {
        Self(Mutex::new(History { next: Instant::now(), returns: 0, in_vain: 0 }))
    }

    /// `look` says how often the pool has given memory back so far.
    pub fn run(&self, look: impl FnOnce() -> u64) {
        let started = Instant::now();
        if started < self.0.lock().next {
            return;
        }
        let returns = look();
        let (taken, mut history) = (started.elapsed(), self.0.lock());
        let was_in_vain = std::mem::replace(&mut history.returns, returns) == returns;
        history.in_vain = if was_in_vain { history.in_vain.saturating_add(1) } else { 0 };
        if history.in_vain >= PATIENCE && taken > SLOW_LOOK {
            history.next = started + (taken * TIME_PER_LOOK).min(LONGEST_PAUSE);
        }
    }
}
