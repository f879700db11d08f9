//! Fixed programs on the simulator.
#![cfg(not(shuttle))]
#![allow(clippy::unwrap_used)]

mod held;
mod ordering;
mod rig;
mod spending;
mod threads;
mod work;
