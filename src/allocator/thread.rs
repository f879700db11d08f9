//! What the allocator remembers about each thread.

use std::cell::Cell;

use crate::device::{PoolChoice, Shortcut, ShortcutKey, Shortcuts};
use crate::diagnostics::Shortage;
use crate::sync::thread_local;

/// It has no destructor, so calls made while the thread exits still work.
pub(super) struct ThreadState {
    pub shortcuts: Shortcuts,
    pub pool: Cell<PoolChoice>,
    pub tag: Cell<u32>,
    pub shortage: Cell<Option<Shortage>>,
}

thread_local! {
    pub(super) static THREAD: ThreadState = const {
        ThreadState {
            shortcuts: Shortcuts::empty(),
            pool: Cell::new(PoolChoice::ROUTED),
            tag: Cell::new(0),
            shortage: Cell::new(None),
        }
    };
}

/// The closures are kept small so that they are inlined.
#[inline(always)]
pub(super) fn shortcut(key: ShortcutKey) -> Option<Shortcut> {
    if THREAD.with(|thread| thread.shortcuts.latest().key) != key {
        THREAD.with(|thread| thread.shortcuts.turn_to(key.epoch, key.stream, key.pool))?;
    }
    Some(THREAD.with(|thread| thread.shortcuts.latest()))
}
