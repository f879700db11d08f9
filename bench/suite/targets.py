"""The project's targets, each beside the figure reached."""

import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from statistics import median
from typing import NamedTuple

from . import live, live_figures, preloaded, survival, traces
from .allocators import ALLOCATORS, DEVICE, PRELOADED, PYTORCH
from .results import Figure, Results, combine, ratio
from .sections import (
    BANDWIDTH_CASES,
    BANDWIDTH_KINDS,
    CACHED_CASES,
    GROWTH_GIB,
    LIVE_PATTERNS,
    PINNED_SIZES,
)
from .simulate import CARD_CASE, CARD_GIB, CARD_SHAPE

# cudaMalloc is left out: it caches nothing, so it is far the slowest, and its efficiency is only a bound.
CACHING_PEERS = [allocator.name for allocator in DEVICE if allocator.is_peer and allocator.name != "malloc"]
COMPARISONS = {"≥": operator.ge, "≤": operator.le, ">": operator.gt, "<": operator.lt}
SETTLING_STEPS = 4
STREAM_KINDS = {"attached": "vralloc", "ordinary": "vralloc-plain"}
SHAPE_EFFICIENCIES = {"server_32": 80, "server_128": 70, "server_500": 55, "round_robin": 90, "phases": 90}


class Target(NamedTuple):
    measure: str
    reached: Figure
    comparison: str
    goal: Figure
    style: str
    beside: str = ""
    floor: Figure = None  # a lesser target for the same measure

    def verdict(self) -> str:
        assert self.reached is not None and self.goal is not None
        passes = COMPARISONS[self.comparison]
        if passes(self.reached, self.goal):
            return "met"
        return "**missed**, floor met" if self.floor and passes(self.reached, self.floor) else "**missed**"

    def cells(self) -> list[str]:
        floor = f" (floor {self.style.format(self.floor)})" if self.floor else ""
        goal = f"{self.comparison} {self.style.format(self.goal)}{floor}"
        return [self.measure, goal, self.style.format(self.reached), self.beside, self.verdict()]


def best_peer(figure_of: Callable[[str], Figure], style: str, lowest: bool = False) -> tuple[Figure, str]:
    known = [(figure, name) for name in CACHING_PEERS if (figure := figure_of(name)) is not None]
    if not known:
        return None, ""
    figure, name = min(known) if lowest else max(known)
    return figure, f"{style.format(figure)}, {ALLOCATORS[name].label}"


def worst(how: Callable[..., float], figure_of: Callable[[str], Figure], names: Iterable[str]) -> tuple[Figure, str]:
    """The figure that `how` picks, and words that say whose it is."""
    figures = {name: figure_of(name) for name in names}
    figure = combine(how, figures.values())
    return figure, next((f"worst of {len(figures)}: {name}" for name in figures if figures[name] == figure), "")


def memory_targets(results: Results) -> Iterator[Target]:
    for measure, figure_of, goal, floor in (
        ("Efficiency, mean", results.mean_efficiency, 98.5, 98),
        ("Efficiency, worst trace", results.worst_efficiency, 97.5, 96),
    ):
        yield Target(measure, figure_of("vralloc"), "≥", goal, "{:.2f}%", best_peer(figure_of, "{:.2f}%")[1], floor)
    held, which = worst(max, results.held_against_pytorch, results.cases("efficiency"))
    yield Target(f"Memory held over the tighter PyTorch mode's, {which}", held, "<", 1, "{:.3f}×")
    # A serving job may trade memory for speed when the card has room, so those need only beat PyTorch.
    for trace in (trace for trace in ("analytics", "multistream") if trace in results.traces):
        best, beside = best_peer(partial(results.efficiency, trace=trace), "{:.2f}%")
        yield Target(f"Efficiency, {trace}", results.efficiency("vralloc", trace), ">", best, "{:.2f}%", beside)
    for factor, may_fail in ((1.02, 0), (1.01, 1)):
        _, beside = best_peer(partial(results.completed, factor=factor), "{:.0f}")
        measure = f"Traces that complete with {factor} × their peak free"
        goal = max(1, len(results.main_traces) - may_fail)
        yield Target(measure, results.completed("vralloc", factor), "≥", goal, "{:.0f}", beside)
    yield Target("`sim` against the GPU, widest gap in efficiency", results.sim_gap(), "≤", 0.5, "{:.2f} points")
    host_bytes = results.host_bytes_per_block
    beside = best_peer(host_bytes, "{:.0f} B", lowest=True)[1]
    yield Target("Host memory for a live block", host_bytes("vralloc"), "<", 128, "{:.0f} B", beside)
    large = {size: results.get("pinned", "vralloc-pinned", str(size), "resident_bytes") for size in PINNED_SIZES[2:]}
    overhead = combine(lambda held: 100 * (max(held) - 1), (ratio(held, size) for size, held in large.items()))
    yield Target("Pinned memory, overhead of a large block", overhead, "<", 2, "{:.1f}%")


def speed_targets(results: Results) -> Iterator[Target]:
    fastest, beside = best_peer(results.mean_warm_ns, "{:.0f} ns", lowest=True)
    for stream, goal in (("attached", 5), ("ordinary", 3)):
        speedup = ratio(fastest, results.mean_warm_ns(STREAM_KINDS[stream]))
        yield Target(f"Warm replay, {stream} stream, speed-up", speedup, "≥", goal, "{:.2f}×", beside)

    def warm_speedup(trace: str) -> Figure:
        fastest, _ = best_peer(partial(results.warm_ns, trace=trace), "", lowest=True)
        return ratio(fastest, results.warm_ns("vralloc", trace))

    speedup, which = worst(min, warm_speedup, results.cases("replay"))
    yield Target(f"Warm replay, attached stream, speed-up, {which}", speedup, "≥", 1, "{:.2f}×")
    cold = (ratio(results.cold_ms("async", trace), results.cold_ms("vralloc", trace)) for trace in results.main_traces)
    yield Target("Cold replay, least speed-up over cudaMallocAsync", combine(min, cold), "≥", 1, "{:.2f}×")
    for label, name, threads, times in (
        ("1 attached stream", "vralloc", 1, 4),
        ("8 attached streams", "vralloc", 8, 10),
        ("8 ordinary streams", "vralloc-plain", 8, 10),
    ):
        fastest, beside = best_peer(partial(results.million_pairs, threads=threads), "{:.2f} M pairs/s")
        speedup = ratio(results.million_pairs(name, threads), fastest)
        yield Target(f"Churn, {label}, speed-up", speedup, "≥", times, "{:.1f}×", beside)
    for key, pattern in LIVE_PATTERNS.items():
        seconds = results.by_live_count("vralloc", key)
        slowdown = ratio(combine(max, seconds), seconds[0])
        yield Target(f"Slowdown from 1,000 to 1,000,000 live blocks, {pattern}", slowdown, "≤", 2, "{:.2f}×")
    shares = (
        ratio(results.get("bandwidth", "vralloc", case, kind), results.get("bandwidth", "malloc", case, kind))
        for case in BANDWIDTH_CASES
        for kind in BANDWIDTH_KINDS
    )
    yield Target("Bandwidth, least share of cudaMalloc's", combine(min, shares), "≥", 0.97, "{:.1%}")


def move_targets(results: Results) -> Iterator[Target]:
    late = combine(sum, (moves for step, moves in results.moves_by_step().items() if step > SETTLING_STEPS))
    yield Target(f"Page moves in gpt2_pretrain after step {SETTLING_STEPS}", late, "≤", 0, "{:.0f}")
    share, which = worst(max, results.move_percent, results.cases("efficiency"))
    yield Target(f"Page moves, share of the job's time, {which}", share, "<", 1, "{:.2f}%")


def cached_targets(results: Results) -> Iterator[Target]:
    for stream, name in STREAM_KINDS.items():
        slowdowns = {
            CACHED_CASES[key]: ratio(results.cached_ns(name, key), results.cached_ns(name, simplest))
            for key, simplest in (
                ("streams", "simplest"),
                ("pools", "simplest"),
                ("idle", "simplest"),
                ("idle_new_peak", "new_peak"),
            )
        }
        slowdown, which = worst(max, slowdowns.get, slowdowns)
        yield Target(f"Cached call over its simplest case, {stream} stream, {which}", slowdown, "≤", 2, "{:.2f}×")
        change = ratio(results.cached_ns(name, "simplest"), results.cached_ns(name, "simplest", baseline=True))
        # Two copies of one build differ by up to 3%.
        yield Target(f"Cached pair over the baseline build's, {stream} stream", change, "≤", 1, "{:.3f}×", floor=1.03)


def neighbour_targets(results: Results) -> Iterator[Target]:
    def milliseconds(section: str, key: str, name: str) -> Figure:
        return ratio(results.get(section, name, "all", key), 1e-3)

    stall, job = (
        partial(milliseconds, "growth", "worst_call_seconds"),
        partial(milliseconds, "bystander", "worst_seconds"),
    )
    for stream, name in STREAM_KINDS.items():
        measure = f"Worst cached call while another thread takes {GROWTH_GIB} GiB, {stream} stream"
        yield Target(measure, stall(name), "<", 1, "{:.2f} ms", best_peer(stall, "{:.2f} ms", lowest=True)[1])
    if (peer := job("async")) is not None:
        for stream, name in STREAM_KINDS.items():
            measure = f"An idle {stream} stream's job beside a busy stream, within 1 ms of cudaMallocAsync"
            yield Target(measure, job(name), "≤", peer + 1, "{:.2f} ms", best_peer(job, "{:.2f} ms", lowest=True)[1])


def live_targets(results: Results) -> Iterator[Target]:
    faster = live_figures.faster_mode(results)
    measure, beside = "bert_serve live, over the faster PyTorch mode", ALLOCATORS[faster].label if faster else ""
    yield Target(measure, live_figures.serving_slowdown(results, "vralloc"), "≤", 1, "{:+.1f}%", beside)
    measure = f"bert_serve live, worst request past the first {live_figures.SETTLING_REQUESTS}"
    worst_request = live_figures.worst_request(results, "vralloc")
    yield Target(measure, worst_request, "≤", live_figures.SLOW_REQUEST_PERCENT, "{:+.1f}%", beside)
    step = partial(live_figures.median_ms, results, "empty_cache")
    measure, beside = (
        "A training step with `empty_cache()`, against expandable segments",
        best_peer(step, "{:.1f} ms", lowest=True)[1],
    )
    yield Target(measure, step("vralloc"), "≤", step("expandable"), "{:.1f} ms", beside)
    for probe in live.SECTIONS["captures"].probes:
        count = partial(live_figures.captures, results, probe)
        measure = f"Graphs captured by identical `generate()` calls, {probe.removeprefix('captures_')} model"
        yield Target(measure, count("vralloc"), "≤", 3, "{:.0f}", best_peer(count, "{:.0f}", lowest=True)[1])
    fitted = partial(live_figures.mib, results, "full_card", "live_bytes")
    most, beside = combine(max, map(fitted, PYTORCH)), best_peer(fitted, "{:,.0f} MiB")[1]
    yield Target("Round-sized tensors on a full card", fitted("vralloc"), "≥", most, "{:,.0f} MiB", beside)


def survival_targets(results: Results) -> Iterator[Target]:
    fitting = partial(survival.percent_on_fitting_steps, results)
    yield Target("gpt2_pretrain with room, overflow on against off", fitting("gpt2", "unused", sum), "≤", 1, "{:+.1f}%")
    for which, how in (("median", median), ("sum", sum)):
        measure = f"llama_finetune under 28,000 MiB, {which} of the steps that fit"
        yield Target(measure, fitting("llama", "overflow", how), "≤", 2, "{:+.1f}%")
    for job, measure, most in (
        ("llama", "llama_finetune under 28,000 MiB, the whole", 1.6),
        ("gpt2", "gpt2_pretrain, 4% short in every step, the whole", 1.7),
    ):
        others = {remedy: survival.slowdown(results, job, remedy) for remedy in ("save_on_cpu", "recompute")}
        best = min(((times, remedy) for remedy, times in others.items() if times), default=None)
        beside = f"{best[0]:.2f}×, {survival.REMEDIES[best[1]][1]}" if best else ""
        yield Target(measure, survival.slowdown(results, job, "overflow"), "≤", most, "{:.2f}×", beside)
    measure = "gpt2_pretrain, 4% short in every step, the median step"
    yield Target(measure, survival.slowdown(results, "gpt2", "overflow", median), "≤", 1.7, "{:.2f}×")
    for key, action in (("sleep_ms", "Sleep"), ("wake_ms", "Wake")):
        yield Target(f"{action} of 8 GiB over a plain copy", survival.over_a_copy(results, key), "≤", 2, "{:.2f}×")


def preloaded_targets(results: Results) -> Iterator[Target]:
    names, title = (PRELOADED.name, "async"), PRELOADED.label
    ours, theirs = (preloaded.efficiency(results, name, "memory") for name in names)
    yield Target(f"{title}, efficiency, mean", ours, "≥", 98, "{:.2f}%", f"{theirs or 0:.2f}%, the driver")
    ours, theirs = (preloaded.call_ns(results, name, is_warm=True) for name in names)
    yield Target(
        f"{title}, warm speed-up", ratio(theirs, ours), "≥", 3, "{:.2f}×", f"{theirs or 0:,.0f} ns, the driver"
    )
    ours, theirs = (preloaded.million_pairs(results, name, 8) for name in names)
    beside = f"{theirs or 0:.2f} million, the driver"
    yield Target(f"{title}, 8 threads, speed-up", ratio(ours, theirs), "≥", 10, "{:.1f}×", beside)


def sim_targets(results: Results) -> Iterator[Target]:
    for shape, goal in SHAPE_EFFICIENCIES.items():
        yield Target(f"Efficiency on `sim`, {shape}", results.efficiency("sim", shape), "≥", goal, "{:.1f}%")
    fits = results.get("sim", "vralloc", CARD_CASE, "completed")
    yield Target(f"{CARD_SHAPE} completes in {CARD_GIB} GiB on `sim` (1 if so)", fits, "≥", 1, "{:.0f}")
    recorded = [trace for trace in results.cases("limits") if trace in traces.bundled()]
    for label, is_main, most in (("main", True, 1.01), ("other recorded", False, 1.03)):
        chosen = (trace for trace in recorded if (trace in traces.groups()["main"]) == is_main)
        limit, which = worst(max, results.smallest_limit, chosen)
        yield Target(f"Smallest limit over peak on `sim`, {label} traces, {which}", limit, "≤", most, "{:.4f}×")


def targets(results: Results) -> list[Target]:
    """Those that these results measure."""
    kinds = (memory_targets, speed_targets, move_targets, cached_targets, neighbour_targets, live_targets)
    every = (target for kind in (*kinds, survival_targets, preloaded_targets, sim_targets) for target in kind(results))
    return [target for target in every if target.reached is not None and target.goal is not None]
