//! Each of two GPUs copies from and to the other's blocks.

use anyhow::{Context, Result, bail};
use vralloc::device::PoolId;
use vralloc::units::{MIB, Span, StreamHandle};

use crate::check::gpu::{Gpu, transfer};
use crate::check::outcome::Outcome;
use crate::check::plan::Strategy;

/// More than a page, so that access must cover several mappings.
const BLOCK: u64 = 4 * MIB;

pub fn check(first: &Gpu, second: &Gpu, strategy: Strategy) -> Result<String> {
    let sides = (Side::new(first, second, strategy)?, Side::new(second, first, strategy)?);
    let are_peers = can_access(first, second)? && can_access(second, first)?;
    if are_peers {
        enable_access(first, second)?;
        enable_access(second, first)?;
    }
    for (user, owner) in [(&sides.0, &sides.1), (&sides.1, &sides.0)] {
        user.fetch_and_store(owner, are_peers).with_context(|| {
            format!("{} using the memory of {}", user.gpu.device().id, owner.gpu.device().id)
        })?;
    }
    let way = if are_peers { "with peer access" } else { "through the host, as they are no peers" };
    Ok(format!("copied both ways, {way}"))
}

/// One GPU of the pair.
struct Side<'a> {
    gpu: &'a Gpu,
    pool: PoolId,
    stream: StreamHandle,
    /// A block from before peer access was enabled, which must cover old and new memory alike.
    older: Span,
    seed: u32,
}

impl Side<'_> {
    fn new<'a>(gpu: &'a Gpu, other: &Gpu, strategy: Strategy) -> Result<Side<'a>> {
        // Memory is not cleared, so it may still hold what an earlier check wrote.
        let (own, other) = (gpu.context().device, other.context().device);
        let seed = (own << 16) | (other << 1) | u32::from(strategy == Strategy::Pages);
        let (pool, stream) = (gpu.pool(strategy)?, gpu.stream()?);
        let older = gpu.allocate(pool, BLOCK, stream)?;
        gpu.write(older, seed)?;
        Ok(Side { gpu, pool, stream, older, seed })
    }

    /// Fetches the older block of `owner`, and stores it in a new one there.
    fn fetch_and_store(&self, owner: &Side<'_>, are_peers: bool) -> Result<()> {
        let Side { gpu, pool, stream, .. } = *self;
        let local = gpu.allocate(pool, BLOCK, stream)?;
        let newer = owner.gpu.allocate(owner.pool, BLOCK, owner.stream)?;
        let copy = |from, to, contexts| match are_peers {
            true => gpu.copy(from, to, stream),
            false => {
                gpu.with_queue(|queue| queue.copy_between(transfer(from, to), contexts, stream))
            }
        };
        let (own, remote) = (gpu.context(), owner.gpu.context());
        copy(owner.older, local, (remote, own))?;
        copy(local, newer, (own, remote))?;
        gpu.finish(stream)?;
        gpu.expect(local, owner.seed, "the block that it fetched")?;
        owner.gpu.expect(newer, owner.seed, "the block that it stored")
    }
}

fn can_access(gpu: &Gpu, owner: &Gpu) -> Result<bool> {
    Ok(gpu.device().driver.can_access_peer(gpu.context().device, owner.context().device)?)
}

fn enable_access(gpu: &Gpu, owner: &Gpu) -> Result<()> {
    match owner.device().open_to(gpu.device()) {
        // Without an NVSwitch, CUDA allows a GPU eight peers.
        Err(cause) if cause.to_string().contains("TOO_MANY_PEERS") => {
            bail!(Outcome::Skipped(cause.to_string()))
        }
        result => Ok(result?),
    }
}
