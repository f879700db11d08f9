//! Every choice that trades memory against time, as functions of plain numbers.
//!
//! Nothing here takes a lock or calls a driver, so each rule can be read and tested alone. All
//! tuned numbers are in [`tuning`].

mod fencing;
mod growth;
mod headroom;
mod sizing;
mod strategy;
pub mod tuning;
mod waiting;

pub use fencing::{FenceSchedule, is_worth_a_fence};
pub use growth::{Growth, cache_bound, is_frugal, is_roomy};
pub use headroom::Headroom;
pub use sizing::{
    LARGEST_OVERSHOOT, PageRequest, is_round, pinned_segment_size, segment_size, shared_pinned_size,
};
pub use strategy::{BlockSpec, Need, Reuse, Strategy};
pub use waiting::{Effort, Readiness, Waiter};
