"""Probes of jobs that are short of memory, or that share the card. They are run like those of probes.py."""

import contextlib
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any
from unittest import mock

import torch
import torch_workloads

MIB, GIB = 1 << 20, 1 << 30
Probe = Iterator[dict[str, Any]]
# Each job's name in torch_workloads.py, and the MiB that it gets when it is short of memory.
JOBS = {"gpt2": ("gpt2_pretrain", 25_000), "llama": ("llama_finetune", 28_000)}
FILLER = (
    "import sys, torch; kept = torch.empty(torch.cuda.mem_get_info()[0] - int(sys.argv[1]), dtype=torch.uint8, "
    "device='cuda'); print(flush=True); sys.stdin.read()"
)


def configure(**options: str | bool) -> None:
    import vralloc

    vralloc.configure(**options)


def training(name: str) -> Probe:
    """Gives each step's loss, and the most that had overflowed during it."""
    losses, overflows, held = [], [], 0
    for loss in torch_workloads.WORKLOADS[name]():
        losses.append(loss.item())
        held = max(held, torch.cuda.max_memory_reserved())
        stats = sys.modules["vralloc"].memory_stats() if "vralloc" in sys.modules else {}
        overflows.append(stats.get("peak_overflow_bytes", 0))
        torch.cuda.reset_peak_memory_stats()
        yield {"losses": losses, "overflow_bytes": overflows, "peak_held_bytes": held}


def recomputing(model: Any, *arguments: Any, train: Callable[..., Any] = torch_workloads.train) -> Any:
    model.gradient_checkpointing_enable()
    return train(model, *arguments)


def short_of_memory(job: str, remedy: str) -> Probe:
    """With the remedies `room` and `unused` it has the whole card, and with the latter overflow is on."""
    name, mib = JOBS[job]
    if remedy in ("unused", "overflow"):
        configure(overflow="16GiB")
    if remedy not in ("room", "unused"):
        torch.cuda.set_per_process_memory_fraction((mib + 1) * MIB / torch.cuda.mem_get_info()[1])
    with contextlib.ExitStack() as stack:
        if remedy == "save_on_cpu":
            stack.enter_context(torch.autograd.graph.save_on_cpu(pin_memory=True))
        if remedy == "recompute":
            stack.enter_context(mock.patch.object(torch_workloads, "train", recomputing))
        yield from training(name)


def filled_card(left: int = 22 * GIB) -> Probe:
    """Another process leaves gpt2_pretrain less than it needs."""
    configure(overflow="16GiB")
    command, plain = [sys.executable, "-c", FILLER, str(left)], os.environ | {"VRALLOC_TORCH": "0"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=plain) as filler:
        if not (filler.stdout and filler.stdout.readline()):
            raise RuntimeError("the other process could not fill the card")
        for figures in islice(training("gpt2_pretrain"), 4):
            yield figures | {"room_bytes": left}


def sleep(total: int = 8 * GIB) -> Probe:
    """A pool of tensors from 1 to 128 MiB sleeps and wakes, and as much is copied to pinned memory and back."""
    import vralloc

    pool, tensors, left = vralloc.Pool(), [], total
    with pool.use():
        while left:
            tensors.append(torch.full((min(left, random.randint(1, 128) * MIB),), 7, dtype=torch.uint8, device="cuda"))
            left -= tensors[-1].numel()
    on_device = torch.empty(total, dtype=torch.uint8, device="cuda")
    pinned = torch.empty(total, dtype=torch.uint8, pin_memory=True)
    actions: dict[str, Callable[[], object]] = {
        "sleep_ms": pool.sleep,
        "wake_ms": pool.wake,
        "copy_out_ms": partial(pinned.copy_, on_device),
        "copy_in_ms": partial(on_device.copy_, pinned),
    }
    times: dict[str, list[float]] = {name: [] for name in actions}
    while True:
        torch.cuda.empty_cache()  # Training loops do, and it must not slow the next sleep.
        for name, action in actions.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            action()
            torch.cuda.synchronize()
            times[name].append(round(1000 * (time.perf_counter() - start), 1))
        if not all(tensor.min() == 7 == tensor.max() for tensor in tensors):
            raise RuntimeError("a tensor changed in its sleep")
        yield times


def neighbour(share: float = 0.7) -> Probe:
    """Each step fills that share of the card, and leaves it all in the cache."""
    configure(neighbours=True)
    count = int(share * torch.cuda.mem_get_info()[1] / GIB)
    while True:
        tensors = [torch.ones(GIB, dtype=torch.uint8, device="cuda") for _ in range(count)]
        del tensors
        yield {"live_bytes": count * GIB}


REMEDIES = ("room", "unused", "overflow", "save_on_cpu", "recompute")
PROBES: dict[str, Callable[[], Probe]] = {
    **{f"{job}_{remedy}": partial(short_of_memory, job, remedy) for job in JOBS for remedy in REMEDIES},
    "filled_card": filled_card,
    "sleep": sleep,
    "neighbour_first": neighbour,
    "neighbour_second": neighbour,
}
