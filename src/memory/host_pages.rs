//! Pages of host memory that stand in for a device's, under overflowed and sleeping blocks.
//!
//! They are slow to make and quick to map, so idle ones are kept for their pool until a trim. Each
//! stays mapped at a home address of its own, through which it is copied while something else lies
//! under the block. The home is also the page's oldest mapping, so others can come and go freely.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::address_space::AddressSpace;
use super::budget::Budget;
use super::mapping::{Page, map_side_by_side, release_pages};
use crate::driver::{Driver, Transfer};
use crate::error::{Error, ErrorKind, Result};
use crate::order::Context;
use crate::policy::tuning::{LARGEST_PAGE, SLEEPING_STRETCH};
use crate::sync::Mutex;
use crate::units::{Address, GRANULE, Size, Span};

/// The host pages of all devices, for the check against what the host can give.
static HELD_BY_PROCESS: AtomicU64 = AtomicU64::new(0);

/// Only pages for overflow count towards its cap, so the two kinds do not stand in for each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    Overflow,
    Sleep,
}

impl Purpose {
    fn largest_page(self) -> u64 {
        match self {
            // A wake puts one device page in its place.
            Purpose::Overflow => LARGEST_PAGE,
            Purpose::Sleep => SLEEPING_STRETCH / 2,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct HostPage {
    page: Page,
    /// `None` once its release has begun.
    home: Option<Address>,
    purpose: Purpose,
}

impl HostPage {
    pub fn page(&self) -> Page {
        self.page
    }
}

/// The host pages that hold the contents of one extent, in address order.
#[derive(Clone, Debug)]
pub struct OnHost {
    pages: Vec<HostPage>,
    /// How many of them, from the first on, are mapped at the extent's addresses.
    mapped: usize,
}

impl OnHost {
    pub fn unmapped(pages: Vec<HostPage>) -> OnHost {
        OnHost { pages, mapped: 0 }
    }

    pub(super) fn mapped(page: HostPage) -> OnHost {
        OnHost { pages: vec![page], mapped: 1 }
    }

    pub fn pages(&self) -> &[HostPage] {
        &self.pages
    }

    pub fn is_mapped(&self) -> bool {
        self.mapped == self.pages.len()
    }

    fn spans_from(&self, start: Address) -> impl Iterator<Item = Span> {
        Span::side_by_side(start, self.pages.iter().map(|page| page.page.len))
    }

    /// The copies from device memory at `start` to these pages.
    pub fn transfers_from(&self, start: Address) -> impl Iterator<Item = Transfer> {
        self.spans_from(start).zip(&self.pages).map(|(Span { start, len }, page)| Transfer {
            from: start,
            to: page.home.expect("a page in use has a home"),
            len,
        })
    }

    /// As far as the driver allows.
    pub(super) fn map(&mut self, driver: &dyn Driver, start: Address, devices: &[u32]) {
        let Some(first) = self.spans_from(start).nth(self.mapped) else { return };
        let rest: Vec<Page> = self.pages[self.mapped..].iter().map(HostPage::page).collect();
        if map_side_by_side(driver, first.start, &rest, devices).is_ok() {
            self.mapped = self.pages.len();
        }
    }

    pub(super) fn unmap(&mut self, driver: &dyn Driver, start: Address) -> Result<()> {
        let spans: Vec<Span> = self.spans_from(start).take(self.mapped).collect();
        spans.into_iter().rev().try_for_each(|span| driver.unmap(span).map(|()| self.mapped -= 1))
    }
}

/// The pool's budget by its address, the purpose, the length, and the handle.
type IdleKey = (usize, Purpose, u64, u64);

struct IdlePage {
    page: HostPage,
    pool: Arc<Budget>,
    /// In which to release it. Asking for any context could create one.
    context: Arc<Context>,
}

pub struct HostPages {
    device: u32,
    driver: Arc<dyn Driver>,
    budget: Arc<Budget>,
    /// Stands for the pool of the host pages that the program has made itself.
    foreign: Budget,
    /// And this for the pinned memory of parked blocks.
    parking: Budget,
    homes: Mutex<AddressSpace>,
    idle: Mutex<BTreeMap<IdleKey, IdlePage>>,
}

fn key_of(pool: &Arc<Budget>) -> usize {
    Arc::as_ptr(pool) as usize
}

/// Which of them to give back.
#[derive(Clone, Copy)]
pub enum IdleHostPages<'a> {
    All,
    OfPool(&'a Budget),
    ForOverflow,
}

impl IdleHostPages<'_> {
    fn include(self, idle: &IdlePage) -> bool {
        match self {
            IdleHostPages::All => true,
            IdleHostPages::OfPool(pool) => std::ptr::eq(pool, &*idle.pool),
            IdleHostPages::ForOverflow => idle.page.purpose == Purpose::Overflow,
        }
    }
}

impl HostPages {
    pub(super) fn new(
        device: u32,
        device_bytes: u64,
        driver: Arc<dyn Driver>,
        budget: Arc<Budget>,
    ) -> HostPages {
        // Homes lie side by side, so they need far less room than pages that move.
        let homes = Mutex::new(AddressSpace::new(device_bytes / 8));
        let [foreign, parking] = [u64::MAX; 2].map(Budget::new);
        HostPages { device, driver, budget, foreign, parking, homes, idle: Mutex::default() }
    }

    /// The cap that applies to `pool`, and the bytes that count towards it.
    fn overflow(&self, pool: &Budget) -> (u64, u64) {
        pool.overflow().or_else(|| self.budget.overflow()).unwrap_or_default()
    }

    pub fn overflow_cap(&self, pool: &Budget) -> u64 {
        self.overflow(pool).0
    }

    /// Makes one page and gives it back, since drivers that know host pages may still refuse them.
    /// A context is entered.
    pub fn probe(&self) -> Result<()> {
        let page = self.driver.create_host_page(self.device, GRANULE)?;
        let release = || self.driver.release_page(page, GRANULE);
        // Nobody else knows of this page, so a refusal would leak it.
        release().or_else(|_| release())
    }

    /// Pages that add up to `len`: idle ones where it can, and new ones for the rest. `context` is
    /// entered. No other thread takes pages for overflow meanwhile.
    pub fn take(
        &self,
        pool: &Arc<Budget>,
        context: &Arc<Context>,
        purpose: Purpose,
        len: u64,
    ) -> Result<Vec<HostPage>> {
        let (mut pages, mut missing) = (Vec::new(), len);
        while let Some(page) = self.take_idle(pool, purpose, missing) {
            missing -= page.page.len;
            pages.push(page);
        }
        let mut outcome =
            self.check_cap(pool, purpose, missing).and_then(|()| self.check_host(missing));
        while outcome.is_ok() && missing > 0 {
            // Powers of two can be used again for other lengths.
            let len = (1 << missing.ilog2()).min(purpose.largest_page());
            // The host may be filling up meanwhile, as when several ranks overflow at once.
            let page = self.check_host(len).and_then(|()| self.create(pool, purpose, len));
            outcome = page.map(|page| pages.push(page));
            missing -= len;
        }
        outcome.inspect_err(|_| self.keep_idle(pool, context, &pages)).map(|()| pages)
    }

    /// Counts host pages that others make for overflow, or have released. No other thread takes
    /// pages for overflow meanwhile.
    pub fn count_foreign(&self, change: i64) -> Result<()> {
        if self.foreign_bytes().checked_add_signed(change).is_none() {
            return Err(Error::invalid_argument("more overflow is given back than was counted"));
        }
        let more = change.max(0) as u64;
        if more > 0 {
            self.check_cap(&self.foreign, Purpose::Overflow, more)?;
            self.check_host(more)?;
        }
        self.count(&self.foreign, Purpose::Overflow, change);
        Ok(())
    }

    /// The same for parked blocks, which have no cap while overflow is off. For a rise, a context
    /// is entered.
    pub fn count_parking(&self, change: i64) -> Result<()> {
        let more = change.max(0) as u64;
        let check_cap = || self.check_cap(&self.parking, Purpose::Overflow, more);
        if more > 0 && self.overflow_cap(&self.parking) > 0 && check_cap().is_err() {
            self.release_idle(IdleHostPages::ForOverflow).and_then(|()| check_cap())?;
        }
        self.check_host(more)?;
        // Not in `HELD_BY_PROCESS`, since the kernel counts this memory as the process's own.
        [&*self.budget, &self.parking].iter().for_each(|it| it.shift_host_bytes(change, true));
        Ok(())
    }

    pub fn foreign_bytes(&self) -> u64 {
        self.foreign.in_book(|book| book.host_bytes())
    }

    /// The longest that is no longer than `most`.
    fn take_idle(&self, pool: &Arc<Budget>, purpose: Purpose, most: u64) -> Option<HostPage> {
        let (mut idle, pool) = (self.idle.lock(), key_of(pool));
        let mut fitting = idle.range((pool, purpose, 0, 0)..=(pool, purpose, most, u64::MAX));
        let (&key, _) = fitting.rfind(|(_, idle)| idle.page.home.is_some())?;
        idle.remove(&key).map(|idle| idle.page)
    }

    fn check_cap(&self, pool: &Budget, purpose: Purpose, len: u64) -> Result<()> {
        let (cap, held) = self.overflow(pool);
        if purpose == Purpose::Sleep || held + len <= cap {
            return Ok(());
        }
        let [cap, held, len] = [cap, held, len].map(Size);
        let message =
            format!("{len} more, beside the {held} that it holds, would pass its cap of {cap}");
        Err(Error::new(ErrorKind::OutOfMemory, message))
    }

    /// Idle pages of other pools and sizes make way if they must.
    fn check_host(&self, len: u64) -> Result<()> {
        let room = || self.driver.host_room(HELD_BY_PROCESS.load(Ordering::Relaxed));
        if len == 0 || len <= room() {
            return Ok(());
        }
        self.release_idle(IdleHostPages::All)?;
        let room = room();
        if len <= room {
            return Ok(());
        }
        let [len, room] = [len, room].map(Size);
        let message =
            format!("it needs {len}, and the machine or the cgroup can spare only {room}");
        Err(Error::new(ErrorKind::OutOfMemory, message))
    }

    fn create(&self, pool: &Budget, purpose: Purpose, len: u64) -> Result<HostPage> {
        let driver = &*self.driver;
        let page = Page { handle: driver.create_host_page(self.device, len)?, len };
        let claimed = self.homes.lock().claim_lowest(driver, len);
        let home = claimed.and_then(|home| {
            let mapped = map_side_by_side(driver, home.start, &[page], &[self.device]);
            mapped.map(|()| home.start).inspect_err(|_| self.homes.lock().give_back(home))
        });
        let home = home.inspect_err(|_| release_pages(driver, &[page]))?;
        self.count(pool, purpose, len as i64);
        Ok(HostPage { page, home: Some(home), purpose })
    }

    fn count(&self, pool: &Budget, purpose: Purpose, change: i64) {
        HELD_BY_PROCESS.fetch_add(change as u64, Ordering::Relaxed);
        for budget in [&self.budget, pool] {
            budget.shift_host_bytes(change, purpose == Purpose::Overflow);
        }
    }

    /// Takes back pages that no queued work uses. `context` is entered.
    pub fn keep_idle(&self, pool: &Arc<Budget>, context: &Arc<Context>, pages: &[HostPage]) {
        self.idle.lock().extend(pages.iter().map(|&page| {
            let key = (key_of(pool), page.purpose, page.page.len, page.page.handle.0);
            (key, IdlePage { page, pool: pool.clone(), context: context.clone() })
        }));
        if pool.is_retired() {
            // What the driver refuses is offered again at the next trim.
            let _ = self.release_idle(IdleHostPages::OfPool(pool));
        }
    }

    pub fn has_idle(&self) -> bool {
        !self.idle.lock().is_empty()
    }

    /// The context of any one of them.
    pub(super) fn idle_context(&self, which: IdleHostPages<'_>) -> Option<Arc<Context>> {
        self.idle.lock().values().find(|idle| which.include(idle)).map(|idle| idle.context.clone())
    }

    /// A context is entered. What the driver refuses stays for the next time.
    pub(super) fn release_idle(&self, which: IdleHostPages<'_>) -> Result<()> {
        let taken: Vec<_> =
            self.idle.lock().extract_if(.., |_, idle| which.include(idle)).collect();
        let mut outcome = Ok(());
        for (key, mut idle) in taken {
            if let Err(error) = self.release(&mut idle) {
                self.idle.lock().insert(key, idle);
                outcome = Err(error);
            }
        }
        outcome
    }

    fn release(&self, IdlePage { page, pool, .. }: &mut IdlePage) -> Result<()> {
        let Page { handle, len } = page.page;
        if let Some(start) = page.home {
            self.driver.unmap(Span { start, len })?;
            self.homes.lock().give_back(Span { start, len });
            page.home = None;
        }
        self.driver.release_page(handle, len)?;
        self.count(pool, page.purpose, -(len as i64));
        Ok(())
    }

    /// Gives back all pages and addresses. All pages are idle, and a context is entered.
    pub(super) fn close(&self) -> Result<()> {
        self.release_idle(IdleHostPages::All)?;
        self.homes.lock().close(&*self.driver)
    }

    /// Whether the books agree, given the bytes of host pages that heaps have.
    pub(super) fn adds_up(&self, in_heaps: u64) -> bool {
        let idle: u64 = self.idle.lock().values().map(|idle| idle.page.page.len).sum();
        let others = self.foreign_bytes() + self.parking.in_book(|book| book.host_bytes());
        in_heaps + idle + others == self.budget.in_book(|book| book.host_bytes())
    }
}
