//! A trace that can be read from its start any number of times.

use std::collections::HashMap;
use std::io::{Read, Seek};
use std::sync::Arc;

use anyhow::Result;
use vralloc::units::{DeviceId, Size};

use super::entry::{Allocation, Entry};
use super::tracker::{Gaps, Tracker};
use super::{Event, Job, Refusal, Stack, csv, from_start, recording};

pub(super) enum Format {
    Csv(csv::Layout),
    Recording(DeviceId),
    /// A pickle or a profiler trace cannot be streamed, so its entries are kept.
    Loaded(Vec<Entry>),
}

/// What a first look at a file found.
pub(super) struct Survey {
    pub format: Format,
    pub gaps: Gaps,
    /// Blocks that were live when the trace began.
    pub inherited: Vec<Allocation>,
    pub recorded_peak_held: Option<u64>,
    /// As `--recorded-device` takes it. CSV files name none.
    pub device: Option<String>,
    /// All that the file has.
    pub devices: Vec<String>,
    pub job: Job,
    /// What PyTorch held, for a snapshot with no history.
    pub held_without_history: Option<u64>,
    /// By tag.
    pub stacks: HashMap<Arc<str>, Vec<Stack>>,
    pub notes: Vec<String>,
}

impl Survey {
    pub fn new(format: Format, gaps: Gaps) -> Survey {
        Survey {
            format,
            gaps,
            inherited: Vec::new(),
            recorded_peak_held: None,
            device: None,
            devices: Vec::new(),
            job: Job::Unknown,
            held_without_history: None,
            stacks: HashMap::new(),
            notes: Vec::new(),
        }
    }
}

pub struct Trace<R> {
    file: R,
    survey: Survey,
    /// From the last complete pass.
    pass_notes: Vec<String>,
    refusal: Option<Refusal>,
}

impl<R: Read + Seek> Trace<R> {
    pub(super) fn new(file: R, mut survey: Survey) -> Self {
        if !survey.inherited.is_empty() {
            let sizes = survey.inherited.iter().map(|block| block.bytes);
            survey.notes.push(format!(
                "The trace begins mid-run. Blocks older than it are allocated first: {}, {} in all.",
                survey.inherited.len(),
                Size(sizes.fold(0, u64::saturating_add))
            ));
        }
        Trace { file, survey, pass_notes: Vec::new(), refusal: None }
    }

    /// Visits every event in order, stopping at the first error.
    pub fn for_each(&mut self, mut visit: impl FnMut(Event) -> Result<()>) -> Result<()> {
        let mut tracker = Tracker::new(self.survey.gaps, &mut visit);
        for block in &self.survey.inherited {
            tracker.inherit(block.clone())?;
        }
        let mut accept = |entry| tracker.accept(entry);
        let mut notes = Vec::new();
        match &self.survey.format {
            Format::Csv(layout) => {
                notes = csv::read(layout, from_start(&mut self.file)?.1, accept)?
            }
            Format::Recording(device) => {
                recording::read(from_start(&mut self.file)?.1, *device, accept)?;
            }
            Format::Loaded(entries) => entries.iter().cloned().try_for_each(&mut accept)?,
        }
        self.pass_notes = [notes, tracker.notes()].concat();
        if self.survey.recorded_peak_held.take_if(|held| *held < tracker.peak_bytes()).is_some() {
            let note = "The file has more live than PyTorch held, so what it held is left out.";
            self.survey.notes.push(note.into());
        }
        self.refusal = tracker.refusal();
        Ok(())
    }

    /// It is known after the first pass.
    pub fn refusal(&self) -> Option<&Refusal> {
        self.refusal.as_ref()
    }

    pub fn device(&self) -> Option<&str> {
        self.survey.device.as_deref()
    }

    pub fn devices(&self) -> &[String] {
        &self.survey.devices
    }

    pub fn job(&self) -> Job {
        self.survey.job
    }

    /// What PyTorch held, if this is a snapshot with no history.
    pub fn held_without_history(&self) -> Option<u64> {
        self.survey.held_without_history
    }

    /// How many of the first calls stand for blocks that are older than the trace.
    pub fn inherited_calls(&self) -> u64 {
        self.survey.inherited.len() as u64
    }

    /// The call stacks through which `tag` allocated most, if the file has any.
    pub fn stacks(&self, tag: &str) -> &[Stack] {
        self.survey.stacks.get(tag).map_or(&[], Vec::as_slice)
    }

    /// The most that the recorded program's own allocator held, if the file says.
    pub fn recorded_peak_held(&self) -> Option<u64> {
        self.survey.recorded_peak_held
    }

    /// Whatever a reader of the results should know about the file.
    pub fn notes(&self) -> Vec<String> {
        [&self.survey.notes[..], &self.pass_notes].concat()
    }
}
