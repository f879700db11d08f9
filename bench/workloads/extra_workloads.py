"""Jobs other than training, and a recorder of their allocator calls.

    python extra_workloads.py NAME FOLDER

Writes FOLDER/NAME.csv.xz, and FOLDER/NAME.json with the job's wall time.
"""

import argparse
import json
import lzma
import random
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch

# Yields at the end of each step. The first step loads kernels, so it is not timed.
Job = Iterator[None]


class Event(NamedTuple):
    op: str  # alloc, free or step
    address: int = 0
    size: int = 0
    stream: int = 0
    time_us: int = 0


def encoder(width: int, layers: int) -> "torch.nn.Module":
    import torch

    # cuDNN's attention compiles a kernel for each new shape, which would be most of the wall time.
    torch.backends.cuda.enable_cudnn_sdp(False)
    place = {"device": "cuda", "dtype": torch.bfloat16}
    blocks = (
        torch.nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True, **place)
        for _ in range(layers)
    )
    return torch.nn.Sequential(torch.nn.Embedding(32_000, width, **place), *blocks).eval().requires_grad_(False)


def random_request(largest_batch: int) -> "torch.Tensor":
    import torch

    length = max(16, min(1024, int(random.lognormvariate(5.5, 0.7))))
    return torch.randint(32_000, (random.randint(1, largest_batch), length), device="cuda")


def serving() -> Job:
    """An encoder answers batches of random shape. Each result is kept for a random number of requests."""
    import torch

    torch.backends.mha.set_fastpath_enabled(False)
    model = encoder(1536, 8)
    kept: list[tuple[int, torch.Tensor]] = []
    for request in range(400):
        states = model(random_request(64))
        scores = (states[:, -16:] @ model[0].weight.T).float().softmax(-1)
        kept.append((request + random.randint(1, 8), scores))
        kept.append((request + int(random.expovariate(1 / 150)), states.mean(1)))
        kept.append((request + int(random.expovariate(1 / 60)), states))
        scores.argmax(-1).cpu()
        del states, scores
        kept = [(expiry, result) for expiry, result in kept if expiry > request]
        yield


def multistream() -> Job:
    """Four models, each on its own stream. The load shifts from one to the next while the host runs ahead."""
    import torch

    torch.backends.mha.set_fastpath_enabled(False)
    lanes = []
    for width in (512, 1024, 1536, 768):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            lanes.append((stream, encoder(width, 4), deque[torch.Tensor](maxlen=6)))
    for step in range(160):
        busiest = step // 20 % len(lanes)
        for index, (stream, model, recent) in enumerate(lanes):
            with torch.cuda.stream(stream):
                recent.append(model(random_request(256 if index == busiest else 16)))
        yield


def analytics() -> Job:
    """CuPy filters, joins, sorts and groups partitions of random size, over a sliding window."""
    import cupy as cp

    customers = 5_000_000
    discount = cp.random.random(customers, dtype=cp.float32)
    revenue = cp.zeros(customers)
    window: deque[tuple[cp.ndarray, cp.ndarray]] = deque(maxlen=5)

    def ingest(rows: int) -> tuple[cp.ndarray, cp.ndarray]:
        customer = (cp.random.random(rows) ** 2 * customers).astype(cp.int64)
        price = cp.exp(cp.random.random(rows) * 6)
        quantity = (cp.random.random(rows, dtype=cp.float32) * 20).astype(cp.int32)
        wanted = cp.flatnonzero(quantity > random.randint(2, 15))
        customer = customer[wanted]
        return customer, price[wanted] * quantity[wanted] * (1 - discount[customer])

    def group(keys: cp.ndarray, amounts: cp.ndarray) -> tuple[cp.ndarray, cp.ndarray]:
        order = cp.argsort(keys)
        keys, running = keys[order], cp.cumsum(amounts[order])
        ends = cp.flatnonzero(keys[1:] != keys[:-1])
        return keys[ends[1:]], cp.diff(running[ends])

    for _ in range(60):
        window.append(ingest(int(min(150e6, random.lognormvariate(17.3, 0.7)))))
        keys, totals = group(*(cp.concatenate(column) for column in zip(*window, strict=True)))
        revenue[keys] += totals
        cp.sort(totals)[-100:].get()
        yield


def wall_seconds(job: Job, wait_for_gpu: Any) -> float:
    next(job)
    wait_for_gpu()
    start = time.perf_counter()
    deque(job, maxlen=0)
    wait_for_gpu()
    return time.perf_counter() - start


def record_torch(job: Job) -> tuple[float, list[Event]]:
    import torch

    step_mark = 1_234_577  # the history has no marks of its own, so an allocation of this size stands for one

    def marked() -> Job:
        yield next(job)
        for _ in job:
            torch.empty(step_mark, dtype=torch.uint8, device="cuda")
            yield

    torch.manual_seed(0)
    torch.cuda.memory._record_memory_history(context=None, max_entries=5_000_000)
    seconds = wall_seconds(marked(), torch.cuda.synchronize)
    events = []
    for entry in torch.cuda.memory._snapshot()["device_traces"][0]:
        op = {"alloc": "alloc", "free_requested": "free"}.get(entry["action"])
        if op and entry["size"] != step_mark:
            events.append(Event(op, entry["addr"], entry["size"], entry["stream"], entry["time_us"]))
        elif op == "alloc":
            events.append(Event("step"))
    return seconds, events


def record_cupy(job: Job) -> tuple[float, list[Event]]:
    import cupy as cp

    events = []

    class Recorder(cp.cuda.MemoryHook):
        name = "recorder"

        def malloc_postprocess(self, **call: int) -> None:
            if call["mem_ptr"]:
                events.append(Event("alloc", call["mem_ptr"], call["size"]))

        def free_preprocess(self, **call: int) -> None:
            events.append(Event("free", call["mem_ptr"]))

    def marked() -> Job:
        yield next(job)
        for _ in job:
            events.append(Event("step"))
            yield

    cp.random.seed(0)
    with Recorder():
        return wall_seconds(marked(), cp.cuda.runtime.deviceSynchronize), events


def plain_rows(events: Iterable[Event]) -> Iterator[str]:
    yield "op,id,bytes"
    ids: dict[int, int] = {}
    count = 0
    for event in events:
        if event.op == "step":
            yield "step,,"
        elif event.op == "alloc":
            yield f"alloc,{count},{event.size}"
            ids[event.address] = count
            count += 1
        elif event.address in ids:
            yield f"free,{ids.pop(event.address)},"


def rmm_rows(events: Iterable[Event]) -> Iterator[str]:
    yield "Thread,Time,Action,Pointer,Size,Stream"
    thread = threading.get_native_id()
    for event in events:
        if event.op != "step":
            clock = datetime.fromtimestamp(event.time_us / 1e6, UTC)
            action = "allocate" if event.op == "alloc" else "free"
            yield f"{thread},{clock:%H:%M:%S.%f},{action},{event.address:#x},{event.size},{event.stream:#x}"


def save(folder: Path, name: str, seconds: float, rows: Iterable[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps({"wall_seconds": round(seconds, 3)}) + "\n")
    with lzma.open(folder / f"{name}.csv.xz", "wt") as file:
        file.writelines(f"{row}\n" for row in rows)


WORKLOADS = {
    "serving": (serving, record_torch, plain_rows),
    "analytics": (analytics, record_cupy, plain_rows),
    "multistream": (multistream, record_torch, rmm_rows),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=WORKLOADS)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    job, record, rows = WORKLOADS[args.name]
    random.seed(0)
    seconds, events = record(job())
    save(args.folder, args.name, seconds, rows(events))


if __name__ == "__main__":
    main()
