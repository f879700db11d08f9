//! How a check ended.

use std::fmt;

use serde::{Deserialize, Serialize};
use vralloc::error::{Error, ErrorKind};

/// Each holds what was seen, or the reason. A check returns any but `Passed` as its error.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outcome {
    Passed(String),
    /// The driver or the hardware does not offer the feature.
    Skipped(String),
    Failed(String),
    /// It might pass another time: the GPU was full or taken, or time ran out.
    NotRun(String),
}

impl Outcome {
    pub fn of(result: anyhow::Result<String>) -> Outcome {
        let is_refusal = |error: &Error| error.kind() == ErrorKind::Unsupported;
        match result.map_err(anyhow::Error::downcast) {
            Ok(seen) => Outcome::Passed(seen),
            Err(Ok(outcome)) => outcome,
            Err(Err(error)) if error.downcast_ref().is_some_and(is_refusal) => {
                Outcome::Skipped(format!("{error:#}"))
            }
            Err(Err(error)) => Outcome::Failed(format!("{error:#}")),
        }
    }

    pub fn has_failed(&self) -> bool {
        matches!(self, Outcome::Failed(_))
    }
}

impl fmt::Display for Outcome {
    /// The text, on one line.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Outcome::*;
        let (Passed(text) | Skipped(text) | Failed(text) | NotRun(text)) = self;
        f.write_str(&text.split_whitespace().collect::<Vec<_>>().join(" "))
    }
}

impl std::error::Error for Outcome {}
