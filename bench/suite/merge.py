"""Joins the results of runs that were made apart."""

from typing import Any

Data = dict[str, Any]


def empty() -> Data:
    return {"traces": {}, "settings": {}, "sections": {}}


def merged(older: Data, newer: Data) -> Data:
    """A case is replaced for all allocators at once, so that none is ever shown beside a peer from another run.
    A section keeps its other cases only if the machine, versions and options are the same."""
    sections = dict(older["sections"])
    for section, figures in newer["sections"].items():
        comparable = older["settings"].get(section) == newer["settings"][section]
        replaced = {case for cases in figures.values() for case in cases}
        kept = {
            name: {case: each for case, each in cases.items() if case not in replaced}
            for name, cases in (sections[section] if comparable else {}).items()
        }
        joined = {name: kept.get(name, {}) | figures.get(name, {}) for name in kept | figures}
        sections[section] = {name: cases for name, cases in joined.items() if cases}
    return {
        "traces": older["traces"] | newer["traces"],
        "settings": older["settings"] | newer["settings"],
        "sections": sections,
    }


def losses(older: Data, joined: Data) -> list[str]:
    """For each section, the allocators and cases that had figures before a merge and have none after it."""

    def names(figures: Data) -> dict[str, None]:
        return dict.fromkeys([*figures, *(case for cases in figures.values() for case in cases)])

    lines = []
    for section, figures in older["sections"].items():
        kept = names(joined["sections"][section])
        if lost := [name for name in names(figures) if name not in kept]:
            lines.append(f"{section} no longer has {', '.join(lost)}")
    return lines
