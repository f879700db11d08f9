//! The 32-byte unit of a chunk: a type, a time and three words.

use super::Call;
use crate::error::{Error, Result};
use crate::units::{Address, DeviceId, Kind, StreamHandle};

pub const WORDS: usize = 4;
pub const BYTES: usize = WORDS * size_of::<u64>();
/// How much of a tag one slot holds.
pub const TEXT_BYTES: usize = BYTES - size_of::<u64>();

// The numbers are stored in files, and never change.
pub const UNWRITTEN: u8 = 0;
pub const OPEN: u8 = 1;
pub const TAG: u8 = 2;
pub const TAG_MORE: u8 = 3;
const ALLOCATE: u8 = 4;
const REFUSED: u8 = 5;
const FREE: u8 = 6;
const FREE_ON: u8 = 7;
const FREE_IDLE: u8 = 8;
const USE: u8 = 9;
const TRIM: u8 = 10;
const PARK: u8 = 11;
const UNPARK: u8 = 12;

const SIZE_BITS: u32 = 48;
const MAX_SIZE: u64 = (1 << SIZE_BITS) - 1;
const INDEX_BITS: u32 = 12;
const MAX_INDEX: u64 = (1 << INDEX_BITS) - 1;

#[derive(Clone, Copy)]
pub struct Slot {
    pub code: u8,
    pub time: u64,
    pub body: [u64; WORDS - 1],
}

impl Slot {
    #[inline]
    pub fn head(self) -> u64 {
        self.time << 8 | u64::from(self.code)
    }

    pub fn from_bytes(bytes: &[u8; BYTES]) -> Slot {
        let word = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        Slot { code: bytes[0], time: word(0) >> 8, body: [word(1), word(2), word(3)] }
    }

    /// `text` has at most [`TEXT_BYTES`] bytes.
    pub fn from_text(code: u8, time: u64, text: &[u8]) -> Slot {
        let mut padded = [0; TEXT_BYTES];
        padded[..text.len()].copy_from_slice(text);
        let body = std::array::from_fn(|index| u64::from_le_bytes(padded.as_chunks().0[index]));
        Slot { code, time, body }
    }

    pub fn text(self) -> impl Iterator<Item = u8> {
        let bytes = self.body.into_iter().flat_map(u64::to_le_bytes);
        bytes.take_while(|&byte| byte != 0)
    }

    #[inline]
    pub fn from_call(time: u64, call: Call) -> Slot {
        let (code, body) = match call {
            Call::Allocate { device, address, bytes, stream } => {
                (ALLOCATE, [address.0, stream.0 as u64, pack(device, bytes)])
            }
            Call::Refused { device, bytes, stream } => {
                (REFUSED, [0, stream.0 as u64, pack(device, bytes)])
            }
            Call::Free { address } => (FREE, [address.0, 0, 0]),
            Call::FreeOn { address, stream } => (FREE_ON, [address.0, stream.0 as u64, 0]),
            Call::FreeIdle { address } => (FREE_IDLE, [address.0, 0, 0]),
            Call::Use { address, stream } => (USE, [address.0, stream.0 as u64, 0]),
            Call::Trim { device, keep_bytes } => (TRIM, [0, 0, pack(device, keep_bytes)]),
            Call::Park { address } => (PARK, [address.0, 0, 0]),
            Call::Unpark { address } => (UNPARK, [address.0, 0, 0]),
        };
        Slot { code, time, body }
    }

    /// `None` for a slot that is no call, or one that a later release added.
    pub fn call(self) -> Result<Option<Call>> {
        let [address, stream, packed] = self.body;
        let (address, stream) = (Address(address), StreamHandle(stream as usize));
        let bytes = packed & MAX_SIZE;
        Ok(Some(match self.code {
            ALLOCATE => Call::Allocate { device: device_of(packed)?, address, bytes, stream },
            REFUSED => Call::Refused { device: device_of(packed)?, bytes, stream },
            FREE => Call::Free { address },
            FREE_ON => Call::FreeOn { address, stream },
            FREE_IDLE => Call::FreeIdle { address },
            USE => Call::Use { address, stream },
            TRIM => Call::Trim { device: device_of(packed)?, keep_bytes: bytes },
            PARK => Call::Park { address },
            UNPARK => Call::Unpark { address },
            _ => return Ok(None),
        }))
    }
}

#[inline]
fn pack(device: DeviceId, bytes: u64) -> u64 {
    let kind: u64 = match device.kind {
        Kind::Cuda => 1,
        Kind::Hip => 2,
        Kind::Host => 3,
        Kind::Pinned => 4,
    };
    let device = kind << INDEX_BITS | u64::from(device.index).min(MAX_INDEX);
    device << SIZE_BITS | bytes.min(MAX_SIZE)
}

fn device_of(packed: u64) -> Result<DeviceId> {
    let device = packed >> SIZE_BITS;
    let kind = match device >> INDEX_BITS {
        1 => Kind::Cuda,
        2 => Kind::Hip,
        3 => Kind::Host,
        4 => Kind::Pinned,
        other => {
            return Err(Error::invalid_argument(format!("unknown device kind {other}")));
        }
    };
    let index = (device & MAX_INDEX) as u32;
    Ok(DeviceId { kind, index })
}
