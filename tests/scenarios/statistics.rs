//! Busy heaps count for themselves and pass quota around, yet the figures are those of one counter.

use vralloc::stats::{Gauge, Share, Stats};
use vralloc::units::{MIB, SizeClass, Span};

use crate::rig::Rig;

const GAUGES: [Gauge; 5] = [
    Gauge::Allocation,
    Gauge::RequestedBytes,
    Gauge::AllocatedBytes,
    Gauge::Active,
    Gauge::ActiveBytes,
];

/// The current value and the peak of each share's gauges.
#[derive(Default)]
struct Counter([[(u64, u64); 5]; 3]);

impl Counter {
    fn count(&mut self, sign: i64, (block, bytes): (Span, u64)) {
        for share in [Share::All, SizeClass::of(block.len).into()] {
            let amounts = [1, bytes, block.len, 1, block.len];
            for ((current, peak), amount) in self.0[share as usize].iter_mut().zip(amounts) {
                *current = current.wrapping_add_signed(sign * amount as i64);
                *peak = (*peak).max(*current);
            }
        }
    }

    fn check_and_reset(&mut self, stats: &Stats) {
        for (&share, gauges) in Share::ALL.iter().zip(&mut self.0) {
            for (gauge, (current, peak)) in GAUGES.into_iter().zip(gauges) {
                let stat = stats[(share, gauge)];
                assert_eq!((stat.current, stat.peak), (*current, *peak), "{share:?} {gauge:?}");
                *peak = *current;
            }
        }
    }
}

#[test]
fn peaks_are_exact_among_busy_streams_in_several_pools() {
    let (rig, mut random) = (Rig::roomy(""), fastrand::Rng::with_seed(1));
    let pools = [rig.gpu().default_pool().unwrap(), rig.gpu().create_pool("", false).unwrap()];
    let mut heaps = [0, 0, 0, 1, 1, 1].map(|pool| (pool, rig.attached_stream(), [None; 12]));
    let (mut of_device, mut of_pool) = (Counter::default(), Counter::default());
    for _round in 0..8 {
        // Once the peaks have settled a long turn makes a heap busy, and short ones make it borrow.
        let mut short_turns = |count| (0..count).map(|_| (random.usize(..6), 1)).collect();
        let long_turns: Vec<_> = (0..heaps.len()).map(|heap| (heap, 1100)).collect();
        for (heap, pairs) in [short_turns(2000), long_turns, short_turns(8000)].concat() {
            let (pool, stream, blocks) = &mut heaps[heap];
            let mut count = |sign, block| {
                of_device.count(sign, block);
                (*pool == 1).then(|| of_pool.count(sign, block));
            };
            for _ in 0..pairs {
                let block: &mut Option<(Span, u64)> = &mut blocks[random.usize(..12)];
                let kept_size = block.filter(|_| pairs > 1).map(|(_, bytes)| bytes);
                if let Some(old) = block.take() {
                    rig.free(old.0);
                    count(-1, old);
                }
                let bytes = kept_size.unwrap_or(1 + (random.u64(..4 * MIB) >> random.u32(..8)));
                count(1, *block.insert((rig.allocate_in(pools[*pool], bytes, *stream), bytes)));
            }
        }
        of_pool.check_and_reset(&rig.gpu().pool_stats(pools[1]).unwrap());
        of_device.check_and_reset(&rig.gpu().stats());
        rig.gpu().reset_stats(true, false);
    }
    rig.assert_sound();
}
