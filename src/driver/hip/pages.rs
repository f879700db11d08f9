//! HIP's virtual memory, used only in the ways that no ROCm release is reported to get wrong:
//! access is granted one mapping at a time and to all peers at once, and a page is released only
//! once it is unmapped.

use std::collections::{BTreeMap, HashMap};

use parking_lot::Mutex;

use super::api::{self, Access, PageKind};
use super::release::Release;
use super::runtime::Runtime;
use crate::driver::{PageHandle, system};
use crate::error::{Error, Result};
use crate::units::{Address, GRANULE, Span};

pub fn check_release(runtime: &Runtime) -> Result<()> {
    let (found, needed) = (runtime.release, Release::FIRST_WITH_PAGES);
    if found < needed {
        return Err(Error::unsupported(format!(
            "{found} can deadlock when it maps pages; {needed} or later is needed"
        )));
    }
    Ok(())
}

pub fn is_supported(runtime: &Runtime, device: u32) -> bool {
    let kind = PageKind::new(device, api::HANDLE_NONE);
    check_release(runtime).is_ok()
        && runtime
            .get(|api, out| api.hipDeviceGetAttribute(out, api::ATTRIBUTE_VIRTUAL_MEMORY, device))
            .is_ok_and(|supported| supported != 0)
        && runtime
            .get(|api, out| {
                api.hipMemGetAllocationGranularity(out, &kind, api::GRANULARITY_MINIMUM)
            })
            .is_ok_and(|granularity| GRANULE.is_multiple_of(granularity))
}

pub fn create(runtime: &Runtime, device: u32, bytes: u64) -> Result<PageHandle> {
    // ROCm 7.14 holds a descriptor for each page.
    system::raise_descriptor_limit();
    let create = |handle_type| {
        runtime.get(|api, out| api.hipMemCreate(out, bytes, &PageKind::new(device, handle_type), 0))
    };
    match create(api::HANDLE_DESCRIPTOR) {
        Err(refusal) if !refusal.is_out_of_memory() => create(api::HANDLE_NONE),
        created => created,
    }
    .map(PageHandle)
}

#[derive(Default)]
struct Uses {
    mappings: u32,
    is_released: bool,
}

#[derive(Default)]
struct Table {
    mappings: BTreeMap<Address, (Span, PageHandle)>,
    mapped_pages: HashMap<PageHandle, Uses>,
    /// The devices that each mapping is open to.
    granted: HashMap<Address, Vec<u32>>,
}

/// The lock is never held across a call into HIP.
#[derive(Default)]
pub struct Mappings(Mutex<Table>);

impl Mappings {
    pub fn map(&self, runtime: &Runtime, span: Span, page: PageHandle) -> Result<()> {
        runtime.call(|api| api.hipMemMap(span.start.0, span.len, 0, page.0, 0))?;
        let mut table = self.0.lock();
        table.mappings.insert(span.start, (span, page));
        table.mapped_pages.entry(page).or_default().mappings += 1;
        Ok(())
    }

    /// `peers` can reach all of `devices`. They get their access now if they can, since a later grant
    /// may corrupt the mapping.
    pub fn grant_access(
        &self,
        runtime: &Runtime,
        span: Span,
        devices: &[u32],
        peers: &[u32],
    ) -> Result<()> {
        let table = self.0.lock();
        let is_open = |mapping: &Span| {
            let granted = table.granted.get(&mapping.start);
            granted.is_some_and(|granted| devices.iter().all(|device| granted.contains(device)))
        };
        let within = table.mappings.range(span.start..span.end()).map(|(_, &(mapping, _))| mapping);
        let mappings: Vec<Span> = within.filter(|mapping| !is_open(mapping)).collect();
        drop(table);
        mappings.into_iter().try_for_each(|Span { start, len }| {
            let grant = |devices: Vec<u32>| {
                let access: Vec<_> = devices.iter().copied().map(Access::read_write).collect();
                runtime
                    .call(|api| api.hipMemSetAccess(start.0, len, access.as_ptr(), access.len()))?;
                self.0.lock().granted.insert(start, devices);
                Ok(())
            };
            grant([devices, peers].concat()).or_else(|error| match peers {
                [] => Err(error),
                _ => grant(devices.to_vec()),
            })
        })
    }

    pub fn unmap(&self, runtime: &Runtime, span: Span) -> Result<()> {
        runtime.call(|api| api.hipMemUnmap(span.start.0, span.len))?;
        let released = self.0.lock().forget(span.start);
        released.map_or(Ok(()), |page| self.release(runtime, page))
    }

    pub fn release(&self, runtime: &Runtime, page: PageHandle) -> Result<()> {
        if let Some(uses) = self.0.lock().mapped_pages.get_mut(&page) {
            uses.is_released = true;
            return Ok(());
        }
        runtime.call(|api| api.hipMemRelease(page.0))
    }
}

impl Table {
    /// Returns the page if its release was waiting for this mapping to go.
    fn forget(&mut self, start: Address) -> Option<PageHandle> {
        self.granted.remove(&start);
        let (_, page) = self.mappings.remove(&start)?;
        let uses = self.mapped_pages.get_mut(&page)?;
        uses.mappings -= 1;
        (uses.mappings == 0 && self.mapped_pages.remove(&page)?.is_released).then_some(page)
    }
}
