//! A quick, repeatable run of each fuzz target, on mutations of its seeds.

use std::fs;
use std::path::Path;

use fastrand::Rng;

const ROUNDS: usize = 3000;

fn mutate(data: &mut Vec<u8>, random: &mut Rng) {
    let at = random.usize(..=data.len());
    let end = data.len().min(at + random.usize(1..40));
    match random.u8(..6) {
        0 => drop(data.drain(at..end)),
        1 => data.insert(at, random.u8(..)),
        2 => data[at..end.min(at + 8)].fill([0, 0xff, b'9'][random.usize(..3)]),
        3 => {
            let (copy, to) = (data[at..end].to_vec(), random.usize(..=data.len()));
            data.splice(to..to, copy);
        }
        _ => data[at..end.min(at + 1)].iter_mut().for_each(|byte| *byte ^= 1 << random.u8(..8)),
    }
}

fn run(name: &str, target: fn(&[u8]) -> bool) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds").join(name);
    for entry in fs::read_dir(folder).expect("every target has seeds") {
        let path = entry.expect("the folder is readable").path();
        let seed = fs::read(&path).expect("the seed is readable");
        assert!(target(&seed), "{} is refused", path.display());
        let mut random = Rng::with_seed(1);
        let mut round = || {
            let mut data = seed.clone();
            (0..random.usize(1..4)).for_each(|_| mutate(&mut data, &mut random));
            target(&data)
        };
        let accepted = (0..ROUNDS).filter(|_| round()).count();
        assert!(accepted < ROUNDS, "no damage to {} is ever noticed", path.display());
    }
}

macro_rules! targets {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            run(stringify!($name), vralloc_fuzz::$name);
        }
    )*};
}

targets!(calls options csv recording pickle profiler snapshot xz);
