//! The locks, atomics and thread-locals of the core. Under `--cfg shuttle` they are the model
//! checker's, which switches threads at each of them.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};

#[cfg(shuttle)]
pub use checked::*;
#[cfg(not(shuttle))]
pub use real::*;

/// For locks that are held for nanoseconds: it needs one atomic operation where a mutex needs two.
/// The only driver calls made under one ask what a handle names, which the simulator checks.
#[derive(Default)]
pub struct SpinLock<T>(RawSpinLock<T>);

pub struct SpinGuard<'a, T> {
    guard: RawSpinGuard<'a, T>,
    _counted: Counted,
}

impl<T> SpinLock<T> {
    pub fn new(value: T) -> SpinLock<T> {
        SpinLock(RawSpinLock::new(value))
    }

    #[inline(always)]
    pub fn lock(&self) -> SpinGuard<'_, T> {
        let guard = self.0.try_lock().unwrap_or_else(|| wait_for(&self.0));
        SpinGuard { guard, _counted: Counted::new() }
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<SpinGuard<'_, T>> {
        self.0.try_lock().map(|guard| SpinGuard { guard, _counted: Counted::new() })
    }
}

impl<T> Deref for SpinGuard<'_, T> {
    type Target = T;
    #[inline(always)]
    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for SpinGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}

/// The calling thread's use of spin locks. Only debug builds count it.
#[derive(Clone, Copy)]
pub struct SpinLockUse {
    pub held: u32,
    pub ever_taken: u64,
}

self::thread_local! {
    static USE: Cell<SpinLockUse> = const { Cell::new(SpinLockUse { held: 0, ever_taken: 0 }) };
}

impl SpinLockUse {
    pub fn current() -> SpinLockUse {
        USE.with(Cell::get)
    }
}

struct Counted;

impl Counted {
    #[inline(always)]
    fn new() -> Counted {
        if cfg!(debug_assertions) {
            let SpinLockUse { held, ever_taken } = SpinLockUse::current();
            USE.with(|now| now.set(SpinLockUse { held: held + 1, ever_taken: ever_taken + 1 }));
        }
        Counted
    }
}

#[cfg(debug_assertions)]
impl Drop for Counted {
    fn drop(&mut self) {
        USE.with(|now| now.set(SpinLockUse { held: now.get().held - 1, ..now.get() }));
    }
}

#[cfg(not(shuttle))]
mod real {
    pub use std::sync::atomic;
    use std::time::Duration;
    pub use std::{thread, thread_local};

    use crossbeam_utils::Backoff;
    pub use parking_lot::{Condvar, Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};
    pub(super) use spin::mutex::{SpinMutex as RawSpinLock, SpinMutexGuard as RawSpinGuard};

    /// Spins for a few microseconds and then sleeps. Yielding is not enough: a real-time thread
    /// never yields to an ordinary one on its core.
    pub fn wait_until(mut is_over: impl FnMut() -> bool) {
        const NAP: Duration = Duration::from_micros(20);
        let backoff = Backoff::new();
        while !is_over() {
            if backoff.is_completed() { thread::sleep(NAP) } else { backoff.snooze() }
        }
    }

    #[cold]
    pub(super) fn wait_for<T>(lock: &RawSpinLock<T>) -> RawSpinGuard<'_, T> {
        loop {
            wait_until(|| !lock.is_locked());
            if let Some(guard) = lock.try_lock() {
                return guard;
            }
        }
    }

    pub fn wait_while<T>(
        condition: &Condvar,
        mut guard: MutexGuard<'_, T>,
        is_unmet: impl FnMut(&mut T) -> bool,
    ) {
        condition.wait_while(&mut guard, is_unmet);
    }
}

#[cfg(shuttle)]
mod checked {
    use std::sync::PoisonError;

    pub use shuttle::sync::{Condvar, MutexGuard, RwLockReadGuard, RwLockWriteGuard, atomic};
    pub use shuttle::{thread, thread_local};

    pub(super) type RawSpinLock<T> = Mutex<T>;
    pub(super) type RawSpinGuard<'a, T> = MutexGuard<'a, T>;

    #[derive(Default)]
    pub struct Mutex<T>(shuttle::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Mutex<T> {
            Mutex(shuttle::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> MutexGuard<'_, T> {
            self.0.lock().unwrap_or_else(PoisonError::into_inner)
        }

        pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
            self.0.try_lock().ok()
        }
    }

    #[derive(Default)]
    pub struct RwLock<T>(shuttle::sync::RwLock<T>);

    impl<T> RwLock<T> {
        pub fn read(&self) -> RwLockReadGuard<'_, T> {
            self.0.read().unwrap_or_else(PoisonError::into_inner)
        }

        pub fn write(&self) -> RwLockWriteGuard<'_, T> {
            self.0.write().unwrap_or_else(PoisonError::into_inner)
        }
    }

    pub fn wait_until(mut is_over: impl FnMut() -> bool) {
        while !is_over() {
            thread::yield_now();
        }
    }

    pub(super) fn wait_for<T>(lock: &RawSpinLock<T>) -> RawSpinGuard<'_, T> {
        lock.lock()
    }

    pub fn wait_while<T>(
        condition: &Condvar,
        guard: MutexGuard<'_, T>,
        is_unmet: impl FnMut(&mut T) -> bool,
    ) {
        drop(condition.wait_while(guard, is_unmet));
    }
}
