//! The thread that gives a GPU's cache back when the process is idle, or when a neighbour asks.
//! It runs only while an option needs it.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::overflow_watch::OverflowWatch;
use super::settings::Settings;
use crate::device::{Device, Keep, Occasion, Trim};
use crate::driver::system::{BackgroundWork, warn};
use crate::neighbours::{Asker, Seat, Visitor};
use crate::policy::tuning::{
    ASKS_BEFORE_FAILING, IDLE_FOR_A_DRAIN, LONGEST_NAP, LOOKS_PER_IDLE_TIME, NEIGHBOUR_SILENCE,
    RELEASED_AT_A_TIME,
};
use crate::stats::Gauge;

/// One GPU's dealings with its neighbours and its thread.
#[derive(Default)]
pub(super) struct Caretaker {
    state: Mutex<State>,
    asker: Asker,
    overflow_watch: Arc<OverflowWatch>,
}

#[derive(Default)]
struct State {
    is_running: bool,
    seat: Option<Arc<Seat>>,
}

impl Caretaker {
    /// Starts or stops listening, and starts the thread, as the options now say.
    pub fn follow(self: &Arc<Self>, device: &Arc<Device>, settings: &Arc<Settings>) {
        let (Ok(options), true) = (settings.options(), device.id.kind.is_gpu()) else { return };
        let mut state = self.state.lock();
        if !options.neighbours {
            state.seat = None;
        } else if state.seat.is_none() {
            let uuid = Some(device.properties.uuid).filter(|&uuid| uuid != 0);
            state.seat = uuid.and_then(Seat::take).map(Arc::new);
            if state.seat.is_none() {
                warn(format_args!(
                    "other processes cannot reach this one to ask for {}'s memory",
                    device.id
                ));
            }
        }
        if !state.is_running && (state.seat.is_some() || options.idle_release_ms > 0) {
            let (own, device, settings) = (self.clone(), Arc::downgrade(device), settings.clone());
            let thread = std::thread::Builder::new().name("vralloc-idle".into());
            let started = thread.spawn(move || own.run(&device, &settings));
            let started = started.inspect_err(|cause| {
                warn(format_args!("the cache will not be given back: {cause}"))
            });
            state.is_running = started.is_ok();
        }
    }

    pub fn note_overflow(&self, device: &Arc<Device>) {
        self.overflow_watch.note_overflow(device);
    }

    /// Asks the neighbours for memory and then runs `retry`, which says whether it was enough.
    /// A caller with another way out does not ask while that has lately been no use.
    pub fn ask(&self, device: &Device, is_last_hope: bool, mut retry: impl FnMut() -> bool) {
        if !is_last_hope && self.asker.is_paused() {
            return;
        }
        let (start, own_seat) =
            (Instant::now(), self.state.lock().seat.as_deref().map(Seat::number));
        for _ in 0..if is_last_hope { ASKS_BEFORE_FAILING } else { 1 } {
            let has_neighbours = Asker::ask(device.properties.uuid, own_seat);
            if has_neighbours && retry() {
                return;
            }
            if !has_neighbours || start.elapsed() > NEIGHBOUR_SILENCE {
                break;
            }
        }
        self.asker.pause_after(start);
    }

    fn run(&self, device: &Weak<Device>, settings: &Settings) {
        let mut activity = Activity::new();
        loop {
            let mut state = self.state.lock();
            let idle_ms = settings.options().map_or(0, |options| options.idle_release_ms);
            let (idle_time, seat) = (Duration::from_millis(idle_ms), state.seat.clone());
            if device.strong_count() == 0 || (seat.is_none() && idle_ms == 0) {
                return *state = State::default();
            }
            drop(state);
            let nap = if idle_ms == 0 {
                LONGEST_NAP
            } else {
                LONGEST_NAP.min(idle_time / LOOKS_PER_IDLE_TIME)
            };
            let visitors = seat.map(|seat| seat.visitors(nap)).unwrap_or_else(|| {
                std::thread::sleep(nap);
                Vec::new()
            });
            let Some(device) = device.upgrade() else { continue };
            let _work = BackgroundWork::begin();
            if !visitors.is_empty() && self.state.lock().seat.is_some() {
                serve(&device, &visitors);
            }
            if idle_ms > 0 && activity.has_gone_idle(&device, idle_time) {
                // What the driver refuses is offered again at the next trim.
                let _ = device.trim(None, Trim::to(0));
            }
        }
    }
}

/// Changes with every allocation and free.
fn calls_so_far(device: &Device) -> u64 {
    let blocks = device.stats()[Gauge::Allocation];
    blocks.allocated.wrapping_add(blocks.freed)
}

struct Activity {
    calls: u64,
    /// When that count was first seen, or the cache was last given back.
    since: Instant,
}

impl Activity {
    fn new() -> Activity {
        Activity { calls: 0, since: Instant::now() }
    }

    /// True once in each `idle_time`, since frees that were pending may have finished meanwhile.
    fn has_gone_idle(&mut self, device: &Device, idle_time: Duration) -> bool {
        let calls = calls_so_far(device);
        let is_idle = calls == self.calls && self.since.elapsed() >= idle_time;
        if is_idle || calls != self.calls {
            *self = Activity { calls, since: Instant::now() };
        }
        is_idle && device.has_idle_pages()
    }
}

/// Gives back all idle device memory, a part at a time, so that `visitors` hear of the progress.
fn serve(device: &Device, visitors: &[Visitor]) {
    let give_back = |occasion| {
        let keep = || device.reserved_bytes().saturating_sub(RELEASED_AT_A_TIME);
        let trim =
            |goal| device.trim(None, Trim { keep: Keep::AtMost(goal), occasion, ..Trim::FOR_ROOM });
        let mut goal = keep();
        while trim(goal).is_ok() && device.reserved_bytes() <= goal && goal > 0 {
            if visitors.iter().filter(|visitor| visitor.keep_waiting()).count() == 0 {
                break;
            }
            goal = keep();
        }
    };
    let calls = calls_so_far(device);
    give_back(Occasion::Background);
    if device.has_idle_pages() {
        // The rest needs a wait for the whole device, which would hold up a program that is busy.
        std::thread::sleep(IDLE_FOR_A_DRAIN);
        if calls_so_far(device) == calls {
            give_back(Trim::FOR_ROOM.occasion);
        }
    }
}
