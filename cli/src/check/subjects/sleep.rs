//! A pool gives up its GPU memory, and wakes with the same contents at the same addresses.

use anyhow::{Result, ensure};
use vralloc::stats::HostFigure;
use vralloc::units::{KIB, MIB, Size};

use crate::check::gpu::Gpu;
use crate::check::plan::Strategy;

const SIZES: [u64; 3] = [10 * MIB, 3 * MIB, 4 * KIB];
/// The first sleep makes host pages, and the second uses them again.
const ROUNDS: u32 = 2;

pub fn check(gpu: &Gpu) -> Result<String> {
    let (pool, aside) = (gpu.pool(Strategy::Pages)?, gpu.pool(Strategy::Pages)?);
    let stream = gpu.stream()?;
    let blocks = SIZES.iter().map(|&len| gpu.allocate(pool, len, stream));
    let blocks = blocks.collect::<Result<Vec<_>>>()?;
    let (mut asleep, mut has_host_pages) = (0, false);
    for round in 0..ROUNDS {
        let seeded = || blocks.iter().copied().zip(round * SIZES.len() as u32..);
        let expect = |what| seeded().try_for_each(|(block, seed)| gpu.expect(block, seed, what));
        seeded().try_for_each(|(block, seed)| gpu.write(block, seed))?;

        gpu.with_driver(|_| gpu.device().sleep(pool, true))?;
        let stats = gpu.stats(pool)?;
        (asleep, has_host_pages) =
            (stats[HostFigure::AsleepBytes], stats[HostFigure::HostBytes] > 0);
        ensure!(gpu.held(pool)? == 0, "a sleeping pool kept GPU memory");
        ensure!(asleep >= SIZES.iter().sum(), "only {} went to sleep", Size(asleep));
        // Otherwise a wake that copied nothing could find its old bytes still on the GPU.
        let squatter = gpu.allocate(aside, asleep, stream)?;
        gpu.fill(squatter, 0xff, stream)?;
        gpu.finish(stream)?;
        if has_host_pages {
            expect("a sleeping block")?;
        }

        gpu.with_driver(|_| gpu.allocator().wake(pool))?;
        ensure!(gpu.held(pool)? >= SIZES.iter().sum(), "the pool did not return to the GPU");
        expect("a woken block")?;
        gpu.free(squatter)?;
        gpu.trim(aside)?;
    }
    let place = if has_host_pages { "on host pages" } else { "in ordinary memory" };
    Ok(format!("{} slept {place} and woke, {ROUNDS} times", Size(asleep)))
}
