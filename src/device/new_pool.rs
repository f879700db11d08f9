//! Making a device's pools, each with the best strategy that the device supports.

use std::sync::atomic::{AtomicBool, Ordering};

use super::overflow;
use crate::driver::Properties;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Memory;
use crate::options::{self, Limit, Options, Strategy as Name};
use crate::policy::Strategy;
use crate::pools::{PoolId, PoolKind, Pools};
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
    pub fn default_pool(&self, pools: &Pools, memory: &Memory) -> Result<PoolId> {
        if pools.has_default() {
            return Ok(pools.default_id());
        }
        self.add(pools, memory, PoolKind::Default, (self.options)()?, u64::MAX)
    }

    pub fn private_pool(
        &self,
        pools: &Pools,
        memory: &Memory,
        options: &str,
        kind: PoolKind,
    ) -> Result<PoolId> {
        let has_own_cap = options::mentions(options, "overflow");
        let options = (self.options)()?.for_pool(options)?;
        self.default_pool(pools, memory)?;
        let limit = options.limit.bytes(memory.total_bytes());
        let cap = overflow::cap_in_bytes(options.overflow);
        let id = self.add(pools, memory, kind, options, limit)?;
        if has_own_cap {
            pools.get(id)?.budget().set_overflow_cap(cap);
        }
        Ok(id)
    }

    fn add(
        &self,
        pools: &Pools,
        memory: &Memory,
        kind: PoolKind,
        options: Options,
        limit: u64,
    ) -> Result<PoolId> {
        let is_gpu = memory.device().kind.is_gpu();
        let strategy = Strategy::new(self.choose(memory, &options)?, &options, is_gpu);
        // The process's setting is about its GPUs alone.
        if options.overflow != Limit::None && (is_gpu || kind != PoolKind::Default) {
            overflow::check_support(memory, &strategy)?;
        }
        Ok(pools.add(kind, options, strategy, limit))
    }

    fn choose(&self, memory: &Memory, options: &Options) -> Result<Name> {
        let kind = memory.device().kind;
        let prepare_pages = || match self.has_virtual_memory {
            true => memory.prepare_pages().map(|()| Name::Pages),
            false => memory
                .driver()
                .check_pages()
                .and(Err(Error::unsupported("it has no virtual memory"))),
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
                    memory.device()
                ))
            }),
        }
    }
}
