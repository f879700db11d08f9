//! Recovers a program's calls from one device's history in a PyTorch snapshot.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::mem::take;

use anyhow::{Context, Result};

use super::object::Object;
use super::origins::{self, Origins};
use super::steps::Steps;
use crate::input::entry::{Allocation, Call, Entry, StreamName};
use crate::input::{Job, Order, Request};

/// Late frees beyond this many at once share their stand-in streams.
const UNNAMED_STREAMS: usize = 256;

/// Which kinds of entry a history has. PyTorch's `skip_actions` can leave out any of them.
#[derive(Clone, Copy, Default)]
pub struct Kinds {
    allocations: bool,
    requested_frees: bool,
    completed_frees: bool,
}

impl Kinds {
    pub fn of(entries: &[Object]) -> Kinds {
        let has = |action| entries.iter().any(|entry| entry.text("action") == Some(action));
        Kinds {
            allocations: has("alloc"),
            requested_frees: has("free_requested"),
            completed_frees: has("free_completed"),
        }
    }
}

#[derive(Default)]
pub struct History {
    kinds: Kinds,
    steps: Steps,
    /// The place in `entries` of the last refused request, and `growth` at that time.
    refused: Option<(usize, i128)>,
    /// How many blocks of the history the segments list as live at the end.
    survivors: usize,
    pub entries: Vec<Entry>,
    /// Blocks older than the history, by address.
    pub inherited: BTreeMap<u64, Allocation>,
    /// Every address that the history allocates.
    allocated: HashSet<u64>,
    /// The stream that stands in for the users of each block whose free is pending.
    pending: HashMap<u64, usize>,
    idle_streams: Vec<usize>,
    streams_taken: usize,
    /// What PyTorch held, and the most it held, less what it held when the history began.
    growth: i128,
    peak_growth: i128,
    final_held: i128,
}

impl History {
    pub fn new(kinds: Kinds) -> History {
        History { kinds, ..History::default() }
    }

    pub fn add<'a>(
        &mut self,
        entry: Object<'a>,
        next: Option<Object>,
        origins: &mut Origins<'a>,
    ) -> Result<()> {
        let call = match entry.text("action").context("`action` is missing")? {
            "alloc" => {
                self.steps.note(
                    self.entries.len(),
                    origins::phase(entry),
                    origins::model_call(entry),
                );
                let block = block(entry, origins)?;
                self.allocated.insert(block.key);
                Call::Allocate(block)
            }
            "free_requested" => {
                self.free(entry, next.filter(|_| self.kinds.completed_frees), origins)?
            }
            "free_completed" if !self.kinds.requested_frees => self.free(entry, None, origins)?,
            "free_completed" => match self.pending.remove(&entry.required("addr")?) {
                Some(number) => {
                    self.idle_streams.push(number);
                    Call::Finish { stream: StreamName::Unnamed(number) }
                }
                None => return Ok(()),
            },
            "oom" => {
                self.refused = Some((self.entries.len(), self.growth));
                let (bytes, device_free_bytes) =
                    (entry.required("size")?, entry.number("device_free"));
                let tag = origins.tag(entry, bytes);
                Call::Refused(Request { bytes, tag, device_free_bytes, ..Request::default() })
            }
            "segment_alloc" | "segment_map" => return self.grow(entry, 1),
            // `cudaFree` waits for the whole device, and PyTorch waits for a stream to unmap from it.
            action @ ("segment_free" | "segment_unmap") => {
                self.grow(entry, -1)?;
                Call::Wait { only_for: (action == "segment_unmap").then(|| stream(entry)) }
            }
            _ => return Ok(()),
        };
        self.push(entry, call);
        Ok(())
    }

    /// Adds a segment as it was at the end, after all entries.
    pub fn add_final<'a>(&mut self, segment: Object<'a>, origins: &mut Origins<'a>) -> Result<()> {
        self.final_held += i128::from(segment.required("total_size")?);
        let mut next = segment.required("address")?;
        for block in segment.list("blocks") {
            let (key, size) = (block.number("address").unwrap_or(next), block.required("size")?);
            next = key.wrapping_add(size);
            if block.text("state") != Some("active_allocated") {
                continue;
            }
            if self.allocated.contains(&key) {
                self.survivors += 1;
                continue;
            }
            let bytes = block.number("requested_size").unwrap_or(size);
            let tag = origins.tag(block, bytes);
            self.inherited.entry(key).or_insert(Allocation {
                key,
                bytes,
                stream: stream(segment),
                tag,
            });
        }
        Ok(())
    }

    /// Adds what only the whole snapshot tells: what PyTorch held at the failure, and the steps.
    pub fn finish(&mut self) -> Job {
        if let Some((index, growth)) = self.refused {
            let held = self.held_after(growth);
            if let Call::Refused(request) = &mut self.entries[index].call {
                request.held_bytes = held;
            }
        }
        let job = self.steps.job();
        self.entries = take(&mut self.steps).insert_into(take(&mut self.entries));
        job
    }

    /// The most that PyTorch held during the history, if the segments tell.
    pub fn peak_held(&self) -> Option<u64> {
        self.held_after(self.peak_growth)
    }

    /// What the history leaves out, if that changes the replay.
    pub fn omission(&self) -> Option<String> {
        let Kinds { allocations, requested_frees, completed_frees } = self.kinds;
        let (missing, effect) = match (allocations, requested_frees, completed_frees) {
            (true, false, true) => {
                ("`free_requested` entries", "each block is freed when its free completed")
            }
            (true, true, false) => {
                ("`free_completed` entries", "uses on other streams are not replayed")
            }
            (true, false, false)
                if self.final_held > 0 && self.survivors < self.allocated.len() =>
            {
                ("frees", "live memory is overstated, and what seems to leak may not")
            }
            (false, true, _) | (false, _, true) => {
                ("`alloc` entries", "its blocks all count as live from the start")
            }
            _ => return None,
        };
        Some(format!("The history has no {missing}, as under `skip_actions`, so {effect}."))
    }

    fn held_after(&self, growth: i128) -> Option<u64> {
        // Less than nothing at the start means that the history leaves out segments' frees.
        let at_start = Some(self.final_held - self.growth)
            .filter(|&held| held >= 0 || self.final_held == 0)?;
        u64::try_from(at_start.max(0) + growth).ok().filter(|&held| held > 0)
    }

    fn free<'a>(
        &mut self,
        entry: Object<'a>,
        next: Option<Object>,
        origins: &mut Origins<'a>,
    ) -> Result<Call> {
        let key = entry.required("addr")?;
        if !self.allocated.contains(&key) {
            self.inherited.insert(key, block(entry, origins)?);
        }
        // `record_stream` leaves no entry. It shows only as a free that does not complete at once.
        let completes = |next: Object| {
            next.text("action") == Some("free_completed") && next.number("addr") == Some(key)
        };
        if next.is_some_and(|next| !completes(next)) {
            let number = self.idle_streams.pop().unwrap_or_else(|| {
                self.streams_taken += 1;
                self.streams_taken % UNNAMED_STREAMS
            });
            self.pending.insert(key, number);
            self.push(entry, Call::Use { key, stream: StreamName::Unnamed(number) });
        }
        let order = Order::Own;
        Ok(Call::Free { key, order })
    }

    fn grow(&mut self, entry: Object, sign: i128) -> Result<()> {
        self.growth += sign * i128::from(entry.required("size")?);
        self.peak_growth = self.peak_growth.max(self.growth);
        Ok(())
    }

    fn push(&mut self, entry: Object, call: Call) {
        let time = entry.number("time_us").map(|time| time.saturating_mul(1000));
        self.entries.push(Entry { time, call });
    }
}

fn block<'a>(entry: Object<'a>, origins: &mut Origins<'a>) -> Result<Allocation> {
    let (key, bytes) = (entry.required("addr")?, entry.required("size")?);
    Ok(Allocation { key, bytes, stream: stream(entry), tag: origins.tag(entry, bytes) })
}

fn stream(object: Object) -> StreamName {
    StreamName::new(object.number("stream").unwrap_or(0), 0)
}
