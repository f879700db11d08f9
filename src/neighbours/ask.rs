//! The side that asks.

use std::os::fd::OwnedFd;
use std::time::Instant;

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};

use super::seat::{SEATS, knock, wait_for_any};
use crate::policy::tuning::{NEIGHBOUR_SILENCE, NEIGHBOURS_IN_ALL, PAUSE_PER_ASKING};

#[derive(Default)]
pub struct Asker {
    /// Until then, only a request that would otherwise fail asks again.
    paused_until: Mutex<Option<Instant>>,
}

impl Asker {
    /// Whether asking has lately brought too little. A job that overflows in every step then spends
    /// only a small share of its time on it.
    pub fn is_paused(&self) -> bool {
        self.paused_until.lock().is_some_and(|until| Instant::now() < until)
    }

    /// Follows an [`Asker::ask`] that began at `start` and was not enough.
    pub fn pause_after(&self, start: Instant) {
        *self.paused_until.lock() = Some(Instant::now() + start.elapsed() * PAUSE_PER_ASKING);
    }

    /// Asks all at once, and waits while any is giving memory back. False if there is no neighbour.
    pub fn ask(gpu: u128, own_seat: Option<u32>) -> bool {
        let others = (0..SEATS).filter(|&seat| Some(seat) != own_seat);
        let mut waited_for: Vec<OwnedFd> = others.filter_map(|seat| knock(gpu, seat)).collect();
        let has_any = !waited_for.is_empty();
        let start = Instant::now();
        let mut deadline = start + NEIGHBOUR_SILENCE;
        while let Some(left) = deadline.checked_duration_since(Instant::now())
            && !waited_for.is_empty()
        {
            wait_for_any(waited_for.iter(), left);
            waited_for.retain(|socket| match net::recv(socket, &mut [0], RecvFlags::empty()) {
                Ok((1.., _)) => {
                    deadline = (Instant::now() + NEIGHBOUR_SILENCE).min(start + NEIGHBOURS_IN_ALL);
                    true
                }
                outcome => outcome == Err(Errno::AGAIN),
            });
        }
        has_any
    }
}
