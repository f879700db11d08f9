//! One pool: its name, what it was made with, and what all its heaps share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::family::Family;
use crate::memory::Budget;
use crate::options::Options;
use crate::policy::tuning::FEWEST_FREES_PER_AUDIT;
use crate::policy::{Growth, Strategy};
use crate::stats::Account;
use crate::sync::{Mutex, MutexGuard};
use crate::units::DeviceId;

const DEVICE_BITS: u32 = 8;

/// A serial number above its device's number. Never zero, and never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PoolId(pub u64);

impl PoolId {
    pub(super) fn new(serial: u64, device_number: usize) -> PoolId {
        PoolId(serial << DEVICE_BITS | device_number as u64)
    }

    pub fn device_number(self) -> usize {
        (self.0 % (1 << DEVICE_BITS)) as usize
    }
}

/// Which pool a request wants, in one word so that a shortcut compares it at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolChoice(u64);

impl PoolChoice {
    const BY_THREAD: u64 = 1 << 63;
    /// The stream's pool if it has one, else the default.
    pub const ROUTED: PoolChoice = PoolChoice(0);
    pub const DEFAULT: PoolChoice = PoolChoice(Self::BY_THREAD);

    pub fn exactly(id: PoolId) -> PoolChoice {
        // No pool has so high an id, so it stays an unknown one.
        PoolChoice(id.0.min(Self::BY_THREAD - 1))
    }

    /// The thread's pool, if that is alive and on the device; else as [`PoolChoice::ROUTED`].
    pub fn by_thread(id: PoolId) -> PoolChoice {
        PoolChoice(id.0 | Self::BY_THREAD)
    }

    pub fn id(self) -> Option<PoolId> {
        Some(PoolId(self.0 & !Self::BY_THREAD)).filter(|id| id.0 != 0)
    }

    #[inline(always)]
    pub(super) fn bits(self) -> u64 {
        self.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolKind {
    Default,
    Private,
    /// Its blocks are reused across captures, and its pages stay until it is released.
    ForGraphs,
}

pub struct Pool {
    id: PoolId,
    device: DeviceId,
    kind: PoolKind,
    options: Options,
    strategy: Strategy,
    budget: Arc<Budget>,
    account: Option<Arc<Account>>,
    family: Family,
    growth: Mutex<Growth>,
    contents: Mutex<()>,
    is_released: AtomicBool,
    has_stranded_frees: AtomicBool,
    frees_until_audit: AtomicU64,
}

impl Pool {
    pub(super) fn new(
        id: PoolId,
        device: DeviceId,
        kind: PoolKind,
        options: Options,
        strategy: Strategy,
        limit: u64,
    ) -> Pool {
        Pool {
            id,
            device,
            kind,
            options,
            strategy,
            budget: Arc::new(Budget::new(limit)),
            account: (kind != PoolKind::Default).then(Arc::default),
            family: Family::default(),
            frees_until_audit: AtomicU64::new(FEWEST_FREES_PER_AUDIT),
            growth: Mutex::default(),
            contents: Mutex::default(),
            is_released: AtomicBool::new(false),
            has_stranded_frees: AtomicBool::new(false),
        }
    }

    pub fn id(&self) -> PoolId {
        self.id
    }

    pub fn device(&self) -> DeviceId {
        self.device
    }

    /// As callers are shown it: `None` for the default pool.
    pub fn private_id(&self) -> Option<PoolId> {
        (self.kind != PoolKind::Default).then_some(self.id)
    }

    pub fn is_for_graphs(&self) -> bool {
        self.kind == PoolKind::ForGraphs
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    pub fn strategy(&self) -> &Strategy {
        &self.strategy
    }

    /// Counts a free. When this gives true, it does so next after `interval` more.
    pub fn is_audit_due(&self, interval: u64) -> bool {
        let is_due = self.frees_until_audit.fetch_sub(1, Ordering::Relaxed) == 1;
        if is_due {
            self.frees_until_audit.store(interval, Ordering::Relaxed);
        }
        is_due
    }

    /// An ordinary stream has lost its last block to another, with frees that no fence may ever cover.
    pub fn note_stranded_frees(&self) {
        self.has_stranded_frees.store(true, Ordering::Relaxed);
    }

    /// Whether its ordinary streams may leave frees to a later fence, or else to a drain.
    pub fn may_skip_fences(&self) -> bool {
        self.options.oom_wait_ms > 0 && !self.has_stranded_frees.load(Ordering::Relaxed)
    }

    pub fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    /// The default pool has none, and gives the device's figures.
    pub fn account(&self) -> Option<&Arc<Account>> {
        self.account.as_ref()
    }

    #[inline(always)]
    pub fn family(&self) -> &Family {
        &self.family
    }

    pub fn growth(&self) -> MutexGuard<'_, Growth> {
        self.growth.lock()
    }

    /// Held by whoever reads, writes or unmaps the memory under the pool's live blocks.
    pub fn lock_contents(&self) -> MutexGuard<'_, ()> {
        self.contents.lock()
    }

    /// It serves no more requests, and goes once its memory has.
    pub fn is_released(&self) -> bool {
        self.is_released.load(Ordering::Acquire)
    }

    pub(super) fn mark_released(&self) {
        self.is_released.store(true, Ordering::Release);
    }
}
