//! Processes of one user on one GPU, which ask each other for idle memory.
//!
//! Each listens on the first free seat: an abstract socket named after the user and the GPU. It
//! leaves no file and dies with its process. To ask is to connect, so there is no message to parse.
//! Anyone can reach such a socket, so both sides check that the other is the same user's.

mod ask;
mod seat;

pub use ask::Asker;
pub use seat::{Seat, Visitor};
