//! Fixed programs on the simulator.
#![cfg(not(shuttle))]
#![allow(clippy::unwrap_used)]

mod held;
mod neighbours;
mod ordering;
mod overflow;
mod parking;
mod rig;
mod sleep;
mod spending;
mod statistics;
mod threads;
mod trims;
mod work;
