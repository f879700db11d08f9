"""The sections that run whole PyTorch jobs. Each allocator has one process, and they take single steps in turn."""

import itertools
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from . import job_worker as worker
from .errors import BenchmarkError

MAIN_JOBS = [
    "gpt2_pretrain",
    "llama_generate",
    "resnet_multiscale",
    "llama_lora",
    "moe_train",
    "detection_train",
    "llama_finetune",
    "gnn_train",
]
STREAM_JOBS = ["weight_prefetch", "stream_phases"]
SECTIONS = {"jobs": STREAM_JOBS + MAIN_JOBS, "fsdp2": ["fsdp2"], "pinning": ["data_loader", "activation_offload"]}
# The GPU's work hides the planning of kernels for new shapes in these, so a few steps warm them up.
GPU_BOUND = {"gpt2_pretrain", "llama_finetune", "gnn_train", *STREAM_JOBS}
WARM_UP_LIMIT = 36 << 30  # Keeps one worker's cache from starving the others.
# The three allocators try these side by side, so they must fit three times.
UNDER_A_LIMIT = {"llama_generate", "llama_lora", "detection_train"}

Workers = dict[str, ProcessPoolExecutor]
Teams = dict[str, list[ProcessPoolExecutor]]  # Each allocator's ranks.
Answer = TypeVar("Answer")


def rotated(items: list[str], places: int) -> list[str]:
    return items[places % len(items) :] + items[: places % len(items)]


def warm_up(workers: Workers, jobs: list[str]) -> None:
    """All workers at once, each starting at another job so that the large ones seldom meet."""
    runs: dict[tuple[str, str], Future[bool]] = {}
    for position, (allocator, process) in enumerate(workers.items()):
        for job in rotated(jobs, position * len(jobs) // len(workers)):
            steps = 3 if job in GPU_BOUND else None
            runs[allocator, job] = process.submit(worker.completes, job, steps=steps, limit=WARM_UP_LIMIT)
    for allocator, job in [key for key, run in runs.items() if not run.result()]:
        workers[allocator].submit(worker.completes, job).result()


def try_tight_limit(workers: Workers, job: str) -> dict[str, dict[str, Any]]:
    limit = int(1.01 * workers["vralloc"].submit(worker.live_peak, job).result())
    runs = {name: process.submit(worker.completes, job, limit=limit) for name, process in workers.items()}
    return {name: {"limit_bytes": limit, "completes": run.result()} for name, run in runs.items()}


def on_all(team: list[ProcessPoolExecutor], call: Callable[..., Answer], *arguments: Any) -> list[Answer]:
    """At once, since ranks wait for each other."""
    return [running.result() for running in [process.submit(call, *arguments) for process in team]]


def take_turns(teams: Teams, job: str, first: int) -> dict[str, dict[str, Any]]:
    """Who goes first keeps changing. The first step is not timed."""
    totals = dict.fromkeys(teams, 0.0)
    for step in itertools.count():
        times = {name: on_all(teams[name], worker.next_step_ms, job) for name in rotated(list(teams), first + step)}
        if any(None in each for each in times.values()):
            break
        for name, each in times.items():
            totals[name] += max(ms or 0 for ms in each) if step else 0
    return {name: {"ms": round(totals[name], 3), "ranks": on_all(teams[name], worker.finish, job)} for name in teams}


def join_ranks(teams: Teams, stores: Path) -> None:
    ranks = [(name, rank, process) for name, team in teams.items() for rank, process in enumerate(team)]
    for joining in [process.submit(worker.join_two_ranks, rank, stores / name) for name, rank, process in ranks]:
        joining.result()


def run_section(section: str, folder: Path, chosen: Iterable[str], rounds: int) -> tuple[dict[str, Any], str]:
    """The figures by allocator and job, and the GPU's name."""
    jobs = [job for job in SECTIONS[section] if job in chosen]
    names = worker.PINNED_SETTINGS if section == "pinning" else worker.SETTINGS
    figures: dict[str, Any] = {name: {job: {"runs": []} for job in jobs} for name in names}
    if not jobs:
        return figures, ""
    with ExitStack() as stack:

        def start(name: str) -> ProcessPoolExecutor:
            spawn = multiprocessing.get_context("spawn")
            return stack.enter_context(ProcessPoolExecutor(1, spawn, worker.choose_allocator, (name, folder)))

        teams = {name: [start(name) for _ in range(2 if section == "fsdp2" else 1)] for name in names}
        everyone = [process for team in teams.values() for process in team]
        try:
            gpu = on_all(everyone, worker.gpu_name)[0]
            if section == "fsdp2":
                join_ranks(teams, Path(stack.enter_context(tempfile.TemporaryDirectory())))
                stack.callback(on_all, everyone, worker.leave_ranks)
            if section == "jobs":
                workers = dict(zip(teams, everyone, strict=True))
                warm_up(workers, jobs)
                for job in UNDER_A_LIMIT.intersection(jobs):
                    for name, outcome in try_tight_limit(workers, job).items():
                        figures[name][job] |= outcome
                # The speed of a shared host differs between cores, and drifts over seconds.
                on_all(everyone, worker.pin_to, max(os.sched_getaffinity(0)))
            for round_, job in itertools.product(range(rounds), jobs):
                for name, run in take_turns(teams, job, round_).items():
                    figures[name][job]["runs"].append(run)
        except (BrokenExecutor, ImportError, RuntimeError) as error:
            raise BenchmarkError(f"a job failed: {error!r}") from error
    return figures, gpu
