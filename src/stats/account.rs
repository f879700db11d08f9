//! The block statistics of a device or pool, to which any number of heaps contribute.
//!
//! Most heaps count in one shared ledger, under its lock. A heap that is busy, or that finds that
//! lock taken, gets a ledger of its own. Only those few heaps are ever visited to settle a peak, so
//! the cost does not grow with the number of idle streams.

use std::ops::DerefMut;
use std::sync::Arc;

use crossbeam_utils::CachePadded;

use super::Foreign;
use super::ledger::{Amounts, Ledger, SHARES, Totals};
use crate::policy::tuning::{
    BORROWINGS_FOR_SHARED_LEDGER, CALLS_FOR_OWN_LEDGER, HEAPS_IN_A_CALL, MOST_OWN_LEDGERS,
    TRIES_FOR_EACH_LENDER,
};
use crate::sync::SpinLock;
use crate::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use crate::units::SizeClass;

pub struct Account {
    shared: CachePadded<SpinLock<Shared>>,
    /// The heaps with ledgers of their own. The list changes only under `shared` and the lock of
    /// the heap concerned; read without them, it is a hint.
    keepers: [AtomicU32; MOST_OWN_LEDGERS],
    keeper_count: AtomicUsize,
}

#[derive(Default)]
struct Shared {
    ledger: Ledger,
    last_heap: u32,
    calls_in_a_row: u32,
}

/// One heap's part in an account, kept under that heap's lock.
pub struct Member {
    has_own_ledger: bool,
    ledger: Ledger,
    account: Arc<Account>,
    heap: u32,
    borrowings_in_a_row: u32,
    /// Its ledger's count of allocations when it last borrowed, and when all heaps were stopped.
    allocations_at_borrowing: u64,
    allocations_at_stop: Option<u64>,
}

/// A heap, as an account sees it.
pub trait HasMembers {
    fn member_of(&mut self, account: &Account) -> Option<&mut Member>;
}

impl Default for Account {
    fn default() -> Account {
        let keepers = [const { AtomicU32::new(0) }; MOST_OWN_LEDGERS];
        Account { shared: CachePadded::default(), keepers, keeper_count: AtomicUsize::new(0) }
    }
}

impl Account {
    fn keepers(&self) -> &[AtomicU32] {
        &self.keepers[..self.keeper_count.load(Ordering::Relaxed)]
    }

    fn sorted_keepers(&self) -> Vec<usize> {
        let heaps = self.keepers().iter().map(|heap| heap.load(Ordering::Relaxed) as usize);
        let mut heaps: Vec<usize> = heaps.collect();
        heaps.sort_unstable();
        heaps.dedup();
        heaps
    }

    /// Runs `act` while nothing can be counted. The caller holds no heap's lock.
    fn stop<G: DerefMut<Target: HasMembers>, T>(
        &self,
        lock: impl Fn(usize) -> G,
        act: impl FnOnce(&mut Ledger, Vec<&mut Member>) -> T,
    ) -> T {
        loop {
            let keepers = self.sorted_keepers();
            let mut heaps: Vec<G> = keepers.iter().map(|&heap| lock(heap)).collect();
            let shared = &mut self.shared.lock().ledger;
            if self.sorted_keepers() != keepers {
                continue;
            }
            let mut members: Vec<_> =
                heaps.iter_mut().filter_map(|heap| heap.member_of(self)).collect();
            settle_together(shared, &mut members);
            return act(shared, members);
        }
    }

    /// Clears every overdraft, raising peaks where it must. Heaps that have been idle since the
    /// last time go back to the shared ledger.
    pub fn settle<G: DerefMut<Target: HasMembers>>(&self, lock: impl Fn(usize) -> G) {
        self.stop(lock, |shared, members| {
            for member in members {
                let allocations = Some(member.ledger.allocations());
                if std::mem::replace(&mut member.allocations_at_stop, allocations) == allocations {
                    member.merge_into(shared);
                }
            }
        });
    }

    /// Counts the change that `replace` gives, which runs while nothing else can be counted.
    pub fn count_foreign<G: DerefMut<Target: HasMembers>>(
        &self,
        lock: impl Fn(usize) -> G,
        replace: impl FnOnce() -> Foreign,
    ) {
        self.stop(lock, |shared, mut members| {
            shared.count_foreign(replace());
            settle_together(shared, &mut members);
        });
    }

    /// Gives `read` the totals, which stay true while it runs, and then resets the peaks if asked.
    pub fn read<G: DerefMut<Target: HasMembers>, T>(
        &self,
        lock: impl Fn(usize) -> G,
        resets_peaks: bool,
        read: impl FnOnce(Totals) -> T,
    ) -> T {
        self.stop(lock, |shared, members| {
            let mut totals = Totals::default();
            for ledger in members.into_iter().map(|member| &mut member.ledger).chain([shared]) {
                ledger.add_to(&mut totals);
                if resets_peaks {
                    ledger.reset_peaks();
                }
            }
            read(totals)
        })
    }
}

fn settle_together(shared: &mut Ledger, members: &mut [&mut Member]) {
    let own = members.iter_mut().map(|member| &mut member.ledger);
    Ledger::settle(&mut own.chain([shared]).collect::<Vec<_>>());
}

impl Member {
    pub fn new(account: Arc<Account>, heap: usize) -> Member {
        Member {
            has_own_ledger: false,
            ledger: Ledger::default(),
            account,
            heap: heap as u32,
            borrowings_in_a_row: 0,
            allocations_at_borrowing: 0,
            allocations_at_stop: None,
        }
    }

    pub fn account(&self) -> &Arc<Account> {
        &self.account
    }

    /// If this gives false, [`Member::borrow`] must follow.
    pub(super) fn count_calls(&mut self, added: [Amounts; 2], rises: [Amounts; 2]) -> bool {
        self.count(|ledger| ledger.count_calls(added, rises))
    }

    pub(super) fn own_room(&self) -> Option<[Amounts; SHARES]> {
        self.has_own_ledger.then(|| self.ledger.room())
    }

    /// It has a ledger of its own.
    pub(super) fn add_quota(&mut self, amounts: [Amounts; SHARES]) {
        self.ledger.add_quota(amounts);
    }

    /// The heap to ask for quota after so many `tries`, if another is worth it. `turn` varies the first.
    pub fn lender(&self, turn: u64, tries: usize) -> Option<usize> {
        let keepers = self.account.keepers();
        let others = keepers.len().saturating_sub(1);
        (tries < HEAPS_IN_A_CALL.min(TRIES_FOR_EACH_LENDER * others)).then(|| {
            let heap = |at: usize| keepers[at].load(Ordering::Relaxed);
            let chosen = heap((turn as usize + tries) % others);
            (if chosen == self.heap { heap(others) } else { chosen }) as usize
        })
    }

    /// Counts a free. The block stays active until [`Member::deactivate`].
    pub fn free(&mut self, class: SizeClass, requested: u64, len: u64) {
        self.count_fall(move |ledger| ledger.free(class, requested, len));
    }

    pub fn deactivate(&mut self, class: SizeClass, len: u64) {
        self.count_fall(move |ledger| ledger.deactivate(class, len));
    }

    fn count_fall(&mut self, write: impl FnOnce(&mut Ledger)) {
        self.count(move |ledger| {
            write(ledger);
            true
        });
    }

    fn count(&mut self, write: impl FnOnce(&mut Ledger) -> bool) -> bool {
        if self.has_own_ledger { write(&mut self.ledger) } else { self.count_shared(write) }
    }

    fn count_shared(&mut self, write: impl FnOnce(&mut Ledger) -> bool) -> bool {
        let account = &*self.account;
        let uncontended = account.shared.try_lock();
        let was_contended = uncontended.is_none();
        let shared = &mut *uncontended.unwrap_or_else(|| account.shared.lock());
        let keepers = account.keeper_count.load(Ordering::Relaxed);
        if !write(&mut shared.ledger) {
            if keepers > 0 {
                return false;
            }
            shared.ledger.settle_alone();
        }
        let is_same = std::mem::replace(&mut shared.last_heap, self.heap) == self.heap;
        shared.calls_in_a_row = if is_same { shared.calls_in_a_row.saturating_add(1) } else { 0 };
        if (was_contended || shared.calls_in_a_row >= CALLS_FOR_OWN_LEDGER)
            && let Some(place) = account.keepers.get(keepers)
        {
            place.store(self.heap, Ordering::Relaxed);
            account.keeper_count.store(keepers + 1, Ordering::Relaxed);
            (self.has_own_ledger, shared.calls_in_a_row) = (true, 0);
        }
        true
    }

    /// Looks for quota to cover an overdraft, without waiting for any other heap. If this gives
    /// false, [`Account::settle`] must follow.
    pub fn borrow<G: DerefMut<Target: HasMembers>>(
        &mut self,
        try_lock: impl Fn(usize) -> Option<G>,
    ) -> bool {
        if !self.has_own_ledger {
            return !self.account.shared.lock().ledger.is_overdrawn();
        }
        if !self.ledger.is_overdrawn() {
            return true;
        }
        let allocations = self.ledger.allocations();
        let since =
            allocations - std::mem::replace(&mut self.allocations_at_borrowing, allocations);
        self.borrowings_in_a_row = if since == 1 { self.borrowings_in_a_row + 1 } else { 0 };
        let is_covered = self.borrow_from_keepers(try_lock) || self.borrow_from_shared();
        if self.borrowings_in_a_row >= BORROWINGS_FOR_SHARED_LEDGER {
            self.give_up_ledger();
        }
        is_covered
    }

    fn borrow_from_keepers<G: DerefMut<Target: HasMembers>>(
        &mut self,
        try_lock: impl Fn(usize) -> Option<G>,
    ) -> bool {
        let mut tries = 0;
        while let Some(index) = self.lender(self.ledger.allocations(), tries) {
            if let Some(mut heap) = try_lock(index)
                && let Some(lender) = heap.member_of(&self.account)
                && self.ledger.borrow_from(&mut lender.ledger)
            {
                return true;
            }
            tries += 1;
        }
        false
    }

    fn borrow_from_shared(&mut self) -> bool {
        let mut shared = self.account.shared.lock();
        let is_covered = self.ledger.borrow_from(&mut shared.ledger);
        let is_alone = self.account.keepers().len() == 1;
        if !is_covered && is_alone {
            self.ledger.settle_alone();
        }
        is_covered || is_alone
    }

    /// Goes back to the shared ledger, as it must before it is dropped.
    pub fn give_up_ledger(&mut self) {
        if self.has_own_ledger {
            let account = self.account.clone();
            self.merge_into(&mut account.shared.lock().ledger);
        }
    }

    fn merge_into(&mut self, shared: &mut Ledger) {
        shared.absorb(std::mem::take(&mut self.ledger));
        let keepers = self.account.keepers();
        let own = keepers.iter().find(|heap| heap.load(Ordering::Relaxed) == self.heap);
        let (own, last) = own.zip(keepers.last()).expect("a heap with a ledger is listed");
        own.store(last.load(Ordering::Relaxed), Ordering::Relaxed);
        self.account.keeper_count.store(keepers.len() - 1, Ordering::Relaxed);
        *self = Member::new(self.account.clone(), self.heap as usize);
    }
}
