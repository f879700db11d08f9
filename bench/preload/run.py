"""Times unmodified programs with and without the preload, and prints a Markdown table.

make -C bench/preload && python3 bench/preload/run.py
"""

import argparse
import re
import statistics
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ["pair", "threads", "thrust_loop"]


def measure(command: list[str]) -> tuple[dict[str, float], str]:
    """Returns the microseconds that the program reports for each row, and its output."""
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    rows = [re.fullmatch(r"(.+) = ([\d.]+)", line) for line in result.stderr.splitlines()]
    if result.returncode or not all(rows):
        raise SystemExit(f"{command} gave {result.returncode}: {result.stderr}")
    return {row[1]: float(row[2]) for row in rows if row}, result.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, default=ROOT / "build/preload")
    parser.add_argument("--vralloc", default=str(ROOT / "target/release/vralloc"))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    print("| Median time, µs | Driver | Preloaded | Speed-up |\n|---|--:|--:|--:|")
    for program in PROGRAMS:
        command = [str(options.programs / program)]
        both = [command, [options.vralloc, "run", "--", *command]]
        runs = [measure(each) for _ in range(options.repeats) for each in both]
        if len({output for _, output in runs}) != 1:
            raise SystemExit(f"{program}: the outputs differ")
        for title in runs[0][0]:
            plain, preloaded = (statistics.median(times[title] for times, _ in runs[first::2]) for first in (0, 1))
            print(f"| {title} | {plain:,.2f} | {preloaded:,.3f} | {plain / preloaded:,.1f}× |")


if __name__ == "__main__":
    main()
