"""Generates traces with shapes that no recorded job has. It needs no GPU.

Usage:
    python shapes.py NAME [key=value...] > trace.csv
    python shapes.py server streams=8 seed=2 > trace.csv
"""

import argparse
import heapq
import math
import random
import sys
from collections import deque
from collections.abc import Callable

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


class Trace:
    def __init__(self) -> None:
        self.rows = ["op,id,bytes,stream"]
        self._blocks = 0

    def alloc(self, size: float, stream: int = 0) -> int:
        self._blocks += 1
        self.rows.append(f"alloc,{self._blocks},{max(1, int(size))},{stream}")
        return self._blocks

    def free(self, *blocks: int) -> None:
        self.rows += (f"free,{block},," for block in blocks)


def log_uniform(least: float, most: float) -> float:
    return math.exp(random.uniform(math.log(least), math.log(most)))


def server(trace: Trace, streams: int = 1, requests: int = 20000, in_flight: int = 64, cached: int = 500) -> None:
    """Requests of any size and lifetime on random streams, and a cache that outlives them."""
    running: list[tuple[float, list[int]]] = []
    cache: list[int] = []
    for now in range(requests):
        stream = random.randrange(streams)
        while running and running[0][0] <= now:
            trace.free(*heapq.heappop(running)[1])
        size = log_uniform(4 * KIB, 64 * MIB)
        blocks = [trace.alloc(size, stream), trace.alloc(size / 4, stream)]
        for temporary in (size * 2, 512):
            trace.free(trace.alloc(temporary, stream))
        heapq.heappush(running, (now + random.expovariate(1 / in_flight), blocks))
        if random.random() < 0.05:
            cache.append(trace.alloc(log_uniform(64 * KIB, 16 * MIB), stream))
            if len(cache) > cached:
                trace.free(cache.pop(random.randrange(len(cache))))


def round_robin(trace: Trace, streams: int = 32, requests: int = 5000, mib: int = 20, in_flight: int = 4) -> None:
    """Each request takes the next stream of a pool, as torch.cuda.Stream() does."""
    results: deque[int] = deque()
    trace.alloc(GIB)
    for request in range(requests):
        stream, size = 1 + request % streams, random.uniform(0.5, 1) * mib * MIB
        last = trace.alloc(size, stream)
        for _ in range(4):
            result = trace.alloc(size, stream)
            trace.free(trace.alloc(4096, stream), last)
            last = result
        results.append(last)
        if len(results) > in_flight:
            trace.free(results.popleft())


def phases(trace: Trace, gib: int = 40, percent_kept: int = 5, large_mib: int = 512) -> None:
    """Blocks of 1 to 4 MiB, of which a few survive; then large blocks up to the same peak."""
    blocks, live = [], 0.0
    while live < gib * GIB:
        size = log_uniform(1.01 * MIB, 4 * MIB)
        blocks.append((trace.alloc(size), size))
        live += size
    for block, size in blocks:
        if random.random() * 100 >= percent_kept:
            trace.free(block)
            live -= size
    while (live := live + large_mib * MIB) < gib * GIB:
        trace.alloc(large_mib * MIB)


SHAPES: dict[str, Callable[..., None]] = {"server": server, "round_robin": round_robin, "phases": phases}
# The shape and the settings behind each file of traces/shapes.
BUNDLED: dict[str, tuple[str, dict[str, int]]] = {
    "server_32": ("server", {"streams": 32}),
    "server_128": ("server", {"streams": 128}),
    "server_500": ("server", {"streams": 500}),
    "round_robin": ("round_robin", {}),
    "phases": ("phases", {}),
    "phases_56": ("phases", {"gib": 56}),
}


def generate(shape: str, seed: int = 1, **settings: int) -> str:
    random.seed(seed)
    SHAPES[shape](trace := Trace(), **settings)
    return "\n".join(trace.rows) + "\n"


def setting(text: str) -> tuple[str, int]:
    key, value = text.split("=")
    return key, int(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("settings", nargs="*", type=setting, metavar="key=value")
    args = parser.parse_args()
    sys.stdout.write(generate(args.shape, **dict(args.settings)))


if __name__ == "__main__":
    main()
