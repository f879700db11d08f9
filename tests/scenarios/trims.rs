//! A trim changes what is mapped, not where blocks go.

use vralloc::device::{RangeState, Trim};
use vralloc::units::{Address, GIB, KIB, MIB, Span, StreamHandle};

use crate::rig::Rig;

fn trim(rig: &Rig) {
    rig.sim.finish_all();
    rig.gpu().trim(None, Trim::to(0)).unwrap();
}

/// One call of a compiled `generate()`: each layer keeps a cache among its temporaries. Returns the caches.
fn prefill(rig: &Rig, stream: StreamHandle, tokens: u64) -> Vec<Span> {
    let temporary = |bytes_a_token| rig.allocate(tokens * bytes_a_token, stream);
    let mut caches = Vec::new();
    for _ in 0..3 {
        let attention = [32, 64, 32, 32, 1].map(|kib| temporary(kib * KIB));
        caches.extend([0, 1].map(|_| rig.allocate(520 * 32 * KIB, stream)));
        attention.into_iter().for_each(|block| rig.free(block));
        [88, 88, 88, 32].map(|kib| temporary(kib * KIB)).into_iter().for_each(|b| rig.free(b));
    }
    caches
}

/// A graph is captured, after a trim if `trims`, whenever the caches lie where they never have.
fn captures_in_40_calls(lengths: &[u64], trims: bool) -> usize {
    let rig = Rig::roomy("");
    let stream = rig.attached_stream();
    let _weights = [125, 125, 32, 66, 32, 66, 32, 66].map(|mib| rig.allocate(mib * MIB, stream));
    let (mut seen, mut earlier) = (Vec::<Vec<Address>>::new(), Vec::new());
    for &tokens in lengths.iter().cycle().take(40) {
        let caches = prefill(&rig, stream, tokens);
        let addresses = caches.iter().map(|cache| cache.start).collect();
        if !seen.contains(&addresses) {
            seen.push(addresses);
            trims.then(|| trim(&rig));
        }
        std::mem::replace(&mut earlier, caches).into_iter().for_each(|cache| rig.free(cache));
    }
    rig.assert_sound();
    seen.len()
}

#[test]
fn a_job_that_trims_before_each_capture_settles_like_one_that_does_not() {
    for lengths in [&[512][..], &[200, 120, 160, 90], &[2000]] {
        let [with, without] = [true, false].map(|trims| captures_in_40_calls(lengths, trims));
        assert!(with <= without + 1, "{lengths:?}: {with} captures, against {without}");
    }
}

#[test]
fn a_trim_gives_back_the_pages_and_shows_only_what_is_mapped() {
    let rig = Rig::roomy("");
    let stream = rig.attached_stream();
    let [_, middle, _] = [0; 3].map(|_| rig.allocate(GIB, stream));
    rig.free(middle);
    trim(&rig);
    assert_eq!(rig.sim.held_bytes(0), 2 * GIB);
    assert!(rig.gpu().ranges().iter().all(|range| range.state == RangeState::Live));
    let smaller = rig.allocate(32 * MIB, stream);
    assert_eq!(smaller.start, middle.start);
    let shown: u64 = rig.gpu().ranges().iter().map(|range| range.span.len).sum();
    assert!(shown == rig.sim.held_bytes(0) && shown <= 2 * GIB + 256 * MIB);
    rig.assert_sound();
}

/// What is held in the end by a small job whose sizes keep rising.
fn held_by_a_small_job(before: impl FnOnce(&Rig, StreamHandle)) -> u64 {
    let rig = Rig::roomy("");
    let stream = rig.attached_stream();
    let _workspace = rig.allocate(32 * MIB, stream);
    before(&rig, stream);
    let mut last = rig.allocate(100 * MIB, stream);
    for mib in (101..200).step_by(9) {
        rig.free(std::mem::replace(&mut last, rig.allocate(mib * MIB, stream)));
    }
    rig.assert_sound();
    rig.sim.held_bytes(0)
}

#[test]
fn a_small_job_after_large_ones_holds_what_it_would_alone() {
    let large_jobs = |rig: &Rig, stream| {
        for _ in 0..3 {
            [0; 8].map(|_| rig.allocate(GIB, stream)).into_iter().for_each(|block| rig.free(block));
            trim(rig);
        }
    };
    assert!(held_by_a_small_job(large_jobs) <= held_by_a_small_job(|_, _| ()) + 16 * MIB);
}

#[test]
fn a_spike_that_does_not_return_is_forgotten() {
    let spike_and_calm = |rig: &Rig, stream| {
        rig.free(rig.allocate(GIB, stream));
        trim(rig);
        (0..70_000).for_each(|_| rig.free(rig.allocate(KIB, stream)));
    };
    assert!(held_by_a_small_job(spike_and_calm) <= held_by_a_small_job(|_, _| ()) + 16 * MIB);
}

/// On a roomy card, where the pages that refill holes are the largest.
#[test]
fn trims_among_blocks_of_any_size_on_two_streams_keep_the_books_right() {
    for seed in 0..8 {
        let (rig, mut random) = (Rig::roomy(""), fastrand::Rng::with_seed(seed));
        let streams = [rig.attached_stream(), rig.sim.create_stream(0)];
        let mut live = Vec::new();
        for step in 0..600 {
            if random.u8(..25) == 0 {
                trim(&rig);
            } else if live.len() > random.usize(..24) {
                rig.free(live.swap_remove(random.usize(..live.len())));
            } else {
                let most = random.choice([MIB, 40 * MIB, 400 * MIB, GIB]).unwrap();
                let stream = streams[random.usize(..8) / 7];
                live.push(rig.allocate(random.u64(1..most), stream));
                rig.sim.launch(stream, step, live[live.len() - 1]);
            }
            rig.assert_sound();
        }
    }
}

#[test]
fn the_last_free_in_a_released_pool_for_graphs_gives_its_memory_back() {
    let rig = Rig::roomy("");
    let (stream, pool) = (rig.attached_stream(), rig.gpu().create_pool("", true).unwrap());
    let graph = rig.sim.begin_capture(stream);
    let output = rig.allocate_in(pool, GIB, stream);
    rig.sim.end_capture(stream);
    rig.gpu().release_pool(pool).unwrap();
    rig.sim.destroy_graph(graph);
    rig.free(output);
    assert_eq!(rig.sim.held_bytes(0), 0);
}

#[test]
fn a_trim_does_not_pause_for_graphs_whose_pool_is_in_use() {
    let rig = Rig::roomy("");
    let (stream, pool) = (rig.attached_stream(), rig.gpu().create_pool("", true).unwrap());
    let input = rig.allocate(MIB, stream);
    rig.sim.begin_capture(stream);
    rig.allocate_in(pool, MIB, stream);
    rig.free(input);
    rig.sim.end_capture(stream);
    trim(&rig);
    assert_eq!(rig.calls("pause"), 0);
}

#[test]
fn the_large_pages_of_a_refill_can_be_moved() {
    let rig = Rig::roomy("");
    let stream = rig.attached_stream();
    let [_, first, _, second, _] =
        [1024, 256, 256, 256, 256].map(|mib| rig.allocate(mib * MIB, stream));
    [first, second].into_iter().for_each(|block| rig.free(block));
    trim(&rig);
    [0, 1].map(|_| rig.allocate(256 * MIB, stream)).into_iter().for_each(|block| rig.free(block));
    rig.allocate(320 * MIB, stream);
    assert_eq!(rig.sim.held_bytes(0), 2 * GIB);
    rig.assert_sound();
}
