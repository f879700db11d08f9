//! The snapshot format that `docs/formats.md` describes. The library writes these types and the
//! `vralloc` command reads them, so the two cannot disagree.
//!
//! Old snapshots must stay readable, so a key that is added within a version must be an `Option`.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub const FORMAT: &str = "vralloc-snapshot";
pub const VERSION: u64 = 1;

/// Enough for a live block with a short tag.
const BLOCK_TEXT_BYTES: usize = 160;

/// The keys that every version has. A reader takes them first, so that it can refuse another
/// version as such, whatever its shape.
#[derive(Deserialize)]
pub struct Preamble {
    pub format: Option<String>,
    pub version: Option<u64>,
}

#[derive(Deserialize, Serialize)]
pub struct Document {
    format: String,
    version: u64,
    process: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    pub devices: Vec<Device>,
}

#[derive(Deserialize, Serialize)]
pub struct Device {
    pub device: String,
    pub reserved_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub overflow_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak_overflow_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub asleep_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parked_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parked_host_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holders: Option<Vec<Holder>>,
    pub heaps: Vec<Heap>,
}

#[derive(Deserialize, Serialize)]
pub struct Holder {
    pub blocks: u64,
    pub bytes: u64,
    pub largest_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub struct Heap {
    pub pool: u64,
    pub strategy: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stream: Option<Hex>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub graphs: Option<bool>,
    pub pages: Vec<Page>,
    pub blocks: Vec<Block>,
}

#[derive(Deserialize, Serialize)]
pub struct Page {
    pub address: Hex,
    pub size: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub overflow: Option<bool>,
}

#[derive(Deserialize, Serialize)]
pub struct Block {
    pub address: Hex,
    pub size: u64,
    pub state: State,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requested_size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stream: Option<Hex>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Live,
    Pending,
    Free,
}

/// An address or a stream. It is a string in the file, since it need not fit a JavaScript number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hex(pub u64);

impl Document {
    /// A snapshot of the calling process.
    pub fn new(message: Option<String>, devices: Vec<Device>) -> Document {
        let process = Some(std::process::id());
        Document { format: FORMAT.into(), version: VERSION, process, message, devices }
    }

    /// Each device, holder, heap, page and block starts a line, for `grep` and `diff`.
    pub fn to_json(&self) -> String {
        // This writer is small enough for a shared library, but fills only a buffer that it is
        // given. Being full is its one error.
        let mut room =
            4096 + BLOCK_TEXT_BYTES * self.devices.iter().flat_map(Device::blocks).count();
        let text = loop {
            let mut bytes = vec![0; room];
            if let Ok(length) = serde_json_core::to_slice(self, &mut bytes) {
                bytes.truncate(length);
                break String::from_utf8(bytes).expect("JSON is UTF-8");
            }
            room *= 2;
        };
        break_lines(&text)
    }
}

fn break_lines(json: &str) -> String {
    // No tag can hold these after a brace, since the quotes within a string are escaped.
    const FIRST_KEYS: [&str; 4] = [r#""address":"#, r#""blocks":"#, r#""pool":"#, r#""device":"#];
    let mut lines = String::with_capacity(json.len() + json.len() / 32);
    for object in json.split('{').skip(1) {
        if FIRST_KEYS.iter().any(|key| object.starts_with(key)) {
            lines.push('\n');
        }
        lines.extend(["{", object]);
    }
    lines + "\n"
}

impl Device {
    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.heaps.iter().flat_map(|heap| &heap.blocks)
    }
}

impl Block {
    pub fn requested(&self) -> u64 {
        self.requested_size.unwrap_or(self.size)
    }
}

impl Serialize for Hex {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:#x}", self.0))
    }
}

impl<'de> Deserialize<'de> for Hex {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Hex, D::Error> {
        let text = String::deserialize(deserializer)?;
        let number = u64::from_str_radix(text.strip_prefix("0x").unwrap_or(&text), 16);
        number.map(Hex).map_err(|_| serde::de::Error::custom("expected a hexadecimal address"))
    }
}
