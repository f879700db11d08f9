"""Runs jobs in a process that keeps one allocator, so that kernels are loaded and planned once."""

import contextlib
import functools
import gc
import importlib
import itertools
import os
import random
import sys
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    import torch

SETTINGS = {
    "vralloc": {"VRALLOC_TORCH": "1"},
    "torch": {},
    "expandable": {"PYTORCH_ALLOC_CONF": "expandable_segments:True"},
}
# The GPU's memory is vralloc's in all, so that only the pinned allocator differs.
PINNED_SETTINGS = {
    "vralloc pinned": {"VRALLOC_TORCH": "1", "VRALLOC_TORCH_PINNED": "1"},
    "PyTorch's": {"VRALLOC_TORCH": "1"},
    "PyTorch's, registering": {
        "VRALLOC_TORCH": "1",
        "PYTORCH_ALLOC_CONF": "pinned_use_cuda_host_register:True,pinned_num_register_threads:8",
    },
}


class Totals(TypedDict):
    """Of a whole job, in one process."""

    losses: list[float]
    live: int
    reserved: int
    given_back: int  # The driver's own account, as a check on the allocator's.
    pinned: int


def choose_allocator(allocator: str, folder: Path) -> None:
    settings = (SETTINGS | PINNED_SETTINGS)[allocator]
    for name in ("VRALLOC_TORCH", "VRALLOC_TORCH_PINNED", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        os.environ.pop(name, None)
    os.environ.update(settings)
    sys.path[:0] = [str(folder / "workloads"), str(folder / "python")]
    import torch

    if "VRALLOC_TORCH" in settings:
        importlib.import_module("vralloc.torch").install()
    # cuDNN's attention compiles a kernel for each new shape, which would be most of the run.
    torch.backends.cuda.enable_cudnn_sdp(False)


def join_two_ranks(rank: int, store: Path) -> None:
    import torch

    # NCCL refuses two ranks on one GPU unless it takes them for two hosts.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    device = torch.device("cuda", 0)
    torch.distributed.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2, device_id=device)


def leave_ranks() -> None:
    import torch

    torch.distributed.destroy_process_group()


def gpu_name() -> str:
    import torch

    return str(torch.cuda.get_device_name())


def start(job: str) -> Iterator["torch.Tensor"]:
    import torch

    random.seed(0)
    torch.manual_seed(0)
    modules = map(importlib.import_module, ["torch_workloads", "stream_workloads", "framework_workloads"])
    steps: Iterator[torch.Tensor] = next(module.WORKLOADS[job] for module in modules if job in module.WORKLOADS)()
    return steps


def give_memory_back() -> None:
    import torch

    gc.collect()
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def completes(job: str, *, steps: int | None = None, limit: int | None = None) -> bool:
    import torch

    torch.cuda.set_per_process_memory_fraction(min(1.0, limit / torch.cuda.mem_get_info()[1]) if limit else 1.0)
    try:
        deque(itertools.islice(start(job), steps), maxlen=0)
        completed = True
    except torch.OutOfMemoryError:
        completed = False
    torch.cuda.set_per_process_memory_fraction(1.0)
    give_memory_back()
    # What outlives a job is modules and caches, and collections that scan those would add noise.
    gc.freeze()
    return completed


def live_peak(job: str) -> int:
    while next_step_ms(job) is not None:
        pass
    return finish(job)["live"]


def pin_to(core: int) -> None:
    import torch

    torch.set_num_threads(1)
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), {core})


@functools.cache
def in_progress(job: str) -> tuple[Iterator["torch.Tensor"], list[float]]:
    """Its steps to come, and the losses of those taken."""
    return start(job), []


def next_step_ms(job: str) -> float | None:
    """Runs one step and waits for the GPU. After the last it gives None."""
    import torch

    (steps, losses), started = in_progress(job), time.perf_counter()
    if (loss := next(steps, None)) is None:
        return None
    torch.cuda.synchronize()
    elapsed = time.perf_counter() - started
    losses.append(loss.item())
    return round(1000 * elapsed, 3)


def finish(job: str) -> Totals:
    """Ends a job that was run by steps, and empties the caches."""
    import torch

    stats, pinned = torch.cuda.memory_stats(), torch.cuda.host_memory_stats()["allocated_bytes.peak"]
    _, losses = in_progress(job)
    free_after_job = torch.cuda.mem_get_info()[0]
    in_progress.cache_clear()
    give_memory_back()
    given_back = torch.cuda.mem_get_info()[0] - free_after_job
    torch._C._host_emptyCache()
    torch.cuda.reset_peak_host_memory_stats()
    live, reserved = stats["requested_bytes.all.peak"], stats["reserved_bytes.all.peak"]
    return Totals(losses=losses, live=live, reserved=reserved, given_back=given_back, pinned=pinned)
