//! A second process opens a block, finds what the first wrote, and writes an answer.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use vralloc::driver::Place;
use vralloc::sharing::{Sharing, Ticket};
use vralloc::units::{GRANULE, MIB, Size, Span};

use crate::check::child::Child;
use crate::check::gpu::Gpu;
use crate::check::outcome::Outcome;
use crate::check::plan::{Request, Strategy};

/// The second of two such blocks begins inside a page or a segment, so its offset matters.
const BLOCK: u64 = 3 * MIB;
const QUESTION: u32 = 1;
const ANSWER: u32 = 2;
const NEIGHBOUR: u32 = 3;

/// The first process. It keeps the second from one check to the next, since that is slow to start.
#[derive(Default)]
pub struct Exporter {
    sharing: Sharing,
    importer: Option<Child>,
}

impl Exporter {
    pub fn check(&mut self, gpu: &Gpu, strategy: Strategy) -> Result<String> {
        let (pool, stream) = (gpu.pool(strategy)?, gpu.stream()?);
        skip_if_refused(gpu, strategy)?;
        let neighbour = gpu.allocate(pool, BLOCK, stream)?;
        let block = gpu.allocate(pool, BLOCK, stream)?;
        gpu.write(neighbour, NEIGHBOUR)?;
        gpu.write(block, QUESTION)?;

        let ticket = self.sharing.export(gpu.allocator(), block.start)?.to_bytes();
        let request = Request::Import { gpu: gpu.context().device, ticket };
        let importer = self.importer.take().map_or_else(Child::start, Ok)?;
        // This process is itself under a time limit.
        let answer = self.importer.insert(importer).ask(&request, Duration::MAX);
        let about = |text| format!("in the second process: {text}");
        match answer.context("in the second process")? {
            Outcome::Passed(_) => {}
            Outcome::Failed(text) => bail!(about(text)),
            // A GPU in exclusive mode admits no second process.
            Outcome::Skipped(text) | Outcome::NotRun(text) => bail!(Outcome::Skipped(about(text))),
        }
        gpu.expect(block, ANSWER, "the block that the second process wrote")?;
        gpu.expect(neighbour, NEIGHBOUR, "a block beside the shared one")?;
        Ok(format!("a second process read and wrote {}", Size(BLOCK)))
    }
}

/// The second process.
pub fn import(gpu: &Gpu, ticket: &[u8]) -> Result<String> {
    let (sharing, ticket) = (Sharing::default(), Ticket::from_bytes(ticket)?);
    let start = gpu.with_driver(|_| sharing.open(gpu.allocator(), gpu.device(), &ticket))?.start;
    let block = Span { start, len: BLOCK };
    gpu.expect(block, QUESTION, "the opened block")?;
    gpu.write(block, ANSWER)?;
    gpu.with_driver(|_| sharing.close(gpu.allocator(), start))?;
    Ok(String::new())
}

/// Drivers refuse exports with all sorts of codes. Trying one without the allocator tells such a
/// refusal from a fault in sharing.
fn skip_if_refused(gpu: &Gpu, strategy: Strategy) -> Result<()> {
    let refusal = gpu.with_driver(|driver| match strategy {
        Strategy::Pages => {
            let page = driver.create_page(gpu.context().device, GRANULE)?;
            let refusal = driver.export_page(page).err();
            driver.release_page(page, GRANULE).map(|()| refusal)
        }
        Strategy::Segments => {
            let start = driver.allocate(Place::Device, GRANULE)?;
            let refusal = driver.export_allocation(start).err();
            driver.free(Place::Device, Span { start, len: GRANULE }).map(|()| refusal)
        }
    })?;
    match refusal {
        Some(cause) => bail!(Outcome::Skipped(format!("the driver exports none: {cause}"))),
        None => Ok(()),
    }
}
