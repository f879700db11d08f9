"""The section on jobs that do not fit: workloads/shortage.py under vralloc, and with the usual remedies."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .allocators import ALLOCATORS
from .errors import BenchmarkError
from .worker import Worker, environment

SECTION = "shortage"
SIDES = ("vralloc", "expandable")
PATIENCE_SECONDS = 120
OFFLOADS = ["save_on_cpu", "trl"]
# Each job's cases on each side. The number is the percentage that is short, or of the layers that are recomputed.
PLAN = {
    "prefill": (["parking:10"], ["accelerate:10"]),
    "vit_large": (
        ["fits", *(f"parking:{short}" for short in (5, 10, 20, 30)), "filled:10", "overflow:10"],
        [*(f"recompute:{layers}" for layers in (8, 17, 25, 38, 100)), *OFFLOADS],
    ),
    "gpt2_pretrain": (["fits", "parking:4", "parking:12", "parking:30"], ["recompute:100", "trl"]),
    "llama_finetune": (["fits", "parking:12"], ["recompute:100", *OFFLOADS]),
    "resnet_multiscale": (["fits", "parking:10", "parking:30"], ["trl"]),
    "gnn_train": (["fits", "parking:10", "parking:30"], ["trl"]),
}


def start(folder: Path, name: str, job: str) -> Worker:
    variables = environment(ALLOCATORS[name]) | {"VRALLOC_TORCH": "0"}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder / "python"), variables.get("PYTHONPATH")]))
    return Worker([sys.executable, str(folder / "workloads/shortage.py"), job, name], variables, folder)


def run_section(folder: Path, jobs: Iterable[str], allocators: Iterable[str]) -> tuple[dict[str, Any], str]:
    """The figures by allocator, job and case, and the GPU's name. All load at once, and then run one at a time."""
    names = [name for name in SIDES if name in allocators]
    workers = {(name, job): start(folder, name, job) for job in PLAN if job in jobs for name in names}
    figures: dict[str, Any] = {name: {} for name in names}
    gpu = ""
    for is_loaded in (False, True):
        for (name, job), worker in workers.items():
            cases = figures[name].setdefault(job, {})
            try:
                if not is_loaded:
                    gpu = worker.read(PATIENCE_SECONDS)["gpu"]
                elif "error" not in cases:
                    for case in ("room", *PLAN[job][SIDES.index(name)]):
                        cases[case] = worker.ask(case)
            except BenchmarkError as error:
                cases["error"] = str(error)
            if is_loaded:
                worker.close()
    return figures, gpu
