//! The verdict on leaks, over generated jobs whose faults are known and over real jobs cut short.

use std::collections::VecDeque;

use fastrand::Rng;
use vralloc::units::MIB;
use vralloc_cli::diagnosis::{Growth, Holder, Trend, Watch};
use vralloc_cli::input::{self, Action, Order};

use crate::support::{read, repository};

/// A model that trains or only runs forward, with whatever else its steps do.
struct Job {
    random: Rng,
    layers: u64,
    trains: bool,
    recomputes: bool,
    has_tags: bool,
    marks_steps: bool,
    /// By how many percent sizes vary from step to step.
    noise: u64,
    prefetched: usize,
    actions: Vec<Action>,
    sizes: Vec<u64>,
    spare: Vec<usize>,
    batches: VecDeque<usize>,
}

impl Job {
    fn new(seed: u64) -> Job {
        let mut random = Rng::with_seed(seed);
        let mut job = Job {
            layers: [1, 4, 12, 32, 80][random.usize(..5)],
            trains: random.bool(),
            recomputes: random.bool(),
            has_tags: random.bool(),
            marks_steps: random.bool(),
            noise: [0, 10, 60][random.usize(..3)],
            prefetched: random.usize(..4),
            random,
            actions: Vec::new(),
            sizes: Vec::new(),
            spare: Vec::new(),
            batches: VecDeque::new(),
        };
        (0..4 * job.layers).for_each(|part| _ = job.allocate((4 + part % 4) * MIB, "weights"));
        job
    }

    fn allocate(&mut self, bytes: u64, tag: &str) -> usize {
        let block = self.spare.pop().unwrap_or(self.sizes.len());
        self.sizes.resize(self.sizes.len().max(block + 1), 0);
        self.sizes[block] = bytes;
        let tag = self.has_tags.then(|| tag.into());
        self.actions.push(Action::Allocate { block, bytes, stream: None, tag });
        block
    }

    fn free(&mut self, blocks: impl IntoIterator<Item = usize>) {
        for block in blocks {
            self.spare.push(block);
            self.actions.push(Action::Free { block, bytes: self.sizes[block], order: Order::Own });
        }
    }

    fn vary(&mut self, bytes: u64) -> u64 {
        bytes + bytes / 1000 * self.random.u64(..=10 * self.noise)
    }

    /// Returns what the layer saves.
    fn layer(&mut self, width: u64) -> Vec<usize> {
        let operator = |number: u64| {
            let scratch = self.allocate(width * (1 + number % 4), "scratch");
            let output = self.allocate(width * (1 + number % 2), &format!("operator {number}"));
            self.free([scratch]);
            output
        };
        (0..8).map(operator).collect()
    }

    fn step(&mut self, number: u64, more: impl FnOnce(&mut Job)) {
        let width = self.vary(4 * MIB);
        let batch = self.allocate(width, "batch");
        self.batches.push_back(batch);
        let mut saved = Vec::new();
        for _ in 0..self.layers {
            let mut outputs = self.layer(width);
            let kept = if !self.trains {
                0
            } else if self.recomputes {
                1
            } else {
                outputs.len()
            };
            self.free(outputs.split_off(kept));
            saved.push(outputs);
        }
        let mut gradients = Vec::new();
        while let Some(outputs) = saved.pop().filter(|_| self.trains) {
            let again = if self.recomputes { self.layer(width) } else { Vec::new() };
            gradients.extend((0..4).map(|part| self.allocate((4 + part) * MIB, "gradients")));
            self.free(outputs.into_iter().chain(again));
        }
        for &gradient in gradients.iter().filter(|_| number == 0) {
            self.allocate(self.sizes[gradient], "moments");
        }
        more(self);
        let used = (self.batches.len() > self.prefetched).then(|| self.batches.pop_front());
        self.free(gradients.into_iter().chain(used.flatten()));
        self.actions.extend(self.marks_steps.then_some(Action::Step));
    }
}

fn growth(actions: &[Action]) -> Growth {
    let mut watch = Watch::default();
    actions.iter().for_each(|action| watch.add(action));
    Growth::of(&watch, 0, input::Job::Unknown)
}

/// The cuts from `first` on that are called a leak. Above `dense`, they get ever further apart.
fn false_alarms(actions: &[Action], first: usize, dense: usize) -> Vec<(usize, Holder)> {
    let (mut watch, mut next, mut alarms) = (Watch::default(), first, Vec::new());
    for (cut, action) in actions.iter().enumerate() {
        watch.add(action);
        if cut == next {
            next += 1 + cut / dense;
            let growth = Growth::of(&watch, 0, input::Job::Unknown);
            alarms.extend(
                growth.with_trend(Trend::Leak).map(|leak| (cut, leak.holder.clone())).next(),
            );
        }
    }
    alarms
}

#[test]
fn no_healthy_job_is_called_a_leak_wherever_it_is_cut() {
    for seed in 0..60 {
        let mut job = Job::new(seed);
        (0..(400 / job.layers).min(30)).for_each(|number| job.step(number, |_| {}));
        assert_eq!(false_alarms(&job.actions, 0, 50), [], "seed {seed}");
    }
}

/// A cache that is still filling is a leak as far as any trace shows, so the cuts begin after that.
#[test]
fn a_cache_that_has_filled_is_no_leak() {
    for seed in 0..100 {
        let mut job = Job::new(seed);
        let (room, evicts, mut cache, mut first) =
            (job.random.usize(6..60), seed % 3, Vec::new(), 0);
        for number in 0..room + 15 {
            job.step(number as u64, |job| {
                if evicts > 0 && cache.len() == room {
                    let oldest_or_any = if evicts == 1 { 0 } else { job.random.usize(..room) };
                    job.free([cache.remove(oldest_or_any)]);
                }
                if cache.len() < room {
                    let bytes = job.vary(3 * MIB);
                    cache.push(job.allocate(bytes, "cache"));
                }
            });
            first = if number == room + 7 { job.actions.len() } else { first };
        }
        assert_eq!(false_alarms(&job.actions, first, 200), [], "seed {seed}");
        if job.marks_steps && job.has_tags {
            assert_eq!(growth(&job.actions).trend(), Some(Trend::Levelled), "seed {seed}");
        }
    }
}

#[test]
fn leaks_are_named_with_their_rates() {
    const JOBS: u64 = 300;
    // By whether the job marks its steps: how many there are, are named, and are called a leak too.
    let mut counts = [[0; 3]; 2];
    for seed in 0..JOBS {
        let mut job = Job::new(seed);
        let (period, is_regular) = ([1, 1, 3, 7][job.random.usize(..4)], job.random.bool());
        let keepings =
            job.random.u64(if is_regular { 6 } else { 25 }..(800 / job.layers).clamp(30, 300));
        let leaky = period * keepings;
        let start = [0, 0, leaky, 3 * leaky][job.random.usize(..4)];
        let (blocks, size) =
            (job.random.u64(1..4), [512, 4 * MIB, 50 * MIB][job.random.usize(..3)]);
        let (mut leaked, mut first_action) = (0, 0);
        for number in 0..start + leaky {
            first_action = if number == start { job.actions.len() } else { first_action };
            job.step(number, |job| {
                let turn = if is_regular { number % period } else { job.random.u64(..period) };
                for _ in (0..blocks).filter(|_| number >= start && turn == 0) {
                    let bytes = job.vary(size);
                    job.allocate(bytes, "outputs");
                    leaked += bytes;
                }
            });
        }
        let span = if job.marks_steps {
            leaky as f64
        } else {
            (job.actions.len() - first_action) as f64 / 100.0
        };
        let growth = growth(&job.actions);
        let is_it = |holder: &Holder| holder.is_untagged() || holder.to_string() == "outputs";
        let rate: f64 =
            growth.list().map(|it| if is_it(&it.holder) { it.rate } else { f64::NAN }).sum();
        let is_named = (rate * span / leaked as f64 - 1.0).abs() <= 0.1;
        let is_sure = is_named && growth.trend() == Some(Trend::Leak);
        let count = &mut counts[usize::from(job.marks_steps)];
        (0..3).for_each(|at| count[at] += u64::from([true, is_named, is_sure][at]));
    }
    println!("{counts:?}");
    let [[without, named, _], [with, _, sure]] = counts;
    assert!(100 * named >= 95 * without && 100 * sure >= 95 * with, "{counts:?}");
}

#[test]
fn real_jobs_are_called_a_leak_only_once_they_have_one() {
    let folder = std::fs::read_dir(repository("bench/traces")).unwrap();
    let paths = folder.map(|entry| entry.unwrap().path());
    for path in paths.filter(|path| path.extension() == Some("xz".as_ref())) {
        let mut healthy = read(std::fs::read(&path).unwrap()).actions();
        healthy.truncate(
            healthy.iter().rposition(|it| matches!(it, Action::Allocate { .. })).unwrap(),
        );
        let leak = |step| Action::Allocate {
            block: healthy.len() + step,
            bytes: 4 * MIB,
            stream: None,
            tag: None,
        };
        let steps = healthy.split_inclusive(|action| *action == Action::Step).enumerate();
        let leaky: Vec<Action> =
            steps.flat_map(|(step, calls)| [&[leak(step)], calls].concat()).collect();
        for has_steps in [true, false] {
            let shown = |all: &[Action]| {
                Vec::from_iter(all.iter().filter(|it| has_steps || **it != Action::Step).cloned())
            };
            assert_eq!(false_alarms(&shown(&healthy), 0, 30), [], "{path:?}");
            let found = growth(&shown(&leaky));
            let [leak] = found.list().collect::<Vec<_>>()[..] else {
                panic!("{path:?}: {}", found.verdict())
            };
            assert_eq!(leak.holder, Holder::Size(4 * MIB), "{path:?}");
            assert!(
                !has_steps || (leak.trend, leak.rate) == (Trend::Leak, (4 * MIB) as f64),
                "{path:?}"
            );
        }
    }
}
