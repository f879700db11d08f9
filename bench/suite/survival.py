"""The figures of the live sections on overflow, sleep and neighbours."""

from collections.abc import Callable
from statistics import median

from .live_figures import compared_steps, percent_over
from .results import Figure, Results, combine, ratio

# Each way of running a job, with its allocator and its label.
REMEDIES = {
    "room": ("vralloc", "vralloc, with room"),
    "unused": ("vralloc", "vralloc, with room and overflow on"),
    "overflow": ("vralloc", "vralloc, short, overflow on"),
    "save_on_cpu": ("expandable", "PyTorch, short, `save_on_cpu`"),
    "recompute": ("expandable", "PyTorch, short, recomputation"),
}


def values(results: Results, job: str, remedy: str, key: str) -> list[float]:
    return list(results.get(f"overflow_{job}", REMEDIES[remedy][0], f"{job}_{remedy}", key) or [])


def steps_ms(results: Results, job: str, remedy: str) -> list[float]:
    """All but the first."""
    return compared_steps(results, f"overflow_{job}", REMEDIES[remedy][0], f"{job}_{remedy}")


def slowdown(results: Results, job: str, remedy: str, how: Callable[[list[float]], float] = sum) -> Figure:
    """The sum or median of the job's steps, over that with room."""
    return ratio(*(combine(how, steps_ms(results, job, each)) for each in (remedy, "room")))


def percent_on_fitting_steps(results: Results, job: str, remedy: str, how: Callable[[list[float]], float]) -> Figure:
    """The sum or median of the steps in which nothing overflowed, over that of the same steps with room."""
    overflows = values(results, job, remedy, "overflow_bytes")[1:]
    own, roomy = (steps_ms(results, job, each) for each in (remedy, "room"))
    fitting = [(mine, other) for mine, other, overflow in zip(own, roomy, overflows, strict=False) if not overflow]
    return percent_over(*(combine(how, (pair[side] for pair in fitting)) for side in (0, 1)))


def loss_gap(results: Results, job: str, remedy: str) -> Figure:
    """The largest relative gap between a step's loss and the same step's with room."""
    own, roomy = (values(results, job, each, "losses") for each in (remedy, "room"))
    return combine(max, (abs(mine / other - 1) for mine, other in zip(own, roomy, strict=False)))


def sleep_ms(results: Results, key: str, first: bool = False) -> Figure:
    """In the first cycle, or the median of the later ones."""
    times = results.get("sleep", "vralloc", "sleep", key) or []
    return combine(median, times[:1] if first else times[1:])
