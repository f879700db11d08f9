//! Opening pages to the other GPUs that the process uses.
//!
//! A program copies between plain allocations of two GPUs without a word, and enables peer access
//! through the driver, where we do not see it. So that the same works on pages, each GPU's are opened
//! to every peer that is in use. GPUs that the process leaves alone are left out, since each one
//! makes every mapping dearer.

use std::sync::atomic::{AtomicBool, Ordering};

use super::Allocator;
use super::devices::MOST_GPUS;
use crate::device::Device;
use crate::driver::system::warn;
use crate::sync::Mutex;

pub(super) struct GpusInUse {
    /// Held while pages are opened, so that no thread gets a block before that is done.
    indexes: Mutex<Vec<u32>>,
    /// For each GPU, whether its pages are open to all of those, and theirs to it.
    is_open: [AtomicBool; MOST_GPUS as usize],
}

impl Default for GpusInUse {
    fn default() -> GpusInUse {
        GpusInUse { indexes: Mutex::default(), is_open: [const { AtomicBool::new(false) }; _] }
    }
}

impl GpusInUse {
    fn is_open(&self, device: &Device) -> &AtomicBool {
        &self.is_open[device.id.index as usize]
    }
}

fn may_have_peers(device: &Device) -> bool {
    device.id.kind.is_gpu() && device.driver.device_count() > 1
}

impl Allocator {
    /// Runs `action`, which may give `device` memory. The caller has no lock or turn.
    pub(super) fn using<T>(&self, device: &Device, action: impl FnOnce() -> T) -> T {
        if !may_have_peers(device) {
            return action();
        }
        if !self.gpus_in_use.is_open(device).load(Ordering::Acquire) {
            self.open_pages_to_peers(device);
        }
        let reserved = device.reserved_bytes();
        let outcome = action();
        // Asking the driver about each GPU costs little beside growing, but much beside reuse.
        if device.reserved_bytes() > reserved {
            self.open_pages_to_peers(device);
        }
        outcome
    }

    /// Counts `device` as in use, along with each GPU on which the program has made a context.
    pub fn open_pages_to_peers(&self, device: &Device) {
        if !may_have_peers(device) {
            return;
        }
        let (driver, gpus) = (&*device.driver, &self.gpus_in_use);
        let mut in_use = gpus.indexes.lock();
        let known = in_use.len();
        for gpu in 0..driver.device_count().min(MOST_GPUS) {
            if !in_use.contains(&gpu) && (gpu == device.id.index || driver.has_context(gpu)) {
                in_use.push(gpu);
            }
        }
        for owner in self.devices().filter(|owner| owner.id.kind.is_gpu()) {
            let lacking = match gpus.is_open(owner).load(Ordering::Relaxed) {
                true => &in_use[known..],
                false if owner.id == device.id => &in_use[..],
                false => continue,
            };
            for &gpu in lacking.iter().filter(|&&gpu| gpu != owner.id.index) {
                // The program may never use one GPU's memory from the other, so it goes on.
                if let Err(cause) = owner.sharing().open_pages_to(gpu) {
                    warn(format!(
                        "gpu:{gpu} cannot use the pages of {}: {cause}; vralloc_peer_enable tries again",
                        owner.id
                    ));
                }
            }
        }
        gpus.is_open(device).store(true, Ordering::Release);
    }
}
