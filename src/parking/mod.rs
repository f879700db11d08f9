//! Parked blocks: those that the program will not touch until it asks for them, and that may
//! therefore wait on the host while memory is short.
//!
//! This layer decides and copies. It neither allocates nor frees, since both can run the program's
//! callbacks: it says what is wanted, and `allocator::parked` does that under no lock. A lot's lock
//! comes before all of the device's.

mod forecast;
mod lanes;
mod lot;
mod queue;
mod store;

use std::sync::OnceLock;

pub use lanes::Caller;
pub use lot::{Loan, Lot, Release, Urgency, Wanted};
pub use queue::Order;

use crate::device::Device;
use crate::error::Error;
use crate::sync::{Mutex, MutexGuard};

const GPUS: usize = 128;

/// A serial number above its GPU's index. Never zero, and never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ParkedId(pub u64);

impl ParkedId {
    fn new(serial: u64, gpu: u32) -> ParkedId {
        ParkedId(serial * GPUS as u64 + u64::from(gpu))
    }

    fn serial(self) -> u64 {
        self.0 / GPUS as u64
    }

    pub fn unknown(self) -> Error {
        Error::invalid_argument(format!("no parked block has the handle {}", self.0))
    }

    pub fn gpu(self) -> u32 {
        (self.0 % GPUS as u64) as u32
    }
}

/// Each GPU's lot is made when a block is first parked there.
pub struct Parking([OnceLock<Box<Mutex<Lot>>>; GPUS]);

impl Default for Parking {
    fn default() -> Parking {
        Parking([const { OnceLock::new() }; GPUS])
    }
}

impl Parking {
    /// `device` is a GPU.
    pub fn lot(&self, device: &Device) -> MutexGuard<'_, Lot> {
        self.0[device.id.index as usize].get_or_init(Box::default).lock()
    }

    pub fn lot_if_used(&self, device: &Device) -> Option<MutexGuard<'_, Lot>> {
        let lot = self.0.get(device.id.index as usize).filter(|_| device.id.kind.is_gpu())?;
        lot.get().map(|lot| lot.lock())
    }
}
