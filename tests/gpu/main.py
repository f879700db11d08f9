"""Runs the tests that need a GPU on what tests/gpu/build.sh has left in build/gpu, and gives one verdict."""

import argparse
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from parts import ROOT, STAGE, all_parts, prepare
from runner import Runner, report

DEFAULT = ["check", "soak", "c", "card", "full", "serving", "comparison", "preload", "cpp", "sanitizer", "python"]
NAMES = [*DEFAULT, "mpi"]
# Prints the driver's file, the GPU's architecture and its name. It runs apart, so that this process stays off the GPU.
PROBE = """
import vralloc
info = vralloc.device_info(0)
print(next(line.split(maxsplit=5)[5].strip() for line in open("/proc/self/maps") if "/libcuda.so" in line))
print("%d%d" % info.capability, info.name, sep="\\n")
"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tests/gpu/run.sh", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(NAMES)} (default: all but mpi)")
    parser.add_argument(
        "--logs",
        type=Path,
        default=ROOT / "build/gpu-logs",
        metavar="FOLDER",
        help="where to write PART.log and all.log (default: build/gpu-logs)",
    )
    parser.add_argument(
        "--seconds", type=int, default=460, help="stop whatever still runs after this long (default: %(default)s)"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(NAMES):
        parser.error(f"there is no part {', '.join(sorted(unknown))}; choose from {', '.join(NAMES)}")
    return arguments


def probe() -> list[str]:
    command = [sys.executable, "-B", "-c", PROBE]
    try:
        result = subprocess.run(command, cwd=STAGE / "python", capture_output=True, text=True, timeout=60, check=False)
    except subprocess.TimeoutExpired:
        sys.exit("FAILED: the driver did not answer in 60 s")
    if result.returncode:
        reason = re.sub(r"(?s).*\n", "", result.stderr.strip()) or f"exit status {result.returncode}"
        sys.exit(f"FAILED: no NVIDIA GPU can be used: {reason}")
    return result.stdout.splitlines()


def main() -> int:
    arguments = parse_arguments()
    if not (STAGE / "commit").exists():
        sys.exit(f"FAILED: {STAGE} is missing: run tests/gpu/build.sh, here or on another machine")
    runner = Runner(arguments.logs, arguments.seconds)
    driver, architecture, gpu = probe()
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: runner.stop())
    with tempfile.TemporaryDirectory(prefix="vralloc-", ignore_cleanup_errors=True) as work:
        prepare(Path(work), Path(driver))
        chosen = arguments.parts or DEFAULT
        results = runner.run([part for part in all_parts(Path(work), architecture) if part.name in chosen])
    commit = (STAGE / "commit").read_text().strip()
    summary = report(results, f"{commit} on {gpu}, {runner.elapsed():.0f} s, logs in {arguments.logs}")
    runner.log(summary)
    print(f"\n{summary}")
    return any(result.failures for result in results)


if __name__ == "__main__":
    sys.exit(main())
