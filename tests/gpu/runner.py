"""Runs commands under time limits, counts their tests and gives the verdict. It knows no particular test."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

# Characters that the tails of all failures share, so that the table above them stays in sight.
TAILS = 8000


@dataclass
class Tally:
    passed: int = 0
    failed: int = 0
    skips: Counter[str] = field(default_factory=Counter)  # by reason


def count_totals(output: str) -> Tally:
    """Reads the C suite's format."""
    totals = re.findall(r"(?m)^(\d+) passed, \d+ skipped, (\d+) failed$", output)
    skips = Counter(re.findall(r"(?m)^skipped +\S+: (.*)", output))
    if totals:
        return Tally(int(totals[-1][0]), int(totals[-1][1]), skips)
    return Tally(skips=skips)


def count_junit(report: Path) -> Tally:
    tally = Tally()
    with contextlib.suppress(FileNotFoundError, ElementTree.ParseError):
        for case in ElementTree.parse(report).iter("testcase"):
            if case.find("failure") is not None or case.find("error") is not None:
                tally.failed += 1
            elif (skip := case.find("skipped")) is not None:
                tally.skips[skip.get("message", "")] += 1
            else:
                tally.passed += 1
    return tally


@dataclass(eq=False)
class Job:
    name: str
    command: Sequence[object]
    count: Callable[[str], Tally] | None = None  # from the output; None for a build
    build: "Job | None" = None
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Part:
    """Jobs that run side by side. `seconds` limits each of them, and each of their builds."""

    name: str
    seconds: float
    jobs: Sequence[Job]
    is_alone: bool = False  # No other part uses the GPU meanwhile.


@dataclass
class Outcome:
    name: str
    problem: str  # empty if it passed
    output: str = ""
    tally: Tally = field(default_factory=Tally)


@dataclass
class Result:
    name: str
    seconds: float
    outcomes: Sequence[Outcome]

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.problem]

    @property
    def skips(self) -> Counter[str]:
        return sum((outcome.tally.skips for outcome in self.outcomes), Counter())

    def line(self) -> str:
        passed = sum(outcome.tally.passed for outcome in self.outcomes)
        failed = sum(outcome.tally.failed for outcome in self.outcomes)
        counts = f"{passed:4} passed {failed:3} failed {self.skips.total():4} skipped"
        return f"{self.name:10} {'FAILED' if self.failures else 'ok':6} {counts} {self.seconds:4.0f} s"


class Runner:
    def __init__(self, logs: Path, seconds: float) -> None:
        self.logs = logs
        self.start = time.monotonic()
        self.deadline = self.start + seconds
        self.writing = threading.Lock()
        self.builds: dict[Job, Future[Outcome]] = {}

    def stop(self) -> None:
        """Ends the running jobs and starts no more. `run` still returns its results."""
        self.deadline = 0

    def run(self, parts: Sequence[Part]) -> list[Result]:
        """All builds start at once. The lone parts run in turn meanwhile, and then the others together."""
        self.logs.mkdir(parents=True, exist_ok=True)
        for name in ["all", *(part.name for part in parts)]:
            (self.logs / f"{name}.log").write_text("")
        with ThreadPoolExecutor(sum(len(part.jobs) + 1 for part in parts)) as pool:
            for part in parts:
                for job in part.jobs:
                    if job.build and job.build not in self.builds:
                        self.builds[job.build] = pool.submit(self._run_job, part, job.build)
            results = [self._run_part(part) for part in parts if part.is_alone]
            return [*results, *pool.map(self._run_part, [part for part in parts if not part.is_alone])]

    def log(self, text: str, *names: str) -> None:
        with self.writing:
            for name in ["all", *names]:
                with open(self.logs / f"{name}.log", "a", encoding="utf-8") as file:
                    print(text, file=file)

    def elapsed(self) -> float:
        return time.monotonic() - self.start

    def _run_part(self, part: Part) -> Result:
        start = self.elapsed()
        with ThreadPoolExecutor(len(part.jobs)) as pool:
            outcomes = list(pool.map(lambda job: self._run_job(part, job), part.jobs))
        return Result(part.name, self.elapsed() - start, outcomes)

    def _run_job(self, part: Part, job: Job) -> Outcome:
        if job.build and (built := self.builds[job.build].result()).problem:
            self.log(f"== {job.name}: not run, since {built.name} failed", part.name)
            return built
        start, command = self.elapsed(), list(map(str, job.command))
        problem, output = self._execute(command, job.variables, part.seconds)
        tally = job.count(output) if job.count else Tally()
        if tally.failed:
            problem = f"{tally.failed} failed, {problem or 'but exit status 0'}"
        elif job.count and not tally.passed:
            problem = problem or "no test ran"
        heading = f"{job.name}: {problem or 'ok'} (from {start:.0f} s to {self.elapsed():.0f} s)"
        self.log(f"== {heading}\n$ {shlex.join(command)}\n{output}", part.name)
        with self.writing:
            print(heading)
        return Outcome(job.name, problem, output, tally)

    def _execute(self, command: list[str], variables: Mapping[str, str], seconds: float) -> tuple[str, str]:
        """Gives what went wrong, if anything, and the output."""
        start = time.monotonic()
        if start >= self.deadline:
            return "not run, since the whole run was over", ""
        # A pipe would stay open for as long as any stray child lives.
        with tempfile.TemporaryFile("a+", encoding="utf-8", errors="replace") as output:
            try:
                process = subprocess.Popen(
                    command,
                    env={**os.environ, **variables},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            except OSError as error:
                return f"could not start: {error}", ""
            while (status := process.poll()) is None and time.monotonic() < min(start + seconds, self.deadline):
                time.sleep(0.05)
            # Children that outlive the command would keep their GPU memory.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            output.seek(0)
            if status is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(5)
                return f"stopped after {time.monotonic() - start:.0f} s", output.read()
            return f"exit status {status}" if status else "", output.read()


def tail(output: str, characters: int) -> str:
    """The end of the output, without the lines of tests that passed or were skipped."""
    news = re.sub(r"(?m)^((ok|skipped) .*|.*\bPASSED\b.*|)\n", "", output)
    return news[-characters:].rstrip()


def report(results: Sequence[Result], setting: str) -> str:
    lines = [f"{result.name} skipped {n}: {reason}" for result in results for reason, n in result.skips.items()]
    lines += ["", *(result.line() for result in results), ""]
    # Several jobs may fail by one build.
    failures = {failure.name: failure for result in results for failure in result.failures}
    for failure in failures.values():
        lines += [f"== {failure.name}: {failure.problem}", tail(failure.output, TAILS // len(failures)), ""]
    failed = [result.name for result in results if result.failures]
    names = failed or [result.name for result in results]
    return "\n".join([*lines, f"{'FAILED' if failed else 'PASSED'}: {', '.join(names)} ({setting})"])
