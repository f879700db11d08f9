//! Turns entries into events: pairs frees with allocations, and numbers blocks and streams.
//! Its memory grows with the live blocks alone.

use anyhow::{Result, bail, ensure};
use foldhash::{HashMap, HashMapExt};
use vralloc::units::{MAX_REQUEST, Size};

use super::entry::{Allocation, Call, Entry, StreamName};
use super::near_hash::NearMap;
use super::{Action, BlockId, Event, Order, Refusal, Stream};

const MAX_STREAMS: usize = 1 << 16;
pub const MAX_LIVE_BLOCKS: usize = 1 << 24;

pub type Visitor<'a> = &'a mut dyn FnMut(Event) -> Result<()>;

/// Which calls a format may have missed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Gaps {
    None,
    /// It may begin mid-run.
    Allocations,
    /// Blocks may also vanish without a call, as when a pool is restored.
    AllocationsAndFrees,
}

#[derive(Clone, Copy)]
struct Live {
    block: BlockId,
    bytes: u64,
    stream: Stream,
}

pub struct Tracker<'a> {
    visit: Visitor<'a>,
    gaps: Gaps,
    live: NearMap<Live>,
    /// Blocks allocated before the trace began.
    inherited: NearMap<Live>,
    live_bytes: u64,
    peak_bytes: u64,
    inherited_bytes: u64,
    spare_ids: Vec<BlockId>,
    streams: HashMap<StreamName, usize>,
    first_time: Option<u64>,
    time: u64,
    unmatched: u64,
    calls: u64,
    refusal: Option<Refusal>,
    largest_refused: u64,
}

impl<'a> Tracker<'a> {
    pub fn new(gaps: Gaps, visit: Visitor<'a>) -> Self {
        Tracker {
            visit,
            gaps,
            live: NearMap::default(),
            inherited: NearMap::default(),
            live_bytes: 0,
            peak_bytes: 0,
            inherited_bytes: 0,
            spare_ids: Vec::new(),
            streams: HashMap::new(),
            first_time: None,
            time: 0,
            unmatched: 0,
            calls: 0,
            refusal: None,
            largest_refused: 0,
        }
    }

    pub fn inherit(&mut self, allocation: Allocation) -> Result<()> {
        if !self.inherited.contains_key(&allocation.key) {
            let key = allocation.key;
            let live = self.begin(allocation)?;
            self.inherited_bytes += live.bytes;
            self.inherited.insert(key, live);
        }
        Ok(())
    }

    pub fn accept(&mut self, entry: Entry) -> Result<()> {
        if let Some(time) = entry.time {
            let elapsed = time.saturating_sub(*self.first_time.get_or_insert(time));
            self.time = self.time.max(elapsed);
        }
        match entry.call {
            Call::Allocate(allocation) => self.allocate(allocation),
            Call::Free { key, order } => self.free(key, order),
            Call::Use { key, stream } => match self.live.get(&key).or(self.inherited.get(&key)) {
                Some(&Live { block, .. }) => {
                    let stream = self.stream(stream)?;
                    self.emit(Action::Use { block, stream })
                }
                None => self.not_live(key),
            },
            Call::Finish { stream } => {
                let stream = self.stream(stream)?;
                self.emit(Action::Finish { stream })
            }
            Call::Wait { only_for: None } => self.emit(Action::Wait { only_for: None }),
            Call::Wait { only_for: Some(name) } => match self.streams.get(&name) {
                Some(&number) => self.emit(Action::Wait { only_for: Some(number) }),
                None => Ok(()),
            },
            Call::Refused(request) => {
                self.largest_refused = self.largest_refused.max(request.bytes);
                self.refusal = Some(Refusal {
                    request,
                    calls_before: self.calls,
                    live_bytes: self.live_bytes,
                    inherited_bytes: self.inherited_bytes,
                    earlier_peak_bytes: self.peak_bytes,
                    earlier: self.refusal.as_ref().map_or(0, |last| last.earlier + 1),
                    allocations_after: 0,
                });
                Ok(())
            }
            Call::Trim { keep_bytes } => self.emit(Action::Trim { keep_bytes }),
            Call::Step => self.emit(Action::Step),
        }
    }

    pub fn peak_bytes(&self) -> u64 {
        self.peak_bytes
    }

    pub fn refusal(&self) -> Option<Refusal> {
        self.refusal.clone()
    }

    /// What was odd about the entries so far.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if self.unmatched > 0 {
            notes.push(format!(
                "Calls with no matching allocation or free in the trace: {}.",
                self.unmatched
            ));
        }
        if let Some(last) = &self.refusal {
            notes.push(format!(
                "Requests that ran out of memory when recorded are left out: {}, of up to {}.",
                last.earlier + 1,
                Size(self.largest_refused)
            ));
        }
        notes
    }

    fn allocate(&mut self, allocation: Allocation) -> Result<()> {
        let key = allocation.key;
        if self.live.contains_key(&key) {
            if self.gaps != Gaps::AllocationsAndFrees {
                bail!("block {} is allocated again before it is freed", self.name(key));
            }
            self.unmatched += 1;
            self.free(key, Order::Own)?;
        }
        let live = self.begin(allocation)?;
        self.live.insert(key, live);
        Ok(())
    }

    fn begin(&mut self, allocation: Allocation) -> Result<Live> {
        let Allocation { bytes, tag, .. } = allocation;
        // This also keeps every reader's sums of live bytes from overflowing.
        self.live_bytes = self.live_bytes.saturating_add(bytes);
        ensure!(
            self.live_bytes <= MAX_REQUEST,
            "{} live bytes is more than any device holds",
            self.live_bytes
        );
        self.peak_bytes = self.peak_bytes.max(self.live_bytes);
        let count = self.live.len() + self.inherited.len();
        ensure!(count < MAX_LIVE_BLOCKS, "more than {MAX_LIVE_BLOCKS} blocks are live at once");
        self.refusal.iter_mut().for_each(|refusal| refusal.allocations_after += 1);
        let block = self.spare_ids.pop().unwrap_or(count);
        let stream = self.stream(allocation.stream)?;
        self.emit(Action::Allocate { block, bytes, stream, tag })?;
        Ok(Live { block, bytes, stream })
    }

    fn free(&mut self, key: u64, order: Order<StreamName>) -> Result<()> {
        let live = self.live.remove(&key).or_else(|| {
            self.inherited.remove(&key).inspect(|old| self.inherited_bytes -= old.bytes)
        });
        let Some(Live { block, bytes, stream }) = live else {
            return self.not_live(key);
        };
        let order = match order {
            Order::Own => Order::Own,
            Order::Idle => Order::Idle,
            Order::On(name) => match self.stream(name)? {
                other if other != stream => Order::On(other),
                _ => Order::Own,
            },
        };
        self.live_bytes -= bytes;
        self.spare_ids.push(block);
        self.emit(Action::Free { block, bytes, order })
    }

    fn not_live(&mut self, key: u64) -> Result<()> {
        ensure!(self.gaps != Gaps::None, "block {key} is not allocated at this point");
        self.unmatched += 1;
        Ok(())
    }

    fn name(&self, key: u64) -> String {
        match self.gaps {
            Gaps::None => key.to_string(),
            _ => format!("{key:#x}"),
        }
    }

    fn stream(&mut self, name: StreamName) -> Result<Stream> {
        if name == StreamName::None {
            return Ok(None);
        }
        if let Some(&number) = self.streams.get(&name) {
            return Ok(Some(number));
        }
        let number = self.streams.len();
        ensure!(number < MAX_STREAMS, "the trace has more than {MAX_STREAMS} streams");
        self.streams.insert(name, number);
        let is_paced = matches!(name, StreamName::Unnamed(_));
        self.emit(Action::OpenStream { is_paced })?;
        Ok(Some(number))
    }

    fn emit(&mut self, action: Action) -> Result<()> {
        let time = self.time;
        self.calls += u64::from(action.is_call());
        (self.visit)(Event { time, action })
    }
}
