//! Finds the holders that keep growing.
//!
//! The trace is cut into windows, of whole steps if it has steps. A holder's *floor* in a window is
//! the least that it held there. Working memory comes and goes above a level floor, and a leak
//! raises the floor from one window to the next.

use std::cmp::Reverse;

use anyhow::Result;
use foldhash::HashMap;
use vralloc::units::Size;

use super::{Extent, Holder};
use crate::file::Trace;
use crate::input::Action;

const MOST_WINDOWS: u64 = 16;
/// The first step builds the model, and three more are needed to see a floor rise twice.
const FEWEST_STEPS: u64 = 4;
/// Without steps, a window must be long enough for working memory to come and go within it.
const WINDOWS_WITHOUT_STEPS: u64 = 8;
/// Later holders count only towards the total, so that memory does not grow with the trace.
const MAX_HOLDERS: usize = 1 << 16;
const MAX_LEAKS: usize = 10;

pub struct Leak {
    pub holder: Holder,
    /// From the first window's floor to the last one's.
    pub growth_bytes: u64,
    /// Such as "50.00 MiB a step".
    pub rate: String,
}

pub struct Leaks {
    /// The fastest first.
    pub list: Vec<Leak>,
    /// One or two sentences on what was found, and how far to trust it.
    pub verdict: String,
}

/// Equal parts of the steps or calls from `start` to `end`.
struct Windows {
    is_by_step: bool,
    start: u64,
    end: u64,
    count: u64,
}

impl Windows {
    /// Leaves out the start, where a job builds up, and the end, where it frees everything.
    fn choose(extent: &Extent, inherited_calls: u64) -> Option<Windows> {
        let end = extent.last_allocation_call;
        let steps_cover_it = extent.last_step_call >= end / 4 * 3;
        if extent.steps >= FEWEST_STEPS && steps_cover_it {
            let count = MOST_WINDOWS.min(extent.steps - 1);
            // Whole steps, and equally many in each, so that the rate is exact.
            let start = extent.steps - (extent.steps - 1) / count * count;
            return Some(Windows { is_by_step: true, start, end: extent.steps, count });
        }
        let count = WINDOWS_WITHOUT_STEPS;
        let width = end.saturating_sub(inherited_calls) / (count + 1);
        let has_too_few_steps = extent.steps > 0 && steps_cover_it;
        (width > 0 && !has_too_few_steps).then(|| Windows {
            is_by_step: false,
            start: end - width * count,
            end,
            count,
        })
    }

    fn width(&self) -> u64 {
        (self.end - self.start) / self.count
    }

    fn rate(&self, growth_bytes: u64) -> String {
        let span = self.width() * (self.count - 1);
        if self.is_by_step {
            format!("{} a step", Size(growth_bytes.div_ceil(span)))
        } else {
            format!("{} every 100 calls", Size((growth_bytes * 100).div_ceil(span)))
        }
    }
}

#[derive(Default)]
struct Level {
    bytes: u64,
    floor: u64,
    floors: Vec<u64>,
}

impl Level {
    fn release(&mut self, bytes: u64) {
        self.bytes -= bytes;
        self.floor = self.floor.min(self.bytes);
    }

    /// Ends the first `closed` windows, and begins the next.
    fn next_window(&mut self, closed: usize) {
        if closed > 0 {
            // A holder that appears late held nothing in the windows before.
            self.floors.resize(closed - 1, 0);
            self.floors.push(self.floor);
        }
        self.floor = self.bytes;
    }

    /// How much the floor rose, if it rose often, hardly fell, and was still rising near the end.
    fn growth(&self) -> Option<u64> {
        let (floors, last) = (&self.floors, *self.floors.last()?);
        let gaps = floors.len() - 1;
        let rises = floors.windows(2).filter(|pair| pair[1] > pair[0]).count();
        let falls = floors.windows(2).filter(|pair| pair[1] < pair[0]).count();
        let is_steady = rises >= (gaps / 2).max(2) && falls <= gaps / 8;
        (is_steady && last > floors[gaps * 2 / 3] && last > floors[0]).then(|| last - floors[0])
    }
}

impl Leaks {
    pub fn find(trace: &mut Trace, extent: &Extent) -> Result<Leaks> {
        let Some(windows) = Windows::choose(extent, trace.source().inherited_calls()) else {
            let verdict = format!(
                "The trace is too short to show a leak. Record {FEWEST_STEPS} steps or more."
            );
            return Ok(Leaks { list: Vec::new(), verdict });
        };
        let (total, mut growing) = follow(trace, &windows)?;
        // A leak whose blocks all differ in tag or size shows only in the total.
        let unnamed = total.saturating_sub(growing.iter().map(|(_, bytes)| bytes).sum());
        if unnamed > total / 2 {
            growing.push((Holder::Many, unnamed));
        }
        growing.sort_by_key(|(holder, bytes)| (Reverse(*bytes), holder.clone()));
        let all: u64 = growing.iter().map(|(_, bytes)| bytes).sum();
        let verdict = match (all, windows.is_by_step) {
            (0, true) => "No holder keeps growing from step to step.".to_owned(),
            (0, false) => "No holder keeps growing through the trace.".to_owned(),
            (_, true) => format!("Memory that is kept grows by {}.", windows.rate(all)),
            (_, false) => format!(
                "Memory that is kept grows by {}. The trace shows no steps, so a model that is still \
                 loading, or one long pass, would look the same.",
                windows.rate(all)
            ),
        };
        let leak = |(holder, growth_bytes)| Leak {
            holder,
            growth_bytes,
            rate: windows.rate(growth_bytes),
        };
        Ok(Leaks { list: growing.into_iter().take(MAX_LEAKS).map(leak).collect(), verdict })
    }
}

/// Returns the growth of all live memory, and of each holder that grows.
fn follow(trace: &mut Trace, windows: &Windows) -> Result<(u64, Vec<(Holder, u64)>)> {
    let mut places = HashMap::<Holder, usize>::default();
    let (mut total, mut levels) = (Level::default(), Vec::<Level>::new());
    // Each live block's place in `levels`.
    let mut owners: Vec<Option<usize>> = Vec::new();
    let (mut position, mut closed) = (0, 0);
    trace.pass("looking for leaks", |event| {
        let advances =
            if windows.is_by_step { event.action == Action::Step } else { event.action.is_call() };
        match event.action {
            Action::Allocate { block, bytes, tag, .. } => {
                let holder = Holder::of(tag, bytes);
                let mut place = places.get(&holder).copied();
                if place.is_none() && levels.len() < MAX_HOLDERS {
                    place = Some(*places.entry(holder).or_insert(levels.len()));
                    levels.push(Level::default());
                }
                owners.resize(owners.len().max(block + 1), None);
                owners[block] = place;
                total.bytes += bytes;
                place.into_iter().for_each(|place| levels[place].bytes += bytes);
            }
            Action::Free { block, bytes, .. } => {
                total.release(bytes);
                owners[block].into_iter().for_each(|place| levels[place].release(bytes));
            }
            _ => {}
        }
        position += u64::from(advances);
        if closed <= windows.count && position == windows.start + closed * windows.width() {
            levels
                .iter_mut()
                .chain([&mut total])
                .for_each(|level| level.next_window(closed as usize));
            closed += 1;
        }
        Ok(())
    })?;
    let growing =
        places.into_iter().filter_map(|(holder, place)| Some((holder, levels[place].growth()?)));
    Ok((total.growth().unwrap_or(0), growing.collect()))
}
