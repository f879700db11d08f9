"""Probes of jobs that sleep, or that share the card. They are run like those of probes.py."""

import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

MIB, GIB = 1 << 20, 1 << 30
Probe = Iterator[dict[str, Any]]


def configure(**options: str | bool) -> None:
    import vralloc

    vralloc.configure(**options)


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


PROBES: dict[str, Callable[[], Probe]] = {
    "sleep": sleep,
    "neighbour_first": neighbour,
    "neighbour_second": neighbour,
}
