"""Runs programs with and without the preload."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BINARIES = Path(os.environ.get("VRALLOC_BINARIES", ROOT / "target/release")).resolve()
PRELOAD = BINARIES / "libvralloc_preload.so"
COMMAND = BINARIES / "vralloc"
SUMMARY = re.compile(r"vralloc: host=\S+ pid=\d+ rank=\d+ (.*)")


@dataclass
class Outcome:
    output: str
    warnings: list[str]
    summaries: list[str]

    def count(self, name: str) -> int:
        """Adds up a figure of the summaries."""
        return sum(map(int, re.findall(rf"\b{name}=(\d+)", " ".join(self.summaries))))


def start(*command: object, cwd: Path | None = None, **variables: object) -> subprocess.CompletedProcess[str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("VRALLOC_")}
    return subprocess.run(
        list(map(str, command)),
        env=inherited | {name: str(value) for name, value in variables.items()},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=120,
        check=False,
    )


def plain(*command: object, **variables: object) -> Outcome:
    result = start(*command, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    lines = [line for line in result.stderr.splitlines() if line.startswith("vralloc: ")]
    summaries = [match[1] for line in lines if (match := SUMMARY.fullmatch(line))]
    return Outcome(result.stdout, [line for line in lines if not SUMMARY.fullmatch(line)], summaries)


def preloaded(*command: object, options: str = "", **variables: object) -> Outcome:
    return plain(*command, **{"LD_PRELOAD": PRELOAD, "VRALLOC_PRELOAD": f"summary,{options}", **variables})


def unchanged(*command: object, options: str = "", **variables: object) -> Outcome:
    """Checks that the preload serves the program, silently, and that its output is as before."""
    before, after = (plain(*command, **variables), preloaded(*command, options=options, **variables))
    assert after.output == before.output
    assert after.warnings == []
    assert after.count("allocations") > 0
    return after
