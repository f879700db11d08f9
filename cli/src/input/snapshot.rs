//! Reads vralloc's JSON snapshots, whose format the library declares.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use vralloc::diagnostics::snapshot_format::{Device, Document, FORMAT, Preamble, VERSION};
use vralloc::units::MAX_REQUEST;

use super::{MAX_LOADED_BYTES, TOO_LARGE, choose_device};

/// How far into a message its device is looked for.
const MAX_WORDS: usize = 16;

/// What a snapshot says about one device.
pub struct Snapshot {
    pub message: Option<String>,
    pub device: Device,
    /// The names of all that it has.
    pub devices: Vec<String>,
    pub notes: Vec<String>,
}

pub fn read(contents: impl Read, wanted: Option<&str>) -> Result<Snapshot> {
    let mut bytes = Vec::new();
    contents.take(MAX_LOADED_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_LOADED_BYTES, TOO_LARGE);
    let json = &bytes;

    let preamble: Preamble = serde_json::from_slice(json).context("the JSON is not valid")?;
    ensure!(
        preamble.format.as_deref() == Some(FORMAT),
        "the JSON is no vralloc snapshot, since its `format` is not {FORMAT:?}, and no PyTorch profiler trace"
    );
    let version = preamble.version.context("the snapshot has no `version`")?;
    ensure!(
        version == VERSION,
        "the snapshot has format version {version}, and this vralloc reads version {VERSION}"
    );
    let Document { message, mut devices, .. } =
        serde_json::from_slice(json).context("the snapshot is malformed")?;
    let named = devices.iter().map(|device| (device.device.clone(), device.reserved_bytes));
    let failed = message.as_deref().and_then(|message| failed_device(message, &devices));
    let (chosen, note) = choose_device(&named.collect::<Vec<_>>(), wanted, failed)?;
    // Another device's failure would be taken for this one's.
    let message = message.filter(|_| failed.is_none_or(|failed| failed == chosen));
    let names = devices.iter().map(|device| device.device.clone()).collect();
    let device = devices.swap_remove(chosen);
    check_sizes(&device)?;
    Ok(Snapshot { message, device, devices: names, notes: Vec::from_iter(note) })
}

/// The first device that the message names, as in "out of memory on gpu:1: ...".
fn failed_device(message: &str, devices: &[Device]) -> Option<usize> {
    let mut words = message.split_whitespace().take(MAX_WORDS);
    words.find_map(|word| {
        let name = word.trim_end_matches([':', ',', '.']);
        devices.iter().position(|device| device.device == name)
    })
}

/// Makes sums of sizes safe from overflow.
fn check_sizes(device: &Device) -> Result<()> {
    let pages = device.heaps.iter().flat_map(|heap| &heap.pages).map(|page| page.size);
    let blocks = device.blocks().map(|block| block.size.max(block.requested()));
    ensure!(
        pages.chain(blocks).fold(0, u64::saturating_add) <= MAX_REQUEST,
        "the snapshot lists more memory than any device holds"
    );
    Ok(())
}
