//! Finding a device, and making it when it is first asked for.

use std::sync::{Arc, OnceLock};

use super::caretaker::Caretaker;
use super::{Allocator, Target};
use crate::device::{Device, PoolId};
use crate::driver::host::{Host, physical_memory};
use crate::driver::loader::load_gpu;
use crate::driver::{Driver, Properties};
use crate::error::{Error, ErrorKind, Result};
use crate::order::{Registry, Streams};
use crate::stats::Stats;
use crate::units::{DeviceId, Kind};

const HOST_NUMBER: usize = 0;
const PINNED_NUMBER: usize = 1;
const FIRST_GPU_NUMBER: usize = 2;
pub(super) const MOST_GPUS: u32 = 128;
pub(super) const DEVICE_NUMBERS: usize = FIRST_GPU_NUMBER + MOST_GPUS as usize;

pub(super) struct Gpus {
    driver: Arc<dyn Driver>,
    registries: Vec<Arc<Registry>>,
    count: u32,
}

impl Gpus {
    pub fn new(driver: Arc<dyn Driver>) -> Gpus {
        Gpus {
            count: driver.device_count().min(MOST_GPUS),
            registries: (0..driver.device_count()).map(|_| Arc::default()).collect(),
            driver,
        }
    }

    #[inline(always)]
    fn current(&self) -> Result<u32> {
        if self.count == 1 { Ok(0) } else { self.driver.current_device() }
    }

    fn index(&self, vendor: Option<Kind>, index: Option<u32>) -> Result<u32> {
        let (present, count) = (self.driver.kind(), self.count);
        if let Some(vendor) = vendor.filter(|&vendor| vendor != present) {
            let message = format!("no {vendor} device: this process uses {present}");
            return Err(Error::new(ErrorKind::NoDevice, message));
        }
        let index = index.map_or_else(|| self.current(), Ok)?;
        if index >= count {
            let last = count - 1;
            return Err(Error::invalid_argument(format!(
                "there is no gpu:{index}; the last is gpu:{last}"
            )));
        }
        Ok(index)
    }
}

impl Allocator {
    /// The GPU with that index, or the thread's, if it has been asked for before.
    #[inline(always)]
    pub(crate) fn known_gpu(&self, index: Option<u32>) -> Option<&Device> {
        let index = index.or_else(|| self.gpus.get()?.as_ref().ok()?.current().ok())?;
        self.numbered(FIRST_GPU_NUMBER + index as usize)
    }

    /// Loads the GPU driver if need be, but creates no context.
    pub fn device(&self, target: Target) -> Result<&Device> {
        let number = self.number_of(target)?;
        self.numbered(number).map_or_else(|| self.add_device(number), Ok)
    }

    /// The device if it has been asked for before. It loads no driver, so until one is loaded any
    /// index passes.
    pub fn known_device(&self, target: Target) -> Result<Option<&Device>> {
        match self.gpus.get() {
            None | Some(Err(_)) if target != Target::Host => Ok(None),
            _ => match self.number_of(target) {
                Err(error) if error.kind() == ErrorKind::NoDevice => Ok(None),
                number => Ok(self.numbered(number?)),
            },
        }
    }

    pub fn devices(&self) -> impl Iterator<Item = &Device> {
        (0..DEVICE_NUMBERS).filter_map(|number| self.numbered(number))
    }

    pub fn device_of_pool(&self, pool: PoolId) -> Result<&Device> {
        let device = self.numbered(pool.device_number());
        let device = device
            .ok_or_else(|| Error::invalid_argument(format!("there is no pool {}", pool.0)))?;
        device.check_pool(pool).map(|()| device)
    }

    /// All zero for a device that has never been used.
    pub fn stats(&self, target: Target) -> Result<Stats> {
        Ok(self.known_device(target)?.map(Device::stats).unwrap_or_default())
    }

    pub fn gpu_driver(&self) -> Result<&Arc<dyn Driver>> {
        self.gpus().map(|gpus| &gpus.driver)
    }

    /// Whether it has touched a driver or made a device. Takes no lock.
    pub fn is_in_use(&self) -> bool {
        self.settings.is_loading()
            || matches!(self.gpus.get(), Some(Ok(_)))
            || self.devices().next().is_some()
    }

    #[inline(always)]
    pub(super) fn numbered(&self, number: usize) -> Option<&Device> {
        self.devices.get(number).and_then(OnceLock::get).map(|(device, _)| &**device)
    }

    pub(super) fn caretakers(&self) -> impl Iterator<Item = &(Arc<Device>, Arc<Caretaker>)> {
        self.devices.iter().filter_map(OnceLock::get)
    }

    pub(super) fn caretaker_of(&self, device: &Device) -> Option<&(Arc<Device>, Arc<Caretaker>)> {
        self.caretakers().find(|(known, _)| known.id == device.id)
    }

    fn gpus(&self) -> Result<&Gpus> {
        let load = || self.gpus.get_or_init(|| load_gpu().map(Gpus::new));
        let gpus = self.gpus.get().unwrap_or_else(|| self.settings.while_loading(load));
        gpus.as_ref().map_err(Error::clone)
    }

    fn number_of(&self, target: Target) -> Result<usize> {
        Ok(match target {
            Target::Host => HOST_NUMBER,
            Target::Pinned => PINNED_NUMBER,
            Target::Gpu { vendor, index } => {
                FIRST_GPU_NUMBER + self.gpus()?.index(vendor, index)? as usize
            }
        })
    }

    #[cold]
    fn add_device(&self, number: usize) -> Result<&Device> {
        let host;
        let gpus = if number == HOST_NUMBER {
            host = Gpus::new(Arc::new(Host::new()?));
            &host
        } else {
            self.gpus()?
        };
        let index = number.saturating_sub(FIRST_GPU_NUMBER) as u32;
        let (kind, properties) = if number == PINNED_NUMBER {
            let (name, total_bytes) = ("pinned".into(), physical_memory());
            (Kind::Pinned, Properties { name, total_bytes, ..Properties::default() })
        } else {
            (gpus.driver.kind(), gpus.driver.properties(index)?)
        };
        let settings = self.settings.clone();
        let streams = Streams::new(DeviceId { kind, index }, gpus.driver.clone(), &gpus.registries);
        let options = Box::new(move || settings.options());
        let device = Device::new(number, properties, streams, self.directory.clone(), options);
        let (device, _) = self.settings.while_loading(|| {
            self.devices[number].get_or_init(|| {
                self.settings.apply_limit(&device);
                self.settings.apply_overflow_cap(&device);
                let (device, caretaker) = (Arc::new(device), Arc::<Caretaker>::default());
                caretaker.follow(&device, &self.settings);
                (device, caretaker)
            })
        });
        Ok(device)
    }
}
