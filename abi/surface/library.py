"""Facts about the library: its options, the names of its statistics and the keys of a snapshot."""

import contextlib
import ctypes
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import vralloc
from keys import keys
from vralloc._arguments import as_device
from vralloc._library import c_api

# An option is tried with the first row whose first value it takes. The row for paths leads, since
# nearly any text is a path.
SPELLINGS = [
    ["Run.%h.%p.%r.%%", "it's", "none", "off", "false", "no", "0"],
    ["true", "yes", "on", "1", "t", "y", "TRUE", "false", "no", "off", "0", "f", "n"],
    [
        "2GiB",
        "2G",
        "2 gb",
        "1.5MiB",
        "4k",
        "4096",
        "4096B",
        "none",
        "unlimited",
        "off",
        "0.5",
        "80%",
    ],
    ["50%", "0.5", "0", "1", "100 %"],
    ["1.5", "1.01", "16"],
    ["250", "0", "4294967295"],
]
LISTS = [
    " Limit = 1g ; Stream-Waits:no,",
    "limit:1g\r\nstream waits:no",
    '"limit:1g,,stream_waits:no"',
    "limit:\"1g\",stream_waits:'no'",
]
ARGUMENTS = [
    "--caffe2_cuda_memory_pool=cub",
    "--caffe2_cuda_memory_pool none",
    "--caffe2_hip_memory_pool=thc",
    "--caffe2_gpu_memory_tracking",
]
POOL_GRAPHS = 1


def configure(text: str) -> None:
    c_api().configure(text.encode())


def configure_args(text: str) -> None:
    words = [b"program", *text.encode().split()]
    ctypes.CDLL("libvralloc.so.1").vralloc_configure_args(
        len(words), (ctypes.c_char_p * len(words))(*words)
    )


def options_after(change: Callable[[], None]) -> dict[str, str] | None:
    """The options in force after `change`, which is then undone; None if it is refused."""
    before = vralloc.options()
    try:
        change()
    except vralloc.Error:
        return None
    after: dict[str, str] = vralloc.options()
    configure(
        ",".join(
            f"{name}:{value}" for name, value in before.items() if after[name] != value
        )
    )
    return after


def meaning(name: str, spelling: str) -> str | None:
    after = options_after(partial(configure, f"{name}:{spelling}"))
    # A recording that is left behind would make the next one warn that its name is taken.
    for file in Path().glob("Run.*"):
        file.unlink()
    return after[name] if after else None


def spellings(name: str) -> list[str]:
    for row in SPELLINGS:
        if meaning(name, row[0]):
            return row
    # An option that takes one of some words lists them when it is given another.
    try:
        configure(f"{name}:?")
    except vralloc.InvalidArgumentError as error:
        if listed := re.search(r"one of (.*), not", str(error)):
            return listed[1].split(", ")
    raise SystemExit(f"option {name} takes a new kind of value: add a row to SPELLINGS")


def option_facts() -> Iterator[str]:
    defaults = vralloc.options()
    # For each option, a spelling of some value other than its default.
    unusual: dict[str, str] = {}
    for name, default in defaults.items():
        yield f"option {name} is {default} by default"
        for spelling in spellings(name):
            if value := meaning(name, spelling):
                yield f"option {name}:{spelling} means {value}"
                if value != default:
                    unusual.setdefault(name, spelling)
    for apply, texts in [(configure, LISTS), (configure_args, ARGUMENTS)]:
        for text in texts:
            after = options_after(partial(apply, text)) or defaults
            yield from (
                f"options {text!r} set {name}:{after[name]}"
                for name in after
                if after[name] != defaults[name]
            )
    # This comes last, since the first allocation fixes some options for good.
    with vralloc.Block(1, "host"):
        for name, spelling in unusual.items():
            if meaning(name, spelling):
                yield f"option {name} can change after the first allocation"
            with contextlib.suppress(vralloc.Error):
                vralloc.Pool("host", **{name: spelling}).close()
                yield f"option {name} can be given to a pool"


def snapshot_facts() -> Iterator[str]:
    """Runs out of memory with a tag, a limit and a pool for graphs, so that every key appears."""
    pool = ctypes.c_uint64()
    c_api().pool_create(as_device("host"), None, POOL_GRAPHS, pool)
    c_api().pool_route_thread(pool, ctypes.c_uint64())
    with vralloc.tag("weights"), vralloc.Block(1, "host", stream=0):
        configure("limit:64MiB,oom_snapshot:oom.json")
        with contextlib.suppress(vralloc.OutOfMemoryError):
            vralloc.Block(1 << 30, "host")
    snapshot = json.loads(Path("oom.json").read_text())
    yield f"snapshot has the format {snapshot['format']}"
    yield from keys("snapshot ", snapshot)


def facts() -> Iterator[str]:
    yield from option_facts()
    yield from (f"statistic {name}" for name in vralloc.memory_stats("host"))
    yield from snapshot_facts()
