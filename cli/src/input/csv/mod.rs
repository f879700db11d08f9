//! Reads the two kinds of CSV trace: `op,id,bytes` and RMM's logs.

mod rmm;
mod row;
mod table;

use std::io::Read;

use anyhow::{Result, bail, ensure};

use super::Order;
use super::entry::{self, Allocation, Call, Entry, StreamName};
use super::trace::{Format, Survey};
use super::tracker::Gaps;
use row::Row;
use table::{Column, Dialect};

pub use table::Layout;

pub fn survey(head: &[u8], contents: impl Read, device: Option<&str>) -> Result<Survey> {
    let layout = Layout::find(head)?;
    ensure!(device.is_none(), "a CSV trace names no devices; leave out --recorded-device");
    let (gaps, inherited) = match layout.dialect {
        Dialect::Plain => (Gaps::None, Vec::new()),
        Dialect::Rmm => (Gaps::Allocations, rmm::inherited(&layout, contents)?),
    };
    Ok(Survey {
        format: Format::Csv(layout),
        gaps,
        inherited,
        recorded_peak_held: None,
        device: None,
        stacks: Default::default(),
        notes: Vec::new(),
    })
}

pub fn read(
    layout: &Layout,
    contents: impl Read,
    mut accept: impl FnMut(Entry) -> Result<()>,
) -> Result<()> {
    let mut clock = rmm::Clock::default();
    layout.for_each_row(contents, |row| {
        let entry = match layout.dialect {
            Dialect::Plain => Some(plain_entry(row)?),
            Dialect::Rmm => rmm::entry(row, &mut clock)?,
        };
        entry.map_or(Ok(()), &mut accept)
    })
}

fn plain_entry(row: &Row) -> Result<Entry> {
    let key = || row.number(Column::Block);
    let stream = match row.field(Column::Stream) {
        b"" => None,
        _ => Some(StreamName::new(row.number(Column::Stream)?, 0)),
    };
    let call = if row.says("alloc") {
        Call::Allocate(Allocation {
            key: key()?,
            bytes: row.number(Column::Bytes)?,
            stream: stream.unwrap_or(StreamName::Handle(0)),
            tag: entry::tag(&String::from_utf8_lossy(row.field(Column::Tag))),
        })
    } else if row.says("free") {
        Call::Free { key: key()?, order: stream.map_or(Order::Own, Order::On) }
    } else if row.says("use") {
        Call::Use { key: key()?, stream: StreamName::new(row.number(Column::Stream)?, 0) }
    } else if row.says("step") {
        Call::Step
    } else {
        bail!(row.complaint(Column::Action, "alloc, free, use or step"));
    };
    Ok(Entry { time: None, call })
}
