"""Gives each allocator's harness its turn on the GPU."""

import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .allocators import ALLOCATORS, PRELOADED
from .errors import BenchmarkError
from .worker import Worker, close_all, environment

# The driver wipes released memory in the background, and an allocation that needs it waits. An H100 wiped
# about 290 GB a second.
WIPED_BYTES_PER_SECOND = 250e9


class Runner:
    """The processes of one case start together, which is quicker, and take turns."""

    def __init__(self, programs: Path, trace_folder: Path) -> None:
        self._programs, self._trace_folder = programs, trace_folder
        self._workers: dict[str, Worker] = {}
        self._wiped_at = 0.0
        self.gpu = ""

    def run_section(
        self, requests: Iterable[tuple[str, str, str]], waits_for_wipe: bool = False, peers_stay: bool = False
    ) -> dict[str, Any]:
        """Every measurement has a new process, unless `peers_stay`. vralloc's always has: it learns from a job."""
        cases: dict[str, dict[str, str]] = {}
        figures: dict[str, Any] = {}
        for name, case, request in requests:
            cases.setdefault(case, {})[name] = request
            figures[name] = {}
        try:
            for case, request_of in cases.items():
                self._start([name for name in request_of if name not in self._workers])
                for name, request in request_of.items():
                    if waits_for_wipe:
                        time.sleep(max(0, self._wiped_at - time.monotonic()))
                    figures[name][case] = self._ask(name, request)
                reusable = [name for name in request_of if peers_stay and ALLOCATORS[name].can_start_afresh]
                self._end([name for name in request_of if name not in reusable or "error" in figures[name][case]])
        finally:
            self._end(list(self._workers))
        return figures

    def _start(self, names: list[str]) -> None:
        for name in names:
            allocator = ALLOCATORS[name]
            command = [str(self._programs / allocator.program), name]
            if allocator == PRELOADED:
                command = [str(self._programs / "vralloc-command"), "run", "--", command[0], "async"]
            self._workers[name] = Worker(command, environment(allocator), self._trace_folder)
        for name in names:
            try:
                self.gpu = self._workers[name].read()["gpu"]
            except BenchmarkError as error:
                raise BenchmarkError(f"cannot start {name}: {error}") from error

    def _end(self, names: list[str]) -> None:
        close_all([self._workers.pop(name) for name in names])

    def _ask(self, name: str, request: str) -> dict[str, Any]:
        """A failure is a result too."""
        try:
            figures = self._workers[name].ask(request)
        except BenchmarkError as error:
            print(f"{name} failed at '{request}': {error}", file=sys.stderr)
            return {"error": str(error)}
        self._wiped_at = time.monotonic() + figures.get("held_bytes", 0) / WIPED_BYTES_PER_SECOND
        return figures
