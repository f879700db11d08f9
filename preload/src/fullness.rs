//! Whether a card is nearly full. A process cannot reclaim another's cache, so then none is kept.

#![deny(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::vendor::Memory;

/// The default cap on a cache is the card's memory divided by this. The caches of three idle
/// processes (4%) and the rounding of blocks (1%) then leave a fourth able to fill the card to 95%.
const CACHE_DIVISOR: usize = 75;
/// The card is nearly full when less than its memory divided by this is free.
const NEARLY_FULL_DIVISOR: usize = 10;
/// Asking the driver for the free memory costs as much as many cached calls.
const REVIEW_INTERVAL: Duration = Duration::from_millis(20);

pub struct Fullness {
    total: usize,
    created: Instant,
    reviewed_after_ms: AtomicU64,
    /// Bytes allocated less bytes freed since the last review, wrapping.
    change: AtomicUsize,
    is_nearly_full: AtomicBool,
}

impl Fullness {
    pub fn new(memory: Memory) -> Self {
        Self {
            total: memory.total,
            created: Instant::now(),
            reviewed_after_ms: AtomicU64::new(0),
            change: AtomicUsize::new(0),
            is_nearly_full: AtomicBool::new(is_nearly_full(memory)),
        }
    }

    pub fn total(&self) -> usize {
        self.total
    }

    /// The default cap on a cache, and the change in live bytes that brings a review forward.
    pub fn small_share(&self) -> usize {
        self.total / CACHE_DIVISOR
    }

    pub fn is_nearly_full(&self) -> bool {
        self.is_nearly_full.load(Relaxed)
    }

    /// Counts a change in live bytes. Calls `look`, and gives true, if enough time has passed or
    /// enough memory has moved.
    pub fn review(&self, bytes: isize, look: impl FnOnce() -> Option<Memory>) -> bool {
        let before = self.change.fetch_add(bytes.cast_unsigned(), Relaxed);
        let change = before.cast_signed().wrapping_add(bytes).unsigned_abs();
        let now = self.created.elapsed();
        let reviewed = Duration::from_millis(self.reviewed_after_ms.load(Relaxed));
        if now < reviewed + REVIEW_INTERVAL && change <= self.small_share() {
            return false;
        }
        self.change.store(0, Relaxed);
        self.reviewed_after_ms.store(now.as_millis() as u64, Relaxed);
        if let Some(memory) = look() {
            self.is_nearly_full.store(is_nearly_full(memory), Relaxed);
        }
        true
    }
}

fn is_nearly_full(memory: Memory) -> bool {
    memory.free < memory.total / NEARLY_FULL_DIVISOR
}

/// Whether taking `bytes` would leave too little for kernels' code and stacks, which cannot
/// overflow. It is less than the allocator leaves, since libraries' own allocations overflow here.
pub fn is_short_after(memory: Memory, bytes: usize) -> bool {
    memory.free.saturating_sub(bytes) < (192 << 20).min(memory.total / 16)
}
