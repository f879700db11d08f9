"""The sections that run `vralloc replay` on the simulated GPU. They time nothing, so replays share the cores."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from . import traces

# A shape, and the card in GiB that it must fit.
CARD_SHAPE, CARD_GIB = "phases_56", 78
CARD_CASE = f"{CARD_SHAPE} under a limit"
OUT_OF_MEMORY_STATUS = 3

# For each case, the arguments of the command.
Replays = dict[str, list[str]]


def sim(names: list[str]) -> Replays:
    replays = {}
    for name in names:
        # Recorded traces are set beside the harness, whose GPU is idle.
        lag = [] if name in traces.shapes() else ["--lag", "0"]
        replays[name] = ["--no-smallest-limit", *lag, str(traces.every()[name])]
    if CARD_SHAPE in replays:
        replays[CARD_CASE] = ["--limit", f"{CARD_GIB}GiB", *replays[CARD_SHAPE]]
    return replays


def limits(names: list[str]) -> Replays:
    return {name: ["--smallest-limit", str(traces.every()[name])] for name in names}


SECTIONS = {"sim": sim, "limits": limits}


def replay(command: Path, arguments: list[str]) -> dict[str, Any]:
    flags = ["--device", "sim", "--attach", "--json"]
    done = subprocess.run([str(command), "replay", *flags, *arguments], capture_output=True, text=True, check=False)
    if done.returncode and not (done.returncode == OUT_OF_MEMORY_STATUS and "--limit" in arguments):
        print(f"sim failed at {arguments[-1]}: {done.stderr.strip()}", file=sys.stderr)
        return {"error": done.stderr.strip() or f"ended with status {done.returncode}"}
    figures = json.loads(done.stdout)
    keys = ("completed", "peak_live_bytes", "peak_held_bytes", "page_moves", "smallest_limit_ratio")
    return {key: figures[key] for key in keys if figures[key] is not None}


def run_section(section: str, command: Path, names: list[str]) -> dict[str, Any]:
    replays = SECTIONS[section](names)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return {"vralloc": dict(zip(replays, pool.map(partial(replay, command), replays.values()), strict=True))}
