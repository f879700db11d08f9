"""Rewrites the generated parts of the manual, and of the benchmark's own page."""

from pathlib import Path

from . import shortage_figures
from .chart import chart
from .errors import BenchmarkError
from .report import paragraphs, settings, tables
from .results import Results

BEGIN, END = "<!-- begin: written by bench/run.py publish -->", "<!-- end -->"
# The tables that decide a user's choice, by their sections.
IN_THE_MANUAL = {
    "efficiency": "### Efficiency",
    "replay": "### Warm replay",
    "jobs": "### Live jobs",
    "captures": "### Identical `generate()` calls",
    "preloaded": "### Under an unmodified program",
}
PAGES = ("docs/benchmarks.md", "bench/results.md")
CHARTS = {"docs/benchmarks.svg": chart, "docs/shortage.svg": shortage_figures.chart}


def rewrite(page: Path, *parts: str) -> None:
    before, _, rest = page.read_text(encoding="utf-8").partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise BenchmarkError(f"{page} lacks the lines '{BEGIN}' and '{END}'")
    page.write_text(paragraphs(before + BEGIN, *parts, END + after), encoding="utf-8")


def publish(results: Results, root: Path) -> None:
    by_heading = {table.partition("\n")[0]: table for table in tables(results)}
    chosen = [by_heading.pop(heading, "") for heading in IN_THE_MANUAL.values()]
    rewrite(root / PAGES[0], *chosen, settings(results, IN_THE_MANUAL))
    rewrite(root / PAGES[1], settings(results, results.settings), *by_heading.values())
    for name, draw in CHARTS.items():
        (root / name).write_text(draw(results), encoding="utf-8")
