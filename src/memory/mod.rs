//! All physical memory of one device: pages and plain allocations, the addresses that they are
//! mapped at, the directory of those, the limit, and access for peers.
//!
//! It is the only caller of the driver's create, map, unmap and release, and holds no spin lock
//! over them. It knows nothing of heaps or streams: callers decide when memory is safe to move.

mod address_space;
mod budget;
mod directory;
mod extent;
mod mapping;
mod returns;

use std::sync::Arc;

use address_space::AddressSpace;
pub use budget::Budget;
pub use directory::{Directory, Owner};
pub use extent::{Backing, Extent};
use mapping::create_pages;
pub use mapping::{Page, map_side_by_side, release_pages};
use returns::ReturnQueue;
pub use returns::{Batch, Return};

use crate::driver::{Driver, Place, sanitizer};
use crate::error::{Error, ErrorKind, Result};
use crate::order::Context;
use crate::range::Side;
use crate::stats::{Book, Counter};
use crate::sync::{Mutex, RwLock};
use crate::units::{Address, DeviceId, Kind, SizeClass, Span};

/// Gives a living context of the device. Pages outlive the one that they were made in.
pub type ContextSource = Box<dyn Fn() -> Result<Arc<Context>> + Send + Sync>;

pub struct Memory {
    device: DeviceId,
    driver: Arc<dyn Driver>,
    any_context: ContextSource,
    directory: Arc<Directory>,
    budget: Budget,
    addresses: Mutex<AddressSpace>,
    /// The contexts of other devices that may use this one's memory.
    peers: Mutex<Vec<Arc<Context>>>,
    returns: ReturnQueue,
    /// Moves share it, and the removal of an old mapping has it alone. If a page's oldest mapping
    /// goes while a new one has no access yet, CUDA 13.0 refuses for good to map that page again.
    remapping: RwLock<()>,
}

/// Unused addresses that one thread has set aside. Dropping it gives back what was not mapped.
pub struct Site<'a> {
    memory: &'a Memory,
    span: Span,
    /// Which side of an existing run it lies on. Pages go against that run.
    side: Side,
}

impl Drop for Site<'_> {
    fn drop(&mut self) {
        if self.span.len > 0 {
            self.memory.addresses.lock().give_back(self.span);
        }
    }
}

impl Memory {
    pub fn new(
        device: DeviceId,
        total_bytes: u64,
        driver: Arc<dyn Driver>,
        directory: Arc<Directory>,
        any_context: ContextSource,
    ) -> Memory {
        Memory {
            device,
            driver,
            any_context,
            directory,
            budget: Budget::new(u64::MAX),
            addresses: Mutex::new(AddressSpace::new(total_bytes)),
            peers: Mutex::default(),
            returns: ReturnQueue::default(),
            remapping: RwLock::default(),
        }
    }

    pub fn place(&self) -> Place {
        if self.device.kind == Kind::Pinned { Place::Pinned } else { Place::Device }
    }

    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// What the limits of the device and of `pool` leave.
    pub fn room(&self, pool: &Budget) -> u64 {
        self.budget.room().min(pool.room())
    }

    pub fn count(&self, pool: &Budget, counter: Counter, amount: u64) {
        if amount > 0 {
            self.in_books(pool, |book| book.count(counter, amount));
        }
    }

    fn in_books(&self, pool: &Budget, write: impl Fn(&mut Book)) {
        [&self.budget, pool].into_iter().for_each(|budget| budget.in_book(&write));
    }

    /// Runs `obtain`, which gets extents of these `sizes` from the driver, if the limits allow.
    fn within_limits<T>(
        &self,
        pool: &Budget,
        class: SizeClass,
        sizes: &[u64],
        obtain: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let bytes = sizes.iter().sum();
        let (Some(of_device), Some(of_pool)) = (self.budget.promise(bytes), pool.promise(bytes))
        else {
            return Err(Error::new(ErrorKind::OutOfMemory, "that is over the limit"));
        };
        let obtained = obtain()?;
        for promise in [of_device, of_pool] {
            promise.keep(|book| sizes.iter().for_each(|&len| book.reserve(class, len)));
        }
        Ok(obtained)
    }

    /// `context`, or if it is dead another of this device.
    pub fn context_like(&self, context: &Arc<Context>) -> Result<Arc<Context>> {
        if context.is_alive() { Ok(context.clone()) } else { (self.any_context)() }
    }

    /// Makes sure that there are addresses to map pages at.
    pub fn reserve_addresses(&self) -> Result<()> {
        let mut addresses = self.addresses.lock();
        if addresses.reserved() > 0 {
            return Ok(());
        }
        (self.any_context)()?.enter().and_then(|_entry| addresses.enlarge(&*self.driver, 0))
    }

    /// Gives back all addresses. Nothing is mapped.
    pub fn close(&self) -> Result<()> {
        (self.any_context)()?.enter().and_then(|_entry| self.addresses.lock().close(&*self.driver))
    }

    /// How many unused addresses lie on that side of each address.
    pub fn room_beside(&self, ends: impl Iterator<Item = (Address, Side)>) -> Vec<u64> {
        let addresses = self.addresses.lock();
        ends.map(|(address, side)| addresses.room_beside(address, side)).collect()
    }

    pub fn claim_beside(&self, address: Address, side: Side, len: u64) -> Option<Site<'_>> {
        let mut addresses = self.addresses.lock();
        (addresses.room_beside(address, side) >= len).then(|| {
            let span =
                Span { start: if side == Side::Above { address } else { address - len }, len };
            addresses.claim(span);
            Site { memory: self, span, side }
        })
    }

    fn claim_anywhere(&self, len: u64, class: SizeClass) -> Result<Site<'_>> {
        let mut addresses = self.addresses.lock();
        let span = Span { start: addresses.site(&*self.driver, len, class)?, len };
        addresses.claim(span);
        Ok(Site { memory: self, span, side: Side::Above })
    }

    /// Maps the `moved` pages and new ones of `new_sizes` side by side, at `site` or else anywhere.
    /// A context is entered. The moved pages' old mappings stay.
    pub fn map_pages(
        &self,
        pool: &Budget,
        site: Option<Site<'_>>,
        class: SizeClass,
        moved: &[Page],
        new_sizes: &[u64],
    ) -> Result<Vec<Extent>> {
        let len = moved.iter().map(|page| page.len).chain(new_sizes.iter().copied()).sum();
        let mut site = site.map_or_else(|| self.claim_anywhere(len, class), Ok)?;
        let unused = site.span.len.checked_sub(len).expect("a site has room for whole pages");
        let (start, rest) = match site.side {
            Side::Above => (site.span.start, site.span.start + len),
            Side::Below => (site.span.start + unused, site.span.start),
        };
        let pages = self.create_and_map(pool, start, class, moved, new_sizes)?;
        site.span = Span { start: rest, len: unused };
        let extents = pages.iter().enumerate().scan(start, |start, (index, page)| {
            let span = Span { start: std::mem::replace(start, *start + page.len), len: page.len };
            Some(Extent {
                span,
                class,
                backing: Backing::Page(page.handle),
                has_moved: index < moved.len(),
            })
        });
        Ok(extents.collect())
    }

    /// Maps a new page at the addresses that a sleeping one has kept. A context is entered.
    pub fn map_page_at(&self, pool: &Budget, span: Span, class: SizeClass) -> Result<Backing> {
        let pages = self.create_and_map(pool, span.start, class, &[], &[span.len])?;
        Ok(Backing::Page(pages[0].handle))
    }

    fn create_and_map(
        &self,
        pool: &Budget,
        start: Address,
        class: SizeClass,
        moved: &[Page],
        new_sizes: &[u64],
    ) -> Result<Vec<Page>> {
        let driver = &*self.driver;
        let pages = self.within_limits(pool, class, new_sizes, || {
            let fresh = create_pages(driver, self.device.index, new_sizes)?;
            let pages = [moved, &fresh].concat();
            let _moving = (!moved.is_empty()).then(|| self.remapping.read());
            map_side_by_side(driver, start, &pages, &self.accessors())
                .inspect_err(|_| release_pages(driver, &fresh))?;
            Ok(pages)
        })?;
        self.in_books(pool, |book| {
            book.count(Counter::PageMaps, pages.len() as u64);
            book.count(Counter::PageMoves, moved.len() as u64);
        });
        Ok(pages)
    }

    /// Removes a page's mapping and keeps its addresses, for sleep. A context is entered.
    pub fn unmap_in_place(&self, pool: &Budget, span: Span) -> Result<()> {
        self.driver.unmap(span).map(|()| self.count(pool, Counter::PageUnmaps, 1))
    }

    /// One plain allocation, which belongs to the entered context.
    pub fn allocate_plain(&self, pool: &Budget, class: SizeClass, len: u64) -> Result<Extent> {
        let start =
            self.within_limits(pool, class, &[len], || self.driver.allocate(self.place(), len))?;
        Ok(Extent { span: Span { start, len }, class, backing: Backing::Plain, has_moved: false })
    }

    pub fn directory(&self) -> &Directory {
        &self.directory
    }

    /// From now on `returns` count as on their way. No queued work uses them.
    pub fn begin_returns(&self, returns: Vec<Return>) -> Batch {
        self.returns.begin(returns)
    }

    /// Freeing a plain allocation waits for the device, so for those no lock may be held. What the
    /// driver refuses is kept for [`Memory::retry_refused`].
    pub fn finish_returns(&self, batch: Batch) -> Result<()> {
        let (mut outcome, mut refused) = (Ok(()), Vec::new());
        for mut one in batch.returns {
            if let Err(error) = self.give_back(&mut one) {
                refused.push(one);
                outcome = Err(error);
            }
        }
        if let Some(ticket) = batch.ticket {
            self.returns.end(ticket, refused);
        }
        outcome
    }

    pub fn retry_refused(&self) -> Result<()> {
        self.finish_returns(self.returns.begin_refused())
    }

    pub fn returning_bytes(&self) -> u64 {
        self.returns.bytes()
    }

    /// Waits for the returns that other threads have begun so far.
    pub fn wait_for_returns(&self) {
        self.returns.wait();
    }

    fn give_back(&self, one: &mut Return) -> Result<()> {
        let span = one.span;
        match one.memory {
            Some((Backing::Asleep(_), _)) => self.addresses.lock().give_back(span),
            // It went with its context.
            Some((Backing::Plain, _)) if !one.context.is_alive() => sanitizer::forget(span),
            Some((Backing::Plain, _)) => {
                one.context.enter().and_then(|_entry| self.driver.free(self.place(), span))?;
            }
            Some((Backing::Page(_), _)) | None => {
                let context = self.context_like(&one.context)?;
                let _entry = context.enter()?;
                if one.is_mapped {
                    let _no_moves = one.memory.is_none().then(|| self.remapping.write());
                    self.unmap_in_place(&one.pool, span)?;
                    one.is_mapped = false;
                    self.addresses.lock().give_back(span);
                }
                if let Some((Backing::Page(page), _)) = one.memory {
                    self.driver.release_page(page, span.len)?;
                }
            }
        }
        if let Some((_, class)) = one.memory.as_ref().filter(|_| one.reserved_bytes() > 0) {
            self.in_books(&one.pool, |book| book.unreserve(*class, span.len));
        }
        Ok(())
    }

    pub fn peers(&self) -> Vec<Arc<Context>> {
        self.peers.lock().clone()
    }

    /// The devices that may use this one's pages.
    fn accessors(&self) -> Vec<u32> {
        let peers = self.peers.lock();
        let peers = peers.iter().map(|context| context.handle.device);
        let mut devices: Vec<u32> = peers.chain([self.device.index]).collect();
        devices.sort_unstable();
        devices.dedup();
        devices
    }

    /// Lets `peer` use the `mapped` pages and all future memory. No page is mapped meanwhile.
    pub fn open_to(&self, peer: Arc<Context>, mapped: &[Span]) -> Result<()> {
        let own = (self.any_context)()?;
        peer.enter().and_then(|_entry| self.driver.enable_peer(own.handle))?;
        let _entry = own.enter()?;
        for &span in mapped {
            self.driver.grant_access(span, &[self.device.index, peer.handle.device])?;
        }
        let mut peers = self.peers();
        peers.retain(|known| known.is_alive() && !Arc::ptr_eq(known, &peer));
        peers.push(peer);
        *self.peers.lock() = peers;
        Ok(())
    }

    /// Checks the books against what all heaps hold and have mapped. No call is in progress.
    pub fn validate(&self, held: u64, mapped: u64) -> std::result::Result<(), &'static str> {
        let (refused, addresses) = (self.returns.refused_bytes(), self.addresses.lock());
        if self.returns.bytes() > 0 {
            Err("no return outlasts its call")
        } else if held + refused.unwrap_or(0) != self.budget.reserved() {
            Err("reserved bytes are the extents'")
        } else if refused.is_none() && addresses.reserved() != addresses.unused() + mapped {
            Err("an address is mapped or unused")
        } else {
            Ok(())
        }
    }
}
