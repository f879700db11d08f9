//! The safe Rust interface: devices by name, blocks by address, and whoever listens to them.

mod blocks;
mod callbacks;
mod caretaker;
mod devices;
mod overflow_watch;
mod overruns;
mod parked;
mod peers;
mod pressure;
mod reports;
mod settings;
mod tags;
mod target;
mod thread;
mod watched;
mod watchers;

use std::sync::{Arc, OnceLock};

pub use blocks::Placement;
pub use callbacks::Token;
use caretaker::Caretaker;
use devices::{DEVICE_NUMBERS, Gpus};
use settings::Settings;
pub use target::Target;
pub use watchers::Event;
use watchers::Watchers;

use crate::device::Device;
use crate::driver::Driver;
use crate::error::Result;
use crate::memory::Directory;
use crate::options::Options;
use crate::parking::Parking;

/// Making one calls no driver. Dropping it gives back all of its memory, live blocks included.
pub struct Allocator {
    directory: Arc<Directory>,
    devices: [OnceLock<(Arc<Device>, Arc<Caretaker>)>; DEVICE_NUMBERS],
    gpus: OnceLock<Result<Gpus>>,
    gpus_in_use: peers::GpusInUse,
    watchers: Watchers,
    settings: Arc<Settings>,
    tags: tags::Tags,
    files: reports::Files,
    overruns: overruns::Overruns,
    /// Only the process's own allocator gives advice.
    gives_advice: bool,
    parking: Parking,
}

impl Allocator {
    /// It loads the machine's GPU driver when one is first needed. It makes none of the files that
    /// `options` name, which are the process's own allocator's.
    pub fn new(options: Options) -> Allocator {
        Allocator::starting_with(Ok(options))
    }

    /// If `VRALLOC_CONF` is wrong, whatever needs the options reports that.
    pub fn from_environment() -> Allocator {
        let mut allocator = Allocator::starting_with(Options::from_environment());
        allocator.gives_advice = true;
        allocator.options().iter().for_each(|options| allocator.files.inherit(options));
        allocator
    }

    pub fn with_gpu(driver: Arc<dyn Driver>, options: Options) -> Allocator {
        let allocator = Allocator::new(options);
        allocator.gpus.get_or_init(|| Ok(Gpus::new(driver)));
        allocator
    }

    fn starting_with(options: Result<Options>) -> Allocator {
        let watchers = Watchers::default();
        options.iter().for_each(|options| watchers.follow(options));
        Allocator {
            directory: Arc::default(),
            devices: [const { OnceLock::new() }; DEVICE_NUMBERS],
            gpus: OnceLock::new(),
            gpus_in_use: peers::GpusInUse::default(),
            watchers,
            settings: Arc::new(Settings::new(options)),
            tags: tags::Tags::default(),
            files: reports::Files::default(),
            overruns: overruns::Overruns::default(),
            gives_advice: false,
            parking: Parking::default(),
        }
    }
}

impl Drop for Allocator {
    fn drop(&mut self) {
        for (device, _) in self.devices.iter_mut().filter_map(OnceLock::take) {
            // Its caretaker may be in the middle of a trim.
            let mut shared = device;
            let device = loop {
                match Arc::try_unwrap(shared) {
                    Ok(device) => break device,
                    Err(still_shared) => shared = still_shared,
                }
                std::thread::yield_now();
            };
            // Nobody is left to tell, and what the driver refuses goes with the process.
            let _ = device.dismantle();
        }
    }
}
