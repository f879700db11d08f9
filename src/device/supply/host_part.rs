//! The host pages for the part of a block that the device has no room for.

use super::attempt::Attempt;
use crate::error::Result;
use crate::memory::{Extent, HostPage, Purpose};
use crate::pools::HeapGuard;
use crate::range::Stamp;

#[derive(Default)]
pub struct HostPart {
    /// Pages of blocks that the same stream has freed, which are still mapped where those were.
    /// Waiting for the stream would stall it, and new pages are slow to make.
    reused: Vec<(Extent, Stamp)>,
    /// Those, and then the others.
    pages: Vec<HostPage>,
}

impl HostPart {
    /// Gets pages that add up to `len`.
    pub fn gather(&mut self, attempt: &Attempt<'_>, len: u64) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        if attempt.route().is_in_order() {
            self.reused = attempt.heap().leftovers_mut().0.take_host_pages(len);
        }
        let reused = self.reused.iter().filter_map(|(extent, _)| extent.backing.on_host());
        self.pages = reused.flat_map(|on_host| on_host.pages()).copied().collect();
        let missing = len - self.reused.iter().map(|(extent, _)| extent.span.len).sum::<u64>();
        let (pool, context) = (attempt.pool().budget(), &attempt.stream().context);
        let host_pages = attempt.memory().host_pages();
        self.pages.extend(host_pages.take(pool, context, Purpose::Overflow, missing)?);
        Ok(())
    }

    pub fn pages(&self) -> &[HostPage] {
        &self.pages
    }

    /// After this stamp of the heap's stream, nothing else uses the pages.
    pub fn stamp(&self) -> Stamp {
        self.reused.iter().map(|&(_, stamp)| stamp).max().unwrap_or_default()
    }

    /// Follows their mapping under the new block.
    pub fn list_old_mappings(&self, heap: &mut HeapGuard<'_>) {
        for (extent, stamp) in &self.reused {
            heap.leftovers_mut().0.add_mapping(extent.span, *stamp);
        }
    }

    /// Follows a failure.
    pub fn give_back(self, attempt: &Attempt<'_>) {
        let (pool, context) = (attempt.pool().budget(), &attempt.stream().context);
        let others = &self.pages[self.reused.len()..];
        attempt.memory().host_pages().keep_idle(pool, context, others);
        for (extent, stamp) in self.reused {
            attempt.heap().leftovers_mut().0.add_host_pages([extent], stamp);
        }
    }
}
