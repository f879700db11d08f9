//! Reads every kind of trace into one model of events, and snapshots into another.
//!
//! A reader turns its format into entries, which name blocks and streams as the file does. The
//! tracker checks those and numbers them densely, giving [`Event`]s.

mod csv;
mod entry;
mod event;
mod foreign;
mod near_hash;
mod profiler;
mod recording;
pub mod snapshot;
mod torch;
mod trace;
mod tracker;

use std::io::{BufRead, BufReader, Cursor, Read, Seek, SeekFrom};

use anyhow::{Result, anyhow, bail, ensure};
use flate2::bufread::MultiGzDecoder;
use lzma_rust2::XzReader;
use vralloc::trace::Header;

pub use event::{Action, BlockId, Event, Frame, Job, Order, Refusal, Request, Stack, Stream, Tag};
pub use trace::Trace;

/// How much of a file is searched for its format and its header row.
const HEAD_BYTES: u64 = 64 << 10;
/// For snapshots and pickles, which are read into memory whole.
const MAX_LOADED_BYTES: u64 = 1 << 30;
const TOO_LARGE: &str = "a snapshot or a pickle can be at most 1 GiB, and this one is larger";
/// Four times what `xz -9` needs.
const XZ_MEMORY_KIB: u32 = 256 << 10;
const XZ_MAGIC: &[u8] = b"\xfd7zXZ\0";
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

pub enum Input<R> {
    Trace(Box<Trace<R>>),
    Snapshot(Box<snapshot::Snapshot>),
}

/// Opens a file of any supported format, going by its contents. Of a file with several devices
/// it reads `device`, or else the one that ran out of memory, or else the busiest GPU.
pub fn open<R: Read + Seek>(mut file: R, device: Option<&str>) -> Result<Input<R>> {
    let length = file.seek(SeekFrom::End(0))?;
    let (head, mut body) = from_start(&mut file)?;
    ensure!(!head.is_empty(), "the file is empty");
    if let Some(advice) = foreign::by_magic(&head) {
        bail!("this is {advice}");
    }
    let text = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&head);
    let (mark_bytes, text) = (head.len() - text.len(), text.trim_ascii_start());
    body.read_exact(&mut [0; 3][..mark_bytes])?;
    if text.starts_with(b"{") && !profiler::is_trace(text) {
        ensure!(length <= MAX_LOADED_BYTES, TOO_LARGE);
        return Ok(Input::Snapshot(Box::new(snapshot::read(body, device)?)));
    }
    let source = if head.starts_with(&Header::MAGIC) {
        recording::survey(body, device)?
    } else if head.starts_with(&[torch::PICKLE_MAGIC]) {
        ensure!(length <= MAX_LOADED_BYTES, TOO_LARGE);
        torch::load(body, device)?
    } else if profiler::is_trace(text) {
        profiler::load(body, device)?
    } else if torch::is_viewer_page(text) {
        torch::load(&torch::pickle_in_page(body)?[..], device)?
    } else {
        let name_it =
            |error| foreign::by_contents(&head).map_or(error, |it| anyhow!("this is {it}"));
        csv::survey(csv::Layout::find(&head).map_err(name_it)?, body, device)?
    };
    Ok(Input::Trace(Box::new(Trace::new(file, source))))
}

/// The first bytes of the file's contents, and all of them, unpacked if need be.
fn from_start<R: Read + Seek>(file: &mut R) -> Result<(Vec<u8>, Box<dyn BufRead + '_>)> {
    file.rewind()?;
    let mut file = BufReader::new(file);
    let mut contents: Box<dyn BufRead> = if file.fill_buf()?.starts_with(XZ_MAGIC) {
        let unpacked = XzReader::new_mem_limit(file, true, XZ_MEMORY_KIB);
        Box::new(BufReader::new(Unpacked(unpacked, "xz")))
    } else if file.fill_buf()?.starts_with(GZIP_MAGIC) {
        Box::new(BufReader::new(Unpacked(MultiGzDecoder::new(file), "gzip")))
    } else {
        Box::new(file)
    };
    let mut head = Vec::new();
    contents.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(contents))))
}

/// Says that an error arose in unpacking, which the decoder's own messages do not.
struct Unpacked<R>(R, &'static str);

impl<R: Read> Read for Unpacked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.0.read(buffer).map_err(|error| {
            std::io::Error::other(format!("the {} data is damaged or cut short ({error})", self.1))
        })
    }
}

/// Picks the `wanted` device from `(name, bytes)` pairs, or else the one that `failed` for lack of
/// memory, or else the GPU that allocated most. Returns its index, and a note on the choice.
fn choose_device(
    devices: &[(String, u64)],
    wanted: Option<&str>,
    failed: Option<usize>,
) -> Result<(usize, Option<String>)> {
    let names: Vec<&str> = devices.iter().map(|(name, _)| name.as_str()).collect();
    let list = names.join(", ").escape_debug().to_string();
    let rank = |&index: &usize| (names[index].starts_with("gpu"), devices[index].1);
    let Some(usual) = failed.or((0..devices.len()).rev().max_by_key(rank)) else {
        bail!("the file holds no allocations");
    };
    let Some(wanted) = wanted else {
        let chosen = names[usual];
        let note = format!("The file has {list}. This is {chosen}; choose with --recorded-device.");
        return Ok((usual, (names.len() > 1).then_some(note)));
    };
    let wanted = wanted.trim().to_lowercase();
    let index = ["gpu:", "cuda:", "hip:"].iter().find_map(|kind| wanted.strip_prefix(kind));
    let as_gpu = format!("gpu:{}", index.unwrap_or(&wanted));
    match names.iter().position(|&name| name == wanted || name == as_gpu) {
        Some(index) => {
            let other = failed.filter(|&failed| failed != index).map(|failed| names[failed]);
            Ok((index, other.map(|name| format!("Memory ran out on {name}, and not here."))))
        }
        None => bail!("the file has no device {wanted:?}, only {list}"),
    }
}
