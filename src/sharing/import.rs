//! Another process's memory, mapped into this one.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::ticket::{Endpoint, Ticket};
use super::wire::{Channel, Offer, garbled};
use crate::allocator::{Allocator, Target};
use crate::device::Device;
use crate::driver::IpcHandle;
use crate::error::Result;
use crate::memory::{Access, Page, map_side_by_side, release_pages};
use crate::order::Context;
use crate::units::{Address, Span};

/// What makes two opens share one mapping.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Origin {
    /// A plain allocation, which may hold many blocks.
    Allocation(Endpoint, IpcHandle),
    /// The pages under the block with this ticket.
    Pages(Ticket),
}

impl Origin {
    pub fn of(ticket: &Ticket, offer: &Offer) -> Origin {
        match offer.allocation {
            Some(handle) => Origin::Allocation(ticket.endpoint, handle),
            None => Origin::Pages(*ticket),
        }
    }
}

/// Dropping it removes the mapping, so no queued work may use it then.
pub struct Import {
    pub context: Arc<Context>,
    pub origin: Origin,
    access: Arc<Access>,
    memory: Span,
    /// Those that are mapped, in order.
    pages: Vec<Page>,
    opens: AtomicU64,
}

impl Import {
    /// Pages get exactly the addresses that they need, however many imports there are.
    pub fn new(
        device: &Device,
        context: Arc<Context>,
        origin: Origin,
        offer: &Offer,
        channel: &Channel,
    ) -> Result<Import> {
        let (driver, _entry) = (&*context.driver, context.enter()?);
        let start = match origin {
            Origin::Allocation(_, handle) => driver.import_allocation(&handle)?,
            Origin::Pages(..) => driver.reserve(offer.memory_len)?,
        };
        let memory = Span { start, len: offer.memory_len };
        let (access, pages, opens) = (device.access().clone(), Vec::new(), AtomicU64::new(0));
        let mut import = Import { context: context.clone(), origin, access, memory, pages, opens };
        if matches!(origin, Origin::Pages(..)) {
            let mut pages = Vec::new();
            import
                .receive_pages(channel, &mut pages)
                .and_then(|()| map_side_by_side(driver, start, &pages, &[context.handle.device]))
                .inspect_err(|_| release_pages(driver, &pages))?;
            import.pages = pages;
            import.access.add_import(memory);
        }
        Ok(import)
    }

    fn receive_pages(&self, channel: &Channel, pages: &mut Vec<Page>) -> Result<()> {
        let mut missing = self.memory.len;
        while missing > 0 {
            let (len, fd) = channel.ask_for_page()?;
            missing = missing.checked_sub(len).filter(|_| len > 0).ok_or_else(garbled)?;
            pages.push(Page { handle: self.context.driver.import_page(fd.as_fd(), len)?, len });
        }
        Ok(())
    }

    pub fn start(&self) -> Address {
        self.memory.start
    }

    pub fn count_open(&self) {
        self.opens.fetch_add(1, Ordering::Relaxed);
    }

    /// How often it has ever been opened.
    pub fn opens(&self) -> u64 {
        self.opens.load(Ordering::Relaxed)
    }

    /// Waits for the work that may use the mapping, that of peers included. Pages are open to every
    /// context of their device, such as the caller's own, or the one that follows a reset.
    pub fn drain(&self, allocator: &Allocator) -> Result<()> {
        self.context.drain()?;
        if let Origin::Allocation(..) = self.origin {
            return self.access.peers().iter().try_for_each(|peer| peer.drain());
        }
        let (driver, own) = (&*self.context.driver, self.context.handle);
        let device = allocator.device(Target::gpu(own.device))?;
        let caller_has_another = ![0, own.id].contains(&driver.current_context_id())
            && driver.current_device().is_ok_and(|device| device == own.device);
        if !self.context.is_alive() || caller_has_another {
            device.context()?.drain()?;
        }
        device.peer_contexts()?.iter().try_for_each(|peer| peer.drain())
    }

    fn remove(&self) -> Result<()> {
        let (driver, context) = (&*self.context.driver, self.context.handle);
        if let Origin::Allocation(..) = self.origin {
            // It closed with its context, if that is gone.
            let close = |_entry| driver.close_allocation(self.start());
            return if self.context.is_alive() {
                self.context.enter().and_then(close)
            } else {
                Ok(())
            };
        }
        self.access.remove_import(self.memory);
        // Pages outlive contexts, and the calls on them need none.
        let _entry = driver.is_alive(context).then(|| self.context.enter()).transpose()?;
        let mut start = self.start();
        for page in &self.pages {
            driver.unmap(Span { start, len: page.len })?;
            driver.release_page(page.handle, page.len)?;
            start = start + page.len;
        }
        driver.unreserve(self.memory)
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        // The share is closed either way, and what the driver keeps goes with the process.
        if let (Ok(()), Origin::Pages(ticket)) = (self.remove(), self.origin) {
            let _ = Channel::bid_farewell(&ticket);
        }
    }
}
