"""The figures that follow from the live sections. A figure that was not measured is None."""

from statistics import median

from .allocators import PYTORCH
from .live import SECTIONS
from .results import Figure, Results, combine, ratio

SETTLING_REQUESTS = 10
SLOW_REQUEST_PERCENT = 15


def compared_steps(results: Results, section: str, name: str, probe: str = "") -> list[float]:
    """The milliseconds of those that were taken in turns."""
    return list(results.get(section, name, probe or section, "step_ms") or [])[SECTIONS[section].warm_up :]


def total_ms(results: Results, section: str, name: str) -> Figure:
    return combine(sum, compared_steps(results, section, name))


def median_ms(results: Results, section: str, name: str, probe: str = "") -> Figure:
    return combine(median, compared_steps(results, section, name, probe))


def percent_over(figure: Figure, reference: Figure) -> Figure:
    times = ratio(figure, reference)
    return None if times is None else 100 * (times - 1)


def faster_mode(results: Results) -> str:
    """Over the whole of bert_serve. Empty unless both modes completed it."""
    totals = {name: total for name in PYTORCH if (total := total_ms(results, "bert_serve", name))}
    return min(totals, key=lambda name: totals[name]) if len(totals) == len(PYTORCH) else ""


def serving_slowdown(results: Results, name: str) -> Figure:
    return percent_over(*(total_ms(results, "bert_serve", each) for each in (name, faster_mode(results))))


def request_slowdowns(results: Results, name: str) -> list[float]:
    """In percent, each against the same request under the faster mode."""
    ours, theirs = (results.get("bert_serve", each, "bert_serve", "step_ms") for each in (name, faster_mode(results)))
    pairs = list(zip(ours, theirs, strict=True))[SETTLING_REQUESTS:] if ours and theirs else []
    return [100 * (mine / reference - 1) for mine, reference in pairs]


def worst_request(results: Results, name: str) -> Figure:
    return combine(max, request_slowdowns(results, name))


def slow_requests(results: Results, name: str) -> Figure:
    return combine(sum, (percent > SLOW_REQUEST_PERCENT for percent in request_slowdowns(results, name)))


def captures(results: Results, probe: str, name: str) -> Figure:
    """None also if there were none: the model was then not compiled, and the probe showed nothing."""
    return ratio(results.get("captures", name, probe, "captures") or None, 1)


def mib(results: Results, section: str, key: str, name: str) -> Figure:
    return ratio(results.get(section, name, section, key), 1 << 20)
