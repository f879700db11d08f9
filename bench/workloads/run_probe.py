"""Usage: run_probe.py ALLOCATOR PROBE. suite/live.py starts this, with the allocator's environment.

It imports what it needs, prints a line, and leaves the GPU alone until asked. Each line of standard input is a number
of steps to run. The answer is a line of JSON with the figures so far.
"""

import gc
import json
import os
import random
import sys
import time
from itertools import islice
from typing import Any, TextIO

import probes
import survival
import torch

PROBES = probes.PROBES | survival.PROBES

# Importing these takes seconds, which every process can spend at once.
MODELS = {
    "bert": "BertModel",
    "empty": "GPT2LMHeadModel",
    "captures": "LlamaForCausalLM",
}


def move_to_last_core() -> None:
    """Cores of a shared host differ in speed, so every step starts on the same one. The thread is not left pinned,
    since any thread that it started would then compete with it."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    os.sched_setaffinity(0, cores)


def prepare(allocator: str, name: str) -> None:
    if allocator == "vralloc":
        import vralloc.torch

        vralloc.torch.install()
    if model := MODELS.get(name.partition("_")[0]):
        import transformers

        getattr(transformers, model)
    # cuDNN's attention compiles a kernel for each new shape, which would be most of the time.
    torch.backends.cuda.enable_cudnn_sdp(False)
    random.seed(0)
    torch.manual_seed(0)
    gc.freeze()  # A collection that scans the modules would make one step slow.


def serve(name: str, answers: TextIO) -> None:
    steps = PROBES[name]()
    figures: dict[str, Any] = {"step_ms": []}
    print("{}", file=answers)
    for line in sys.stdin:
        move_to_last_core()
        before, start = len(figures["step_ms"]), time.perf_counter()
        for own_figures in islice(steps, int(line)):
            torch.cuda.synchronize()
            end = time.perf_counter()
            figures["step_ms"].append(round(1000 * (end - start), 3))
            figures |= own_figures
            start = end
        if len(figures["step_ms"]) - before < int(line):
            raise RuntimeError(f"{name} has only {len(figures['step_ms'])} steps")
        figures |= {"held_bytes": torch.cuda.max_memory_reserved(), "gpu": torch.cuda.get_device_name()}
        print(json.dumps(figures), file=answers)


def main() -> None:
    allocator, name = sys.argv[1:]
    # Libraries print too, so they get standard error.
    with open(os.dup(1), "w", buffering=1) as answers:
        os.dup2(2, 1)
        prepare(allocator, name)
        serve(name, answers)


if __name__ == "__main__":
    main()
