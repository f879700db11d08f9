"""The table and the picture of the section on jobs that do not fit."""

from collections.abc import Iterator
from itertools import pairwise, starmap
from typing import Any, NamedTuple

from .chart import ACCENT, INK, rule, text
from .results import Results
from .shortage import OFFLOADS, SECTION, SIDES

MIB = 1 << 20
Figures = dict[str, Any]
LABELS = {
    "fits": "overflow on, 200 MiB to spare",
    "parking": "vralloc",
    "filled": "vralloc, on a full card",
    "overflow": "overflow alone",
    "recompute": "recomputation",
    "save_on_cpu": "save_on_cpu",
    "trl": "TRL's offloading",
    "accelerate": "Accelerate's device_map",
}


def ratio_of_sums(steps: list[tuple[float, float]]) -> float:
    return sum(own for own, _ in steps) / sum(with_room for _, with_room in steps)


class Run(NamedTuple):
    remedy: str
    percent: int
    figures: Figures
    room: Figures  # The same job with room, in the same process.

    def _steps(self) -> list[tuple[float, float]]:
        """Beside those with room. Offloading has been warmed up, and the rest lose two steps, or the first of two."""
        steps = list(zip(self.figures["step_ms"], self.room["step_ms"], strict=False))
        return steps[0 if self.remedy in OFFLOADS else min(2, len(steps) - 1) :]

    def slowdown(self) -> float:
        return ratio_of_sums(self._steps())

    def slowdown_without_worst(self) -> float:
        """Where shapes vary, the step that pins the host's memory can come at any time."""
        return ratio_of_sums(sorted(self._steps(), key=lambda step: step[0] - step[1])[:-1] or self._steps())

    def short(self) -> float:
        """The percentage of the job's peak that it was denied, or that a peer did without."""
        if self.remedy in ("fits", "parking", "filled", "overflow", "accelerate"):
            return self.percent
        steps = len(self.figures["step_ms"])
        return float(100 - 100 * self.figures["peak_bytes"] / max(self.room["step_peaks"][:steps]))

    def bus_limit(self) -> float:
        """No step of one shape can beat this, since what is short must cross the bus in each pass."""
        room = self.room
        crossing = self.percent / 100 * room["peak_bytes"] / room["bus_bytes_per_ms"]
        waits = sum(max(0, crossing - room[key]) for key in ("forward_ms", "backward_ms"))
        return float(1 + waits / room["step_ms"][-1])

    def gap(self) -> float:
        pairs = zip(self.figures["checks"], self.room["checks"], strict=False)
        return float(max(abs(own / other - 1) for own, other in pairs))


def runs(results: Results, job: str) -> Iterator[Run]:
    for name in SIDES:
        cases = results.data["sections"][SECTION].get(name, {}).get(job, {})
        for case, figures in cases.items():
            remedy, _, percent = case.partition(":")
            if remedy not in ("room", "error"):
                yield Run(remedy, int(percent or 0), figures, cases["room"])


def row(name: str, run: Run) -> list[str]:
    figures, room = run.figures, run.room
    is_steady = run.remedy == "parking" and "forward_ms" in room and len(set(room["step_peaks"][1:])) == 1
    first_steps = zip(figures["step_ms"], room["step_ms"], strict=False)
    return [
        name,
        LABELS[run.remedy] + (f" of {run.percent}% of the layers" if run.remedy == "recompute" else ""),
        f"{run.short():.0f}%",
        *(f"{slowdown:.2f}×" for slowdown in (run.slowdown(), run.slowdown_without_worst())),
        f"{run.bus_limit():.2f}×" if is_steady else "",
        f"{max(own - other for own, other in first_steps):,.0f}" if "host_bytes" in figures else "",
        *(f"{figures[key] / MIB:,.0f}" if key in figures else "" for key in ("host_bytes", "peak_overflow_bytes")),
        f"{run.gap():.0e}",
    ]


HEADER = ["Job", "Remedy", "Short by", "Time", "Without its worst step", "Bus's limit", "Worst step, ms more"]
HEADER += ["Host, MiB", "Overflow, MiB", "Gap"]


def rows(results: Results) -> list[list[str]]:
    return [row(job, run) for job in results.cases(SECTION) for run in runs(results, job)]


def chart(results: Results) -> str:
    """Time against shortage. A peer that frees more than is needed is a level line."""
    width, height, left, right, top, bottom = 790, 400, 64, 580, 24, 344
    most_short, slowest = 30, 3

    def at(short: float, slowdown: float) -> tuple[float, float]:
        return left + (right - left) * short / most_short, bottom - (bottom - top) * (slowdown - 1) / (slowest - 1)

    def line(points: list[tuple[float, float]], colour: str, style: str = "") -> str:
        path = " ".join("{:.1f},{:.1f}".format(*at(*point)) for point in points)
        return (
            f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2" {style} clip-path="url(#plot)"/>'
        )

    def curve(remedy: str) -> list[tuple[float, float]]:
        return [(run.short(), run.slowdown()) for run in runs(results, "vit_large") if run.remedy == remedy]

    parts = [f'<clipPath id="plot"><path d="M{left} {top}H{right}V{bottom + 8}H{left}z"/></clipPath>']
    for slowdown in (1, 1.5, 2, 2.5, 3):
        y = at(0, slowdown)[1]
        parts += [rule(left, y, right, y), text(left - 8, y + 4, f"{slowdown:g}×", anchor="end")]
    for short in range(0, most_short + 1, 5):
        parts += [text(at(short, 1)[0], bottom + 20, f"{short}%")]
    gpu = results.gpu(SECTION)
    parts += [
        text((left + right) / 2, height - 10, f"Share of a ViT-L training step's memory that is missing, on an {gpu}"),
        text(-(top + bottom) / 2, 15, "Time of a step, against having room", 'transform="rotate(-90)"'),
    ]

    parked, recomputed = curve("fits") + curve("parking"), curve("recompute")
    parking = [run for run in runs(results, "vit_large") if run.remedy == "parking"]
    lines: list[tuple[str, list[tuple[float, float]], str]] = [
        ("vralloc", parked, ""),
        ("the bus's limit", [(0, 1), *((run.short(), run.bus_limit()) for run in parking)], "2 4"),
        *(("recomputing all layers", [(0.0, whole), (float(most_short), whole)], "") for _, whole in recomputed[-1:]),
        *(("recomputing just enough", [(0, 1), *recomputed], "6 4") for _ in recomputed[-1:]),
    ]
    for label, points, dashes in lines:
        is_ours = points is parked
        parts += [line(points, ACCENT if is_ours else INK, f'stroke-dasharray="{dashes or "none"}"')]
        (x0, y0), (x1, y1) = next(pair for pair in pairwise(points) if pair[1][0] >= most_short)
        level = at(0, y0 + (y1 - y0) * (most_short - x0) / (x1 - x0))[1]
        parts += [text(right + 10, level + 4, label, f'fill="{ACCENT}" font-weight="600"' if is_ours else "", "start")]
    parts += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{ACCENT}"/>' for x, y in starmap(at, parked)]
    parts += [line([(0, 1), *curve("overflow")], INK)]
    beyond = [f"overflow alone: {slowdown:.0f}× at {short:.0f}%" for short, slowdown in curve("overflow")]
    beyond += [f"{LABELS[remedy]}: {slowdown:.0f}×" for remedy in OFFLOADS for _, slowdown in curve(remedy)]
    parts += [text(left + 60, top + 20 * index, f"↑ {label}", anchor="start") for index, label in enumerate(beyond, 1)]
    return "\n".join(
        (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" role="img"',
            f'  font-family="Helvetica, Arial, sans-serif" font-size="14" fill="{INK}">',
            "<title>Time against shortage, for vralloc and the usual remedies</title>",
            *parts,
            "</svg>\n",
        )
    )
