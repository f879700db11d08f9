//! Text for people, on standard output.

use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};
use tabwriter::TabWriter;

/// Keeps a file's text from moving the cursor, breaking a table or reversing a line.
pub fn printable(text: &str) -> String {
    let sets_direction = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.replace(|c: char| c.is_control() || sets_direction(c), "\u{fffd}")
}

pub fn warn(text: &str) {
    eprintln!("vralloc: {text}");
}

/// Prints `lines`, lining up the cells that tabs separate.
pub fn print(lines: &[String]) -> Result<()> {
    let mut writer = TabWriter::new(io::stdout().lock()).padding(2);
    match writeln!(writer, "{}", lines.join("\n")).and_then(|()| writer.flush()) {
        // As under `| head`.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}
