//! The one queue of memory on its way back to the driver.
//!
//! Whatever has left a heap but still counts as reserved is here, so a thread that is short of
//! memory can count it and wait for it. The thread that adds a batch also works through it, so no
//! thread is kept busy with another's trim.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::budget::Budget;
use super::extent::Backing;
use crate::order::Context;
use crate::sync::{Condvar, Mutex, wait_while};
use crate::units::{SizeClass, Span};

/// One thing to give back.
pub struct Return {
    /// Addresses to unmap or free.
    pub span: Span,
    /// The memory to release there. The old mapping of a moved page has none.
    pub memory: Option<(Backing, SizeClass)>,
    pub is_mapped: bool,
    pub pool: Arc<Budget>,
    pub context: Arc<Context>,
}

impl Return {
    pub(super) fn reserved_bytes(&self) -> u64 {
        let is_on_device = self.memory.as_ref().is_some_and(|(backing, _)| backing.is_on_device());
        if is_on_device { self.span.len } else { 0 }
    }
}

/// Returns that one thread has undertaken to make.
#[must_use]
#[derive(Default)]
pub(super) struct Batch {
    pub ticket: Option<u64>,
    pub returns: Vec<Return>,
}

#[derive(Default)]
pub(super) struct ReturnQueue {
    state: Mutex<State>,
    batch_ended: Condvar,
}

#[derive(Default)]
struct State {
    /// The bytes of each unfinished batch, by ticket.
    batches: BTreeMap<u64, u64>,
    tickets_given: u64,
    /// What the driver would not take, to offer again at the next trim.
    refused: Vec<Return>,
}

impl ReturnQueue {
    pub fn begin(&self, returns: Vec<Return>) -> Batch {
        if returns.is_empty() {
            return Batch::default();
        }
        self.state.lock().begin(returns)
    }

    pub fn begin_refused(&self) -> Batch {
        let mut state = self.state.lock();
        let refused = std::mem::take(&mut state.refused);
        state.begin(refused)
    }

    pub fn end(&self, ticket: u64, refused: Vec<Return>) {
        let mut state = self.state.lock();
        state.batches.remove(&ticket);
        state.refused.extend(refused);
        self.batch_ended.notify_all();
    }

    /// An old mapping counts too, since it keeps a released page's memory from the driver.
    pub fn bytes(&self) -> u64 {
        self.state.lock().batches.values().sum()
    }

    /// Waits for the batches that have begun so far.
    pub fn wait(&self) {
        let state = self.state.lock();
        let latest = state.tickets_given;
        wait_while(&self.batch_ended, state, |state| {
            state.batches.range(..=latest).next().is_some()
        });
    }

    /// The reserved bytes of what was refused, if anything was.
    pub fn refused_bytes(&self) -> Option<u64> {
        self.state.lock().refused.iter().map(Return::reserved_bytes).reduce(|sum, len| sum + len)
    }
}

impl State {
    fn begin(&mut self, returns: Vec<Return>) -> Batch {
        self.tickets_given += 1;
        self.batches.insert(self.tickets_given, returns.iter().map(|one| one.span.len).sum());
        Batch { ticket: Some(self.tickets_given), returns }
    }
}
