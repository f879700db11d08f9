//! Finds the holders that grow, and tells a leak from a cache and from one long pass.
//!
//! A block is *kept* if it is live at the end, and older than the blocks that its holder usually frees.
//! Working memory, queues and full caches therefore keep nothing. A leak keeps blocks at a steady pace
//! up to the end, in a job that is seen to repeat itself.

use anyhow::Result;
use vralloc::units::Size;

use super::run::{Kept, Run};
use super::watch::{ALL_UNTAGGED, Clock, Lifetimes, Live, Watch};
use super::{Extent, Holder};
use crate::file::Trace;
use crate::input::Job;

/// Prefetch queues and lazy set-up fill over fewer steps than this.
const KEEPINGS_OF_A_LEAK: u64 = 5;
/// The first step builds the model, and the rest must show a pace.
const FEWEST_STEPS: u64 = 4;
/// Without steps, the layers of one pass look like the rounds of a loop. But a layer makes fewer
/// calls than this, and a model has fewer layers than that.
const CALLS_OF_A_ROUND: u64 = 1000;
const MORE_THAN_LAYERS: u64 = 150;
/// Untagged blocks of one size turn up by chance, so alone they must show more.
const KEEPINGS_OF_ONE_SIZE: u64 = 8;
/// A block that is replaced by a larger one in so many steps running is worth a word.
const STEPS_OF_SWELLING: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trend {
    Leak,
    /// It grows, but the file cannot tell why.
    Unsure,
    /// Its blocks are replaced by ever larger ones.
    Swelling,
    /// It has filled over many steps, and grows no more.
    Levelled,
}

pub struct Grower {
    pub holder: Holder,
    pub trend: Trend,
    pub bytes: u64,
    /// In bytes for each [`Growth::unit`].
    pub rate: f64,
}

pub struct Growth {
    /// By trend, and then the largest first.
    growers: Vec<Grower>,
    clock: Clock,
    is_too_short: bool,
    /// The most live bytes in each whole step.
    step_peaks: Vec<u64>,
}

/// Blocks that are judged together.
#[derive(Default)]
struct Group {
    live: Vec<Live>,
    lifetimes: Lifetimes,
}

struct Judge<'a> {
    clock: Clock,
    now: u64,
    /// Blocks from before this are the job's build-up.
    start: u64,
    /// [`Job::Unknown`] once a step has ended.
    first_step_of: Job,
    all: &'a [Live],
}

impl Judge<'_> {
    fn run(&self, group: &Group, youngest: u64) -> Option<Run> {
        let horizon = self.now.saturating_sub(youngest);
        let kept = group.live.iter().map(|block| (block.born[self.clock as usize], block.bytes));
        let kept: Vec<Kept> =
            kept.filter(|(born, _)| (self.start..horizon).contains(born)).collect();
        Run::find(&kept, horizon, self.clock == Clock::Calls)
    }

    /// The age up to which the group's blocks have lately come and gone. A single older one is chance.
    fn turnover(&self, group: &Group) -> u64 {
        let recent = group.lifetimes.classes().filter(|freed| 2 * freed.latest >= self.now);
        let ages: Vec<u64> = recent
            .flat_map(|it| [it.longest_life; 2].into_iter().take(it.count as usize))
            .collect();
        ages.into_iter().nth_back(1).unwrap_or(0)
    }

    /// A pass that saves its activations frees little, however many layers it has.
    fn frees_little(&self, run: &Run) -> bool {
        let born_before =
            |call| self.all.partition_point(|it| it.born[Clock::Calls as usize] < call);
        let (first, last) = (born_before(run.start), born_before(run.end));
        let still_live: u64 = self.all[first..last].iter().map(|block| block.bytes).sum();
        still_live > (self.all[last].allocated_bytes - self.all[first].allocated_bytes) / 3
    }

    fn is_one_pass(&self, run: &Run) -> bool {
        match self.first_step_of {
            Job::Unknown => false,
            Job::RunsModel => self.frees_little(run),
            Job::TrainsModel => true,
        }
    }

    /// Whether the job went round a loop during `run`.
    fn has_rounds(&self, run: &Run) -> bool {
        if self.clock == Clock::Steps {
            return run.keepings >= KEEPINGS_OF_A_LEAK;
        }
        let has_long_rounds = run.end - run.start >= CALLS_OF_A_ROUND * (run.keepings - 1);
        let enough = if has_long_rounds { KEEPINGS_OF_A_LEAK } else { MORE_THAN_LAYERS };
        run.keepings >= enough && !self.frees_little(run) && !self.is_one_pass(run)
    }

    /// Also gives the number of keepings.
    fn grower(&self, holder: &Holder, group: &Group) -> Option<(Grower, u64)> {
        let age = self.turnover(group);
        // Where lifetimes vary, a few blocks always outlast the rest.
        let outlasts = |run: &Run, times: u64| run.end - run.start >= times * age;
        let is_growth = |run: &Run| run.goes_on && outlasts(run, 1);
        let (run, trend) = match self.run(group, age).filter(is_growth) {
            Some(run) if self.has_rounds(&run) && outlasts(&run, 3) => (run, Trend::Leak),
            Some(run) if self.is_one_pass(&run) => return None,
            Some(run) => (run, Trend::Unsure),
            None => (self.run(group, 0).filter(|run| self.has_rounds(run))?, Trend::Levelled),
        };
        let rate = run.rate * if self.clock == Clock::Calls { 100.0 } else { 1.0 };
        Some((Grower { holder: holder.clone(), trend, bytes: run.bytes, rate }, run.keepings))
    }
}

impl Growth {
    /// Up to the job's end, but without its tidying up.
    pub fn find(trace: &mut Trace, extent: &Extent) -> Result<Growth> {
        let last = extent.last_allocation_call;
        let fatal = trace.source().refusal().map(|refusal| refusal.calls_before);
        let end = fatal.filter(|&call| call >= last - last / 16);
        let end_of_steps = Some(extent.last_step_call).filter(|&call| call >= last - last / 16);
        let (mut watch, stops_at_step) = (Watch::default(), end.is_none());
        let end = end.or(end_of_steps).unwrap_or(last);
        trace.pass("looking for leaks", |event| {
            let calls = watch.now(Clock::Calls);
            if calls < end || (calls == end && stops_at_step && !event.action.is_call()) {
                watch.add(&event.action);
            }
            Ok(())
        })?;
        Ok(Growth::of(&watch, trace.source().inherited_calls(), trace.source().job()))
    }

    pub fn of(watch: &Watch, inherited_calls: u64, job: Job) -> Growth {
        let (clock, all, records) = (watch.clock(), watch.live(), watch.records());
        let (now, steps) = (watch.now(clock), watch.now(Clock::Steps));
        let start = match clock {
            Clock::Steps => 1,
            Clock::Calls => inherited_calls + now.saturating_sub(inherited_calls) / 8,
        };
        let first_step_of = if steps == 0 { job } else { Job::Unknown };
        let judge = Judge { clock, now, start, first_step_of, all: &all };
        let mut live = vec![Vec::new(); records.len()];
        all.iter().for_each(|block| live[block.holder].push(*block));

        // Blocks that all differ in size or tag show their growth only together.
        let (mut untagged, mut unnamed) = (Group::default(), Group::default());
        let (mut growers, mut sizes) = (Vec::new(), Vec::new());
        for (record, live) in records.iter().zip(live) {
            let group = Group { live, lifetimes: record.lifetimes[clock as usize].clone() };
            let is_one = matches!(record.holder, Holder::Tag(_) | Holder::Size(_));
            match judge.grower(&record.holder, &group).filter(|_| is_one) {
                found if record.holder.is_untagged() => {
                    sizes.extend(found);
                    untagged.merge(group);
                }
                Some((grower, _)) => growers.push(grower),
                None => unnamed.merge(group),
            }
        }
        let together = |holder, mut group: Group| {
            group.live.sort_unstable_by_key(|block| block.born[Clock::Calls as usize]);
            judge.grower(&holder, &group).map(|(grower, _)| grower)
        };
        growers.extend(together(Holder::Many, unnamed).filter(|all| all.trend != Trend::Levelled));
        growers.extend(by_size_if_possible(together(Holder::Untagged, untagged), sizes));

        let swelling = records.iter().enumerate().filter_map(|(place, record)| {
            let (risen_steps, bytes) = record.rise(steps);
            let is_known = |known: &Grower| {
                known.holder == record.holder
                    || (place == ALL_UNTAGGED && known.holder.is_untagged())
            };
            let is_new = || record.holder != Holder::Many && !growers.iter().any(is_known);
            (clock == Clock::Steps && risen_steps >= STEPS_OF_SWELLING && is_new()).then(|| {
                let rate = bytes as f64 / risen_steps as f64;
                Grower { holder: record.holder.clone(), trend: Trend::Swelling, bytes, rate }
            })
        });
        growers.extend(swelling.collect::<Vec<_>>());
        // In one pass of a model many holders grow together, whereas a loop's leak stands alone.
        let is_first_step = first_step_of != Job::Unknown;
        let unsure = || growers.iter().filter(|it| it.trend == Trend::Unsure).map(|it| it.bytes);
        if is_first_step && unsure().max() < Some(unsure().sum::<u64>() / 10 * 9) {
            growers.retain(|grower| grower.trend != Trend::Unsure);
        }
        growers.sort_by(|a, b| {
            a.trend.cmp(&b.trend).then(b.bytes.cmp(&a.bytes)).then(a.holder.cmp(&b.holder))
        });
        let step_peaks =
            if clock == Clock::Steps { watch.step_peaks().to_vec() } else { Vec::new() };
        let is_too_short = is_first_step
            || inherited_calls >= watch.now(Clock::Calls)
            || (clock == Clock::Steps && steps < FEWEST_STEPS);
        Growth { growers, clock, is_too_short, step_peaks }
    }

    pub fn with_trend(&self, trend: Trend) -> impl Iterator<Item = &Grower> {
        self.growers.iter().filter(move |grower| grower.trend == trend)
    }

    /// The trend that the verdict is about.
    pub fn trend(&self) -> Option<Trend> {
        self.growers.first().map(|grower| grower.trend)
    }

    /// Those that the verdict says are growing.
    pub fn list(&self) -> impl Iterator<Item = &Grower> {
        let trend = self.trend().filter(|&trend| trend != Trend::Levelled);
        trend.into_iter().flat_map(|trend| self.with_trend(trend))
    }

    pub fn step_peaks(&self) -> &[u64] {
        &self.step_peaks
    }

    pub fn unit(&self) -> &'static str {
        if self.clock == Clock::Steps { "a step" } else { "every 100 calls" }
    }

    /// Such as "50.00 MiB a step".
    pub fn pace(&self, rate: f64) -> String {
        format!("{} {}", Size(rate.ceil() as u64), self.unit())
    }

    /// What was found, and how far to trust it.
    pub fn verdict(&self) -> String {
        let pace = self.pace(self.list().map(|grower| grower.rate).sum());
        match (self.trend(), self.clock) {
            (Some(Trend::Leak), _) => format!(
                "Memory that is kept grows by {pace}. That is a leak, unless it is a cache that has yet to fill."
            ),
            (Some(Trend::Unsure), Clock::Steps) => format!(
                "Cannot tell from this file whether this goes on: {pace} was kept, but in few steps. Record more of them."
            ),
            (Some(Trend::Unsure), Clock::Calls) => format!(
                "Cannot tell from this file whether this goes on: {pace} was kept, as it is while a model loads or \
                 within one pass. Record ten steps or more."
            ),
            (Some(Trend::Swelling), _) => format!(
                "Cannot tell from this file whether this goes on: blocks are replaced by ones that are {pace} \
                 larger, as when a sequence grows. Record until it ends."
            ),
            (Some(Trend::Levelled), _) => format!(
                "No holder keeps growing. {} filled up to {} and levelled off, as a cache does.",
                self.growers[0].holder.brief(),
                Size(self.growers[0].bytes)
            ),
            (None, _) if self.is_too_short => {
                "The trace is too short to show a leak. Record ten steps or more.".to_owned()
            }
            (None, Clock::Steps) => "No holder keeps growing from step to step.".to_owned(),
            (None, Clock::Calls) => "No holder keeps growing through the trace.".to_owned(),
        }
    }
}

impl Group {
    fn merge(&mut self, other: Group) {
        self.live.extend(other.live);
        self.lifetimes.merge(&other.lifetimes);
    }
}

/// `all` is the finding for all untagged blocks, and `sizes` are those for each size.
fn by_size_if_possible(all: Option<Grower>, mut sizes: Vec<(Grower, u64)>) -> Vec<Grower> {
    let trend = all.as_ref().map(|all| all.trend);
    sizes.retain(|(size, keepings)| {
        trend.is_some_and(|trend| {
            size.trend == trend || (size.trend, trend) == (Trend::Leak, Trend::Unsure)
        }) || (size.trend == Trend::Leak && *keepings >= KEEPINGS_OF_ONE_SIZE)
    });
    let mut sizes: Vec<Grower> = sizes.into_iter().map(|(size, _)| size).collect();
    let Some(all) = all else { return sizes };
    let alike: f64 =
        sizes.iter().filter(|size| size.trend <= all.trend).map(|size| size.rate).sum();
    if (alike / all.rate - 1.0).abs() > 0.05 {
        sizes.retain(|size| size.trend < all.trend);
        sizes.push(all);
    }
    sizes
}
