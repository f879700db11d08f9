//! Sizes and identifiers that every layer shares.

use std::fmt;
use std::ops::{Add, Sub};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// Every block's address and size are multiples of this.
pub const MIN_ALIGNMENT: u64 = 512;
/// Every page's address and size are multiples of this.
pub const GRANULE: u64 = 2 * MIB;
/// No device is this large; refusing larger requests keeps all size arithmetic from overflowing.
pub const MAX_REQUEST: u64 = 1 << 47;

const _: () = assert!(GRANULE.is_multiple_of(MIN_ALIGNMENT) && GRANULE.is_power_of_two());

/// A device address: an integer that the host never follows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address(pub u64);

impl Add<u64> for Address {
    type Output = Address;
    #[inline]
    fn add(self, bytes: u64) -> Address {
        Address(self.0 + bytes)
    }
}

impl Sub<u64> for Address {
    type Output = Address;
    #[inline]
    fn sub(self, bytes: u64) -> Address {
        Address(self.0 - bytes)
    }
}

impl Sub for Address {
    type Output = u64;
    #[inline]
    fn sub(self, earlier: Address) -> u64 {
        self.0 - earlier.0
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// A run of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub start: Address,
    pub len: u64,
}

impl Span {
    pub const EVERYTHING: Span = Span { start: Address(0), len: u64::MAX };

    pub fn between(start: Address, end: Address) -> Span {
        Span { start, len: end - start }
    }

    #[inline]
    pub fn end(self) -> Address {
        self.start + self.len
    }

    pub fn contains(self, address: Address) -> bool {
        self.start <= address && address < self.end()
    }

    pub fn covers(self, other: Span) -> bool {
        self.start <= other.start && other.end() <= self.end()
    }

    /// Spans of these lengths, one after another.
    pub fn side_by_side(
        start: Address,
        lens: impl IntoIterator<Item = u64>,
    ) -> impl Iterator<Item = Span> {
        lens.into_iter().scan(start, |next, len| {
            Some(Span { start: std::mem::replace(next, *next + len), len })
        })
    }

    pub fn overlaps(self, other: Span) -> bool {
        self.start < other.end() && other.start < self.end()
    }
}

/// Small and large blocks live on separate pages, so that a small block never pins a large page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SizeClass {
    #[default]
    Small,
    Large,
}

impl SizeClass {
    pub const BOTH: [SizeClass; 2] = [SizeClass::Small, SizeClass::Large];
    /// The same boundary as PyTorch's, so that its statistics keep their meaning.
    pub const LARGEST_SMALL: u64 = MIB;

    #[inline]
    pub fn of(bytes: u64) -> SizeClass {
        if bytes <= Self::LARGEST_SMALL { SizeClass::Small } else { SizeClass::Large }
    }
}

/// What sort of memory a device holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Cuda,
    Hip,
    Host,
    Pinned,
}

impl Kind {
    pub fn is_gpu(self) -> bool {
        matches!(self, Kind::Cuda | Kind::Hip)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Kind::Cuda => "CUDA",
            Kind::Hip => "HIP",
            Kind::Host => "host",
            Kind::Pinned => "pinned",
        })
    }
}

/// A concrete device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeviceId {
    pub kind: Kind,
    pub index: u32,
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            Kind::Cuda | Kind::Hip => write!(f, "gpu:{}", self.index),
            Kind::Host | Kind::Pinned => self.kind.fmt(f),
        }
    }
}

/// A stream as the caller names it. Drivers reuse handles, so one is no lasting identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamHandle(pub usize);

impl StreamHandle {
    /// The legacy default stream of the context.
    pub const LEGACY: StreamHandle = StreamHandle(0);
    /// A different stream in each thread and context.
    pub const PER_THREAD: StreamHandle = StreamHandle(2);
    /// `cudaMalloc`'s contract: no stream orders the block. Drivers never see it.
    pub const NONE: StreamHandle = StreamHandle(usize::MAX);

    /// Folds the two spellings of the legacy stream, 0 and 1, into one.
    #[inline]
    pub fn from_raw(raw: usize) -> StreamHandle {
        StreamHandle(if raw == 1 { 0 } else { raw })
    }
}

/// Shows a byte count in the largest binary unit that fits.
#[derive(Clone, Copy, Debug)]
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")];
        match units.into_iter().find(|&(unit, _)| self.0 >= unit) {
            Some((unit, name)) => write!(f, "{:.2} {name}", self.0 as f64 / unit as f64),
            None => write!(f, "{} B", self.0),
        }
    }
}
