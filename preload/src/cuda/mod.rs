//! CUDA, caught at the driver: most programs and libraries carry a runtime of their own inside.

mod copies;
mod driver;
mod lookup;
mod memory;
mod ordered;
mod others;
mod own_pages;
mod state;

use crate::hook::Hook;

pub fn hooks() -> impl Iterator<Item = &'static Hook> {
    let tables = [
        memory::HOOKS,
        state::HOOKS,
        ordered::HOOKS,
        own_pages::HOOKS,
        copies::HOOKS,
        others::HOOKS,
        lookup::HOOKS,
    ];
    tables.into_iter().flatten()
}
