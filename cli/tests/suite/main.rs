//! Tests of the readers, and of the command as its users run it.

// Helpers of tests may unwrap too.
#![allow(clippy::unwrap_used)]

mod check;
mod csv;
mod diagnosis;
mod info;
mod made_up;
mod pickle;
mod population;
mod profiler;
mod recording;
mod replay;
mod report;
mod support;
mod torch;
mod traces;
