//! HIP, caught at its runtime, which is always a shared library.

mod memory;
mod ordered;
mod others;
mod runtime;
mod state;

use crate::hook::Hook;

pub fn hooks() -> impl Iterator<Item = &'static Hook> {
    [memory::HOOKS, state::HOOKS, ordered::HOOKS, others::HOOKS].into_iter().flatten()
}
