//! An out-of-memory failure in words: the request, who made it, the cause, and what to do next.

use serde::Serialize;
use vralloc::options::Strategy;
use vralloc::units::{GIB, GRANULE, MIB, Size};

use super::cause::{Cause, Scene, bytes_of, is_to_blame, usual_peak};
use super::growth::{Growth, Trend};
use super::{Extent, plural};
use crate::file::Trace;
use crate::input::{Job, Refusal, Tag};
use crate::replay::Outcome;

const SMALLER: &str = "Make the largest holders smaller, as with a smaller batch";
const RECORD_HISTORY: &str = "Call torch.cuda.memory._record_memory_history() at the start of the job, and dump \
                              a snapshot when it fails.";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Failure {
    headline: String,
    /// Pairs of a label and its text.
    facts: Vec<(&'static str, String)>,
    /// `None` if the file does not show the failure itself.
    calls_before: Option<u64>,
    #[serde(skip)]
    asker: Tag,
}

impl Failure {
    /// The recorded job's own failure, and then that of the replay, where they happened. The
    /// replay completes under a limit of `enough`.
    pub fn all(
        trace: &Trace,
        extent: &Extent,
        growth: &Growth,
        replayed: &Outcome,
        enough: Option<u64>,
    ) -> Vec<Failure> {
        let source = trace.source();
        let recorded =
            source.refusal().map(|refusal| Failure::recorded(trace, extent, refusal, growth));
        let unseen = source.held_without_history().map(|held| Failure::unseen(held, extent));
        let replayed = Failure::replayed(replayed, enough, extent, growth);
        [recorded, unseen, replayed].into_iter().flatten().collect()
    }

    pub fn calls_before(&self) -> Option<u64> {
        self.calls_before
    }

    pub fn asker(&self) -> &Tag {
        &self.asker
    }

    pub fn headline(&self) -> &str {
        &self.headline
    }

    pub fn facts(&self) -> &[(&'static str, String)] {
        &self.facts
    }

    fn recorded(trace: &Trace, extent: &Extent, refusal: &Refusal, growth: &Growth) -> Failure {
        let (Refusal { request, .. }, source) = (refusal, trace.source());
        let scene = Scene {
            request: request.bytes,
            live: refusal.live_bytes,
            inherited: refusal.inherited_bytes,
            held: request.held_bytes.filter(|&held| held >= refusal.live_bytes),
            device_free: request.device_free_bytes,
            device_total: request.device_total_bytes,
            earlier_peak: refusal.earlier_peak_bytes,
            job: source.job(),
            was_survived: refusal.allocations_after > extent.calls / 16,
        };
        let place = source.device().map(|device| format!(" on {device}")).unwrap_or_default();
        let headline =
            format!("The job ran out of memory{place} when it asked for {}.", Size(request.bytes));
        let mut state = format!("{} was live", Size(scene.live));
        state.extend(scene.held.map(|held| format!(", PyTorch held {}", Size(held))));
        state
            .extend(scene.device_free.map(|free| format!(", and the GPU had {} free", Size(free))));
        let words = explain(&scene, growth);
        let mut failure = Failure::new(headline, &request.tag, refusal.calls_before, state, words);
        if refusal.earlier > 0 {
            let earlier = plural(refusal.earlier, "request");
            failure.facts.push(("Before", format!("{earlier} had failed too.")));
        }
        if refusal.allocations_after > 0 {
            let more = plural(refusal.allocations_after, "more allocation");
            failure.facts.push(("Afterwards", format!("The job went on, and made {more}.")));
        }
        failure
    }

    /// For a PyTorch snapshot with no history.
    fn unseen(held: u64, extent: &Extent) -> Failure {
        let live = extent.peak_live_bytes;
        let mut state = format!("PyTorch held {}, of which {} was live.", Size(held), Size(live));
        if held.saturating_sub(live) > held / 10 {
            state += " The rest was freed before the snapshot was taken, or lost to fragmentation.";
        }
        Failure {
            headline: "Cannot tell from this file whether memory ran out, or why: the snapshot has no history.".into(),
            facts: vec![("At the time", state), ("Next step", RECORD_HISTORY.to_owned())],
            calls_before: None,
            asker: None,
        }
    }

    fn replayed(
        outcome: &Outcome,
        enough: Option<u64>,
        extent: &Extent,
        growth: &Growth,
    ) -> Option<Failure> {
        let failure = outcome.failure.as_ref()?;
        let limit = outcome.limit_bytes.map(|limit| format!(" under its limit of {}", Size(limit)));
        let headline = format!(
            "The replay ran out of memory{} when call {} asked for {}.",
            limit.unwrap_or_default(),
            failure.call,
            Size(failure.bytes)
        );
        let (peak, room) =
            (extent.peak_live_bytes, outcome.limit_bytes.unwrap_or(outcome.peak_held_bytes));
        let explains = |trend| is_to_blame(growth, trend, peak.saturating_sub(room), peak);
        let mut advice = Vec::new();
        let cause = if explains(Trend::Leak) {
            advice.push(find_the_leak(growth));
            "A leak.".to_owned()
        } else if peak <= room {
            "Fragmentation, or frees that were still pending.".to_owned()
        } else if explains(Trend::Levelled) {
            of_cache(growth)
        } else if let Some(usual) = usual_peak(growth).filter(|&usual| usual <= room) {
            format!("A passing spike: the usual step has {} live.", Size(usual))
        } else {
            "The job is too large for that.".to_owned()
        };
        let cause = format!("{cause} The whole trace has {} live at its peak.", Size(peak));
        advice.extend(
            enough.map(|limit| format!("The trace completes with --limit {}MiB.", limit / MIB)),
        );
        if let Some(limit) = enough.filter(|_| outcome.strategy == Strategy::Pages) {
            // Up to twice what is missing goes to the host, since whole pages go and stay.
            let missing = limit.saturating_sub(room).max(GRANULE);
            advice.push(format!(
                "Under the present limit, about {} would go to the host with --options overflow:{}GiB.",
                Size(missing),
                (2 * missing).div_ceil(GIB)
            ));
        }
        let advice = if advice.is_empty() { format!("{SMALLER}.") } else { advice.join(" ") };
        let state = format!("{} was live", Size(failure.live_bytes));
        let mut described =
            Failure::new(headline, &failure.tag, failure.call - 1, state, (cause, advice));
        described.facts.push(("Message", failure.message.clone()));
        Some(described)
    }

    fn new(
        headline: String,
        asker: &Tag,
        calls_before: u64,
        state: String,
        (cause, advice): (String, String),
    ) -> Failure {
        let name = asker.as_deref().map(super::holder::brief);
        let facts = vec![
            ("Asked by", name.unwrap_or("The file has no line or tag for this request.".into())),
            ("At the time", state + "."),
            ("Cause", cause),
            ("Next step", advice),
        ];
        Failure { headline, facts, calls_before: Some(calls_before), asker: asker.clone() }
    }
}

/// The cause, and the next step.
fn explain(scene: &Scene, growth: &Growth) -> (String, String) {
    const CAP: &str = "a cap on the process, such as set_per_process_memory_fraction";
    let (needed, room) = (Size(scene.needed()), scene.room().unwrap_or(scene.live));
    // A step seldom ends with its first failed request, so this leaves room for more.
    let overflow_gib = scene.needed().saturating_sub(room).saturating_add(room / 8).div_ceil(GIB);
    let switch = if scene.held.is_some() { "VRALLOC_TORCH=1 " } else { "" };
    let overflow = format!("{switch}VRALLOC_CONF=overflow:{}GiB", overflow_gib.max(1));
    let smaller = if scene.request > scene.live {
        "This one request is larger than all that was live. Check the shape that it asks for, or work in pieces.".to_owned()
    } else {
        format!(
            "{SMALLER}. Getting past this request takes {needed}, and the rest of the step may take more. If it is \
             little more, {overflow} lets the excess go to the host."
        )
    };
    let neighbours = match (scene.room(), scene.device_free) {
        (Some(room), Some(_)) => format!(
            " PyTorch had room for {}; if the GPU has much more, another process has the rest.",
            Size(room)
        ),
        _ => String::new(),
    };
    match scene.cause(growth) {
        Cause::Leak if scene.is_capped() => {
            (format!("A leak, which reached {CAP}."), find_the_leak(growth))
        }
        Cause::Leak => ("A leak.".into(), find_the_leak(growth)),
        Cause::Cap => (
            format!("The GPU had room, so this was refused by {CAP}."),
            format!(
                "Raise the cap to {} or more; the rest of the step may take more still.",
                Size(room.saturating_add(scene.request).max(room + room / 8))
            ),
        ),
        Cause::OtherProcess => (
            format!(
                "Another process or library{} kept at least {} of the GPU from the job.",
                if scene.device_free.is_some() { "" } else { ", or a cap on this one," },
                Size(scene.taken_elsewhere())
            ),
            format!(
                "See what nvidia-smi lists, and stop it or use another GPU. The job needed {needed}."
            ),
        ),
        Cause::Fragmentation => (
            format!(
                "Fragmentation: PyTorch held {} that it could not use for this request.",
                Size(scene.unused())
            ),
            format!(
                "Run the job with VRALLOC_TORCH=1, which moves free pages to where they are needed. It needed {needed} here."
            ),
        ),
        Cause::Cache => (
            of_cache(growth),
            format!(
                "Make that cache smaller, or set {overflow}. Getting past this request takes {needed}."
            ),
        ),
        Cause::Spike => (
            format!(
                "A passing spike: the job needed {needed} here, and {} before.",
                Size(usual_peak(growth).unwrap_or(scene.earlier_peak))
            ),
            match scene.request / 2 > room {
                true => smaller,
                false => format!(
                    "Bound the largest input, or set {overflow}, which lets such a step finish in host memory."
                ),
            },
        ),
        Cause::TooLarge if scene.request > scene.live => {
            (format!("The request itself is too large.{neighbours}"), smaller)
        }
        Cause::TooLarge => (
            format!("The batch or the model is too large: one step does not fit.{neighbours}"),
            smaller,
        ),
        Cause::Unknown => (
            format!("Cannot tell from this file: {}.{neighbours}", why_unknown(scene, growth)),
            format!(
                "{smaller} To be sure of the cause, record the job from its start, with its steps."
            ),
        ),
    }
}

fn why_unknown(scene: &Scene, growth: &Growth) -> String {
    match (usual_peak(growth), growth.list().next()) {
        (usual, Some(grower))
            if usual.is_some() || scene.job != Job::Unknown || !growth.step_peaks().is_empty() =>
        {
            format!("{} was growing, and may or may not have stopped", grower.holder.brief())
        }
        (Some(_), _) => "earlier steps had as much live, so something else took the room".into(),
        (None, _) if scene.inherited > scene.needed() / 2 => {
            format!("{} is older than the trace", Size(scene.inherited))
        }
        (None, _) => {
            "it shows no steps, but memory built up as it does when a batch is too large".into()
        }
    }
}

fn of_cache(growth: &Growth) -> String {
    let name = growth.with_trend(Trend::Levelled).next().map(|cache| cache.holder.brief());
    let bytes = Size(bytes_of(growth, Trend::Levelled));
    format!(
        "A cache that has levelled off takes {bytes}, most of it in {}.",
        name.unwrap_or_default()
    )
}

fn find_the_leak(growth: &Growth) -> String {
    let worst = growth.with_trend(Trend::Leak).next().map(|leak| {
        format!(
            "Find what keeps the memory of {}, which grows by {}. If nothing bounds it, more memory would only delay the failure.",
            leak.holder.brief(),
            growth.pace(leak.rate)
        )
    });
    worst.unwrap_or_default()
}
