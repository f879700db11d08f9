"""Profiles a job that keeps 4 MiB a step and ends with a request that cannot fit. It runs no kernel."""

import contextlib
import gzip
import json
from pathlib import Path

import torch


def block(mib: int) -> torch.Tensor:
    return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")


def step(number: int) -> torch.Tensor:
    activations = [block(10 + (number + layer) % 3) for layer in range(6)]
    with torch.profiler.record_function("keep_outputs"):
        output = block(4)
    del activations
    return output


weights, kept = block(100), []
schedule = torch.profiler.schedule(wait=0, warmup=2, active=10, repeat=1)
with torch.profiler.profile(schedule=schedule, profile_memory=True) as profiler:
    for number in range(12):
        kept.append(step(number))
        if number == 11:
            with contextlib.suppress(torch.OutOfMemoryError):
                block(1 << 20)
        profiler.step()
live, held = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
print(json.dumps({"peak_live_bytes": live, "peak_held_bytes": held}))
profiler.export_chrome_trace("profiler.json")
Path("profiler.json.gz").write_bytes(gzip.compress(Path("profiler.json").read_bytes()))
