"""Facts about the command and the preload, which run on the stand-in for CUDA."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from keys import keys

TRACE = "op,id,bytes\nalloc,1,100000000\nfree,1,\n"
REPLAY_VALUES = [
    "--device sim",
    "--device gpu",
    "--device gpu:0",
    "--limit 1GiB",
    "--limit 1.5x",
    "--limit 0.5x",
]
PRELOAD_OPTIONS = [
    *(
        "off",
        "cache:0",
        "cache:2GiB",
        "cache:2 gb",
        "free:wait",
        "free:async",
        "Cache = 0; FREE:Wait",
    ),
    *(
        f"summary:{value}"
        for value in [
            "on",
            "true",
            "yes",
            "1",
            "none",
            "off",
            "false",
            "no",
            "0",
            "log.%r.%%",
            "'log,quoted'",
        ]
    ),
]
RANK_VARIABLES = [
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "PMIX_RANK",
    "PMI_RANK",
    "SLURM_PROCID",
]
ALLOCATE_TWICE = """
from ctypes import *
cuda, handle = CDLL("libcuda.so.1"), c_void_p()
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(byref(handle), 0) == cuda.cuCtxSetCurrent(handle) == 0
for _ in range(2):
    assert cuda.cuMemAlloc_v2(byref(handle), c_size_t(4096)) == cuda.cuMemFree_v2(handle) == 0
"""


def run(*command: str | Path, **variables: str) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {"LD_LIBRARY_PATH": "cuda", **variables}
    return subprocess.run(
        command,
        env=environment,
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )


def flag_facts(command: Path) -> Iterator[str]:
    listing = run(command, "-h").stdout.partition("Commands:")[2]
    for name in ["", *re.findall(r"^  (\w+)", listing, re.MULTILINE)]:
        subject = f"command vralloc {name}".strip()
        yield subject
        for line in run(command, *name.split(), "-h").stdout.splitlines():
            if not (found := re.match(r" +(?:(-\w), )?(--[\w-]+)( <|\[=<)?", line)):
                continue
            value = {None: "", " <": " VALUE", "[=<": "[=VALUE]"}[found[3]]
            yield from (
                f"{subject} {flag}{value}" for flag in found.group(1, 2) if flag
            )
            for choices in re.findall(r"\[possible values: (.*?)\]", line):
                yield from (
                    f"{subject} {found[2]} {choice}" for choice in choices.split(", ")
                )
            for default in re.findall(r"\[default: (\S+)\]", line):
                yield f"{subject} {found[2]} is {default} by default"


def output_facts(command: Path, pickle: Path) -> Iterator[str]:
    Path("trace.csv").write_text(TRACE)
    for flags in REPLAY_VALUES:
        replay = run(
            command,
            "replay",
            "--json",
            "--compare",
            "--smallest-limit",
            *flags.split(),
            "trace.csv",
        )
        yield f"command vralloc replay {flags} exits with {replay.returncode}"
        yield from keys("replay --json ", json.loads(replay.stdout or "null"))
    # Only a pickle has PyTorch's own figures, and this one has notes too.
    yield from keys(
        "replay --json ",
        json.loads(run(command, "replay", "--json", "--device=sim", pickle).stdout),
    )
    for line in run(command, "info").stdout.splitlines():
        if line.startswith(("Device ", "Option ")):
            table, *columns = re.split(r"\s\s+", line)
            yield from (
                f"info table {table} has {name} in column {at}"
                for at, name in enumerate(columns, 2)
            )
        elif found := re.fullmatch(r"(\w+) .* default", line):
            yield f"info lists {found[1]}"


def preload_facts(preload: Path) -> Iterator[str]:
    def complaints(options: str, **variables: str) -> str:
        program = [sys.executable, "-S", "-c", ALLOCATE_TWICE]
        done = run(
            *program,
            LD_PRELOAD=str(preload),
            VRALLOC_PRELOAD=f"summary,{options}",
            **variables,
        )
        done.check_returncode()
        return done.stderr

    yield from (
        f"preload summary has {key}" for key in re.findall(r"(\w+)=", complaints(""))
    )
    for options in PRELOAD_OPTIONS:
        text = complaints(options)
        if "VRALLOC_PRELOAD" not in text:
            files = list(Path().glob("log*"))
            effects = re.findall(r"from_cache=\d+", text) + [
                f"the file {file}" for file in files
            ]
            yield f"preload {options!r} gives {' and '.join(effects) or 'no summary'}"
            for file in files:
                file.unlink()
    unset = dict.fromkeys(RANK_VARIABLES, "")
    for name in RANK_VARIABLES:
        if " rank=7 " in complaints("", **unset | {name: "7"}):
            yield f"preload takes the rank from {name}"


def facts(source: Path, build: Path) -> Iterator[str]:
    subprocess.run([source / "c_tests/stand_ins/build.sh", Path.cwd()], check=True)
    yield from flag_facts(build / "vralloc")
    yield from output_facts(
        build / "vralloc", source / "cli/tests/data/torch-midrun.pickle.xz"
    )
    yield from preload_facts(build / "libvralloc_preload.so")
