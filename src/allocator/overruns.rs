//! Reporting the overruns that guard zones find.

use parking_lot::Mutex;

use super::Allocator;
use crate::device::{Device, Overrun};
use crate::diagnostics::show_overrun;
use crate::driver::system::warn;
use crate::error::{Error, ErrorKind, Result};

/// Those found since the last [`Allocator::check_guards`]: the first one's message, and how many.
#[derive(Default)]
pub(super) struct Overruns(Mutex<Option<(String, u64)>>);

impl Allocator {
    /// Waits for every device, and checks every live block. It fails if that, or any free since
    /// the last call, has found an overrun.
    pub fn check_guards(&self) -> Result<()> {
        if !self.options()?.guards {
            return Err(Error::invalid_state(
                "blocks have no guards; set the option guards:true before the first allocation",
            ));
        }
        // One device's work may write another's memory, or pinned memory.
        self.devices().try_for_each(Device::wait_for_work)?;
        for device in self.devices() {
            device.checks().all_guards()?.iter().for_each(|overrun| self.report_overrun(overrun));
        }
        match self.overruns.0.lock().take() {
            None => Ok(()),
            Some((first, 1)) => Err(Error::new(ErrorKind::Overrun, first)),
            Some((first, count)) => Err(Error::new(
                ErrorKind::Overrun,
                format!("{first} (the first of {count}; standard error has them all)"),
            )),
        }
    }

    pub(super) fn report_overrun(&self, overrun: &Overrun) {
        let message = show_overrun(overrun, &|tag| self.tag_text(tag));
        warn(&message);
        self.overruns.0.lock().get_or_insert((message, 0)).1 += 1;
    }
}
