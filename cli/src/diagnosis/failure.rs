//! An out-of-memory failure in words: the request, who made it, and what to do next.

use serde::Serialize;
use vralloc::units::Size;

use super::{Extent, Leaks, plural};
use crate::file::Trace;
use crate::input::{Refusal, Tag};
use crate::replay::Outcome;

const OVERFLOW: &str = "or let the excess go to the host with vralloc's overflow option";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Failure {
    headline: String,
    /// Pairs of a label and its text.
    facts: Vec<(&'static str, String)>,
    calls_before: u64,
    #[serde(skip)]
    asker: Tag,
}

impl Failure {
    /// The recorded job's own failure, and then that of the replay, where they happened.
    pub fn all(trace: &Trace, extent: &Extent, leaks: &Leaks, replayed: &Outcome) -> Vec<Failure> {
        let source = trace.source();
        let recorded =
            source.refusal().map(|refusal| Failure::recorded(refusal, source.device(), leaks));
        recorded.into_iter().chain(Failure::replayed(replayed, extent, leaks)).collect()
    }

    pub fn calls_before(&self) -> u64 {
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

    fn recorded(refusal: &Refusal, device: Option<&str>, leaks: &Leaks) -> Failure {
        let Refusal { request, live_bytes, .. } = refusal;
        let place = device.map(|device| format!(" on {device}")).unwrap_or_default();
        let headline =
            format!("The job ran out of memory{place} when it asked for {}.", Size(request.bytes));
        let mut state = format!("{} was live", Size(*live_bytes));
        state.extend(request.held_bytes.map(|held| format!(", PyTorch held {}", Size(held))));
        state.extend(
            request.device_free_bytes.map(|free| format!(", and the GPU had {} free", Size(free))),
        );
        // PyTorch asks the driver for up to this much more than the request.
        const ROUNDING: u64 = 20 << 20;
        if request
            .device_free_bytes
            .is_some_and(|free| free >= request.bytes.saturating_add(ROUNDING))
        {
            state +=
                ". So a cap on the process refused it, such as set_per_process_memory_fraction";
        }
        let unused = request.held_bytes.unwrap_or(0).saturating_sub(*live_bytes);
        let advice = if let Some(advice) = blame_leak(leaks, *live_bytes, request.bytes) {
            advice
        } else if unused >= request.bytes {
            format!(
                "PyTorch held {} that it could not use for this request. Run the job on vralloc, which \
                 moves free pages to where they are needed.",
                Size(unused)
            )
        } else if request.bytes > *live_bytes {
            "This one request is larger than all that was live. Check the shape that it asks for, or work in pieces.".to_owned()
        } else {
            format!("Make the largest holders smaller, as with a smaller batch, {OVERFLOW}.")
        };
        let mut failure = Failure::new(headline, &request.tag, refusal.calls_before, state, advice);
        if refusal.earlier > 0 {
            failure.facts.push((
                "Before",
                format!("{} had failed too.", plural(refusal.earlier, "request")),
            ));
        }
        if refusal.allocations_after > 0 {
            let more = plural(refusal.allocations_after, "more allocation");
            failure.facts.push(("Afterwards", format!("The job went on, and made {more}.")));
        }
        failure
    }

    fn replayed(outcome: &Outcome, extent: &Extent, leaks: &Leaks) -> Option<Failure> {
        let failure = outcome.failure.as_ref()?;
        let limit = outcome.limit_bytes.map(|limit| format!(" under its limit of {}", Size(limit)));
        let headline = format!(
            "The replay ran out of memory{} when call {} asked for {}.",
            limit.unwrap_or_default(),
            failure.call,
            Size(failure.bytes)
        );
        let advice = blame_leak(leaks, failure.live_bytes, failure.bytes).unwrap_or_else(|| {
            format!(
                "The whole trace has {} live at its peak. Allow it more than that (vralloc replay \
                 --smallest-limit finds how much), {OVERFLOW}.",
                Size(extent.peak_live_bytes)
            )
        });
        let state = format!("{} was live", Size(failure.live_bytes));
        let mut described = Failure::new(headline, &failure.tag, failure.call - 1, state, advice);
        described.facts.push(("Message", failure.message.clone()));
        Some(described)
    }

    fn new(
        headline: String,
        asker: &Tag,
        calls_before: u64,
        state: String,
        advice: String,
    ) -> Failure {
        let name = asker.as_deref().unwrap_or("The file has no line or tag for this request.");
        let facts = vec![
            ("Asked by", name.to_owned()),
            ("At the time", state + "."),
            ("Next step", advice),
        ];
        Failure { headline, facts, calls_before, asker: asker.clone() }
    }
}

/// A leak is to blame if the request would have fitted in it, and it is no trifle beside the rest.
fn blame_leak(leaks: &Leaks, live_bytes: u64, asked_bytes: u64) -> Option<String> {
    let leaked: u64 = leaks.list.iter().map(|leak| leak.growth_bytes).sum();
    let worst = leaks.list.first().filter(|_| leaked >= asked_bytes.max(live_bytes / 20))?;
    Some(format!(
        "Find what keeps the memory of {}, which grows by {}. More memory would only delay the failure.",
        worst.holder, worst.rate
    ))
}
