"""Rewrites the generated parts of the manual."""

from pathlib import Path

from .chart import chart
from .errors import BenchmarkError
from .report import paragraphs, settings, tables
from .results import Results

BEGIN, END = "<!-- begin: written by bench/run.py publish -->", "<!-- end -->"


def publish(results: Results, docs: Path) -> None:
    page = docs / "benchmarks.md"
    before, _, rest = page.read_text(encoding="utf-8").partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise BenchmarkError(f"{page} lacks the lines '{BEGIN}' and '{END}'")
    (docs / "benchmarks.svg").write_text(chart(results), encoding="utf-8")
    figures = paragraphs(settings(results), tables(results))
    page.write_text(f"{before}{BEGIN}\n\n{figures}\n\n{END}{after}", encoding="utf-8")
