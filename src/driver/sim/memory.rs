//! Simulated memory: who holds how much, and which physical bytes lie under an address.

use std::collections::{BTreeMap, HashMap};

use crate::driver::PageHandle;
use crate::error::{Error, ErrorKind, Result};
use crate::units::{Address, GRANULE, MIN_ALIGNMENT, SizeClass, Span};

const FIRST_ADDRESS: Address = Address(1 << 40);

/// Whose memory it is.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Home {
    Device(u32),
    Pinned,
    HostPages,
}

struct Physical {
    /// Physical bytes are numbered as they are created, and a page's handle is its first number.
    bytes: Span,
    home: Home,
    /// The handle and the mappings.
    references: u32,
}

struct Mapping {
    len: u64,
    physical: PageHandle,
    /// The context that a plain allocation dies with.
    context: Option<u64>,
    is_accessible: bool,
}

pub(super) struct Memory {
    capacity: u64,
    held: HashMap<Home, u64>,
    peaks: HashMap<Home, u64>,
    physical: HashMap<PageHandle, Physical>,
    next_physical: Address,
    mappings: BTreeMap<Address, Mapping>,
    reservations: Vec<Span>,
    next_address: Address,
    /// Bytes of addresses handed out since `next_address` was the first.
    lap: u64,
}

impl Memory {
    pub fn new(capacity: u64) -> Memory {
        Memory {
            capacity,
            held: HashMap::new(),
            peaks: HashMap::new(),
            physical: HashMap::new(),
            next_physical: Address(0),
            mappings: BTreeMap::new(),
            reservations: Vec::new(),
            next_address: FIRST_ADDRESS,
            lap: 0,
        }
    }

    pub fn held(&self, home: Home) -> u64 {
        self.held.get(&home).copied().unwrap_or(0)
    }

    pub fn peak(&self, home: Home) -> u64 {
        self.peaks.get(&home).copied().unwrap_or(0)
    }

    pub fn reserved_addresses(&self) -> u64 {
        self.reservations.iter().map(|span| span.len).sum()
    }

    pub fn create(&mut self, home: Home, len: u64) -> Result<PageHandle> {
        let held = self.held(home) + len;
        if held > self.capacity && home != Home::HostPages {
            return Err(Error::new(ErrorKind::OutOfMemory, "the simulated device is full"));
        }
        self.held.insert(home, held);
        self.peaks.insert(home, held.max(self.peak(home)));
        let bytes = Span { start: self.next_physical, len };
        self.next_physical = bytes.end();
        self.physical.insert(PageHandle(bytes.start.0), Physical { bytes, home, references: 1 });
        Ok(PageHandle(bytes.start.0))
    }

    pub fn release(&mut self, page: PageHandle) -> Option<()> {
        let physical = self.physical.get_mut(&page)?;
        physical.references -= 1;
        if physical.references == 0 {
            *self.held.entry(physical.home).or_default() -= physical.bytes.len;
            self.physical.remove(&page);
        }
        Some(())
    }

    /// Addresses come round again, as a real driver's do. The allocator's directory of them would
    /// otherwise grow with the length of a run.
    fn unused_addresses(&mut self, len: u64, alignment: u64) -> Span {
        if self.lap > self.capacity {
            (self.next_address, self.lap) = (FIRST_ADDRESS, 0);
        }
        loop {
            let start = Address(self.next_address.0.next_multiple_of(alignment));
            let span = Span { start, len };
            let reserved = self.reservations.iter().copied().find(|other| other.overlaps(span));
            let taken = reserved.or_else(|| self.under(span).next().map(|(mapped, _)| mapped));
            self.next_address = taken.unwrap_or(span).end();
            if taken.is_none() {
                self.lap += len;
                return span;
            }
        }
    }

    pub fn reserve(&mut self, len: u64) -> Address {
        let span = self.unused_addresses(len, GRANULE);
        self.reservations.push(span);
        span.start
    }

    pub fn unreserve(&mut self, span: Span) -> Option<()> {
        let position = self.reservations.iter().position(|&reserved| reserved == span)?;
        self.reservations.swap_remove(position);
        self.under(span).next().is_none().then_some(())
    }

    /// Like a real driver, it rounds a large device allocation to whole granules.
    pub fn allocate(&mut self, home: Home, len: u64, context: u64) -> Result<Address> {
        let is_rounded = home != Home::Pinned && SizeClass::of(len) == SizeClass::Large;
        let grain = if is_rounded { GRANULE } else { MIN_ALIGNMENT };
        let physical = self.create(home, len.next_multiple_of(grain))?;
        let start = self.unused_addresses(len, grain).start;
        let mapping = Mapping { len, physical, context: Some(context), is_accessible: true };
        self.mappings.insert(start, mapping);
        Ok(start)
    }

    pub fn free_all_of(&mut self, context: u64) {
        let dead = self.mappings.extract_if(.., |_, mapping| mapping.context == Some(context));
        for (_, mapping) in dead.collect::<Vec<_>>() {
            self.release(mapping.physical);
        }
    }

    pub fn map(&mut self, span: Span, page: PageHandle) -> Option<()> {
        let is_reserved =
            |reserved: &Span| reserved.contains(span.start) && span.end() <= reserved.end();
        if !self.reservations.iter().any(is_reserved) || self.under(span).next().is_some() {
            return None;
        }
        self.physical.get_mut(&page).filter(|page| page.bytes.len == span.len)?.references += 1;
        let mapping =
            Mapping { len: span.len, physical: page, context: None, is_accessible: false };
        self.mappings.insert(span.start, mapping);
        Some(())
    }

    pub fn grant_access(&mut self, span: Span) -> Option<()> {
        let mut covered = 0;
        for (_, mapping) in self.mappings.range_mut(span.start..span.end()) {
            mapping.is_accessible = true;
            covered += mapping.len;
        }
        (covered == span.len).then_some(())
    }

    /// Removes a mapping, or a plain allocation.
    pub fn unmap(&mut self, span: Span, is_plain: bool) -> Option<()> {
        let mapping = self.mappings.remove(&span.start)?;
        self.release(mapping.physical)?;
        (mapping.len == span.len && mapping.context.is_some() == is_plain).then_some(())
    }

    fn under(&self, span: Span) -> impl Iterator<Item = (Span, &Mapping)> {
        let below = self.mappings.range(..span.end()).rev();
        let spans = below.map(|(&start, mapping)| (Span { start, len: mapping.len }, mapping));
        spans.take_while(move |(mapped, _)| mapped.overlaps(span))
    }

    pub fn host_page_bytes_under(&self, span: Span) -> u64 {
        let is_on_host =
            |mapping: &Mapping| self.physical[&mapping.physical].home == Home::HostPages;
        let on_host = self.under(span).filter(|(_, mapping)| is_on_host(mapping));
        on_host.map(|(mapped, _)| span.end().min(mapped.end()) - span.start.max(mapped.start)).sum()
    }

    /// The physical bytes under `span`, or `None` if a kernel could not use all of it.
    pub fn resolve(&self, span: Span) -> Option<Vec<Span>> {
        let usable = self.under(span).filter(|(_, mapping)| mapping.is_accessible);
        let parts = usable.map(|(mapped, mapping)| {
            let part = Span::between(span.start.max(mapped.start), span.end().min(mapped.end()));
            Span { start: Address(mapping.physical.0) + (part.start - mapped.start), ..part }
        });
        let parts: Vec<Span> = parts.collect();
        (parts.iter().map(|part| part.len).sum::<u64>() == span.len).then_some(parts)
    }
}
