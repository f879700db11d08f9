//! Follows a trace, and keeps what tells growth from turnover: when each live block was born, and how
//! long each holder's freed blocks had lived. Its memory does not grow with the trace's length.

use foldhash::HashMap;

use super::Holder;
use crate::input::Action;

/// The blocks of later holders count together.
const MAX_HOLDERS: usize = 1 << 16;
const MAX_STEP_PEAKS: usize = 1 << 12;
/// The first holders, which stand for all untagged blocks and for the tags that came too late.
pub const ALL_UNTAGGED: usize = 0;
const LATE_TAGS: usize = 1;

/// How time is told. It indexes a [`Time`].
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Clock {
    Steps,
    Calls,
}

pub type Time = [u64; 2];

#[derive(Clone, Copy)]
pub struct Live {
    pub holder: usize,
    pub born: Time,
    pub bytes: u64,
    /// By all holders, before this block.
    pub allocated_bytes: u64,
}

/// Freed blocks whose lifetimes have the same number of binary digits.
#[derive(Clone, Copy, Default)]
pub struct Freed {
    pub count: u64,
    pub longest_life: u64,
    pub latest: u64,
}

/// From the shortest lives to the longest.
#[derive(Clone, Default)]
pub struct Lifetimes(Vec<Freed>);

impl Lifetimes {
    fn add(&mut self, freed: Freed) {
        let class = (u64::BITS - freed.longest_life.leading_zeros()) as usize;
        self.0.resize(self.0.len().max(class + 1), Freed::default());
        let all = &mut self.0[class];
        all.count += freed.count;
        all.longest_life = all.longest_life.max(freed.longest_life);
        all.latest = all.latest.max(freed.latest);
    }

    pub fn merge(&mut self, other: &Lifetimes) {
        other.classes().for_each(|freed| self.add(freed));
    }

    pub fn classes(&self) -> impl Iterator<Item = Freed> {
        self.0.iter().copied().filter(|freed| freed.count > 0)
    }
}

/// A holder's bytes at the ends of steps.
#[derive(Clone, Copy, Default)]
struct Level {
    bytes: u64,
    /// The last end of a step that was noted, and the one since which each was higher than the last.
    latest: (u64, u64),
    rising_since: (u64, u64),
}

impl Level {
    /// Comes before any change in step `step`.
    fn advance(&mut self, step: u64) {
        if step > self.latest.0 {
            if self.bytes <= self.latest.1 || step > self.latest.0 + 1 || step == 1 {
                self.rising_since = (step, self.bytes);
            }
            self.latest = (step, self.bytes);
        }
    }
}

pub struct Record {
    pub holder: Holder,
    /// By [`Clock`].
    pub lifetimes: [Lifetimes; 2],
    level: Level,
}

impl Record {
    fn new(holder: Holder) -> Record {
        Record { holder, lifetimes: Default::default(), level: Level::default() }
    }

    /// For how many steps up to `step` it has risen each time, and by how much in all.
    pub fn rise(&self, step: u64) -> (u64, u64) {
        let mut level = self.level;
        level.advance(step);
        (step - level.rising_since.0, level.latest.1 - level.rising_since.1)
    }
}

pub struct Watch {
    now: Time,
    places: HashMap<Holder, usize>,
    records: Vec<Record>,
    blocks: Vec<Option<Live>>,
    live_bytes: u64,
    allocated_bytes: u64,
    last_step_call: u64,
    longest_step: u64,
    /// The most live bytes in each of the latest steps, and in the step under way.
    step_peaks: Vec<u64>,
    peak: u64,
}

impl Default for Watch {
    fn default() -> Watch {
        Watch {
            now: [0; 2],
            places: HashMap::default(),
            records: vec![Record::new(Holder::Untagged), Record::new(Holder::Many)],
            blocks: Vec::new(),
            live_bytes: 0,
            allocated_bytes: 0,
            last_step_call: 0,
            longest_step: 0,
            step_peaks: Vec::new(),
            peak: 0,
        }
    }
}

impl Watch {
    pub fn add(&mut self, action: &Action) {
        match *action {
            Action::Allocate { block, bytes, ref tag, .. } => {
                let holder = self.place(Holder::of(tag.clone(), bytes));
                self.blocks.resize(self.blocks.len().max(block + 1), None);
                let allocated_bytes = self.allocated_bytes;
                self.blocks[block] = Some(Live { holder, born: self.now, bytes, allocated_bytes });
                self.allocated_bytes = allocated_bytes.saturating_add(bytes);
                self.change_level(holder, |level| level + bytes);
                self.peak = self.peak.max(self.live_bytes);
            }
            Action::Free { block, bytes, .. } => {
                let Some(Live { holder, born, .. }) = self.blocks[block].take() else { return };
                for (clock, lifetimes) in self.records[holder].lifetimes.iter_mut().enumerate() {
                    let latest = self.now[clock];
                    lifetimes.add(Freed { count: 1, longest_life: latest - born[clock], latest });
                }
                self.change_level(holder, |level| level - bytes);
            }
            Action::Step => {
                let calls = self.now(Clock::Calls);
                self.longest_step = self.longest_step.max(calls - self.last_step_call);
                self.last_step_call = calls;
                if self.step_peaks.len() == MAX_STEP_PEAKS {
                    self.step_peaks.drain(..MAX_STEP_PEAKS / 2);
                }
                self.step_peaks.push(std::mem::replace(&mut self.peak, self.live_bytes));
                self.now[Clock::Steps as usize] += 1;
            }
            _ => {}
        }
        self.now[Clock::Calls as usize] += u64::from(action.is_call());
    }

    fn place(&mut self, holder: Holder) -> usize {
        match self.places.get(&holder) {
            Some(&place) => place,
            None if self.records.len() < MAX_HOLDERS => {
                self.records.push(Record::new(holder.clone()));
                *self.places.entry(holder).or_insert(self.records.len() - 1)
            }
            None if holder.is_untagged() => ALL_UNTAGGED,
            None => LATE_TAGS,
        }
    }

    fn change_level(&mut self, holder: usize, change: impl Fn(u64) -> u64) {
        let place = if self.records[holder].holder.is_untagged() { ALL_UNTAGGED } else { holder };
        let level = &mut self.records[place].level;
        level.advance(self.now[Clock::Steps as usize]);
        level.bytes = change(level.bytes);
        self.live_bytes = change(self.live_bytes);
    }

    pub fn now(&self, clock: Clock) -> u64 {
        self.now[clock as usize]
    }

    /// Steps, unless there are none or the job has long left them behind.
    pub fn clock(&self) -> Clock {
        let calls = self.now(Clock::Calls);
        let since_step = calls - self.last_step_call;
        let has_steps =
            self.now(Clock::Steps) > 0 && since_step <= (2 * self.longest_step).max(calls / 4);
        if has_steps { Clock::Steps } else { Clock::Calls }
    }

    pub fn records(&self) -> &[Record] {
        &self.records
    }

    /// From the oldest to the newest.
    pub fn live(&self) -> Vec<Live> {
        let mut live: Vec<Live> = self.blocks.iter().flatten().copied().collect();
        live.sort_unstable_by_key(|block| block.born[Clock::Calls as usize]);
        live
    }

    pub fn step_peaks(&self) -> &[u64] {
        &self.step_peaks
    }
}
