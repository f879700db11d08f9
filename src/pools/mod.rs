//! A device's pools and their heaps: which pool and heap serve a request, when a heap is made and
//! let go, and each thread's memory of the answer. It knows nothing of pages.

mod family;
mod heaps;
mod pool;
mod shortcuts;
mod slot;
mod table;

pub use family::Figures;
pub use heaps::{Anchor, HeapGuard, HeapId, Visit};
pub use pool::{Pool, PoolChoice, PoolId, PoolKind};
pub use shortcuts::{Shortcut, ShortcutCheck, ShortcutKey, Shortcuts};
pub use slot::{HeapKey, Slot};
pub use table::{HeapWanted, Pools, Turn};
