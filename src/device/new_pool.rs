//! Making a device's pools, each with the best strategy that the device supports.

use std::sync::atomic::{AtomicBool, Ordering};

use super::overflow;
use super::parts::Parts;
use crate::driver::Properties;
use crate::error::{Error, ErrorKind, Result};
use crate::options::{self, Limit, Options, Strategy as Name};
use crate::policy::Strategy;
use crate::pools::{PoolId, PoolKind};
use crate::units::Kind;

/// Gives the process's options as they are now.
pub type OptionSource = Box<dyn Fn() -> Result<Options> + Send + Sync>;

pub struct PoolMaker {
    options: OptionSource,
    has_virtual_memory: bool,
    prefers_pages: bool,
    has_fallen_back: AtomicBool,
}

impl PoolMaker {
    pub fn new(options: OptionSource, properties: &Properties) -> PoolMaker {
        let Properties { has_virtual_memory, prefers_pages, .. } = *properties;
        PoolMaker {
            options,
            has_virtual_memory,
            prefers_pages,
            has_fallen_back: AtomicBool::new(false),
        }
    }

    /// Whether `pages` was the default but could not be had.
    pub fn has_fallen_back(&self) -> bool {
        self.has_fallen_back.load(Ordering::Relaxed)
    }

    /// The first call makes it, which fixes the process's options for pools.
    pub fn default_pool(&self, parts: &Parts) -> Result<PoolId> {
        if parts.pools.has_default() {
            return Ok(parts.pools.default_id());
        }
        self.add(parts, PoolKind::Default, (self.options)()?, u64::MAX)
    }

    pub fn private_pool(&self, parts: &Parts, options: &str, kind: PoolKind) -> Result<PoolId> {
        let has_own_cap = options::mentions(options, "overflow");
        let options = (self.options)()?.for_pool(options)?;
        self.default_pool(parts)?;
        let limit = options.limit.bytes(parts.total_bytes);
        let cap = overflow::cap_in_bytes(options.overflow);
        let id = self.add(parts, kind, options, limit)?;
        if has_own_cap {
            parts.pools.get(id)?.budget().set_overflow_cap(cap);
        }
        Ok(id)
    }

    fn add(&self, parts: &Parts, kind: PoolKind, options: Options, limit: u64) -> Result<PoolId> {
        let is_gpu = parts.id.kind.is_gpu();
        let strategy = Strategy::new(self.choose(parts, &options)?, &options, is_gpu);
        // The process's setting is about its GPUs alone.
        if options.overflow != Limit::None && (is_gpu || kind != PoolKind::Default) {
            overflow::check_support(parts, &strategy)?;
        }
        Ok(parts.pools.add(kind, options, strategy, limit))
    }

    fn choose(&self, parts: &Parts, options: &Options) -> Result<Name> {
        let kind = parts.id.kind;
        let prepare_pages = || match self.has_virtual_memory {
            true => parts.memory.prepare_pages().map(|()| Name::Pages),
            false => {
                parts.driver.check_pages().and(Err(Error::unsupported("it has no virtual memory")))
            }
        };
        match options.strategy {
            Some(name) if name != Name::Pages => Ok(name),
            _ if kind == Kind::Pinned => Ok(Name::Segments),
            None if options.sanitizer && kind == Kind::Cuda => Ok(Name::Segments),
            None if kind == Kind::Hip && !self.prefers_pages => Ok(Name::Segments),
            None if self.has_fallen_back() => Ok(Name::Segments),
            None => prepare_pages().or_else(|error| {
                if error.kind() == ErrorKind::InvalidState {
                    return Err(error);
                }
                self.has_fallen_back.store(true, Ordering::Relaxed);
                Ok(Name::Segments)
            }),
            Some(_) => prepare_pages().map_err(|cause| {
                Error::unsupported(format!(
                    "strategy pages cannot be used on {}: {cause}",
                    parts.id
                ))
            }),
        }
    }
}
