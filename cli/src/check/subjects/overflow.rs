//! A block that is partly on host pages works like any other, and comes back to the GPU whole.

use anyhow::{Result, ensure};
use vralloc::stats::HostFigure;
use vralloc::units::{MIB, Size};

use crate::check::gpu::Gpu;
use crate::check::plan::Strategy;

const LIMIT: u64 = 16 * MIB;
const SPIKE: u64 = 10 * MIB;
const BLOCK: u64 = 12 * MIB;
const BYTE: u8 = 0x5a;

pub fn check(gpu: &Gpu) -> Result<String> {
    let pool = gpu.pool_with(Strategy::Pages, &format!("limit:{LIMIT},overflow:{LIMIT}"))?;
    let (aside, stream) = (gpu.pool(Strategy::Pages)?, gpu.stream()?);
    let (spike, block) = (gpu.allocate(pool, SPIKE, stream)?, gpu.allocate(pool, BLOCK, stream)?);
    let on_host = gpu.stats(pool)?[HostFigure::OverflowBytes];
    ensure!((1..BLOCK).contains(&on_host), "{} overflowed, not a part", Size(on_host));

    // Each of these crosses from the GPU's pages to the host's.
    let copy = gpu.allocate(aside, BLOCK, stream)?;
    gpu.fill(block, BYTE, stream)?;
    gpu.finish(stream)?;
    gpu.expect_filled(block, BYTE, "an overflowed block")?;
    gpu.write(block, 1)?;
    gpu.copy(block, copy, stream)?;
    gpu.finish(stream)?;
    gpu.expect(copy, 1, "a copy of an overflowed block")?;

    gpu.free(spike)?;
    gpu.with_driver(|_| gpu.allocator().wake(pool))?;
    ensure!(gpu.stats(pool)?[HostFigure::OverflowBytes] == 0, "a wake left pages on the host");
    gpu.expect(block, 1, "a block that came back from the host")?;
    Ok(format!("{} of a block of {} went to the host and came back", Size(on_host), Size(BLOCK)))
}
