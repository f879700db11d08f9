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

pub fn survey(layout: Layout, contents: impl Read, device: Option<&str>) -> Result<Survey> {
    ensure!(device.is_none(), "a CSV trace names no devices; leave out --recorded-device");
    let (gaps, inherited) = match layout.dialect {
        Dialect::Plain => (Gaps::None, Vec::new()),
        Dialect::Rmm => (Gaps::Allocations, rmm::inherited(&layout, contents)?),
    };
    Ok(Survey { inherited, ..Survey::new(Format::Csv(layout), gaps) })
}

/// Returns notes on what was odd.
pub fn read(
    layout: &Layout,
    contents: impl Read,
    mut accept: impl FnMut(Entry) -> Result<()>,
) -> Result<Vec<String>> {
    let (mut clock, mut has_exponents) = (rmm::Clock::default(), false);
    let cut = layout.for_each_row(contents, |row| {
        has_exponents |= row.has_rounded_size();
        let entry = match layout.dialect {
            Dialect::Plain => Some(plain_entry(row)?),
            Dialect::Rmm => rmm::entry(row, &mut clock)?,
        };
        entry.map_or(Ok(()), &mut accept)
    })?;
    let cut = cut.map(|line| format!("Line {line} is cut short, so the file is read up to there."));
    let rounded =
        "Some sizes have exponents, so they may have been rounded, as a spreadsheet does.";
    Ok(cut.into_iter().chain(has_exponents.then(|| rounded.into())).collect())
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
            bytes: row.size()?,
            stream: stream.unwrap_or(StreamName::Handle(0)),
            tag: entry::tag(&String::from_utf8_lossy(row.field(Column::Tag)).replace("\r\n", "\n")),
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
