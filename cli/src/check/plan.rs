//! Which checks there are, and how a child process is asked for one.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Subject {
    Moves,
    Streams,
    Graphs,
    Sleep,
    Overflow,
    Sharing,
    /// Copies to and from this other GPU.
    Peers(u32),
}

/// The two ways in which blocks are backed. `bins` and `direct` use the driver as `segments` does.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Strategy {
    Pages,
    Segments,
}

impl Strategy {
    const BOTH: [Strategy; 2] = [Strategy::Pages, Strategy::Segments];

    /// As the option `strategy` takes it.
    pub fn name(self) -> &'static str {
        match self {
            Strategy::Pages => "pages",
            Strategy::Segments => "segments",
        }
    }
}

/// One line of the report.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Check {
    gpu: u32,
    subject: Subject,
    strategy: Strategy,
}

impl Check {
    pub fn of_gpu(gpu: u32) -> Vec<Check> {
        use Subject::*;
        let with_pages = [Moves, Sleep, Overflow].map(|subject| (subject, Strategy::Pages));
        let with_both = [Streams, Graphs, Sharing]
            .into_iter()
            .flat_map(|subject| Strategy::BOTH.map(|strategy| (subject, strategy)));
        let all = with_pages.into_iter().chain(with_both);
        all.map(|(subject, strategy)| Check { gpu, subject, strategy }).collect()
    }

    pub fn of_pairs(gpus: u32) -> Vec<Check> {
        let pairs = (0..gpus).flat_map(|gpu| (gpu + 1..gpus).map(move |other| (gpu, other)));
        let checks = pairs.flat_map(|(gpu, other)| {
            Strategy::BOTH.map(|strategy| Check { gpu, subject: Subject::Peers(other), strategy })
        });
        checks.collect()
    }

    pub fn gpu(self) -> u32 {
        self.gpu
    }

    pub fn subject(self) -> Subject {
        self.subject
    }

    pub fn strategy(self) -> Strategy {
        self.strategy
    }
}

/// What a child process can be asked.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Say which driver and GPUs there are, or why there are none.
    Describe,
    Run(Check),
    /// Be the second process of the check of sharing.
    Import {
        gpu: u32,
        ticket: Vec<u8>,
    },
}
