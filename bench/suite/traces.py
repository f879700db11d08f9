"""Reads the bundled traces and packs them for the harness."""

import csv
import json
import lzma
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .errors import BenchmarkError

FOLDER = Path(__file__).resolve().parent.parent / "traces"
ALLOCATE, FREE, STEP = range(3)
RECORD = struct.Struct("=QIHH")  # Call in harness/replay.cpp
PREFIX_CALLS = 2000


class Call(NamedTuple):
    size: int
    slot: int
    stream: int
    op: int


def in_folder(name: str) -> dict[str, Path]:
    return {path.name.removesuffix(".csv.xz"): path for path in sorted((FOLDER / name).glob("*.csv.xz"))}


def bundled() -> dict[str, Path]:
    """The traces of real jobs."""
    return in_folder(".") | in_folder("extra")


def shapes() -> dict[str, Path]:
    """The generated traces, which run only on `sim`."""
    return in_folder("shapes")


def every() -> dict[str, Path]:
    return bundled() | shapes()


def groups() -> dict[str, list[str]]:
    folders = {"main": ".", "extra": "extra", "shapes": "shapes"}
    return {group: list(in_folder(folder)) for group, folder in folders.items()}


def parse(lines: Iterable[str]) -> Iterator[Call]:
    """Numbers the streams, and gives each block a slot that is reused, so that the harness's table stays small."""
    live: dict[str, Call] = {}
    spare_slots: list[int] = []
    streams: dict[str, int] = {}
    rows = csv.reader(lines)
    next(rows)
    for row in rows:
        match row:
            case ["step", "", ""]:
                yield Call(0, 0, 0, STEP)
                continue
            case [op, block, size]:
                handle = ""
            case [_, _, op, block, size, handle]:
                pass
            case _:
                raise BenchmarkError(f"line {rows.line_num} has neither 3 nor 6 columns")
        stream = streams.setdefault(handle, len(streams))
        if op in ("alloc", "allocate") and block not in live:
            live[block] = Call(int(size), spare_slots.pop() if spare_slots else len(live), stream, ALLOCATE)
            yield live[block]
        elif op == "free" and block in live and live[block].stream == stream:
            made = live.pop(block)
            spare_slots.append(made.slot)
            yield Call(made.size, made.slot, stream, FREE)
        else:
            raise BenchmarkError(f"line {rows.line_num} is neither a new block nor a free of a live one on its stream")


def live_at_peak(calls: list[Call]) -> list[Call]:
    total = peak = end = 0
    for index, call in enumerate(calls, 1):
        total += -call.size if call.op == FREE else call.size
        if total > peak:
            peak, end = total, index
    last_of_slot = {call.slot: call for call in calls[:end] if call.op != STEP}
    return [call for call in last_of_slot.values() if call.op == ALLOCATE]


def pack(name: str, folder: Path) -> dict[str, Any]:
    """Writes NAME, and for cudaMalloc NAME.prefix and NAME.peak. Returns the facts of the trace."""
    path = bundled()[name]
    try:
        with lzma.open(path, "rt") as file:
            calls = list(parse(file))
    except (BenchmarkError, lzma.LZMAError, ValueError) as error:
        raise BenchmarkError(f"{path}: {error}") from error
    requests = [call for call in calls if call.op != STEP]
    peak = live_at_peak(calls)
    for suffix, part in (("", calls), (".prefix", requests[:PREFIX_CALLS]), (".peak", peak)):
        (folder / f"{name}{suffix}").write_bytes(b"".join(RECORD.pack(*call) for call in part))
    facts = {
        "calls": len(requests),
        "peak_live_bytes": sum(call.size for call in peak),
        "extra": path.parent != FOLDER,
    }
    return facts | dict(json.loads(path.with_name(f"{name}.json").read_text()))
