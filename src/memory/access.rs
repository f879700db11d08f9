//! Which other GPUs may use a device's pages, and those that it has imported.
//!
//! The driver's peer access covers only plain allocations. Every mapping of a page has to be opened
//! to each GPU by name.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::mapping::{Page, map_side_by_side};
use crate::driver::Driver;
use crate::driver::system::warn;
use crate::error::Result;
use crate::order::{Context, Streams};
use crate::sync::Mutex;
use crate::units::{Address, DeviceId, Span};

pub struct Access {
    device: DeviceId,
    driver: Arc<dyn Driver>,
    /// The other GPUs that each new mapping is opened to.
    gpus: Mutex<Vec<u32>>,
    /// The contexts on those that were also given the plain allocations.
    peers: Mutex<Vec<Arc<Context>>>,
    /// Mapped pages of other processes. It is held while any is opened, so none goes meanwhile.
    imports: Mutex<BTreeMap<Address, Span>>,
}

impl Access {
    pub(super) fn new(device: DeviceId, driver: Arc<dyn Driver>) -> Access {
        let (gpus, peers, imports) = Default::default();
        Access { device, driver, gpus, peers, imports }
    }

    pub fn peers(&self) -> Vec<Arc<Context>> {
        self.peers.lock().clone()
    }

    pub(super) fn add_peer(&self, peer: Arc<Context>) {
        let mut peers = self.peers();
        peers.retain(|known| known.is_alive() && !Arc::ptr_eq(known, &peer));
        peers.push(peer);
        *self.peers.lock() = peers;
    }

    pub fn other_gpus(&self) -> Vec<u32> {
        self.gpus.lock().clone()
    }

    /// This device and the others that may use its pages.
    pub(super) fn devices(&self) -> Vec<u32> {
        let mut devices = self.other_gpus();
        devices.push(self.device.index);
        devices
    }

    /// Maps `pages` in order from `start`, for all of those to use. A GPU that the driver refuses is
    /// left out from now on, unless the program has asked for it.
    pub(super) fn map(&self, start: Address, pages: &[Page]) -> Result<()> {
        let (driver, own, devices) = (&*self.driver, self.device.index, self.devices());
        let Err(error) = map_side_by_side(driver, start, pages, &devices) else { return Ok(()) };
        let peers = self.peers();
        let is_needed =
            |&gpu: &u32| gpu == own || peers.iter().any(|peer| peer.handle.device == gpu);
        let (needed, optional): (Vec<u32>, Vec<u32>) = devices.into_iter().partition(is_needed);
        if optional.is_empty() || error.is_out_of_memory() {
            return Err(error);
        }
        map_side_by_side(driver, start, pages, &needed)?;
        let span = Span { start, len: pages.iter().map(|page| page.len).sum() };
        for gpu in optional {
            if let Err(cause) = driver.grant_access(span, &[own, gpu]) {
                self.gpus.lock().retain(|&other| other != gpu);
                warn(format!("gpu:{gpu} cannot use the new pages of {}: {cause}", self.device));
            }
        }
        Ok(())
    }

    /// Opens the `mapped` pages, the imports and all future pages to `gpu`.
    pub(super) fn add_gpu(&self, gpu: u32, mapped: &[Span], streams: &Streams) -> Result<()> {
        let imports = self.imports.lock();
        if self.gpus.lock().contains(&gpu) {
            return Ok(());
        }
        // A device that has no pages may have no context either, and gets none for this.
        let has_pages = !mapped.is_empty() || !imports.is_empty();
        let context = has_pages.then(|| streams.own_context()).transpose()?;
        let _entry = context.as_deref().map(Context::enter).transpose()?;
        for &span in mapped {
            self.driver.grant_access(span, &[self.device.index, gpu])?;
        }
        imports.values().for_each(|&span| self.open_import(span, gpu));
        self.gpus.lock().push(gpu);
        Ok(())
    }

    /// Opens imported pages to the other GPUs, now and later. A context is entered.
    pub fn add_import(&self, span: Span) {
        let mut imports = self.imports.lock();
        self.other_gpus().into_iter().for_each(|gpu| self.open_import(span, gpu));
        imports.insert(span.start, span);
    }

    /// Comes before the pages are unmapped.
    pub fn remove_import(&self, span: Span) {
        self.imports.lock().remove(&span.start);
    }

    /// The pages may lie on a third GPU that `gpu` cannot reach. That must not stop the import, or
    /// the use of this device's own memory.
    fn open_import(&self, span: Span, gpu: u32) {
        if let Err(cause) = self.driver.grant_access(span, &[self.device.index, gpu]) {
            warn(format!("gpu:{gpu} cannot use the shared memory at {}: {cause}", span.start));
        }
    }
}
