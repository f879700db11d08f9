"""The figures of the section `preloaded`: a program that uses cudaMallocAsync, with and without `vralloc run`."""

from collections.abc import Callable
from statistics import fmean, geometric_mean

from .results import Figure, Results, combine, ratio


def efficiency(results: Results, name: str, measurement: str, how: Callable[[list[float]], float] = fmean) -> Figure:
    """Over the main traces: at the peak of the pass of `memory`, or after the passes of `replay`."""

    def percent(trace: str) -> Figure:
        held = results.get("preloaded", name, f"{measurement} {trace}", "held_bytes")
        return ratio(100 * results.traces[trace]["peak_live_bytes"], held)

    return combine(how, map(percent, results.main_traces))


def call_ns(results: Results, name: str, is_warm: bool) -> Figure:
    """The geometric mean over the main traces."""

    def of_trace(trace: str) -> Figure:
        passes = results.get("preloaded", name, f"replay {trace}", "pass_seconds")
        seconds = passes and (min(passes[2:] or passes[-1:]) if is_warm else passes[0])
        return ratio(seconds, 1e-9 * results.traces[trace]["calls"])

    return combine(geometric_mean, map(of_trace, results.main_traces))


def million_pairs(results: Results, name: str, threads: int) -> Figure:
    return ratio(results.get("preloaded", name, f"churn {threads}", "pairs_per_second"), 1e6)
