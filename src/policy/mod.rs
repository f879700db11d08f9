//! Every choice that trades memory against time, as functions of plain numbers.
//!
//! Nothing here takes a lock or calls a driver, so each rule can be read and tested alone. All
//! tuned numbers are in [`tuning`].

mod growth;
mod sizing;
mod strategy;
pub mod tuning;
mod waiting;

pub use growth::{GrowthBudget, HeapSlack, Miss, StreamName, cache_bound};
pub use sizing::{LARGEST_OVERSHOOT, PageRequest, segment_size};
pub use strategy::{BlockSpec, Need, Reuse, Strategy};
pub use waiting::{Effort, Readiness, Waiter, is_worth_a_fence};
