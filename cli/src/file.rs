//! Opens the file that a command is given, and shows progress through it on a terminal.

use std::fs::{self, File};
use std::path::Path;

use crate::input::{self, Event, Input};
use anyhow::{Result, bail, ensure};
use indicatif::{ProgressBar, ProgressBarIter, ProgressFinish, ProgressStyle};

type Reader = ProgressBarIter<File>;

pub enum Opened {
    Trace(Trace),
    Snapshot(Box<input::snapshot::Snapshot>),
}

pub struct Trace {
    events: Box<input::Trace<Reader>>,
    progress: ProgressBar,
    /// The number of events in the latest pass.
    length: u64,
    loaded: Option<Vec<Event>>,
}

pub fn open(path: &Path, device: Option<&str>) -> Result<Opened> {
    let metadata = fs::metadata(path)?;
    ensure!(!metadata.is_dir(), "this is a folder");
    ensure!(metadata.is_file(), "a pipe or a device cannot be read twice; save it to a file");
    let progress = ProgressBar::new(metadata.len())
        .with_style(ProgressStyle::with_template("{msg} {wide_bar} {percent:>3}%")?)
        .with_message("reading")
        .with_finish(ProgressFinish::AndClear);
    Ok(match input::open(progress.wrap_read(File::open(path)?), device)? {
        Input::Trace(events) => Opened::Trace(Trace { events, progress, length: 0, loaded: None }),
        Input::Snapshot(snapshot) => Opened::Snapshot(snapshot),
    })
}

pub fn open_trace(path: &Path, device: Option<&str>) -> Result<Trace> {
    match open(path, device)? {
        Opened::Trace(trace) => Ok(trace),
        Opened::Snapshot(_) => bail!("a snapshot holds no calls to replay; try `vralloc report`"),
    }
}

impl Trace {
    /// Visits every event, showing `activity` beside the progress bar.
    pub fn pass(
        &mut self,
        activity: &str,
        mut visit: impl FnMut(Event) -> Result<()>,
    ) -> Result<()> {
        self.progress.set_message(activity.to_owned());
        if let Some(events) = &self.loaded {
            return events.iter().cloned().try_for_each(visit);
        }
        self.length = 0;
        self.events.for_each(|event| {
            self.length += 1;
            visit(event)
        })
    }

    /// The number of events. It is known after the first pass.
    pub fn length(&self) -> u64 {
        self.length
    }

    /// Keeps the events in memory for later passes, since reading them takes longer than a replay.
    pub fn load(&mut self) -> Result<()> {
        if self.loaded.is_none() {
            let mut events = Vec::with_capacity(self.length as usize);
            self.pass("loading", |event| {
                events.push(event);
                Ok(())
            })?;
            self.loaded = Some(events);
        }
        Ok(())
    }

    /// What the file says beside its events.
    pub fn source(&self) -> &input::Trace<Reader> {
        &self.events
    }
}
