//! What a heap counts about its blocks, for itself and for its device and pool.

use std::sync::Arc;

use crate::policy::Work;
use crate::stats::{Account, Member};
use crate::units::SizeClass;

pub struct Counts {
    /// The bytes of live blocks, by size class.
    live: [u64; 2],
    /// The bytes of freed blocks that still count as active, since other streams may use them.
    freed_but_active: [u64; 2],
    work: Work,
    device: Member,
    /// The default pool has no figures of its own.
    pool: Option<Box<Member>>,
}

impl Counts {
    pub fn new(heap: usize, device: Arc<Account>, pool: Option<Arc<Account>>) -> Counts {
        Counts {
            live: [0; 2],
            freed_but_active: [0; 2],
            work: Work::default(),
            device: Member::new(device, heap),
            pool: pool.map(|account| Box::new(Member::new(account, heap))),
        }
    }

    /// False if that overdraws a ledger.
    #[inline(always)]
    pub(super) fn allocate(&mut self, class: SizeClass, requested: u64, len: u64) -> bool {
        self.live[class as usize] += len;
        self.work = self.work.with_block(len);
        let in_pool = self.pool.as_mut().is_none_or(|pool| pool.allocate(class, requested, len));
        self.device.allocate(class, requested, len) & in_pool
    }

    #[inline(always)]
    pub(super) fn free_and_deactivate(&mut self, class: SizeClass, requested: u64, len: u64) {
        self.live[class as usize] -= len;
        self.device.free_and_deactivate(class, requested, len);
        if let Some(pool) = &mut self.pool {
            pool.free_and_deactivate(class, requested, len);
        }
    }

    pub(super) fn free(&mut self, class: SizeClass, requested: u64, len: u64) {
        self.live[class as usize] -= len;
        self.freed_but_active[class as usize] += len;
        self.members().for_each(|member| member.free(class, requested, len));
    }

    pub(super) fn deactivate(&mut self, class: SizeClass, len: u64) {
        self.freed_but_active[class as usize] -= len;
        self.members().for_each(|member| member.deactivate(class, len));
    }

    pub(super) fn members(&mut self) -> impl Iterator<Item = &mut Member> {
        std::iter::once(&mut self.device).chain(self.pool.as_deref_mut())
    }

    pub fn live_bytes(&self) -> u64 {
        self.live[0] + self.live[1]
    }

    pub fn active_bytes_of(&self, class: SizeClass) -> u64 {
        self.live[class as usize] + self.freed_but_active[class as usize]
    }

    pub fn active_bytes(&self) -> u64 {
        SizeClass::BOTH.into_iter().map(|class| self.active_bytes_of(class)).sum()
    }

    /// All the blocks that it has ever counted.
    pub fn work(&self) -> Work {
        self.work
    }
}
