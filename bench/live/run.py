"""Runs real PyTorch jobs under vralloc and under PyTorch's own allocator in both its modes.

Needs the package vralloc, torch, torchvision, transformers, peft and torch_geometric, and a GPU of 130 GB to itself,
since the three allocators hold a job at once. Each command adds its jobs to the results.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import report
import worker

HERE = Path(__file__).resolve().parent
Workers = dict[str, ProcessPoolExecutor]
Teams = dict[str, list[ProcessPoolExecutor]]  # Each allocator's ranks.
Answer = TypeVar("Answer")
# The GPU's work hides the planning of kernels for new shapes in these, so a few steps warm them up.
GPU_BOUND = {"gpt2_pretrain", "llama_finetune", "gnn_train", "weight_prefetch", "stream_phases"}
WARM_UP_LIMIT = 36 << 30  # Keeps one worker's cache from starving the others.
# The three allocators try these side by side, so they must fit three times.
UNDER_A_LIMIT = {"llama_generate", "llama_lora", "detection_train"}
STARTED = time.monotonic()


def log(text: str) -> None:
    print(f"{time.monotonic() - STARTED:5.0f} s  {text}", file=sys.stderr)


def rotated(items: list[str], places: int) -> list[str]:
    return items[places % len(items) :] + items[: places % len(items)]


def start_workers(names: Iterable[str] = worker.SETTINGS) -> Workers:
    context = multiprocessing.get_context("spawn")
    return {name: ProcessPoolExecutor(1, context, worker.choose_allocator, (name,)) for name in names}


def warm_up(workers: Workers, jobs: list[str]) -> None:
    """All workers at once, each starting at another job so that the large ones seldom meet."""
    runs: dict[tuple[str, str], Future[bool]] = {}
    for position, (allocator, process) in enumerate(workers.items()):
        for job in rotated(jobs, position * len(jobs) // len(workers)):
            steps = 3 if job in GPU_BOUND else None
            runs[allocator, job] = process.submit(worker.completes, job, steps=steps, limit=WARM_UP_LIMIT)
    for allocator, job in [key for key, run in runs.items() if not run.result()]:
        log(f"{job} {allocator}: warming up again, alone")
        workers[allocator].submit(worker.completes, job).result()
    log("warmed up")


def try_tight_limit(workers: Workers, job: str) -> dict[str, Any]:
    limit = int(1.01 * workers["vralloc"].submit(worker.live_peak, job).result())
    runs = {name: process.submit(worker.completes, job, limit=limit) for name, process in workers.items()}
    completes = {name: run.result() for name, run in runs.items()}
    log(f"{job} completes under a tight limit: {completes}")
    return {"bytes": limit, "completes": completes}


def on_all(team: list[ProcessPoolExecutor], call: Callable[..., Answer], *arguments: Any) -> list[Answer]:
    """At once, since ranks wait for each other."""
    return [running.result() for running in [process.submit(call, *arguments) for process in team]]


def take_turns(teams: Teams, job: str, first: int) -> report.Round:
    """Who goes first keeps changing. The first step is not timed."""
    totals = dict.fromkeys(teams, 0.0)
    for step in itertools.count():
        times = {name: on_all(teams[name], worker.next_step_ms, job) for name in rotated(list(teams), first + step)}
        if any(None in each for each in times.values()):
            break
        for name, each in times.items():
            totals[name] += max(ms or 0 for ms in each) if step else 0
    return {name: {"ms": round(totals[name], 3), "ranks": on_all(teams[name], worker.finish, job)} for name in teams}


def side_by_side(teams: Teams, jobs: list[str], args: argparse.Namespace) -> None:
    machine = on_all(next(iter(teams.values())), worker.describe_machine)[0]
    rounds: dict[str, report.Job] = {job: [] for job in jobs}
    for round_, job in itertools.product(range(args.rounds), jobs):
        rounds[job].append(take_turns(teams, job, round_))
        log(f"{job}: { {name: run['ms'] for name, run in rounds[job][-1].items()} }")
        save(args.results, "jobs", job, {**machine, "rounds": rounds[job]})


def measure(args: argparse.Namespace) -> None:
    workers = start_workers()
    warm_up(workers, args.jobs)
    for job in UNDER_A_LIMIT.intersection(args.jobs):
        save(args.results, "limits", job, try_tight_limit(workers, job))
    # The speed of a shared host differs between cores, and drifts over seconds.
    for process in workers.values():
        process.submit(worker.pin_to, max(os.sched_getaffinity(0))).result()
    side_by_side({name: [process] for name, process in workers.items()}, args.jobs, args)


def sharded(args: argparse.Namespace) -> None:
    ranks = [start_workers(), start_workers()]
    teams = {name: [workers[name] for workers in ranks] for name in worker.SETTINGS}
    with tempfile.TemporaryDirectory() as folder:
        joining = [
            process.submit(worker.join_two_ranks, rank, Path(folder, name))
            for name, team in teams.items()
            for rank, process in enumerate(team)
        ]
        for each in joining:
            each.result()
        side_by_side(teams, ["fsdp2"], args)
        for team in teams.values():
            on_all(team, worker.leave_ranks)


def pinned(args: argparse.Namespace) -> None:
    teams = {name: [process] for name, process in start_workers(worker.PINNED_SETTINGS).items()}
    for starting in [team[0].submit(worker.describe_machine) for team in teams.values()]:
        starting.result()
    side_by_side(teams, report.PINNED_JOBS, args)


def publish(args: argparse.Namespace) -> None:
    report.publish(json.loads(args.results.read_text()), HERE.parents[1] / "docs" / "python.md")


def save(path: Path, part: str, job: str, figures: dict[str, Any]) -> None:
    results = json.loads(path.read_text()) if path.exists() else {"jobs": {}, "limits": {}}
    results[part][job] = figures
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(results, separators=(",", ":")) + "\n")
    partial.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default=HERE / "results.json")
    commands = parser.add_subparsers(required=True)
    jobs = report.STREAM_JOBS + report.MAIN_JOBS

    command = commands.add_parser("measure", help="run the training and generation jobs")
    command.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    command.add_argument("--rounds", type=int, default=3)
    command.set_defaults(run=measure)

    for name, run, what in (("fsdp2", sharded, "FSDP2 on two ranks"), ("pinned", pinned, "jobs that pin memory")):
        command = commands.add_parser(name, help=f"run {what}")
        command.add_argument("--rounds", type=int, default=2)
        command.set_defaults(run=run)

    commands.add_parser("publish", help="write the tables of docs/python.md").set_defaults(run=publish)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
