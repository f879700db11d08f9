"""Which allocator is asked what, for each section that the harness measures."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .allocators import DEVICE, PINNED, PRELOADED

MIB = 1 << 20
PASSES = 4
CHURN_THREADS = (1, 8)
TIGHT_FACTORS = (1.02, 1.01)
LIVE_COUNTS = (1_000, 10_000, 100_000, 1_000_000)
LIVE_PATTERNS = {"newest_blocks_seconds": "replacing recent blocks", "any_block_seconds": "replacing any block"}
PINNED_SIZES = (4096, MIB, 65 * MIB, 300 * MIB)
BANDWIDTH_KINDS = ("kernel", "copy", "memset")
# The blocks whose memory is reused, by their size.
BANDWIDTH_CASES = {"fresh memory": 0, "after 32 MiB blocks": 32 * MIB, "after 1 MiB blocks": MIB}
IDLE_STREAMS = 5000
CACHED_CASES = {
    "simplest": "pair, one stream",
    "streams": "pair, 64 streams in turn",
    "pools": "pair, 64 pools in turn",
    "idle": f"pair, beside {IDLE_STREAMS:,} idle streams",
    "new_peak": "allocation at a new peak",
    "idle_new_peak": f"allocation at a new peak, beside {IDLE_STREAMS:,} idle streams",
}
GROWTH_GIB = 20
BYSTANDER_MIB, BYSTANDER_KERNEL_MS = 16, 400

Traces = dict[str, dict[str, Any]]
# An allocator's name, the case's name in the results, and the request to the harness.
Requests = Iterator[tuple[str, str, str]]


class Plan(NamedTuple):
    """What the user chose to measure."""

    sections: list[str]
    allocators: list[str]
    traces: list[str]
    jobs: list[str]
    baseline: Path | None
    rounds: int


def main_traces(traces: Traces) -> list[str]:
    return [name for name, facts in traces.items() if not facts["extra"]]


def efficiency(traces: Traces, _: Plan) -> Requests:
    for allocator in DEVICE:
        # Announcing captures saves a driver call and changes no placement.
        for trace in () if allocator.name == "vralloc-announcing" else traces:
            yield allocator.name, trace, f"memory {trace}.peak" if allocator.name == "malloc" else f"memory {trace}"


def replay(traces: Traces, _: Plan) -> Requests:
    for allocator in DEVICE:
        # To save time, those that are not rivals run only the main traces.
        for trace in main_traces(traces) if allocator.name in ("vralloc-announcing", "cub", "malloc") else traces:
            # cudaMalloc is slow, and has nothing to warm up.
            part = f"{trace}.prefix 1" if allocator.name == "malloc" else f"{trace} {PASSES}"
            yield allocator.name, trace, f"replay {part}"


def churn(*_: object) -> Requests:
    for allocator in DEVICE:
        for threads in CHURN_THREADS:
            yield allocator.name, str(threads), f"churn {threads}"


def preloaded(traces: Traces, _: Plan) -> Requests:
    for name in (PRELOADED.name, "async"):
        for trace in main_traces(traces):
            yield name, f"memory {trace}", f"memory {trace}"
            yield name, f"replay {trace}", f"replay {trace} {PASSES}"
        for threads in CHURN_THREADS:
            yield name, f"churn {threads}", f"churn {threads}"


def tight(traces: Traces, _: Plan) -> Requests:
    for name in ("vralloc", "expandable", "async"):
        for trace in main_traces(traces):
            for factor in TIGHT_FACTORS:
                yield name, f"{trace} {factor}", f"tight {trace} {int(factor * traces[trace]['peak_live_bytes'])}"


def bandwidth(*_: object) -> Requests:
    for name in ("vralloc", "expandable", "async", "malloc"):
        for case, earlier_block_bytes in BANDWIDTH_CASES.items():
            yield name, case, f"bandwidth {earlier_block_bytes}"


def pinned(*_: object) -> Requests:
    for allocator in PINNED:
        for size in PINNED_SIZES:
            yield allocator.name, str(size), f"pinned {size}"


def scaling(*_: object) -> Requests:
    for name in ("vralloc", "torch", "rmm-pool"):
        yield name, "all", f"scaling {' '.join(map(str, LIVE_COUNTS))}"


def cached(_: Traces, plan: Plan) -> Requests:
    # Making the idle streams is most of the time, and announcing changes nothing there.
    for name, idle_streams in (("vralloc", IDLE_STREAMS), ("vralloc-plain", IDLE_STREAMS), ("vralloc-announcing", 0)):
        yield name, "all", f"cached {idle_streams} {plan.baseline or ''}"
    for name in ("torch", "expandable", "async", "rmm-pool"):
        # Expandable segments reserve a card's worth of addresses for each stream, and would run out.
        yield name, "all", f"cached {0 if name == 'expandable' else IDLE_STREAMS}"


def growth(*_: object) -> Requests:
    # With captures announced a cached call leaves the driver alone, which tells vralloc's locks from the driver's.
    for name in ("vralloc", "vralloc-plain", "vralloc-announcing", "torch", "expandable", "async", "rmm-pool"):
        yield name, "all", f"growth {GROWTH_GIB << 30}"


def bystander(*_: object) -> Requests:
    for name in ("vralloc", "vralloc-plain", "torch", "async"):
        yield name, "all", f"bystander {BYSTANDER_MIB * MIB} {BYSTANDER_KERNEL_MS}"


SECTIONS: dict[str, Callable[[Traces, Plan], Requests]] = {
    section.__name__: section
    for section in (efficiency, replay, tight, preloaded, churn, cached, growth, bystander, scaling, bandwidth, pinned)
}
ON_TRACES = ("efficiency", "replay", "tight", "preloaded")
# These time a cold pass.
WAIT_FOR_WIPE = ("efficiency", "replay", "preloaded")
# These measure no set-up, so a peer can empty its cache and keep its process, which saves most of their time.
# Beside such processes RMM's arena can fail to get the card, so no section that measures it is here.
PEERS_STAY = ("tight", "bandwidth")
