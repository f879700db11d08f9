//! The rows of RMM's logging adaptor.

use std::io::Read;

use anyhow::{Result, bail, ensure};
use foldhash::{HashSet, HashSetExt};

use super::row::Row;
use super::table::{Column, Layout};
use crate::input::entry::{Allocation, Call, Entry, StreamName};
use crate::input::tracker::MAX_LIVE_BLOCKS;
use crate::input::{Order, Request};

const SECOND: u64 = 1_000_000_000;
const DAY: u64 = 24 * 3600 * SECOND;

/// `None` for a block of no bytes: all of those share the null pointer.
pub fn entry(row: &Row, clock: &mut Clock) -> Result<Option<Entry>> {
    let is_free = row.says("free");
    let is_refusal = row.says("allocate failure");
    if !(is_free || is_refusal || row.says("allocate")) {
        bail!(row.complaint(Column::Action, "allocate, free or allocate failure"));
    }
    let read_time =
        || row.parse(Column::Time, "a time such as 14:03:59.000125, or seconds", time_of_day);
    let time = row.has(Column::Time).then(read_time).transpose()?;
    let block = block(row)?;
    let call = if is_refusal {
        Call::Refused(Request { bytes: block.bytes, ..Request::default() })
    } else if block.key == 0 {
        return Ok(None);
    } else if is_free {
        Call::Free { key: block.key, order: Order::On(block.stream) }
    } else {
        Call::Allocate(block)
    };
    let time = time.map(|time| clock.advance(time));
    Ok(Some(Entry { time, call }))
}

fn block(row: &Row) -> Result<Allocation> {
    let thread = row.has(Column::Thread).then(|| row.number(Column::Thread));
    let stream = row.has(Column::Stream).then(|| row.pointer(Column::Stream));
    Ok(Allocation {
        key: row.pointer(Column::Block)?,
        bytes: row.size()?,
        stream: StreamName::new(stream.unwrap_or(Ok(0))?, thread.unwrap_or(Ok(0))?),
        tag: None,
    })
}

/// The blocks that the log frees without having allocated them.
pub fn inherited(layout: &Layout, contents: impl Read) -> Result<Vec<Allocation>> {
    let mut live = HashSet::new();
    let mut inherited = Vec::new();
    let mut inherited_keys = HashSet::new();
    let mut clock = Clock::default();
    layout.for_each_row(contents, |row| {
        match entry(row, &mut clock)?.map(|entry| entry.call) {
            Some(Call::Allocate(block)) => drop(live.insert(block.key)),
            Some(Call::Free { key, .. }) if !live.remove(&key) && inherited_keys.insert(key) => {
                inherited.push(block(row)?);
            }
            _ => {}
        }
        ensure!(
            live.len() + inherited.len() <= MAX_LIVE_BLOCKS,
            "more than {MAX_LIVE_BLOCKS} blocks are live at once"
        );
        Ok(())
    })?;
    Ok(inherited)
}

/// Counts the midnights that a log's times of day leave out.
#[derive(Default)]
pub struct Clock {
    latest: u64,
}

impl Clock {
    fn advance(&mut self, time_of_day: u64) -> u64 {
        let ahead = (time_of_day + DAY - self.latest % DAY) % DAY;
        // Threads log slightly out of order, which looks like a leap of nearly a day.
        if self.latest == 0 || ahead < DAY - 3600 * SECOND {
            self.latest = self.latest.saturating_add(ahead);
        }
        self.latest
    }
}

/// A count since any origin. Its size tells seconds from their thousandths, millionths and billionths.
fn time_of_count(text: &str) -> Option<u64> {
    let count = text.replace(',', ".").parse().ok().filter(|count| (0.0..1e20).contains(count))?;
    let mut seconds: f64 = count;
    while seconds > 1e11 {
        seconds /= 1000.0;
    }
    Some((seconds % (DAY / SECOND) as f64 * 1e6).round() as u64 * 1000 % DAY)
}

/// Nanoseconds since midnight, after any date. Older releases put a colon before the fraction.
fn time_of_day(text: &str) -> Option<u64> {
    if !text.contains(':') {
        return time_of_count(text);
    }
    let mut parts = text.rsplit([' ', 'T']).next()?.splitn(4, [':', '.', ',']);
    let mut next = |most: u64| parts.next()?.parse().ok().filter(|&value: &u64| value <= most);
    let seconds = next(23)? * 3600 + next(59)? * 60 + next(60)?;
    let fraction = parts.next().unwrap_or("0");
    let scale = 10u64.pow(9u32.checked_sub(fraction.len() as u32)?);
    Some(seconds * SECOND + fraction.parse::<u64>().ok()? * scale)
}
