"""The figures of the live section on sleep."""

from statistics import median

from .results import Figure, Results, combine


def sleep_ms(results: Results, key: str, first: bool = False) -> Figure:
    """In the first cycle, or the median of the later ones."""
    times = results.get("sleep", "vralloc", "sleep", key) or []
    return combine(median, times[:1] if first else times[1:])
