"""Draws efficiency against speed as SVG, in colours that read on light and dark pages alike."""

import math
from collections.abc import Iterator
from html import escape
from typing import NamedTuple

from .allocators import DEVICE, Allocator
from .errors import BenchmarkError
from .results import Results

WIDTH, HEIGHT = 760, 430
LEFT, RIGHT, TOP, BOTTOM = 64, 744, 44, 374
INK, ACCENT = "#767d86", "#d4571b"
CHARACTER_WIDTH, LINE_HEIGHT, GAP = 7.6, 16, 9


class Point(NamedTuple):
    allocator: Allocator
    warm_ns: float
    efficiency: float


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float

    def overlap(self, other: "Box") -> float:
        across = min(self.x + self.width, other.x + other.width) - max(self.x, other.x)
        down = min(self.y + self.height, other.y + other.height) - max(self.y, other.y)
        return max(0, across) * max(0, down)


def points(results: Results) -> Iterator[Point]:
    for allocator in DEVICE:
        speed, efficiency = results.mean_warm_ns(allocator.name), results.mean_efficiency(allocator.name)
        if speed and efficiency:
            yield Point(allocator, speed, efficiency)


def place_label(label: str, x: float, y: float, taken: list[Box]) -> Box:
    """Beside, above or below its dot, wherever it covers least."""
    width = CHARACTER_WIDTH * len(label)
    level, centred = y - LINE_HEIGHT / 2, x - width / 2
    corners = ((x + GAP, level), (x - GAP - width, level), (centred, y - GAP - LINE_HEIGHT), (centred, y + GAP))
    boxes = [Box(*corner, width, LINE_HEIGHT) for corner in corners]
    inside = [box for box in boxes if LEFT <= box.x <= WIDTH - width]
    return min(inside, key=lambda box: sum(box.overlap(other) for other in taken))


def text(x: float, y: float, words: str, attributes: str = "", anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {attributes}>{escape(words)}</text>'


def rule(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{INK}" stroke-opacity="0.25"/>'


def chart(results: Results) -> str:
    dots = list(points(results))
    if not dots:
        raise BenchmarkError("the chart needs the sections efficiency and replay")
    slowest = math.log10(max(dot.warm_ns for dot in dots)) + 0.2
    fastest = math.log10(min(dot.warm_ns for dot in dots)) - 0.45
    least = 10 * math.floor((min(dot.efficiency for dot in dots) - 3) / 10)

    def x_of(nanoseconds: float) -> float:
        return LEFT + (RIGHT - LEFT) * (slowest - math.log10(nanoseconds)) / (slowest - fastest)

    def y_of(percent: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (percent - least) / (100 - least)

    parts = []
    for percent in range(least, 101, 10):
        parts += [rule(LEFT, y_of(percent), RIGHT, y_of(percent))]
        parts += [text(LEFT - 8, y_of(percent) + 4, f"{percent}%", anchor="end")]
    for tick in (digit * 10**power for power in range(7) for digit in (1, 3)):
        if LEFT <= (x := x_of(tick)) <= RIGHT - 12:
            label = f"{tick} ns" if tick < 1000 else f"{tick // 1000} µs"
            parts += [rule(x, TOP, x, BOTTOM), text(x, BOTTOM + 18, label)]
    parts += [
        text((LEFT + RIGHT) / 2, HEIGHT - 12, f"Time for a call on {results.gpu('replay')} (faster →)"),
        text(-(TOP + BOTTOM) / 2, 15, "Peak live ÷ peak held memory (tighter →)", 'transform="rotate(-90)"'),
    ]

    taken = [Box(x_of(dot.warm_ns) - 7, y_of(dot.efficiency) - 7, 14, 14) for dot in dots]
    for allocator, warm_ns, efficiency in dots:
        x, y = x_of(warm_ns), y_of(efficiency)
        taken.append(box := place_label(allocator.label, x, y, taken))
        style = "" if allocator.is_peer else f'fill="{ACCENT}" font-weight="600"'
        anchor, start = "middle", x
        if not box.x < x < box.x + box.width:
            anchor, start = ("start", box.x) if box.x > x else ("end", box.x + box.width)
        parts += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="5" {style}/>']
        parts += [text(start, box.y + LINE_HEIGHT - 4, allocator.label, style, anchor)]

    return "\n".join(
        (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" role="img"',
            f'  font-family="Helvetica, Arial, sans-serif" font-size="14" fill="{INK}">',
            "<title>Memory efficiency against speed, for vralloc and its peers</title>",
            *parts,
            "</svg>\n",
        )
    )
