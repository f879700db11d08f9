"""The measure stage: runs sections, and notes the setting of each."""

import json
import os
import re
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import Any

from . import jobs, live, sections, shortage, simulate, traces
from .allocators import ALLOCATORS
from .build import PACKAGE_LIBRARY
from .errors import BenchmarkError
from .merge import Data, empty
from .runner import Runner
from .sections import Plan

GROUPS = {
    "traces": list(sections.ON_TRACES),
    "probes": [name for name in sections.SECTIONS if name not in sections.ON_TRACES],
    "live": [*live.SECTIONS, *jobs.SECTIONS, shortage.SECTION],
    "simulated": list(simulate.SECTIONS),
}
SECTIONS = [name for group in GROUPS.values() for name in group]
GROUPS["gpu"] = [name for name in SECTIONS if name not in simulate.SECTIONS]


def first_match(pattern: str, path: str) -> str:
    found = Path(path).exists() and re.search(pattern, Path(path).read_text())
    return found[1] if found else "unknown"


def describe_machine(gpu: str) -> dict[str, Any]:
    return {
        "gpu": gpu,
        "driver": first_match(r"\s(\d+\.\d+[\d.]*)\s", "/proc/driver/nvidia/version"),
        "cpu": first_match(r"model name\s*: (.*)", "/proc/cpuinfo"),
        "cores": len(os.sched_getaffinity(0)),
    }


class Benchmark:
    def __init__(self, folder: Path, scratch: Path, plan: Plan) -> None:
        self._folder, self._scratch, self._plan = folder, scratch, plan
        self._runner = Runner(folder / "bin", scratch)
        self._live = live.Live(folder, plan.sections, plan.allocators)
        self._facts: sections.Traces = {}
        self._versions = json.loads((folder / "versions.json").read_text())

    def measure(self, section: str) -> Data:
        """Results that hold this section alone, or nothing if the plan leaves it nothing to do."""
        if section in simulate.SECTIONS:
            figures, machine = self._simulate(section), None
        elif section in live.SECTIONS:
            figures, machine = self._run_live(section), describe_machine(self._live.gpu)
        elif section in jobs.SECTIONS:
            self._check_package()
            figures, gpu = jobs.run_section(section, self._folder, self._plan.jobs, self._plan.rounds)
            machine = describe_machine(gpu)
        elif section == shortage.SECTION:
            self._check_package()
            figures, gpu = shortage.run_section(self._folder, self._plan.jobs, self._plan.allocators)
            machine = describe_machine(gpu)
        else:
            figures, machine = self._run_harness(section), describe_machine(self._runner.gpu)
        if not any(figures.values()):
            return empty()
        setting = {"machine": machine, "versions": self._versions, "options": os.environ.get("VRALLOC_CONF", "")}
        return {"traces": self._facts, "settings": {section: setting}, "sections": {section: figures}}

    def close(self) -> None:
        self._live.close()

    def _check_package(self) -> None:
        if "vralloc" in self._plan.allocators and not (self._folder / PACKAGE_LIBRARY).exists():
            raise BenchmarkError(f"{self._folder} lacks the Python package: build it with vralloc and torch")

    def _run_live(self, section: str) -> dict[str, Any]:
        self._check_package()
        return self._live.run_section(section, self._plan.rounds)

    def _simulate(self, section: str) -> dict[str, Any]:
        names = self._plan.traces if "vralloc" in self._plan.allocators else []
        return simulate.run_section(section, self._folder / "bin/vralloc-command", names)

    def _run_harness(self, section: str) -> dict[str, Any]:
        if section in sections.ON_TRACES and not self._facts:
            names = [name for name in self._plan.traces if name in traces.bundled()]
            with ProcessPoolExecutor() as pool:
                self._facts = dict(zip(names, pool.map(traces.pack, names, repeat(self._scratch)), strict=True))
        every = sections.SECTIONS[section](self._facts, self._plan)
        requests = [request for request in every if request[0] in self._plan.allocators]
        for name, _, _ in requests:
            if not (self._folder / "bin" / ALLOCATORS[name].program).exists():
                raise BenchmarkError(f"{self._folder} has no program for {name}: build it, or choose --allocators")
        return self._runner.run_section(requests, section in sections.WAIT_FOR_WIPE, section in sections.PEERS_STAY)
