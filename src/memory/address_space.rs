//! A device's reserved addresses, and which of them have nothing mapped.
//!
//! All heaps of a device share one space, and unmapped addresses come back to it, so it stays
//! bounded however many streams come and go.

use std::collections::BTreeMap;

use crate::driver::Driver;
use crate::error::Result;
use crate::range::Side;
use crate::units::{Address, GIB, GRANULE, MIB, SizeClass, Span};

/// A reservation as a multiple of the device's memory: the first that the driver grants. Moving
/// pages scatters them, and with less than twice the memory a large block may find no gap.
const RESERVATION_FACTORS: [u64; 2] = [8, 2];
const LARGEST_RESERVATION: u64 = 2048 * GIB;
/// The room left above a new run of small blocks, for it to grow into.
const SMALL_RUN_ROOM: u64 = 256 * MIB;

#[derive(Debug)]
pub struct AddressSpace {
    /// Unused addresses, start to length; never adjacent.
    gaps: BTreeMap<Address, u64>,
    device_bytes: u64,
    reservations: Vec<Span>,
}

impl AddressSpace {
    pub fn new(device_bytes: u64) -> AddressSpace {
        let device_bytes = device_bytes.next_multiple_of(GRANULE);
        AddressSpace { gaps: BTreeMap::new(), device_bytes, reservations: Vec::new() }
    }

    pub fn reserved(&self) -> u64 {
        self.reservations.iter().map(|span| span.len - GRANULE).sum()
    }

    pub fn unused(&self) -> u64 {
        self.gaps.values().sum()
    }

    /// Reserves more addresses, with a gap of at least `len` among them.
    pub fn enlarge(&mut self, driver: &dyn Driver, len: u64) -> Result<()> {
        let [generous, modest] = RESERVATION_FACTORS.map(|factor| {
            (self.device_bytes * factor).min(LARGEST_RESERVATION).max(len.next_multiple_of(GRANULE))
                + GRANULE
        });
        let reserve = |len| driver.reserve(len).map(|start| Span { start, len });
        let span = reserve(generous).or_else(|_| reserve(modest))?;
        // The last granule stays unused, so that no block straddles two reservations.
        self.give_back(Span { len: span.len - GRANULE, ..span });
        self.reservations.push(span);
        Ok(())
    }

    /// Gives every reservation back. Nothing is mapped.
    pub fn close(&mut self, driver: &dyn Driver) -> Result<()> {
        self.gaps.clear();
        self.reservations.drain(..).try_for_each(|span| driver.unreserve(span))
    }

    pub fn room_beside(&self, address: Address, side: Side) -> u64 {
        match side {
            Side::Above => self.gaps.get(&address).copied().unwrap_or(0),
            Side::Below => self.room_below(address),
        }
    }

    fn room_below(&self, address: Address) -> u64 {
        let gap = self.gaps.range(..address).next_back();
        gap.filter(|&(&start, &len)| start + len == address).map_or(0, |(_, &len)| len)
    }

    /// Where to start a new run of `len` bytes, leaving it and its neighbours room to grow.
    pub fn site(&mut self, driver: &dyn Driver, len: u64, class: SizeClass) -> Result<Address> {
        loop {
            let widest = self.gaps.iter().max_by_key(|&(_, &gap)| gap);
            if let Some((&start, &gap)) = widest.filter(|&(_, &gap)| gap >= len) {
                let spare = gap - len;
                let offset = match class {
                    SizeClass::Small => spare - SMALL_RUN_ROOM.min(spare / 2),
                    SizeClass::Large => (spare / 2).min(self.device_bytes / 4),
                };
                return Ok(start + offset / GRANULE * GRANULE);
            }
            self.enlarge(driver, len)?;
        }
    }

    /// Claims the lowest addresses that will do, for a mapping that never grows.
    pub fn claim_lowest(&mut self, driver: &dyn Driver, len: u64) -> Result<Span> {
        loop {
            if let Some((&start, _)) = self.gaps.iter().find(|&(_, &gap)| gap >= len) {
                self.claim(Span { start, len });
                return Ok(Span { start, len });
            }
            self.enlarge(driver, len)?;
        }
    }

    pub fn is_unused(&self, span: Span) -> bool {
        let gap = self.gaps.range(..=span.start).next_back();
        gap.is_some_and(|(&start, &len)| Span { start, len }.covers(span))
    }

    /// Marks `span`, which lies in a gap, as used.
    pub fn claim(&mut self, span: Span) {
        let (&start, &len) = self.gaps.range(..=span.start).next_back().expect("a gap holds it");
        self.gaps.remove(&start);
        for rest in [Span::between(start, span.start), Span::between(span.end(), start + len)] {
            if rest.len > 0 {
                self.gaps.insert(rest.start, rest.len);
            }
        }
    }

    pub fn give_back(&mut self, span: Span) {
        let below = self.room_below(span.start);
        let above = self.gaps.remove(&span.end()).unwrap_or(0);
        self.gaps.insert(span.start - below, below + span.len + above);
    }
}
