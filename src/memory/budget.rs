//! The caps on device memory and on overflow, and the statistics of what is held under them.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::stats::{Book, Gauge};
use crate::sync::Mutex;

/// A device has one, and so has each of its pools.
pub struct Budget {
    limit: AtomicU64,
    spent: Mutex<Spent>,
}

#[derive(Default)]
struct Spent {
    book: Book,
    /// Bytes that threads are getting from the driver right now.
    promised: u64,
    /// A pool that has none follows its device's.
    overflow_cap: Option<u64>,
    /// The host pages that were made for overflow, idle ones included.
    overflow_held: u64,
    /// Its pool will never ask for memory again.
    is_retired: bool,
}

impl Budget {
    pub fn new(limit: u64) -> Budget {
        Budget { limit: AtomicU64::new(limit), spent: Mutex::default() }
    }

    pub fn limit(&self) -> u64 {
        self.limit.load(Ordering::Relaxed)
    }

    pub fn set_limit(&self, bytes: u64) {
        self.limit.store(bytes, Ordering::Relaxed);
    }

    pub fn reserved(&self) -> u64 {
        self.spent.lock().book.reserved()
    }

    /// Without what another allocator holds.
    pub fn reserved_by_us(&self) -> u64 {
        self.in_book(|book| book.reserved() - book.foreign().total(Gauge::ReservedBytes))
    }

    pub fn room(&self) -> u64 {
        self.room_after(&self.spent.lock())
    }

    fn room_after(&self, spent: &Spent) -> u64 {
        self.limit().saturating_sub(spent.book.reserved() + spent.promised)
    }

    pub fn retire(&self) {
        self.spent.lock().is_retired = true;
    }

    pub(super) fn is_retired(&self) -> bool {
        self.spent.lock().is_retired
    }

    pub fn set_overflow_cap(&self, bytes: u64) {
        self.spent.lock().overflow_cap = Some(bytes);
    }

    /// The cap, if it has one, and the bytes that count towards it.
    pub(super) fn overflow(&self) -> Option<(u64, u64)> {
        let spent = self.spent.lock();
        spent.overflow_cap.map(|cap| (cap, spent.overflow_held))
    }

    pub(super) fn shift_host_bytes(&self, change: i64, is_overflow: bool) {
        let mut spent = self.spent.lock();
        spent.book.shift_host_bytes(change);
        if is_overflow {
            spent.overflow_held = spent.overflow_held.saturating_add_signed(change);
        }
    }

    pub fn in_book<T>(&self, act: impl FnOnce(&mut Book) -> T) -> T {
        act(&mut self.spent.lock().book)
    }

    /// Sets `bytes` aside, so that threads that grow at once cannot pass the limit together.
    pub(super) fn promise(&self, bytes: u64) -> Option<Promise<'_>> {
        let mut spent = self.spent.lock();
        if bytes > self.room_after(&spent) {
            return None;
        }
        spent.promised += bytes;
        Some(Promise { budget: self, bytes })
    }
}

/// Dropping it frees the room again.
pub(super) struct Promise<'a> {
    budget: &'a Budget,
    bytes: u64,
}

impl Promise<'_> {
    /// Replaces the promise with what `write` enters in the book, in one step.
    pub fn keep(mut self, write: impl FnOnce(&mut Book)) {
        let mut spent = self.budget.spent.lock();
        spent.promised -= std::mem::take(&mut self.bytes);
        write(&mut spent.book);
    }
}

impl Drop for Promise<'_> {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.budget.spent.lock().promised -= self.bytes;
        }
    }
}
