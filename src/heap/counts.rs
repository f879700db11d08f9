//! What a heap counts about its blocks, for itself and for its device and pool.

use std::sync::Arc;

use crate::stats::{Account, Lease, Member};
use crate::units::SizeClass;

pub struct Counts {
    lease: Lease,
    live_bytes: u64,
    /// By size class, and without the lease's. A freed block is active while streams may use it.
    active_bytes: [u64; 2],
    /// These too are without the lease's.
    allocations: u64,
    ever_allocated: u64,
    /// Of the device, and of the pool unless that is the default one.
    members: Vec<Member>,
}

impl Counts {
    pub fn new(heap: usize, device: Arc<Account>, pool: Option<Arc<Account>>) -> Counts {
        let accounts = [device].into_iter().chain(pool);
        Counts {
            lease: Lease::default(),
            live_bytes: 0,
            active_bytes: [0; 2],
            allocations: 0,
            ever_allocated: 0,
            members: accounts.map(|account| Member::new(account, heap)).collect(),
        }
    }

    /// False if that overdraws its lease or a ledger.
    #[inline(always)]
    pub(super) fn allocate(&mut self, class: SizeClass, requested: u64, len: u64) -> bool {
        self.live_bytes += len;
        self.lease.allocate(class, requested, len)
            || (!self.lease.is_granted() && self.renew_lease())
    }

    #[inline(always)]
    pub(super) fn free_and_deactivate(&mut self, class: SizeClass, requested: u64, len: u64) {
        self.live_bytes -= len;
        self.lease.free(class, requested, len);
        if !self.lease.is_granted() {
            self.renew_lease();
        }
    }

    /// See [`Member::lender`]. `None` unless it has a lease.
    pub fn lender(&self, tries: usize) -> Option<usize> {
        self.members.last().filter(|_| self.lease.is_granted())?.lender(self.allocations(), tries)
    }

    pub(super) fn borrow_from(&mut self, sibling: &mut Counts) -> bool {
        self.lease.borrow_from(&mut sibling.lease)
    }

    #[cold]
    #[inline(never)]
    fn renew_lease(&mut self) -> bool {
        let fits = self.end_lease();
        if fits {
            self.lease.renew(self.members.iter_mut());
        }
        fits
    }

    fn end_lease(&mut self) -> bool {
        (self.allocations, self.ever_allocated) = (self.allocations(), self.ever_allocated());
        self.active_bytes = SizeClass::BOTH.map(|class| self.active_bytes_of(class));
        self.lease.end(self.members.iter_mut())
    }

    pub(super) fn free(&mut self, class: SizeClass, requested: u64, len: u64) {
        self.live_bytes -= len;
        self.members().for_each(|member| member.free(class, requested, len));
    }

    pub(super) fn deactivate(&mut self, class: SizeClass, len: u64) {
        self.members().for_each(|member| member.deactivate(class, len));
        self.active_bytes[class as usize] -= len;
    }

    /// They are up to date.
    pub(super) fn members(&mut self) -> impl Iterator<Item = &mut Member> {
        self.end_lease();
        self.members.iter_mut()
    }

    #[inline(always)]
    pub fn live_bytes(&self) -> u64 {
        self.live_bytes
    }

    pub fn active_bytes_of(&self, class: SizeClass) -> u64 {
        let [.., rise] = self.lease.rise(class);
        self.active_bytes[class as usize].wrapping_add_signed(rise)
    }

    pub fn active_bytes(&self) -> u64 {
        SizeClass::BOTH.into_iter().map(|class| self.active_bytes_of(class)).sum()
    }

    /// How many blocks it has ever counted.
    pub fn allocations(&self) -> u64 {
        self.allocations + self.lease.added()[0] as u64
    }

    /// Their bytes. It wraps.
    pub fn ever_allocated(&self) -> u64 {
        self.ever_allocated.wrapping_add_signed(self.lease.added()[2])
    }
}
