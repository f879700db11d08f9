"""Times CuPy under vralloc and under its own pool, and prints a Markdown table.

The two take turns in one process, in short batches, so changes in the host's speed reach both alike.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import cupy
import vralloc.cupy

CALLS = 500

Batch = Callable[[], None]


def allocate() -> None:
    for _ in range(CALLS):
        cupy.cuda.alloc(4096)


def empty() -> None:
    for _ in range(CALLS):
        cupy.empty(1024, cupy.float32)


def mixed_sizes() -> Batch:
    """Each call replaces one of 64 live arrays, with a size from 256 bytes to 4 MiB."""
    draw = random.Random(0)
    steps = [(draw.randrange(64), int(2 ** draw.uniform(8, 22))) for _ in range(CALLS)]

    def batch() -> None:
        live = [None] * 64
        for place, size in steps:
            live[place] = cupy.empty(size, cupy.uint8)

    return batch


def on_small_array(operation: Callable[[Any], Any]) -> Batch:
    array = cupy.ones(1024, cupy.float32)

    def batch() -> None:
        for _ in range(CALLS):
            operation(array)

    return batch


def microseconds_a_call(batch: Batch, allocator: Any) -> float:
    cupy.cuda.set_allocator(allocator)
    cupy.cuda.runtime.deviceSynchronize()
    start = time.perf_counter()
    batch()
    return (time.perf_counter() - start) / CALLS * 1e6


def compare(batch: Batch, ours: Any, theirs: Any, rounds: int) -> str:
    our_times: list[float] = []
    their_times: list[float] = []
    turns = [(ours, our_times), (theirs, their_times)]
    for allocator, _ in turns * 3:
        microseconds_a_call(batch, allocator)
    for _ in range(rounds):
        turns.reverse()
        for allocator, times in turns:
            times.append(microseconds_a_call(batch, allocator))
    ratios = [a / b for a, b in zip(our_times, their_times, strict=True)]
    low, middle, high = statistics.quantiles(ratios)
    medians = f"{statistics.median(our_times):.2f} | {statistics.median(their_times):.2f}"
    return f"{medians} | {middle:.2f} ({low:.2f} to {high:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help="batches of each (100)")
    rounds = parser.parse_args().rounds
    theirs = cupy.cuda.MemoryPool().malloc
    vralloc.cupy.install()
    ours = cupy.cuda.get_allocator()
    cases = {
        "`cupy.cuda.alloc`": allocate,
        "`cupy.empty`": empty,
        "`cupy.empty`, mixed sizes": mixed_sizes(),
        "`x * 2 + 1`": on_small_array(lambda x: x * 2 + 1),
    }
    streams = {"default": cupy.cuda.Stream.null, "own": cupy.cuda.Stream()}
    print(f"{vralloc.device_info().name}, CuPy {cupy.__version__}, {rounds} rounds\n")
    print("| µs a call | Stream | vralloc | CuPy's pool | Ratio (quartiles) |")
    print("|---|---|--:|--:|--:|")
    for name, batch in cases.items():
        for kind, stream in streams.items():
            with stream:
                print(f"| {name} | {kind} | {compare(batch, ours, theirs, rounds)} |")


if __name__ == "__main__":
    main()
