"""A run's JSON, and the figures that follow from it. A figure that was not measured is None."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

from .allocators import ALLOCATORS
from .errors import BenchmarkError
from .sections import LIVE_COUNTS, main_traces
from .traces import PREFIX_CALLS

Figure = float | None


def combine(how: Callable[[list[float]], float], figures: Iterable[Figure]) -> Figure:
    """None unless all are known: a mean over the traces that did not fail would flatter."""
    values = list(figures)
    known = [value for value in values if value is not None]
    return how(known) if known and len(known) == len(values) else None


def ratio(numerator: Figure, denominator: Figure) -> Figure:
    return numerator / denominator if numerator is not None and denominator else None


class Results:
    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data
        self.traces: dict[str, dict[str, Any]] = data["traces"]
        self.settings: dict[str, dict[str, Any]] = {section: data["settings"][section] for section in data["sections"]}
        self.main_traces = main_traces(self.traces)
        self.extra_traces = [trace for trace in self.traces if trace not in self.main_traces]

    @staticmethod
    def load(path: Path) -> "Results":
        try:
            return Results(json.loads(path.read_bytes()))
        except (ValueError, KeyError, TypeError) as error:
            raise BenchmarkError(f"{path} is not a result of this benchmark: {error!r}") from error

    def allocators(self, section: str) -> list[str]:
        return [name for name in ALLOCATORS if name in self.data["sections"].get(section, {})]

    def cases(self, section: str) -> list[str]:
        """Those that any allocator was given."""
        return list({case: None for cases in self.data["sections"].get(section, {}).values() for case in cases})

    def gpu(self, section: str) -> str:
        return str(self.settings[section]["machine"]["gpu"])

    def get(self, section: str, name: str, case: str, key: str) -> Any:
        return self.data["sections"].get(section, {}).get(name, {}).get(case, {}).get(key)

    def failures(self) -> list[str]:
        return [
            f"{section}, {name}, {case}: {' '.join(figures['error'].split())}"
            for section, allocators in self.data["sections"].items()
            for name, cases in allocators.items()
            for case, figures in cases.items()
            if "error" in figures
        ]

    def _percent_live(self, trace: str, held_bytes: Figure) -> Figure:
        return ratio(100 * self.traces[trace]["peak_live_bytes"], held_bytes)

    def efficiency(self, name: str, trace: str) -> Figure:
        if name == "sim":
            return self.simulated_efficiency("sim", trace)
        # The arena takes the whole card, so it is credited with the size that its user would choose in hindsight.
        key = "address_span_bytes" if name == "rmm-arena" else "held_bytes"
        return self._percent_live(trace, self.get("efficiency", name, trace, key))

    def simulated_efficiency(self, section: str, trace: str) -> Figure:
        live, held = (self.get(section, "vralloc", trace, key) for key in ("peak_live_bytes", "peak_held_bytes"))
        return ratio(live and 100 * live, held)

    def smallest_limit(self, trace: str) -> Figure:
        return ratio(self.get("limits", "vralloc", trace, "smallest_limit_ratio"), 1)

    def mean_efficiency(self, name: str) -> Figure:
        return combine(fmean, (self.efficiency(name, trace) for trace in self.main_traces))

    def mean_warm_efficiency(self, name: str) -> Figure:
        if name in ("rmm-arena", "malloc"):
            return None
        held = {trace: self.get("replay", name, trace, "held_bytes") for trace in self.main_traces}
        return combine(fmean, (self._percent_live(*item) for item in held.items()))

    def warm_ns(self, name: str, trace: str) -> Figure:
        passes = self.get("replay", name, trace, "pass_seconds")
        calls = PREFIX_CALLS if name == "malloc" else self.traces[trace]["calls"]
        return 1e9 * min(passes[2:] or passes[-1:]) / calls if passes else None

    def stopped_after_two_passes(self, name: str) -> list[str]:
        return [trace for trace in self.traces if len(self.get("replay", name, trace, "pass_seconds") or []) == 2]

    def mean_warm_ns(self, name: str) -> Figure:
        return combine(geometric_mean, (self.warm_ns(name, trace) for trace in self.main_traces))

    def cold_ms(self, name: str, trace: str) -> Figure:
        passes = self.get("replay", name, trace, "pass_seconds")
        return 1e3 * passes[0] if passes and name != "malloc" else None

    def call_ns(self, section: str, name: str, key: str, how: Callable[[list[float]], float]) -> Figure:
        return ratio(combine(how, (self.get(section, name, trace, key) for trace in self.main_traces)), 1e-9)

    def million_pairs(self, name: str, threads: int) -> Figure:
        return ratio(self.get("churn", name, str(threads), "pairs_per_second"), 1e6)

    def completed(self, name: str, factor: float) -> Figure:
        return combine(sum, (self.get("tight", name, f"{trace} {factor}", "completed") for trace in self.main_traces))

    def cached_ns(self, name: str, key: str, baseline: bool = False) -> Figure:
        builds = self.get("cached", name, "all", key) or []
        return 1e9 * builds[baseline] if len(builds) > baseline else None

    def move_percent(self, trace: str) -> Figure:
        seconds = self.get("efficiency", "vralloc", trace, "move_seconds")
        return ratio(seconds and 100 * seconds, self.traces[trace].get("wall_seconds"))

    def moves_by_step(self) -> dict[int, int]:
        """In the job that repeats one step. The first mark ends step 2, and nothing follows the last."""
        moves = self.get("efficiency", "vralloc", "gpt2_pretrain", "moves_by_step") or []
        return dict(enumerate(moves[:-1], 2))

    def by_live_count(self, name: str, key: str) -> list[Figure]:
        reached = self.get("scaling", name, "all", key) or []
        return [*reached, *[None] * (len(LIVE_COUNTS) - len(reached))]

    def host_bytes_per_block(self, name: str) -> Figure:
        resident = self.get("scaling", name, "all", "resident_bytes") or []
        if len(resident) < 2:
            return None
        return ratio(resident[-1] - resident[0], LIVE_COUNTS[len(resident) - 1] - LIVE_COUNTS[0])
