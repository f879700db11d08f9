//! The options in force, and changing them while the allocator runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::Allocator;
use crate::device::{Device, Trim};
use crate::error::{Error, Result};
use crate::options::{self, Limit, Options, Origin, Scope, TABLE};
use crate::units::Kind;

pub(super) struct Settings {
    options: ArcSwap<Result<Options>>,
    /// Held while the options change or a device is added, so that no device misses a limit.
    changing: Mutex<()>,
    /// Threads that are loading a driver or adding a device, for a forked child to know.
    loading: AtomicU32,
}

impl Settings {
    pub fn new(options: Result<Options>) -> Settings {
        let options = ArcSwap::from_pointee(options);
        Settings { options, changing: Mutex::new(()), loading: AtomicU32::new(0) }
    }

    pub fn options(&self) -> Result<Options> {
        Result::clone(&self.options.load())
    }

    pub fn while_loading<T>(&self, load: impl FnOnce() -> T) -> T {
        self.loading.fetch_add(1, Ordering::SeqCst);
        let loaded = {
            let _changing = self.changing.lock();
            load()
        };
        self.loading.fetch_sub(1, Ordering::SeqCst);
        loaded
    }

    pub fn is_loading(&self) -> bool {
        self.loading.load(Ordering::SeqCst) > 0
    }

    pub fn apply_limit(&self, device: &Device) -> u64 {
        let options = self.options().ok().filter(|_| device.id.kind != Kind::Pinned);
        options.map_or(u64::MAX, |options| device.set_limit(options.limit))
    }

    pub fn apply_overflow_cap(&self, device: &Device) {
        self.options().iter().for_each(|options| device.set_overflow_cap(options.overflow));
    }
}

impl Allocator {
    pub fn options(&self) -> Result<Options> {
        self.settings.options()
    }

    /// Applies all of `text`, or none of it.
    pub fn configure(&self, text: &str) -> Result<()> {
        self.change_options(|options| options.with(text, Origin::Program))?;
        let limited = self.devices().filter(|_| options::mentions(text, "limit"));
        limited
            .into_iter()
            .try_for_each(|device| device.trim(None, Trim::to(self.settings.apply_limit(device))))
    }

    pub fn configure_arguments(&self, arguments: &[String]) -> Result<()> {
        self.change_options(|options| options.with_arguments(arguments))
    }

    /// Gives back idle memory above the limit. Live blocks above it stay.
    pub fn set_limit(&self, device: &Device, limit: Limit) -> Result<()> {
        device.trim(None, Trim::to(device.set_limit(limit)))
    }

    fn change_options(&self, change: impl FnOnce(&Options) -> Result<Options>) -> Result<()> {
        let _changing = self.settings.changing.lock();
        let old = self.options()?;
        let new = change(&old)?;
        let is_fixed = |&row: &usize| {
            matches!(TABLE[row].scope, Scope::Pool | Scope::Start)
                && old.describe(row).0 != new.describe(row).0
        };
        if let Some(row) = (0..TABLE.len()).find(is_fixed)
            && self.devices().any(Device::is_initialized)
        {
            let or = if TABLE[row].scope == Scope::Pool { ", or make a pool with it" } else { "" };
            return Err(Error::invalid_state(format!(
                "option '{}' is fixed once memory has been allocated; set it earlier{or}",
                TABLE[row].name()
            )));
        }
        if new.overflow != old.overflow && new.overflow != Limit::None {
            self.devices().try_for_each(Device::check_overflow)?;
        }
        self.files.follow(&old, &new)?;
        self.watchers.follow(&new);
        self.settings.options.store(Arc::new(Ok(new)));
        for (device, caretaker) in self.caretakers() {
            self.settings.apply_overflow_cap(device);
            caretaker.follow(device, &self.settings);
        }
        Ok(())
    }
}
