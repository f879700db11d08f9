//! The releases of ROCm, and what each can be trusted with.

use std::fmt;

/// As `hipRuntimeGetVersion` encodes it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(u32);

const MAJOR: u32 = 10_000_000;
const MINOR: u32 = 100_000;

impl Release {
    /// ROCm 5 lays out its structs differently.
    pub const OLDEST: Release = Release::new(6, 0);
    /// From here on a graph's user objects last as long as its executable copies and their launches.
    /// In 6.0 and 6.1 they die with the original, and AMD tests the launches only from 6.3.
    pub const FIRST_TO_REPORT_GRAPHS: Release = Release::new(6, 3);
    /// Earlier ones map and unmap on the null stream, which can deadlock. Some of them also keep
    /// released pages, or refuse access to a mapping that lies beside one of another size.
    pub const FIRST_WITH_PAGES: Release = Release::new(7, 14);

    const fn new(major: u32, minor: u32) -> Release {
        Release(major * MAJOR + minor * MINOR)
    }

    pub fn decode(version: u32) -> Release {
        Release(version)
    }

    pub fn encoded(self) -> u32 {
        self.0
    }
}

impl fmt::Display for Release {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        // After 7.14 the two are numbered differently: ROCm 10.2 has HIP 7.17.
        let product = if *self < Release::new(7, 15) { "ROCm" } else { "HIP" };
        write!(out, "{product} {}.{}", self.0 / MAJOR, self.0 % MAJOR / MINOR)
    }
}
