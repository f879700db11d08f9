//! All physical memory of one device: pages and plain allocations, the addresses that they are
//! mapped at, the directory of those, the limit, and access for peers.
//!
//! It is the only caller of the driver's create, map, unmap and release, and holds no spin lock
//! over them. It knows nothing of heaps or streams: callers decide when memory is safe to move.

mod access;
mod address_space;
mod budget;
mod directory;
mod extent;
mod host_pages;
mod mapping;
mod returns;

use std::sync::Arc;

pub use access::Access;
use address_space::AddressSpace;
pub use budget::Budget;
pub use directory::Directory;
use directory::Owner;
pub use extent::{Backing, Extent, Saved};
pub use host_pages::{HostPage, HostPages, IdleHostPages, OnHost, Purpose};
pub use mapping::{Page, map_side_by_side, release_pages};
use mapping::{create_pages, try_a_page};
pub use returns::Return;
use returns::{Batch, ReturnQueue};

use crate::driver::{Driver, MemoryInfo, Place, sanitizer};
use crate::error::{Error, ErrorKind, Result};
use crate::order::{Context, Streams};
use crate::policy::Headroom;
use crate::range::Side;
use crate::stats::{Book, Counter};
use crate::sync::{Mutex, RwLock};
use crate::units::{Address, DeviceId, GRANULE, Kind, SizeClass, Span};

pub struct Memory {
    device: DeviceId,
    /// Its place among the allocator's devices.
    number: usize,
    total_bytes: u64,
    driver: Arc<dyn Driver>,
    /// For their contexts alone.
    streams: Arc<Streams>,
    directory: Arc<Directory>,
    budget: Arc<Budget>,
    host_pages: HostPages,
    headroom: Mutex<Headroom>,
    addresses: Mutex<AddressSpace>,
    access: Arc<Access>,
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

/// The pages to map for one block, in address order. The host's come last, since libraries tell
/// device memory from host memory by a block's first address.
#[derive(Clone, Copy, Default)]
pub struct Lineup<'a> {
    pub moved: &'a [Page],
    pub new_sizes: &'a [u64],
    pub on_host: &'a [HostPage],
}

impl Lineup<'_> {
    fn len(&self) -> u64 {
        let known = self.moved.iter().copied().chain(self.on_host.iter().map(HostPage::page));
        known.map(|page| page.len).chain(self.new_sizes.iter().copied()).sum()
    }
}

impl Site<'_> {
    /// The addresses stay claimed, until they come to [`Memory::site_at`].
    pub fn into_span(mut self) -> Span {
        Span { start: self.span.start, len: std::mem::take(&mut self.span.len) }
    }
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
        number: usize,
        total_bytes: u64,
        streams: Arc<Streams>,
        directory: Arc<Directory>,
    ) -> Memory {
        let (device, driver) = (streams.device(), streams.driver().clone());
        let budget = Arc::new(Budget::new(u64::MAX));
        Memory {
            device,
            number,
            total_bytes,
            host_pages: HostPages::new(device.index, total_bytes, driver.clone(), budget.clone()),
            access: Arc::new(Access::new(device, driver.clone())),
            driver,
            streams,
            directory,
            budget,
            addresses: Mutex::new(AddressSpace::new(total_bytes)),
            headroom: Mutex::default(),
            returns: ReturnQueue::default(),
            remapping: RwLock::default(),
        }
    }

    pub fn device(&self) -> DeviceId {
        self.device
    }

    pub fn driver(&self) -> &dyn Driver {
        &*self.driver
    }

    pub fn total_bytes(&self) -> u64 {
        self.total_bytes
    }

    /// What the driver says is free. For pinned memory, what this device has not taken.
    pub fn info(&self) -> Result<MemoryInfo> {
        let total = self.total_bytes;
        if self.place() == Place::Pinned {
            return Ok(MemoryInfo { free: total.saturating_sub(self.budget.reserved()), total });
        }
        self.context()?.enter().and_then(|_entry| self.driver.memory_info())
    }

    /// What the driver says is free, or nothing if it cannot say. A context is entered.
    pub fn look_at_free_bytes(&self) -> u64 {
        let Ok(MemoryInfo { free, total }) = self.driver.memory_info() else { return 0 };
        let outside = total.saturating_sub(free + self.budget.reserved());
        self.headroom.lock().note_outside(outside);
        free
    }

    /// What a pool that may overflow leaves free on the device.
    pub fn headroom(&self) -> u64 {
        self.headroom.lock().bytes(self.total_bytes)
    }

    /// The caller's context if it is on this device, else the primary one.
    pub fn context(&self) -> Result<Arc<Context>> {
        self.streams.own_context()
    }

    /// Every context whose work could use this memory.
    pub fn all_contexts(&self) -> Vec<Arc<Context>> {
        [self.streams.registry().contexts(), self.access.peers()].concat()
    }

    pub fn place(&self) -> Place {
        if self.device.kind == Kind::Pinned { Place::Pinned } else { Place::Device }
    }

    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    pub fn host_pages(&self) -> &HostPages {
        &self.host_pages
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
        [&*self.budget, pool].into_iter().for_each(|budget| budget.in_book(&write));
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

    /// `context`, or if it is dead another of this device. Pages outlive the one that made them.
    pub fn context_like(&self, context: &Arc<Context>) -> Result<Arc<Context>> {
        if context.is_alive() { Ok(context.clone()) } else { self.context() }
    }

    /// Makes sure that there are addresses to map pages at, and that a page works there.
    pub fn prepare_pages(&self) -> Result<()> {
        let mut addresses = self.addresses.lock();
        if addresses.reserved() > 0 {
            return Ok(());
        }
        let (context, driver) = (self.context()?, &*self.driver);
        let _entry = context.enter()?;
        addresses.enlarge(driver, 0)?;
        let site = addresses.site(driver, GRANULE, SizeClass::Small);
        let tried = site.and_then(|start| try_a_page(driver, self.device.index, start));
        tried.inspect_err(|_| _ = addresses.close(driver))
    }

    /// Asks the driver for `bytes` in one piece, which it refuses quickly. A context is entered.
    pub fn could_create(&self, bytes: u64) -> bool {
        let pages = create_pages(&*self.driver, self.device.index, &[bytes]);
        pages.map(|pages| release_pages(&*self.driver, &pages)).is_ok()
    }

    /// Gives back all addresses. Nothing is mapped.
    pub fn close(&self) -> Result<()> {
        let context = self.context()?;
        let _entry = context.enter()?;
        self.host_pages.close()?;
        self.addresses.lock().close(&*self.driver)
    }

    pub fn release_idle_host_pages(&self, which: IdleHostPages<'_>) -> Result<()> {
        match self.host_pages.idle_context(which) {
            Some(context) => {
                let context = self.context_like(&context)?;
                context.enter().and_then(|_entry| self.host_pages.release_idle(which))
            }
            None => Ok(()),
        }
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

    pub fn claim_exactly(&self, span: Span) -> Option<Site<'_>> {
        let mut addresses = self.addresses.lock();
        addresses.is_unused(span).then(|| addresses.claim(span))?;
        Some(self.site_at(span))
    }

    /// For addresses that the caller has claimed.
    pub fn site_at(&self, span: Span) -> Site<'_> {
        Site { memory: self, span, side: Side::Above }
    }

    fn claim_anywhere(&self, len: u64, class: SizeClass) -> Result<Site<'_>> {
        let mut addresses = self.addresses.lock();
        let span = Span { start: addresses.site(&*self.driver, len, class)?, len };
        addresses.claim(span);
        Ok(self.site_at(span))
    }

    /// Maps `pages` side by side, at `site` or else anywhere. A context is entered. The old mappings
    /// of moved pages stay.
    pub fn map_pages(
        &self,
        pool: &Budget,
        site: Option<Site<'_>>,
        class: SizeClass,
        pages: Lineup<'_>,
    ) -> Result<Vec<Extent>> {
        let len = pages.len();
        let mut site = site.map_or_else(|| self.claim_anywhere(len, class), Ok)?;
        let unused = site.span.len.checked_sub(len).expect("a site has room for whole pages");
        let (start, rest) = match site.side {
            Side::Above => (site.span.start, site.span.start + len),
            Side::Below => (site.span.start + unused, site.span.start),
        };
        let mapped = self.create_and_map(pool, start, class, pages, || Ok(()))?;
        site.span = Span { start: rest, len: unused };
        Ok(mapped)
    }

    /// Maps new device pages of `sizes` from `start` on, within `old`, whose host pages it unmaps
    /// once those exist. A context is entered.
    pub fn map_pages_over(
        &self,
        pool: &Budget,
        old: &mut Extent,
        start: Address,
        sizes: &[u64],
    ) -> Result<Vec<Extent>> {
        let (on_host, pages) =
            (old.backing.on_host_mut(), Lineup { new_sizes: sizes, ..Lineup::default() });
        let make_way =
            || on_host.map_or(Ok(()), |pages| pages.unmap(&*self.driver, old.span.start));
        self.create_and_map(pool, start, old.class, pages, make_way)
    }

    /// Maps `pages` at `span`, as far as the driver allows. Their contents are safe either way.
    pub fn map_host_pages(&self, span: Span, pages: &mut OnHost) {
        pages.map(&*self.driver, span.start, &self.access.devices());
    }

    /// `make_way` runs once the new pages exist, so that a lack of memory changes nothing.
    fn create_and_map(
        &self,
        pool: &Budget,
        start: Address,
        class: SizeClass,
        Lineup { moved, new_sizes, on_host }: Lineup<'_>,
        make_way: impl FnOnce() -> Result<()>,
    ) -> Result<Vec<Extent>> {
        let driver = &*self.driver;
        let pages = self.within_limits(pool, class, new_sizes, || {
            let fresh = create_pages(driver, self.device.index, new_sizes)?;
            let mut pages = [moved, &fresh].concat();
            pages.extend(on_host.iter().map(HostPage::page));
            let _moving = (!moved.is_empty()).then(|| self.remapping.read());
            make_way()
                .and_then(|()| self.access.map(start, &pages))
                .inspect_err(|_| release_pages(driver, &fresh))?;
            Ok(pages)
        })?;
        self.in_books(pool, |book| {
            book.count(Counter::PageMaps, pages.len() as u64);
            book.count(Counter::PageMoves, moved.len() as u64);
        });
        let first_on_host = pages.len() - on_host.len();
        let spans = Span::side_by_side(start, pages.iter().map(|page| page.len));
        let extents = pages.iter().zip(spans).enumerate().map(|(index, (page, span))| {
            let backing = match index.checked_sub(first_on_host) {
                Some(index) => Backing::Overflow(OnHost::mapped(on_host[index])),
                None => Backing::Page(page.handle),
            };
            Extent { span, class, backing, has_moved: index < moved.len() }
        });
        Ok(extents.collect())
    }

    /// Removes the mappings of `extents`, device pages side by side, and keeps their addresses. A
    /// context is entered. If it fails, they are all mapped again.
    pub fn unmap_in_place(&self, pool: &Budget, extents: &[Extent]) -> Result<()> {
        for (done, extent) in extents.iter().enumerate() {
            if let Err(error) = self.unmap(pool, extent.span) {
                let pages: Vec<Page> = extents[..done].iter().filter_map(Extent::page).collect();
                if done > 0 {
                    let start = extents[0].span.start;
                    self.access.map(start, &pages)?;
                }
                return Err(error);
            }
        }
        Ok(())
    }

    fn unmap(&self, pool: &Budget, span: Span) -> Result<()> {
        self.driver.unmap(span).map(|()| self.count(pool, Counter::PageUnmaps, 1))
    }

    /// One plain allocation, which belongs to the entered context.
    pub fn allocate_plain(&self, pool: &Budget, class: SizeClass, len: u64) -> Result<Extent> {
        let start =
            self.within_limits(pool, class, &[len], || self.driver.allocate(self.place(), len))?;
        Ok(Extent { span: Span { start, len }, class, backing: Backing::Plain, has_moved: false })
    }

    pub fn assign(&self, span: Span, heap: usize) {
        self.directory.assign(span, Owner::new(self.number, heap));
    }

    pub fn unassign(&self, span: Span, heap: usize) {
        self.directory.clear(span, Owner::new(self.number, heap));
    }

    pub fn heap_at(&self, address: Address) -> Option<usize> {
        let owner = self.directory.owner(address);
        owner.filter(|owner| owner.device_number() == self.number).map(Owner::heap)
    }

    /// Gives the driver `returns`, which no queued work uses. What it refuses is kept for
    /// [`Memory::retry_refused`].
    pub fn give_back(&self, returns: Vec<Return>) -> Result<()> {
        self.give_back_after((), returns)
    }

    /// The same, after counting them as on their way and then dropping `lock`. Freeing a plain
    /// allocation waits for the device, so no lock may be held over that.
    pub fn give_back_after<L>(&self, lock: L, returns: Vec<Return>) -> Result<()> {
        let batch = self.returns.begin(returns);
        drop(lock);
        self.finish_returns(batch)
    }

    fn finish_returns(&self, batch: Batch) -> Result<()> {
        let (mut outcome, mut refused) = (Ok(()), Vec::new());
        for mut one in batch.returns {
            if let Err(error) = self.return_one(&mut one) {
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

    fn return_one(&self, one: &mut Return) -> Result<()> {
        let span = one.span;
        match one.memory {
            Some((
                Backing::Overflow(ref mut pages) | Backing::Asleep(Saved::OnHost(ref mut pages), _),
                _,
            )) => {
                let context = self.context_like(&one.context)?;
                let _entry = context.enter()?;
                pages.unmap(&*self.driver, span.start)?;
                self.addresses.lock().give_back(span);
                self.host_pages.keep_idle(&one.pool, &context, pages.pages());
            }
            Some((Backing::Asleep(..), _)) => self.addresses.lock().give_back(span),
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
                    self.unmap(&one.pool, span)?;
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

    pub fn access(&self) -> &Arc<Access> {
        &self.access
    }

    /// Lets `gpu` use the `mapped` pages and all future ones. No page is mapped meanwhile.
    pub fn open_pages_to(&self, gpu: u32, mapped: &[Span]) -> Result<()> {
        self.access.add_gpu(gpu, mapped, &self.streams)
    }

    /// Lets `peer` use the plain allocations, old and future.
    pub fn open_allocations_to(&self, peer: Arc<Context>) -> Result<()> {
        let own = self.context()?;
        peer.enter().and_then(|_entry| self.driver.enable_peer(own.handle))?;
        self.access.add_peer(peer);
        Ok(())
    }

    /// Checks the books against what all heaps hold and have mapped. No call is in progress.
    pub fn validate(
        &self,
        held: u64,
        mapped: u64,
        on_host: u64,
    ) -> std::result::Result<(), &'static str> {
        let (refused, addresses) = (self.returns.refused_bytes(), self.addresses.lock());
        if self.returns.bytes() > 0 {
            Err("no return outlasts its call")
        } else if held + refused.unwrap_or(0) != self.budget.reserved_by_us() {
            Err("reserved bytes are the extents'")
        } else if refused.is_none() && addresses.reserved() != addresses.unused() + mapped {
            Err("an address is mapped or unused")
        } else if refused.is_none() && !self.host_pages.adds_up(on_host) {
            Err("a host page is in a heap or idle")
        } else {
            Ok(())
        }
    }
}
