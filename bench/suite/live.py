"""The sections that run the PyTorch jobs of workloads/probes.py and survival.py, in a process for each allocator."""

import os
import random
import sys
from collections.abc import Iterable
from itertools import cycle, permutations
from pathlib import Path
from typing import Any, NamedTuple

from .allocators import ALLOCATORS, PYTORCH
from .errors import BenchmarkError
from .worker import Worker, close_all, environment

CONTESTANTS = ("vralloc", *PYTORCH)
# Long enough for six processes to compile a model at once.
PATIENCE_SECONDS = 180

Job = tuple[str, str]  # An allocator's name, and a probe's.


class Section(NamedTuple):
    probes: tuple[str, ...]
    warm_up: int  # Steps that load or compile, and are not compared. All processes run them at once, to save time.
    in_turn: int  # Steps that they then take in turns, so that a change in the host's speed reaches them alike.
    alone: bool = False  # Each process has the card to itself.
    large: bool = False  # The peaks do not fit side by side on 80 GB, so the processes also warm up one at a time.
    # Each probe's one allocator, if the probes are compared with each other. Otherwise all run each.
    allocators: tuple[str, ...] = ()


SECTIONS = {
    "bert_serve": Section(("bert_serve",), 1, 149),
    "empty_cache": Section(("empty_cache",), 2, 10, large=True),
    "captures": Section(("captures_small", "captures_larger"), 35, 6),
    "full_card": Section(("full_card",), 1, 0, alone=True),
    "sleep": Section(("sleep",), 6, 0, allocators=("vralloc",)),
    "neighbours": Section(("neighbour_first", "neighbour_second"), 1, 4, large=True, allocators=("vralloc",) * 2),
}


class Live:
    """Importing PyTorch is slow, so the processes of all the chosen sections start together, and wait idle."""

    def __init__(self, folder: Path, sections: Iterable[str], allocators: list[str]) -> None:
        self._folder = folder
        self._names = [name for name in CONTESTANTS if name in allocators]
        self._to_start = [job for section in sections if section in SECTIONS for job in self._jobs(section)]
        self._workers: dict[Job, Worker] = {}
        self._figures: dict[Job, dict[str, Any]] = {}
        self.gpu = ""

    def run_section(self, section: str, rounds: int = 1) -> dict[str, Any]:
        """Every round has new processes, so an allocator's costs recur and noise does not. A step's best time counts."""
        jobs = self._jobs(section)
        figures: dict[str, Any] = {name: {} for name, _ in jobs}
        for round_ in range(rounds if SECTIONS[section].in_turn else 1):
            self._start(jobs if round_ else self._to_start)
            self._to_start = []
            for group in [[job] for job in jobs] if SECTIONS[section].alone else [jobs]:
                self._run(SECTIONS[section], group)
            for name, probe in jobs:
                newest = self._figures.pop((name, probe))
                figures[name][probe] = best_steps(figures[name].get(probe, newest), newest)
        return figures

    def close(self) -> None:
        close_all(list(self._workers.values()))

    def _jobs(self, section: str) -> list[Job]:
        probes, allocators = SECTIONS[section].probes, SECTIONS[section].allocators
        if allocators:
            return [job for job in zip(allocators, probes, strict=True) if job[0] in self._names]
        return [(name, probe) for probe in probes for name in self._names]

    def _start(self, jobs: list[Job]) -> None:
        for name, probe in jobs:
            variables = environment(ALLOCATORS[name])
            variables.pop("VRALLOC_TORCH", None)  # It would put an installed vralloc under the peers too.
            paths = [str(self._folder / "python"), variables.get("PYTHONPATH")]
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
            # By default each process would start a compiler for every core.
            variables["TORCHINDUCTOR_COMPILE_THREADS"] = "3"
            command = [sys.executable, str(self._folder / "workloads/run_probe.py"), name, probe]
            self._workers[name, probe] = Worker(command, variables, self._folder)
        for job in jobs:
            self._read(job)

    def _run(self, section: Section, jobs: list[Job]) -> None:
        for group in [[job] for job in jobs] if section.large else [jobs]:
            self._step(group, section.warm_up)
        by_probe = [[job for job in jobs if job[1] == probe] for probe in section.probes]
        for rivals in [jobs] if section.allocators else by_probe:
            # The order changes, since a step may be slowed by what the one before it left to the driver.
            every_order = list(permutations(rivals))
            orders = cycle(random.Random(0).sample(every_order, len(every_order)))
            for _ in range(section.in_turn):
                for job in next(orders):
                    self._step([job], 1)
        close_all([self._workers.pop(job) for job in jobs])

    def _step(self, jobs: list[Job], steps: int) -> None:
        healthy = [job for job in jobs if "error" not in self._figures[job]]
        for job in healthy:
            self._workers[job].send(str(steps))
        for job in healthy:
            self._read(job)

    def _read(self, job: Job) -> None:
        """A failure is a result too, and the others go on."""
        try:
            self._figures[job] = self._workers[job].read(PATIENCE_SECONDS)
            self.gpu = self._figures[job].pop("gpu", self.gpu)
        except BenchmarkError as error:
            print(f"{job[0]} failed at {job[1]}: {error}", file=sys.stderr)
            self._figures[job] = {"error": str(error)}


def best_steps(earlier: dict[str, Any], newest: dict[str, Any]) -> dict[str, Any]:
    for figures in (earlier, newest):
        if "error" in figures:
            return figures
    return newest | {"step_ms": list(map(min, earlier["step_ms"], newest["step_ms"]))}
