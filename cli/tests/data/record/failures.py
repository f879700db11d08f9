"""Records real out-of-memory failures and a profiler trace in the current folder. It needs an idle GPU."""

import contextlib
import gzip
import json
import lzma
import pickle
from collections.abc import Iterator
from pathlib import Path

import torch
from crash import with_short_paths
from train import VOCABULARY, build_model, step

CARD = torch.cuda.mem_get_info()[1]


@contextlib.contextmanager
def dump_at_failure(name: str, has_history: bool) -> Iterator[None]:
    torch.cuda.empty_cache()
    torch.cuda.memory._record_memory_history(
        "all" if has_history else None, stacks="python", clear_history=True
    )
    try:
        yield
    except torch.OutOfMemoryError:
        snapshot = with_short_paths(torch.cuda.memory._snapshot())
        Path(f"{name}.pickle.xz").write_bytes(lzma.compress(pickle.dumps(snapshot)))
        print(json.dumps({name: {"held_bytes": torch.cuda.memory_reserved()}}))
    torch.cuda.memory._record_memory_history(None)


def too_large_a_batch() -> None:
    """Each layer keeps about 60 KiB a token, so the forward pass fills the card about halfway through."""
    model = build_model(1024, 24)
    step(
        model,
        [],
        torch.randint(VOCABULARY, (CARD // (12 * 60 << 20), 1024), device="cuda"),
    )


def profile_a_leak() -> None:
    """Keeps 4 MiB a step, and ends with a request that cannot fit."""
    torch.cuda.empty_cache()
    model, kept = build_model(128, 1), []
    momenta = [torch.zeros_like(weights) for weights in model.parameters()]
    schedule = torch.profiler.schedule(wait=0, warmup=2, active=10, repeat=1)
    with torch.profiler.profile(schedule=schedule, profile_memory=True) as profiler:
        for number in range(12):
            if number == 2:
                torch.cuda.reset_peak_memory_stats()
            step(model, momenta, torch.randint(VOCABULARY, (8, 256), device="cuda"))
            with torch.profiler.record_function("keep_outputs"):
                kept.append(torch.zeros(1 << 20, device="cuda"))
            if number == 11:
                with contextlib.suppress(torch.OutOfMemoryError):
                    torch.empty(1 << 40, dtype=torch.uint8, device="cuda")
            profiler.step()
    figures = {
        "peak_live_bytes": torch.cuda.max_memory_allocated(),
        "peak_held_bytes": torch.cuda.max_memory_reserved(),
    }
    print(json.dumps({"profiler": figures}))
    profiler.export_chrome_trace("profiler.json")
    trace = json.loads(Path("profiler.json").read_text())
    trace.pop("host_name", None)
    Path("profiler.json.gz").write_bytes(
        gzip.compress(json.dumps(trace, indent=1).encode())
    )


if __name__ == "__main__":
    with dump_at_failure("first-step", has_history=True):
        too_large_a_batch()
    with dump_at_failure("no-history", has_history=False):
        too_large_a_batch()
    profile_a_leak()
