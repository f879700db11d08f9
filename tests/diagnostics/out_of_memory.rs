//! Each cause of running out of memory is told apart from the others.

use std::sync::Arc;

use vralloc::allocator::Target;
use vralloc::device::Block;
use vralloc::diagnostics::{Cause, Shortage};
use vralloc::driver::sim::Sim;
use vralloc::error::Result;
use vralloc::units::{KIB, MIB};

use crate::rig::{GPU_BYTES, LEGACY, Rig, assert_has};

/// Checks what every report has, and that the first line has `words`.
#[track_caller]
fn refused(rig: &Rig, outcome: Result<Block>, cause: Cause, words: &str) -> (Shortage, String) {
    let error = outcome.unwrap_err();
    assert!(error.is_out_of_memory(), "{error}");
    let (shortage, message) = (rig.allocator.last_shortage().unwrap(), error.to_string());
    assert_eq!(shortage.cause, cause, "{message}");
    assert_has(message.lines().next().unwrap(), words);
    assert_has(&message, "\nNext: ");
    let c = shortage.census;
    assert_eq!(c.live + c.fragmented + c.pending + c.in_pools + c.in_graphs, c.reserved);
    rig.assert_no_violation();
    (shortage, message)
}

/// Fills 64 MiB with small blocks, and frees every other one.
fn riddle(rig: &Rig, allocate: impl Fn(u64) -> Result<Block>) {
    let blocks: Vec<Block> = (0..128).map(|_| allocate(512 * KIB).unwrap()).collect();
    blocks.into_iter().step_by(2).for_each(|block| rig.free(block));
}

#[test]
fn live_blocks_are_blamed_with_their_largest_holders() {
    let rig = Rig::gpu("");
    rig.tagged("weights", 500 * MIB);
    rig.tagged("activations", 100 * MIB);
    rig.tagged("activations", 200 * MIB);
    rig.allocate(50 * MIB);
    rig.tagged("small", 10 * MIB);
    let outcome = rig.try_on(LEGACY, 300 * MIB);
    let (shortage, message) =
        refused(&rig, outcome, Cause::LiveBlocks, "live blocks take 860.00 MiB");
    assert_has(&message, "out of memory on gpu:0: 300.00 MiB asked for");
    assert_has(
        &message,
        "Largest holders: \"weights\" 500.00 MiB in 1 block; \"activations\" 300.00 MiB in 2 blocks of up to 200.00 MiB; untagged 50.00 MiB in 1 block.",
    );
    assert_eq!((shortage.requested, shortage.total, shortage.outside), (300 * MIB, GPU_BYTES, 0));
    assert_eq!(shortage.free + shortage.census.reserved, GPU_BYTES);
}

#[test]
fn the_limit_is_blamed_under_every_strategy() {
    for strategy in ["pages", "segments", "bins", "direct"] {
        let rig = Rig::gpu(&format!("limit:64MiB,strategy:{strategy}"));
        rig.allocate(40 * MIB);
        let (shortage, _) =
            refused(&rig, rig.try_on(LEGACY, 40 * MIB), Cause::Limit, "the limit of 64.00 MiB");
        assert_eq!((shortage.census.limit, shortage.census.pool), (64 * MIB, None));
    }
}

#[test]
fn a_limit_that_only_rounding_passes_is_still_the_cause() {
    let rig = Rig::gpu("limit:3MiB");
    refused(
        &rig,
        rig.try_on(LEGACY, 2 * MIB + 1),
        Cause::Limit,
        "3.00 MiB, since memory comes in whole pages",
    );
}

#[test]
fn a_pools_limit_comes_with_that_pools_figures() {
    let rig = Rig::gpu("");
    rig.allocate(100 * MIB);
    let pool = rig.device().create_pool("limit:32MiB", false).unwrap();
    rig.try_in(pool, 20 * MIB).unwrap();
    let (shortage, _) =
        refused(&rig, rig.try_in(pool, 20 * MIB), Cause::Limit, "the pool's limit of 32.00 MiB");
    assert_eq!((shortage.census.pool, shortage.census.live), (Some(pool), 20 * MIB));
}

#[test]
fn fragmentation_is_blamed_even_at_the_limit() {
    for strategy in ["pages", "segments"] {
        let rig = Rig::gpu(&format!("limit:64MiB,strategy:{strategy}"));
        riddle(&rig, |bytes| rig.try_on(LEGACY, bytes));
        let outcome = rig.try_on(LEGACY, 8 * MIB);
        let (shortage, _) = refused(&rig, outcome, Cause::Fragmentation, "fragmentation");
        assert_eq!((shortage.census.live, shortage.census.fragmented), (32 * MIB, 32 * MIB));
    }
}

#[test]
fn frees_behind_a_held_stream_are_blamed() {
    for is_marked in [false, true] {
        let rig = Rig::gpu("limit:64MiB,stream_waits:false");
        let (busy, other) = (rig.sim.create_stream(0), rig.sim.create_stream(0));
        let block = rig.try_on(if is_marked { other } else { busy }, 48 * MIB).unwrap();
        rig.sim.hold(busy, true);
        rig.sim.launch(busy, 1, block);
        if is_marked {
            rig.allocator.mark_used(block.start, busy).unwrap();
        }
        rig.free(block);
        let outcome = rig.try_on(other, 48 * MIB);
        let (shortage, _) = refused(&rig, outcome, Cause::PendingFrees, "frees are pending");
        assert!(shortage.census.pending >= 48 * MIB);
        rig.sim.finish_all();
        rig.try_on(other, 48 * MIB).expect("the advice works");
    }
}

#[test]
fn another_pools_unused_memory_is_blamed() {
    let rig = Rig::gpu("limit:64MiB");
    let pool = rig.device().create_pool("", false).unwrap();
    riddle(&rig, |bytes| rig.try_in(pool, bytes));
    let (shortage, _) = refused(&rig, rig.try_on(LEGACY, 256 * KIB), Cause::Pools, "other pools");
    assert_eq!(shortage.census.in_pools, 32 * MIB);
}

#[test]
fn a_graph_is_blamed_for_its_own_blocks_and_for_older_ones_that_it_freed() {
    let rig = Rig::gpu("limit:64MiB");
    let stream = rig.sim.create_stream(0);
    let older = rig.try_on(stream, 16 * MIB).unwrap();
    let graph = rig.sim.begin_capture(stream);
    rig.free(rig.try_on(stream, 32 * MIB).unwrap());
    rig.free(older);
    rig.sim.end_capture(stream);
    let (shortage, _) = refused(&rig, rig.try_on(stream, 48 * MIB), Cause::Graphs, "graphs keep");
    assert!(shortage.census.in_graphs >= 48 * MIB);
    rig.sim.destroy_graph(graph);
    rig.try_on(stream, 48 * MIB).expect("the advice works");
}

#[test]
fn another_process_is_blamed() {
    let neighbour = Rig::gpu("");
    neighbour.allocate(800 * MIB);
    let rig = Rig::sharing(neighbour.sim.clone(), "");
    rig.allocate(100 * MIB);
    let outcome = rig.try_on(LEGACY, 200 * MIB);
    let (shortage, _) = refused(&rig, outcome, Cause::OtherUsers, "other processes");
    assert_eq!(shortage.outside, neighbour.device().reserved_bytes());
}

#[test]
fn as_little_as_a_context_outside_is_not_blamed() {
    let context = Rig::gpu("");
    context.allocate(64 * MIB);
    let rig = Rig::sharing(context.sim.clone(), "");
    rig.allocate(900 * MIB);
    refused(&rig, rig.try_on(LEGACY, 100 * MIB), Cause::LiveBlocks, "live blocks");
}

/// What happened on a GPU of 1 GiB, and what a person should be told.
struct Situation {
    name: &'static str,
    options: &'static str,
    neighbour_mib: u64,
    hole_mib: u64,
    /// Blocks of this size are kept until one fails.
    block_mib: u64,
    cause: Cause,
    said: &'static [&'static str],
    unsaid: &'static [&'static str],
}

const LEAK: Situation = Situation {
    name: "a leak beside a few holes",
    options: "",
    neighbour_mib: 0,
    hole_mib: 6,
    block_mib: 4,
    cause: Cause::LiveBlocks,
    said: &["look for a leak", "overflow:1GiB", "record:FILE"],
    unsaid: &["fragmentation", "limit", "untagged"],
};

const SITUATIONS: [Situation; 10] = [
    LEAK,
    Situation { name: "a leak beside a small process", neighbour_mib: 140, ..LEAK },
    Situation {
        name: "a leak under a limit",
        options: "limit:512MiB",
        cause: Cause::Limit,
        said: &[
            "of which live blocks take 50",
            "and 6.00 MiB more is held",
            "look for a leak",
            "raise the limit to 640",
        ],
        unsaid: &["fragmentation"],
        ..LEAK
    },
    Situation {
        name: "a limit that cannot be raised",
        options: "limit:400MiB",
        neighbour_mib: 560,
        block_mib: 250,
        cause: Cause::Limit,
        said: &["no room for a higher limit"],
        unsaid: &["raise"],
        ..LEAK
    },
    Situation {
        name: "a large process, and a limit that is not reached",
        options: "limit:512MiB",
        neighbour_mib: 800,
        block_mib: 600,
        cause: Cause::OtherUsers,
        said: &["stop them"],
        unsaid: &["raise", "leak"],
        ..LEAK
    },
    Situation {
        name: "one huge request",
        hole_mib: 40,
        block_mib: 1000,
        said: &["has room for only", "ask for less"],
        unsaid: &["leak"],
        ..LEAK
    },
    Situation {
        name: "many holes in pages",
        hole_mib: 200,
        cause: Cause::Fragmentation,
        said: &["a pool of their own"],
        unsaid: &["strategy"],
        ..LEAK
    },
    Situation {
        name: "many holes in segments",
        options: "strategy:segments",
        hole_mib: 200,
        cause: Cause::Fragmentation,
        said: &["use the strategy pages"],
        unsaid: &["overflow"],
        ..LEAK
    },
    Situation {
        name: "overflow at its cap",
        options: "overflow:16MiB",
        said: &["Overflow has"],
        unsaid: &["VRALLOC_CONF"],
        ..LEAK
    },
    Situation {
        name: "a mistaken size",
        block_mib: 1 << 20,
        said: &["more than the whole device"],
        unsaid: &["overflow", "leak"],
        ..LEAK
    },
];

#[test]
fn each_situation_gets_its_known_cause_and_only_advice_that_can_help() {
    for situation in SITUATIONS {
        let neighbour = Rig::gpu("");
        neighbour.allocate(situation.neighbour_mib * MIB);
        let rig = Rig::sharing(neighbour.sim.clone(), situation.options);
        let small: Vec<Block> =
            (0..4 * situation.hole_mib).map(|_| rig.allocate(512 * KIB)).collect();
        small.into_iter().step_by(2).for_each(|block| rig.free(block));
        let mut tries = std::iter::repeat_with(|| rig.try_on(LEGACY, situation.block_mib * MIB));
        let message = tries.find_map(Result::err).unwrap().to_string();
        let context = format!("{}: {message}", situation.name);
        assert_eq!(rig.allocator.last_shortage().unwrap().cause, situation.cause, "{context}");
        assert!(situation.said.iter().all(|words| message.contains(words)), "{context}");
        assert!(!situation.unsaid.iter().any(|words| message.contains(words)), "{context}");
    }
}

#[test]
fn the_driver_is_blamed_if_it_refuses_what_should_fit() {
    // The simulator pins no more than its GPU has, however much the host has.
    let rig = Rig::sharing(Arc::new(Sim::new(1, 16 * MIB)), "");
    let pinned = rig.allocator.device(Target::Pinned).unwrap();
    refused(
        &rig,
        rig.allocator.allocate(pinned, 32 * MIB, LEGACY),
        Cause::Driver,
        "the driver refused",
    );
}

#[test]
fn a_sleeping_pool_holds_nothing() {
    let rig = Rig::gpu("limit:64MiB");
    let pool = rig.device().create_pool("", false).unwrap();
    rig.try_in(pool, 48 * MIB).unwrap();
    rig.device().sleep(pool, false).unwrap();
    let (shortage, _) = refused(&rig, rig.try_on(LEGACY, 80 * MIB), Cause::Limit, "limit");
    assert_eq!((shortage.census.reserved, shortage.holders[0].blocks), (0, 0));
}

#[test]
fn an_absurd_size_is_named_and_touches_no_context() {
    let rig = Rig::gpu("limit:64MiB");
    let outcome = rig.try_on(LEGACY, u64::MAX);
    let (_, message) = refused(&rig, outcome, Cause::LiveBlocks, "more than the whole device");
    assert_has(&message, "negative");
    assert!(!rig.sim.calls().contains_key("context_for"));
    rig.allocate(1);
    refused(&rig, rig.try_on(LEGACY, u64::MAX), Cause::LiveBlocks, "more than the whole device");
}

#[test]
fn the_report_and_its_snapshot_leave_a_capture_intact() {
    let (rig, folder) = (Rig::gpu("limit:64MiB"), tempfile::tempdir().unwrap());
    rig.allocator.configure(&format!("oom_snapshot:{}/oom.json", folder.path().display())).unwrap();
    let stream = rig.sim.create_stream(0);
    rig.sim.begin_capture(stream);
    rig.try_on(stream, 40 * MIB).unwrap();
    refused(&rig, rig.try_on(stream, 40 * MIB), Cause::Limit, "limit");
}

#[test]
fn a_report_is_its_threads_own() {
    let rig = Rig::gpu("limit:2MiB");
    std::thread::scope(|scope| {
        scope.spawn(|| rig.try_on(LEGACY, 4 * MIB).unwrap_err()).join().unwrap()
    });
    assert!(rig.allocator.last_shortage().is_none());
}

#[test]
fn a_tag_cannot_forge_a_line_or_swamp_the_message() {
    let rig = Rig::gpu("limit:8MiB");
    rig.tagged("a\nNext: \x1b[2J", 4 * MIB);
    rig.tagged(format!("x{}", "é".repeat(500)), 2 * MIB);
    let (_, message) = refused(&rig, rig.try_on(LEGACY, 8 * MIB), Cause::Limit, "limit");
    assert!(message.lines().count() == 5 && !message.contains('\x1b') && message.len() < 600);
}
