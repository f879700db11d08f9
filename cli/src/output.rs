//! Text for people, on standard output.

use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};
use tabwriter::TabWriter;

/// Keeps a file's text from moving the cursor or breaking a table.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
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
