//! Finds a CSV trace's header row, and walks the rows under it.

use std::io::{self, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::{ByteRecord, ReaderBuilder, Terminator};

use super::row::Row;

const MAX_ROW_BYTES: usize = 1 << 20;
/// A table that is shorter than a file's buffer was typed, not cut short by a crash.
const LEAST_CUT_BYTES: u64 = 4096;
const DELIMITERS: &[u8] = b",;\t|";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Plain,
    Rmm,
}

#[derive(Clone, Copy)]
pub enum Column {
    Action,
    Block,
    Bytes,
    Stream,
    Tag,
    Thread,
    Time,
}

const COLUMNS: usize = Column::Time as usize + 1;
/// The first so many columns must be there.
const REQUIRED: usize = Column::Bytes as usize + 1;

impl Dialect {
    /// In the order of [`Column`].
    pub fn names(self) -> &'static [&'static str] {
        match self {
            Dialect::Plain => &["op", "id", "bytes", "stream", "tag"],
            Dialect::Rmm => &["Action", "Pointer", "Size", "Stream", "Tag", "Thread", "Time"],
        }
    }

    fn positions(self, header: &ByteRecord) -> [Option<usize>; COLUMNS] {
        std::array::from_fn(|column| {
            let name = self.names().get(column)?.as_bytes();
            header.iter().position(|field| field.trim_ascii().eq_ignore_ascii_case(name))
        })
    }
}

pub struct Layout {
    pub dialect: Dialect,
    pub(super) positions: [Option<usize>; COLUMNS],
    delimiter: u8,
    line_end: u8,
    header_line: u64,
    width: usize,
}

impl Layout {
    /// Looks for a header row in the first bytes of a file, below any title.
    pub fn find(head: &[u8]) -> Result<Layout> {
        let line_end = if head.contains(&b'\n') { b'\n' } else { b'\r' };
        let mut nearly = None;
        for &delimiter in DELIMITERS {
            let mut rows = Rows::new(head, delimiter, line_end);
            while rows.advance()? {
                for dialect in [Dialect::Plain, Dialect::Rmm] {
                    let positions = dialect.positions(&rows.record);
                    let missing: Vec<_> =
                        (0..REQUIRED).filter(|&column| positions[column].is_none()).collect();
                    let (header_line, width) = (rows.line, rows.record.len());
                    match missing[..] {
                        [] => {
                            return Ok(Layout {
                                dialect,
                                positions,
                                delimiter,
                                line_end,
                                header_line,
                                width,
                            });
                        }
                        [column] => {
                            nearly = nearly.or(Some((header_line, dialect.names()[column])))
                        }
                        _ => {}
                    }
                }
            }
        }
        if let Some((line, name)) = nearly {
            bail!("line {line}: the header has no column `{name}`");
        }
        bail!(
            "line 1: expected a header row, `op,id,bytes` or RMM's \
             `Thread,Time,Action,Pointer,Size,Stream`; nor is this a vralloc recording, \
             a snapshot, or a PyTorch pickle or profiler trace"
        )
    }

    /// Visits each row that holds a call, and puts the line's number on any error. Returns the
    /// number of a last line that was cut short.
    pub fn for_each_row(
        &self,
        contents: impl Read,
        mut visit: impl FnMut(&Row) -> Result<()>,
    ) -> Result<Option<u64>> {
        let mut rows = Rows::new(contents, self.delimiter, self.line_end);
        while rows.advance()? {
            ensure!(
                !rows.spans_lines
                    || rows.line <= self.header_line
                    || !self.has_swallowed_rows(&rows),
                "line {}: a quote is not closed",
                rows.line
            );
            let row = Row::new(self, &rows.record);
            if rows.line > self.header_line && !self.is_filler(&row, &rows.record) {
                let checked = self.check_width(&rows.record).and_then(|()| visit(&row));
                let is_log =
                    self.dialect == Dialect::Rmm || rows.reader.position().byte() > LEAST_CUT_BYTES;
                if checked.is_err() && is_log && rows.lacks_line_end() {
                    return Ok(Some(rows.line));
                }
                checked.with_context(|| format!("line {}", rows.line))?;
            }
        }
        Ok(None)
    }

    /// A quoted field may have several lines, but a stray quote would take in the rows after it.
    fn has_swallowed_rows<R: Read>(&self, rows: &Rows<R>) -> bool {
        const ACTIONS: [&[u8]; 5] = [b"alloc", b"allocate", b"free", b"use", b"step"];
        let is_action =
            |field: &[u8]| ACTIONS.iter().any(|it| field.trim_ascii().eq_ignore_ascii_case(it));
        let is_row = |line: &[u8]| {
            let action = self.positions[Column::Action as usize].unwrap_or(0);
            line.split(|&byte| byte == self.delimiter).nth(action).is_some_and(is_action)
        };
        let has_row = |field: &[u8]| field.split(|&byte| byte == b'\n').skip(1).any(is_row);
        rows.reader.get_ref().is_at_end || rows.record.iter().any(has_row)
    }

    /// An empty row, a comment, or the header again where files were joined.
    fn is_filler(&self, row: &Row, record: &ByteRecord) -> bool {
        let text = record.as_slice().trim_ascii();
        // A spreadsheet's `#N/A` in the first cell of a row does not make it a comment.
        let is_comment = text.starts_with(b"# ") || (text.starts_with(b"#") && record.len() == 1);
        text.is_empty() || is_comment || row.says(self.dialect.names()[0])
    }

    /// A surplus field may be the rest of a number, as in `alloc,1,4,096`.
    fn check_width(&self, record: &ByteRecord) -> Result<()> {
        if record.iter().skip(self.width).any(|field| !field.trim_ascii().is_empty()) {
            bail!("the row has {} fields, and the header {}", record.len(), self.width);
        }
        Ok(())
    }
}

struct Rows<R> {
    reader: csv::Reader<Rationed<io::Chain<R, io::Cursor<[u8; 1]>>>>,
    record: ByteRecord,
    /// Where the row starts.
    line: u64,
    spans_lines: bool,
}

impl<R: Read> Rows<R> {
    fn new(contents: R, delimiter: u8, line_end: u8) -> Self {
        // With one line end after every row, the reader's position gives the row's line.
        let source = contents.chain(io::Cursor::new([line_end]));
        let reader = ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .delimiter(delimiter)
            .terminator(Terminator::Any(b'\n'))
            .from_reader(Rationed { source, line_end, left: 0, is_at_end: false });
        Rows { reader, record: ByteRecord::new(), line: 0, spans_lines: false }
    }

    /// Whether the row took the line end that was added.
    fn lacks_line_end(&self) -> bool {
        self.reader.get_ref().source.get_ref().1.position() > 0
    }

    fn advance(&mut self) -> Result<bool> {
        self.reader.get_mut().left = MAX_ROW_BYTES;
        let next = self.line + 1;
        let read = self.reader.read_byte_record(&mut self.record);
        let breaks = self.record.as_slice().iter().filter(|&&byte| byte == b'\n').count();
        // The added line end closes the last row, unless an open quote has swallowed that too.
        let closing = u64::from(!self.reader.get_ref().is_at_end);
        self.line = next.max(self.reader.position().line().saturating_sub(breaks as u64 + closing));
        self.spans_lines = breaks > 0;
        read.map_err(|error| anyhow!("line {next}: {error}"))
    }
}

/// Keeps a file with no line ends from being read into memory whole.
struct Rationed<R> {
    source: R,
    /// It becomes `\n`, the only line end that the reader counts.
    line_end: u8,
    left: usize,
    is_at_end: bool,
}

impl<R: Read> Read for Rationed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left == 0 {
            return Err(io::Error::other("the row is longer than 1 MiB, or a quote is not closed"));
        }
        let count = self.source.read(buffer)?;
        for byte in &mut buffer[..count] {
            *byte = if *byte == self.line_end { b'\n' } else { *byte };
        }
        self.left = self.left.saturating_sub(count);
        self.is_at_end = count == 0;
        Ok(count)
    }
}
