//! A block that is allocated and freed in a capture stays the graph's, until the graph is gone.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use vralloc::driver::hip::Release;
use vralloc::units::{Kind, MIB};

use crate::check::gpu::{Gpu, happens_within};
use crate::check::plan::Strategy;

/// Large enough to have a segment to itself, so that a trim could take it.
const BLOCK: u64 = 12 * MIB;
const REPLAYS: u32 = 3;
/// A driver says that a graph is gone from a thread of its own, some time later.
const RETURN_TIME: Duration = Duration::from_secs(3);
const UNTOUCHED: u32 = REPLAYS;
const BYSTANDER: u32 = REPLAYS + 1;

pub fn check(gpu: &Gpu, strategy: Strategy) -> Result<String> {
    let (pool, aside, stream) = (gpu.pool(strategy)?, gpu.pool(strategy)?, gpu.stream()?);
    let (input, output) =
        (gpu.allocate(aside, BLOCK, stream)?, gpu.allocate(aside, BLOCK, stream)?);
    gpu.write(input, 0)?;
    gpu.write(output, UNTOUCHED)?;
    // It leaves an event from before the capture, which the allocator must treat with care.
    gpu.free(gpu.allocate(pool, BLOCK, stream)?)?;

    gpu.with_queue(|queue| queue.begin_capture(stream))?;
    let capture = || {
        let scratch = gpu.allocate(pool, BLOCK, stream)?;
        gpu.copy(input, scratch, stream)?;
        gpu.copy(scratch, output, stream)?;
        gpu.free(scratch).map(|()| scratch)
    };
    // The capture must end even if a part of it was refused.
    let (scratch, graph) = (capture(), gpu.with_queue(|queue| queue.end_capture(stream)));
    let (scratch, graph) = (scratch.context("during a capture")?, graph?);
    gpu.finish(stream)?;
    gpu.expect(output, UNTOUCHED, "the graph's output, before any replay,")?;

    // A replay on memory that has been given back would fault the GPU.
    ensure!(gpu.trim(pool)? >= BLOCK, "a trim took the memory of a live graph");
    let bystander = gpu.allocate(pool, BLOCK, stream)?;
    ensure!(!bystander.overlaps(scratch), "a new block got the memory of a live graph");
    gpu.write(bystander, BYSTANDER)?;
    for seed in 0..REPLAYS {
        gpu.write(input, seed)?;
        gpu.with_queue(|queue| queue.launch(&graph, stream))?;
        gpu.finish(stream)?;
        gpu.expect(output, seed, "the graph's output")?;
    }
    gpu.expect(bystander, BYSTANDER, "a block allocated after the capture")?;

    gpu.free(bystander)?;
    gpu.with_queue(|queue| queue.destroy(graph))?;
    let seen = format!("its block outlasted a trim and {REPLAYS} replays");
    let device = gpu.device();
    let release = Release::decode(device.properties.driver_version);
    if device.id.kind == Kind::Hip && release < Release::FIRST_TO_REPORT_GRAPHS {
        return Ok(seen);
    }
    let has_returned = happens_within(RETURN_TIME, || Ok(gpu.trim(pool)? == 0))?;
    ensure!(has_returned, "the data was intact, but a destroyed graph's memory did not return");
    Ok(format!("{seen}, and went with the graph"))
}
