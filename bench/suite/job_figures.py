"""The figures that follow from the sections of jobs.py."""

import statistics
from typing import Any

from .allocators import PYTORCH
from .results import Results


class Job:
    """One job's runs under each allocator."""

    def __init__(self, name: str, figures: dict[str, dict[str, Any]]) -> None:
        self.name, self._figures = name, figures
        self.allocators = list(figures)

    def _ranks(self, allocator: str) -> list[dict[str, Any]]:
        return [rank for run in self._figures[allocator]["runs"] for rank in run["ranks"]]

    def most_mib(self, allocator: str, *accounts: str) -> int:
        """The largest of those accounts, in the worst rank of the worst run."""
        return max(int(rank[key]) for rank in self._ranks(allocator) for key in accounts) >> 20

    def held_mib(self, allocator: str) -> int:
        return self.most_mib(allocator, "reserved", "given_back")

    def seconds(self, allocator: str) -> list[float]:
        """Of each run, from the second step on."""
        return [run["ms"] / 1000 for run in self._figures[allocator]["runs"]]

    def slowdown(self) -> float:
        """vralloc's time over that of the faster PyTorch mode."""
        return sum(self.seconds("vralloc")) / min(sum(self.seconds(mode)) for mode in PYTORCH)

    def loss_gap(self, allocator: str, reference: str) -> float:
        """The largest relative gap in any step of any rank."""
        pairs = zip(self._ranks(allocator), self._ranks(reference), strict=True)
        steps = (step for ours, theirs in pairs for step in zip(ours["losses"], theirs["losses"], strict=True))
        return float(max(abs(ours / theirs - 1) for ours, theirs in steps))

    def completes_under_a_limit(self, allocator: str) -> bool | None:
        return self._figures[allocator].get("completes")


def jobs_of(results: Results, section: str) -> list[Job]:
    by_allocator = results.data["sections"].get(section, {})
    return [
        Job(job, {name: each[job] for name, each in by_allocator.items()}) for job in sorted(results.cases(section))
    ]


def mean_slowdown(jobs: list[Job]) -> float:
    return statistics.geometric_mean(job.slowdown() for job in jobs)
