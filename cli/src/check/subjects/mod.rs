//! The checks themselves. Each returns what it saw, and passes only on evidence that its subject
//! really happened. They work with copies and fills, which need no compiler on either vendor.

pub mod graphs;
pub mod moves;
pub mod overflow;
pub mod peers;
pub mod sharing;
pub mod sleep;
pub mod streams;
