//! What the allocator tells about itself: out-of-memory reports, snapshots and leak lists.

use std::io;

use parking_lot::Mutex;

use super::Allocator;
use super::thread::THREAD;
use crate::device::{BlockSpec, Device, Request};
use crate::diagnostics::{self, OutputFile, Recorder, Shortage};
use crate::driver::system::warn;
use crate::error::{Error, ErrorKind, Result};
use crate::options::{Options, OutputPath};
use crate::stats::HostFigure;
use crate::trace::Call;
use crate::units::Size;

/// The files that options ask for.
#[derive(Default)]
pub(super) struct Files {
    pub recorder: Recorder,
    /// With the file, once there has been something to write.
    oom_snapshot: Mutex<Option<(OutputPath, Option<OutputFile>)>>,
}

impl Files {
    /// Follows the options that a process inherits. Nothing is made until it is needed.
    pub fn inherit(&self, options: &Options) {
        self.recorder.start_when_needed(options.record.as_ref());
        self.set_oom_snapshot(options);
    }

    /// If it fails, nothing has changed.
    pub fn follow(&self, old: &Options, new: &Options) -> Result<()> {
        if new.record != old.record {
            self.recorder.start(new.record.as_ref())?;
        }
        if new.oom_snapshot != old.oom_snapshot {
            self.set_oom_snapshot(new);
        }
        Ok(())
    }

    fn set_oom_snapshot(&self, options: &Options) {
        *self.oom_snapshot.lock() = options.oom_snapshot.clone().map(|path| (path, None));
    }
}

impl Allocator {
    /// Every heap, block and page, as the JSON of `docs/formats.md`.
    pub fn snapshot(&self) -> String {
        diagnostics::snapshot(self.devices(), &|tag| self.tag_text(tag), None)
    }

    /// Why this thread's latest refused allocation was refused.
    pub fn last_shortage(&self) -> Option<Shortage> {
        THREAD.with(|thread| thread.shortage.get())
    }

    /// What is due when the process ends. The allocator stays usable.
    pub fn finish(&self) {
        self.files.recorder.tidy();
        if self.options().is_ok_and(|options| options.leaks)
            && self.devices().any(Device::is_initialized)
        {
            warn(diagnostics::leak_list(self.devices(), &|tag| self.tag_text(tag)));
        }
    }

    /// Records and explains a request that has failed for good, with why it could not overflow if
    /// it was allowed to. The caller holds no lock.
    #[cold]
    pub(super) fn refuse(
        &self,
        device: &Device,
        request: &Request,
        of_overflow: Option<Error>,
    ) -> Error {
        let Request { block: BlockSpec { bytes, tag, .. }, stream, .. } = *request;
        self.record(Call::Refused { device: device.id, bytes, stream }, tag);
        let shortage = Shortage::of(device, request);
        THREAD.with(|thread| thread.shortage.set(Some(shortage)));
        let users = if shortage.may_have_neighbours() { device.users() } else { Vec::new() };
        let mut message =
            diagnostics::shortage_message(&shortage, &|tag| self.tag_text(tag), users);
        if let Some(cause) = self.parking.lot_if_used(device).and_then(|mut lot| lot.take_refusal())
        {
            message += &format!("\nParked blocks could not leave for the host: {cause}.");
        }
        if let Some(cause) = of_overflow {
            let on_host = Size(device.stats()[HostFigure::OverflowBytes]);
            message += &format!("\nOverflow has {on_host} in use, and could not help: {cause}.");
        }
        if let Some((path, file)) = &mut *self.files.oom_snapshot.lock() {
            message += &match self.write_oom_snapshot(path, file, &message) {
                Ok(file) => format!("\nSnapshot: {}", file.path.display()),
                Err(error) => format!("\nThe snapshot was not written: {error}"),
            };
        }
        Error::new(ErrorKind::OutOfMemory, message)
    }

    /// Programs recover from many failures, so the latest is the one to keep.
    fn write_oom_snapshot<'a>(
        &self,
        path: &OutputPath,
        file: &'a mut Option<OutputFile>,
        message: &str,
    ) -> io::Result<&'a OutputFile> {
        let file = match file {
            Some(file) => file,
            None => file.insert(OutputFile::claim(path)?),
        };
        let json = diagnostics::snapshot(self.devices(), &|tag| self.tag_text(tag), Some(message));
        file.replace_contents(json.as_bytes()).map(|()| &*file)
    }
}
