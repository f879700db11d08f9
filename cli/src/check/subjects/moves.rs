//! Idle pages leave their holes to make a larger block, and the blocks around them are unharmed.

use anyhow::{Result, ensure};
use vralloc::device::PoolId;
use vralloc::stats::Counter;
use vralloc::units::{GRANULE, MIB, StreamHandle};

use crate::check::gpu::Gpu;
use crate::check::pattern::pattern;
use crate::check::plan::Strategy;

const BLOCK: u64 = 4 * MIB;
const BLOCKS: u32 = 6;
/// Later rounds map new pages at used addresses, where a driver may still see the old ones.
const ROUNDS: u32 = 3;

pub fn check(gpu: &Gpu) -> Result<String> {
    // The limit leaves no room for new pages.
    let pool = gpu.pool_with(Strategy::Pages, &format!("limit:{}", u64::from(BLOCKS) * BLOCK))?;
    let stream = gpu.stream()?;
    for round in 0..ROUNDS {
        move_pages(gpu, pool, stream, round * (BLOCKS + 1))?;
        ensure!(gpu.trim(pool)? == 0, "a trim left the pool with idle pages");
    }
    Ok(format!("{} pages moved with their contents", gpu.stats(pool)?[Counter::PageMoves]))
}

fn move_pages(gpu: &Gpu, pool: PoolId, stream: StreamHandle, first_seed: u32) -> Result<()> {
    let (mut freed, mut kept) = (Vec::new(), Vec::new());
    for seed in first_seed..first_seed + BLOCKS {
        let block = gpu.allocate(pool, BLOCK, stream)?;
        gpu.write(block, seed)?;
        if seed % 2 == 0 { &mut freed } else { &mut kept }.push((block, seed));
    }
    let mut old_contents = Vec::new();
    for (block, seed) in freed {
        gpu.free(block)?;
        old_contents.extend(pattern(seed, BLOCK));
    }

    let moves_before = gpu.stats(pool)?[Counter::PageMoves];
    let large = gpu.allocate(pool, old_contents.len() as u64, stream)?;
    ensure!(gpu.stats(pool)?[Counter::PageMoves] > moves_before, "no page moved");
    // The pages may come in any order.
    let mut old_pages: Vec<_> = old_contents.chunks(GRANULE as usize).collect();
    let new_contents = gpu.read(large)?;
    for page in new_contents.chunks(GRANULE as usize) {
        old_pages.retain(|&old| old != page);
    }
    ensure!(old_pages.is_empty(), "{} pages lost their contents in a move", old_pages.len());

    gpu.write(large, first_seed + BLOCKS)?;
    for (block, seed) in kept {
        gpu.expect(block, seed, "a block beside moved pages")?;
        gpu.free(block)?;
    }
    gpu.expect(large, first_seed + BLOCKS, "a block on moved pages")?;
    gpu.free(large)
}
