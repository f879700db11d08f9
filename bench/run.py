#!/usr/bin/env python3
"""Benchmarks vralloc beside other GPU allocators. With no stage: builds and measures.

stages:
  build          fill --folder with all that `measure` needs; it can be copied to another machine
  measure        run the sections, print their tables and merge them into --results
  merge FILE...  merge the results of other runs into --results, the newest last
  report         print the tables of --results
  publish        rewrite the tables of docs/benchmarks.md and bench/results.md, and the chart, from --results
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from contextlib import closing
from pathlib import Path

from suite import jobs, shortage, traces
from suite.allocators import ALLOCATOR_GROUPS, ALLOCATORS
from suite.build import build
from suite.errors import BenchmarkError
from suite.measure import GROUPS, SECTIONS, Benchmark
from suite.merge import Data, empty, losses, merged
from suite.publish import publish
from suite.report import paragraphs, report, tables
from suite.results import Results
from suite.sections import Plan

HERE = Path(__file__).resolve().parent
JOBS = list(dict.fromkeys(job for names in (*jobs.SECTIONS.values(), shortage.PLAN) for job in names))


def names_among(known: Collection[str], groups: dict[str, list[str]]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = []
        for word in text.lower().replace(",", " ").split() or [text]:
            if word not in known and word not in groups:
                raise argparse.ArgumentTypeError(f"'{word}' is not one of {', '.join([*known, *groups])}")
            names += groups.get(word, [word])
        return [name for name in known if name in names]

    return parse


def existing_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"'{text}' is not a file")
    return Path(text).resolve()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stage", nargs="?", choices=["build", "measure", "merge", "report", "publish"])
    parser.add_argument("files", nargs="*", type=existing_file, metavar="FILE")
    for flag, known, groups in (
        ("--sections", SECTIONS, GROUPS),
        ("--allocators", list(ALLOCATORS), ALLOCATOR_GROUPS),
        ("--traces", list(traces.every()), traces.groups()),
        ("--jobs", JOBS, {"main": jobs.MAIN_JOBS}),
    ):
        help_text = f"some of {', '.join(known)}; or the groups {', '.join(groups)}"
        parser.add_argument(flag, type=names_among(known, groups), default=known, metavar="A,B", help=help_text)
    parser.add_argument("--baseline", type=existing_file, help="another libvralloc.so, to take turns in `cached`")
    parser.add_argument("--rounds", type=int, default=1, help="of the timed live sections")
    in_built_folder = (HERE / "versions.json").exists()
    folder = HERE if in_built_folder else HERE.parent / "build/bench"
    parser.add_argument("--folder", type=Path, default=folder, help="default: build/bench, or the copy being run")
    parser.add_argument("--results", type=Path, help="default: results.json in --folder")
    args = parser.parse_intermixed_args()
    if in_built_folder and args.stage not in ("measure", "merge", "report"):
        parser.error("a built folder has only the stages measure, merge and report")
    if bool(args.files) != (args.stage == "merge"):
        parser.error("the stage merge needs files, and no other takes any")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args


def saved(path: Path) -> Data:
    return Results.load(path).data if path.exists() else empty()


def save(data: Data, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(data) + "\n")
    partial.replace(path)


def merge_into(path: Path, newer: Data) -> None:
    older = saved(path)
    joined = merged(older, newer)
    save(joined, path)
    for loss in losses(older, joined):
        print(f"note: {loss}: figures of unlike runs are not mixed", file=sys.stderr)


def measure(folder: Path, plan: Plan, results_path: Path) -> None:
    """Saves after each section, and goes on after one that fails, so that a fault costs only that section."""
    saved(results_path)  # A file that cannot be merged into is refused before any time is spent.
    this_run, broken = empty(), False
    with tempfile.TemporaryDirectory() as scratch, closing(Benchmark(folder, Path(scratch), plan)) as benchmark:
        for section in plan.sections:
            start = time.monotonic()
            try:
                part = benchmark.measure(section)
            except BenchmarkError as error:
                print(f"{section}: {error}", file=sys.stderr)
                broken = True
                continue
            this_run = merged(this_run, part)
            merge_into(results_path, part)
            print(
                f"## {section}: {time.monotonic() - start:.1f} s\n\n{paragraphs(*tables(Results(part)))}\n", flush=True
            )
    if broken or Results(this_run).failures():
        raise BenchmarkError("some measurements failed")


def main() -> None:
    args = parse_arguments()
    folder = args.folder.resolve()
    results_path = args.results or folder / "results.json"
    if args.stage in (None, "build"):
        build(folder, args.allocators)
    if args.stage in (None, "measure"):
        measure(
            folder,
            Plan(args.sections, args.allocators, args.traces, args.jobs, args.baseline, args.rounds),
            results_path,
        )
    for file in args.files:
        merge_into(results_path, Results.load(file).data)
    if args.stage == "publish":
        publish(Results.load(results_path), HERE.parent)
    if args.stage == "report":
        results = Results.load(results_path)
        print(report(results))
        if results.failures():
            raise BenchmarkError("some measurements failed")


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, OSError) as error:
        sys.exit(f"error: {error}")
