//! Freed ranges that something other than the heap's own stream may still use.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::order::{Fence, Hold};
use crate::policy::Readiness;
use crate::policy::tuning::FENCES_IN_A_POLL;
use crate::range::NodeId;

pub struct Pending {
    /// Tells it from a later free of the same node.
    pub serial: u64,
    pub node: NodeId,
    pub len: u64,
    pub holds: Vec<Hold>,
    /// It is still the whole block, and counts as active.
    pub is_active: bool,
}

impl Pending {
    pub fn readiness(&self) -> Readiness {
        self.holds.iter().map(Hold::readiness).max().unwrap_or(Readiness::Ready)
    }

    pub fn fences(&self) -> impl Iterator<Item = &Arc<Fence>> {
        self.holds.iter().filter_map(Hold::fence)
    }
}

#[derive(Default)]
pub struct PendingList {
    /// Oldest first, which is by rising serial. The parts of one free share its serial.
    entries: VecDeque<Pending>,
    frees: u64,
    /// The entries' lengths, by readiness.
    bytes: [u64; Readiness::InGraph as usize + 1],
    len_after_collecting: usize,
}

impl PendingList {
    /// Returns whether a poll is due, which keeps the number of events small.
    pub(super) fn push(&mut self, node: NodeId, len: u64, holds: Vec<Hold>) -> bool {
        self.frees += 1;
        self.insert(Pending { serial: self.frees, node, len, holds, is_active: true });
        self.entries.len() >= FENCES_IN_A_POLL.max(2 * self.len_after_collecting)
    }

    pub(super) fn insert(&mut self, entry: Pending) {
        self.bytes[entry.readiness() as usize] += entry.len;
        let position = self.entries.partition_point(|other| other.serial <= entry.serial);
        self.entries.insert(position, entry);
    }

    fn position(&self, serial: u64, node: NodeId) -> Option<usize> {
        let first = self.entries.partition_point(|entry| entry.serial < serial);
        let mut parts = self.entries.range(first..).take_while(|entry| entry.serial == serial);
        Some(first + parts.position(|entry| entry.node == node)?)
    }

    pub(super) fn find(&self, serial: u64, node: NodeId) -> Option<&Pending> {
        self.position(serial, node).map(|position| &self.entries[position])
    }

    pub(super) fn remove(&mut self, serial: u64, node: NodeId) -> Option<Pending> {
        let entry = self.entries.remove(self.position(serial, node)?)?;
        self.bytes[entry.readiness() as usize] -= entry.len;
        Some(entry)
    }

    pub(super) fn remove_all(&mut self) -> VecDeque<Pending> {
        self.bytes = Default::default();
        std::mem::take(&mut self.entries)
    }

    /// Removes the entries whose holds are all known to have ended, after showing them to `finish`.
    pub(super) fn collect(&mut self, mut finish: impl FnMut(&Pending)) {
        self.bytes = Default::default();
        self.entries.retain_mut(|entry| {
            entry.holds.retain(|hold| !hold.is_known_done());
            if entry.holds.is_empty() {
                finish(entry);
                return false;
            }
            self.bytes[entry.readiness() as usize] += entry.len;
            true
        });
        self.len_after_collecting = self.entries.len();
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Pending> {
        self.entries.iter()
    }

    pub fn total_bytes(&self) -> u64 {
        self.bytes.iter().sum()
    }

    /// The bytes of the ranges that need exactly `readiness`.
    pub fn bytes(&self, readiness: Readiness) -> u64 {
        self.bytes[readiness as usize]
    }

    /// The holds that will end without a graph being destroyed.
    pub fn passing_holds(&self) -> impl Iterator<Item = &Hold> {
        self.iter()
            .filter(|entry| entry.readiness() != Readiness::InGraph)
            .flat_map(|entry| &entry.holds)
    }
}
