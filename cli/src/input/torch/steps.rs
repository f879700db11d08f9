//! A PyTorch snapshot marks no steps, so they are told from who allocates.

use std::collections::HashMap;

use crate::input::Job;
use crate::input::entry::{Call, Entry};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Program,
    Backward,
    Optimizer,
}

/// The places among the entries at which the program's own code takes over again.
#[derive(Default)]
pub struct Steps {
    phase: Phase,
    after_optimizer: Vec<usize>,
    after_backward: Vec<usize>,
    /// The call of a model that the last allocation was in, and the places at which each call began.
    call: Option<u64>,
    calls: HashMap<u64, Vec<usize>>,
    has_backward: bool,
}

impl Steps {
    /// Notes the allocation at `place`.
    pub fn note(&mut self, place: usize, phase: Phase, call: Option<u64>) {
        match (self.phase, phase) {
            (Phase::Optimizer, Phase::Program) => self.after_optimizer.push(place),
            (Phase::Backward, Phase::Program) => self.after_backward.push(place),
            _ => {}
        }
        self.has_backward |= phase == Phase::Backward && !self.calls.is_empty();
        if let Some(call) = call.filter(|_| call != self.call && phase == Phase::Program) {
            self.calls.entry(call).or_default().push(place);
        }
        (self.phase, self.call) = (phase, call);
    }

    pub fn job(&self) -> Job {
        match self.has_backward {
            true => Job::TrainsModel,
            false if self.calls.is_empty() => Job::Unknown,
            false => Job::RunsModel,
        }
    }

    pub fn insert_into(self, entries: Vec<Entry>) -> Vec<Entry> {
        // Some optimizers allocate only once, or never. Then each backward pass counts as a step.
        // With neither, each new call of the model does.
        let calls = self.calls.into_values().max_by_key(|places| (places.len(), places[0]));
        let calls = calls.filter(|_| !self.has_backward).map(|mut places| places.split_off(1));
        let kinds = [self.after_optimizer, self.after_backward].into_iter().chain(calls);
        let ends = { kinds }.find(|ends| ends.len() > 1);
        let mut ends = ends.into_iter().flatten().peekable();
        let with_step = |(place, entry): (usize, Entry)| {
            let step = ends.next_if_eq(&place).map(|_| Entry { time: None, call: Call::Step });
            step.into_iter().chain([entry])
        };
        entries.into_iter().enumerate().flat_map(with_step).collect()
    }
}
