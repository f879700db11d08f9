//! A PyTorch snapshot marks no steps, so they are told from who allocates.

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
}

impl Steps {
    /// Notes the allocation at `place`.
    pub fn note(&mut self, place: usize, phase: Phase) {
        match (self.phase, phase) {
            (Phase::Optimizer, Phase::Program) => self.after_optimizer.push(place),
            (Phase::Backward, Phase::Program) => self.after_backward.push(place),
            _ => {}
        }
        self.phase = phase;
    }

    pub fn insert_into(self, entries: Vec<Entry>) -> Vec<Entry> {
        // Some optimizers allocate only once, or never. Then each backward pass counts as a step.
        let ends =
            [self.after_optimizer, self.after_backward].into_iter().find(|ends| ends.len() > 1);
        let mut ends = ends.into_iter().flatten().peekable();
        let with_step = |(place, entry): (usize, Entry)| {
            let step = ends.next_if_eq(&place).map(|_| Entry { time: None, call: Call::Step });
            step.into_iter().chain([entry])
        };
        entries.into_iter().enumerate().flat_map(with_step).collect()
    }
}
