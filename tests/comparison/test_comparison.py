"""Correct programs must see the same under vralloc as under the allocator that it replaces.

They run on whichever driver the loader finds. VRALLOC_BINARIES names the folder of the two libraries, and
VRALLOC_PROGRAMS how many programs to play.
"""

import ctypes
import functools
import importlib.util
import json
import os
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import play
import programs
import pytest

BINARIES = Path(os.environ.get("VRALLOC_BINARIES", Path(__file__).parents[2] / "target/release"))
SEEDS = int(os.environ.get("VRALLOC_PROGRAMS", "25"))
PRELOAD = f"{os.environ.get('LD_PRELOAD', '')} {BINARIES / 'libvralloc_preload.so'}"
SHARED = {
    # Streams that share one of the GPU's queues wait for each other.
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",
    "STAND_IN_MEMORY_MIB": "65536",
    "STAND_IN_LAG": "0",
    "VRALLOC_LIBRARY": str(BINARIES / "libvralloc.so"),
    "VRALLOC_TORCH": "0",
}


@functools.cache
def transcripts(allocator, **variables):
    """Where a program has crashed the process, its transcript is the text of the crash."""
    played = []
    while len(played) < SEEDS:
        command = [sys.executable, play.__file__, allocator, str(len(played)), str(SEEDS)]
        environment = os.environ | SHARED | variables
        done = subprocess.run(command, check=False, env=environment, capture_output=True, text=True, timeout=900)
        assert done.returncode in (0, -signal.SIGSEGV), done.stderr
        played += [json.loads(line) for line in done.stdout.splitlines()]
        if done.returncode:
            assert len(played) < SEEDS, done.stderr
            played.append(done.stderr)
    return played


def first_difference(steps, ours, theirs):
    for number, (step, our, their) in enumerate(zip(steps, ours, theirs, strict=False)):
        if our != their and isinstance(our, dict):
            late, early = (sorted({*a["unfinished"]} - {*b["unfinished"]}) for a, b in [(our, their), (their, our)])
            early = [slot for slot in early if step[1] != "look" or slot not in step[3]]
            if late or early or our["wrong"]:
                return f"step {number}, {step[1]}: work that is late: {late}, early: {early}, wrong: {our['wrong']}"
        elif our != their:
            return f"step {number}, {step[1]}: {our}, where the control saw {their}"
    return None


@pytest.mark.parametrize(
    ("control", "subject", "variables"),
    [
        pytest.param("driver", "driver", {"LD_PRELOAD": PRELOAD}, id="stream-ordered calls and the preload"),
        pytest.param("driver", "library", {}, id="stream-ordered calls and the library"),
        pytest.param("plain", "plain", {"LD_PRELOAD": PRELOAD}, id="plain calls and the preload"),
        pytest.param("tensors", "tensors", {"VRALLOC_TORCH": "1"}, id="tensors and the shim"),
    ],
)
def test_a_correct_program_sees_no_difference(control, subject, variables):
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        pytest.skip("needs a GPU or the stand-in driver")
    if control == "tensors" and not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    found, uncompared = [], 0
    with ThreadPoolExecutor() as pool:
        both = [pool.submit(transcripts, subject, **variables), pool.submit(transcripts, control)]
    for seed, (ours, theirs) in enumerate(zip(*(each.result() for each in both), strict=True)):
        steps = programs.generate(play.ALLOCATORS[control][1], seed)
        if isinstance(theirs, str):
            uncompared += 1
            warnings.warn(f"seed {seed} crashes the control: {theirs[:600]}", stacklevel=1)
        elif isinstance(ours, str):
            found.append(f"seed {seed} crashes: {ours}")
        elif len(theirs) < len(steps):
            found.append(f"seed {seed} is not correct under the control: {steps[len(theirs) - 1][:2]}, {theirs[-1]}")
        elif theirs[-1]["wrong"]:
            found.append(f"seed {seed} reads wrong data under the control")
        elif difference := first_difference(steps, ours, theirs):
            found.append(f"seed {seed}: {difference}; in the end: {ours[-1]}")
    assert not found, "\n".join(found)
    assert uncompared <= SEEDS // 10
