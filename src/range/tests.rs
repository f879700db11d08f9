use super::*;
use crate::units::MIN_ALIGNMENT as UNIT;

/// Runs random operations beside an array with one state for each unit of address.
#[test]
fn agrees_with_a_plain_array() {
    const UNITS: usize = 300;
    let span = |first: usize, count: usize| Span {
        start: Address((first as u64 + 1) * UNIT),
        len: count as u64 * UNIT,
    };
    let units = |span: Span| (span.start.0 / UNIT - 1) as usize..(span.end().0 / UNIT - 1) as usize;
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut ranges, mut model) = (Ranges::new(true), [State::Edge; UNITS]);
        let mut blocks = Vec::new();
        for _ in 0..2000 {
            let count = random.usize(1..20);
            let wanted = span(random.usize(..UNITS - count), count);
            let is_all = |state| model[units(wanted)].iter().all(|&unit| unit == state);
            match random.u8(..5) {
                0 if is_all(State::Edge) => {
                    ranges.add(wanted, SizeClass::Small, Stamp(0));
                    model[units(wanted)].fill(State::Free);
                }
                1 if is_all(State::Free) => {
                    let hole = ranges.find_around(wanted.start).unwrap();
                    if random.bool() {
                        ranges.place_at(hole, wanted, Label::default());
                        model[units(wanted)].fill(State::Live);
                        blocks.push(wanted);
                    } else {
                        ranges.set_aside(hole);
                        for rest in ranges.cut(hole, wanted) {
                            ranges.release(rest, Stamp(0));
                        }
                        model[units(wanted)].fill(State::Edge);
                    }
                }
                2 => {
                    let holes = model.split(|&unit| unit != State::Free);
                    let best = holes.map(<[State]>::len).filter(|&len| len >= count).min();
                    let hole = ranges.good_fit(SizeClass::Small, wanted.len);
                    assert_eq!(hole.is_some(), best.is_some());
                    if let Some(hole) = hole {
                        let block = ranges.place(hole, wanted.len, Label::default());
                        model[units(ranges[block].span())].fill(State::Live);
                        blocks.push(ranges[block].span());
                    }
                }
                3 if !blocks.is_empty() => {
                    let block: Span = blocks.swap_remove(random.usize(..blocks.len()));
                    let held = ranges.find_block(block.start).unwrap();
                    ranges.end(held);
                    assert_eq!(ranges.find_block(block.start), None);
                    ranges.release(held, Stamp(0));
                    model[units(block)].fill(State::Free);
                }
                _ => continue,
            }
            ranges.validate().unwrap();
            let mut seen = [State::Edge; UNITS];
            for (_, id) in ranges.walk() {
                seen[units(ranges[id].span())].fill(ranges[id].state);
            }
            assert_eq!(seen, model);
        }
    }
}

#[test]
fn a_merged_hole_has_the_later_stamp() {
    let mut ranges = Ranges::new(true);
    let at = |unit| Span { start: Address(unit * UNIT), len: UNIT };
    ranges.add(at(1), SizeClass::Large, Stamp(7));
    ranges.add(at(3), SizeClass::Large, Stamp(2));
    let hole = ranges.add(at(2), SizeClass::Large, Stamp(4));
    assert_eq!((ranges[hole].len, ranges[hole].stamp), (3 * UNIT, Stamp(7)));
    assert_eq!(ranges.good_fit(SizeClass::Small, UNIT), None);
}

#[test]
fn addresses_do_not_depend_on_the_order_of_earlier_frees() {
    let placed_after = |order_seed: u64| {
        let mut ranges = Ranges::new(true);
        let whole = Span { start: Address(UNIT), len: 1 << 32 };
        ranges.add(whole, SizeClass::Small, Stamp(0));
        let mut sizes = fastrand::Rng::with_seed(0);
        let mut place = |ranges: &mut Ranges| {
            let len = sizes.choice([1, 1, 2, 7, 128, 129, 130, 2000]).unwrap() * UNIT;
            ranges.place_by_fit(SizeClass::Small, len, Label::default()).unwrap().0
        };
        let mut blocks: Vec<NodeId> = (0..5000).map(|_| place(&mut ranges)).collect();
        blocks.retain(|&block| !(ranges[block].start.0 / UNIT).is_multiple_of(3));
        fastrand::Rng::with_seed(order_seed).shuffle(&mut blocks);
        blocks.into_iter().for_each(|block| ranges.free(block, Stamp(0)));
        ranges.validate().unwrap();
        let blocks: Vec<NodeId> = (0..2000).map(|_| place(&mut ranges)).collect();
        blocks.into_iter().map(|block| ranges[block].start).collect::<Vec<_>>()
    };
    (1..20).for_each(|seed| assert_eq!(placed_after(seed), placed_after(0)));
}
