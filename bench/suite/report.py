"""A run's tables, in Markdown. A table with no figures is left out."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from statistics import median
from typing import Any

from . import live, live_figures, preloaded, shortage_figures, survival
from .allocators import ALLOCATORS
from .job_figures import Job, jobs_of, mean_slowdown
from .results import Figure, Results, ratio
from .sections import (
    BANDWIDTH_CASES,
    BANDWIDTH_KINDS,
    BYSTANDER_KERNEL_MS,
    CACHED_CASES,
    CHURN_THREADS,
    GROWTH_GIB,
    LIVE_COUNTS,
    LIVE_PATTERNS,
    MIB,
    PINNED_SIZES,
    TIGHT_FACTORS,
)
from .simulate import CARD_CASE, CARD_GIB, CARD_SHAPE
from .traces import PREFIX_CALLS, bundled, every

# A row's label, and its figure for an allocator's name.
Row = tuple[str, Callable[[str], Figure]]
LABELS = {name: allocator.label for name, allocator in ALLOCATORS.items()}


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], note: str = "") -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    if len(lines) == 1:
        return ""
    lines.insert(1, "|---|" + "--:|" * (len(header) - 1))
    return "\n\n".join(filter(None, (f"### {title}", "\n".join(lines), note)))


def shown(figure: Figure, style: str) -> str:
    return "–" if figure is None else style.format(figure)


def comparison(title: str, unit: str, names: list[str], rows: Iterable[Row], digits: int, note: str = "") -> str:
    """A column for each allocator."""
    figures = {label: {name: figure_of(name) for name in names} for label, figure_of in rows}
    present = [name for name in names if any(row[name] is not None for row in figures.values())]
    body = [
        [label, *(shown(row[name], f"{{:,.{digits}f}}") for name in present)]
        for label, row in figures.items()
        if any(figure is not None for figure in row.values())
    ]
    return table(title, [unit, *(LABELS[name] for name in present)], body, note)


def scaled(results: Results, section: str, case: str, key: str, unit: float) -> Callable[[str], Figure]:
    return lambda name: ratio(results.get(section, name, case, key), unit)


def trace_rows(traces: list[str], figure_of: Callable[..., Figure]) -> list[Row]:
    return [(trace, partial(figure_of, trace=trace)) for trace in traces]


def describe(setting: dict[str, Any]) -> str:
    options = f"`VRALLOC_CONF={setting['options']}`" if setting["options"] else "its default options"
    if not setting["machine"]:
        build = f", with vralloc {setting['versions']['vralloc']}" if "vralloc" in setting["versions"] else ""
        return f"on `sim`{build}. vralloc has {options}."
    machine = "{gpu}, driver {driver}, {cores} cores of {cpu}".format(**setting["machine"])
    versions = ", ".join(f"{wheel} {version}" for wheel, version in setting["versions"].items())
    return f"on {machine}, with {versions}. vralloc has {options}."


def settings(results: Results, sections: Collection[str]) -> str:
    sections_of: dict[str, list[str]] = {}
    for section in filter(results.settings.__contains__, sections):
        sections_of.setdefault(describe(results.settings[section]), []).append(f"`{section}`")
    lines = [f"- {', '.join(sections)}: measured {words}" for words, sections in sections_of.items()]
    for section in ("efficiency", "replay"):
        cases = results.cases(section) if section in sections else []
        if cases and (left_out := ", ".join(trace for trace in bundled() if trace not in cases)):
            lines.append(f"- `{section}` leaves out {left_out}.")
    return "\n".join(lines)


def tightness_table(results: Results) -> str:
    def moves(trace: str) -> Figure:
        return ratio(results.get("sim", "vralloc", trace, "page_moves"), 1)

    columns: list[tuple[str, Callable[[str], Figure], str]] = [
        ("Efficiency, %", partial(results.efficiency, "sim"), "{:.1f}"),
        ("Page moves", moves, "{:,.0f}"),
        ("Efficiency with a lagging GPU, %", partial(results.simulated_efficiency, "limits"), "{:.1f}"),
        ("Smallest limit, × peak", results.smallest_limit, "{:.4f}"),
    ]
    names = [trace for trace in every() if any(figure_of(trace) is not None for _, figure_of, _ in columns)]
    columns = [column for column in columns if any(column[1](trace) is not None for trace in names)]
    rows = ([trace, *(shown(figure_of(trace), style) for _, figure_of, style in columns)] for trace in names)
    fits = results.get("sim", "vralloc", CARD_CASE, "completed")
    note = "" if fits is None else f"{CARD_SHAPE} {'completes' if fits else 'runs out of memory'} in {CARD_GIB} GiB."
    return table("vralloc on `sim`", ["Trace", *(title for title, _, _ in columns)], rows, note)


def memory_tables(results: Results) -> Iterator[str]:
    rows = [
        *trace_rows(results.main_traces, results.efficiency),
        ("**mean**", results.mean_efficiency),
        ("mean after four passes", results.mean_warm_efficiency),
        *trace_rows(results.extra_traces, results.efficiency),
    ]
    note = (
        "RMM arena is credited with the smallest arena that covers the addresses it used. cudaMalloc allocates "
        "only the blocks live at the peak, so its figure is an upper bound."
    )
    yield comparison("Efficiency", "%", results.allocators("efficiency"), rows, 1, note)
    yield tightness_table(results)
    rows = [(f"{factor} × peak free", partial(results.completed, factor=factor)) for factor in TIGHT_FACTORS]
    unit = f"Traces that complete, of {len(results.main_traces)}"
    yield comparison("Tight memory", unit, results.allocators("tight"), rows, 0)


def speed_tables(results: Results) -> Iterator[str]:
    names = results.allocators("replay")
    rows = [
        *trace_rows(results.main_traces, results.warm_ns),
        ("**geometric mean**", results.mean_warm_ns),
        *trace_rows(results.extra_traces, results.warm_ns),
    ]
    note = f"cudaMalloc's figure is one pass over the first {PREFIX_CALLS:,} calls."
    for name in names:
        if cut_short := ", ".join(results.stopped_after_two_passes(name)):
            note += f" {LABELS[name]}'s is its second pass on {cut_short}."
    yield comparison("Warm replay", "ns a call", names, rows, 0, note)
    yield comparison(
        "Cold replay", "ms", names, trace_rows(results.main_traces + results.extra_traces, results.cold_ms), 0
    )

    def calls(section: str, key: str, how: Callable[[list[float]], float]) -> Callable[[str], Figure]:
        return lambda name: results.call_ns(section, name, key, how)

    rows = [
        ("warm, median (middle trace)", calls("replay", "median_call_seconds", median)),
        ("warm, 99th percentile (worst trace)", calls("replay", "p99_call_seconds", max)),
        ("warm, worst", calls("replay", "worst_call_seconds", max)),
        ("cold, worst", calls("efficiency", "worst_call_seconds", max)),
    ]
    yield comparison("Single calls", "ns", names, rows, 0)
    rows = [(f"{n} thread{'s' * (n > 1)}", partial(results.million_pairs, threads=n)) for n in CHURN_THREADS]
    yield comparison("Churn", "Million pairs a second, in all", results.allocators("churn"), rows, 2)


def preloaded_table(results: Results) -> str:
    rows: list[Row] = [
        ("efficiency, mean, %", partial(preloaded.efficiency, results, measurement="memory")),
        ("efficiency, worst trace, %", partial(preloaded.efficiency, results, measurement="memory", how=min)),
        ("efficiency after four passes, mean, %", partial(preloaded.efficiency, results, measurement="replay")),
        ("cold pass, ns a call", partial(preloaded.call_ns, results, is_warm=False)),
        ("warm pass, ns a call", partial(preloaded.call_ns, results, is_warm=True)),
    ]
    for n in CHURN_THREADS:
        label = f"million pairs a second, {n} thread{'s' * (n > 1)}"
        rows.append((label, partial(preloaded.million_pairs, results, threads=n)))
    return comparison("Under an unmodified program", "", results.allocators("preloaded"), rows, 1)


def cached_table(results: Results) -> str:
    def cell(name: str, key: str) -> str:
        baseline = results.cached_ns(name, key, baseline=True)
        return shown(results.cached_ns(name, key), "{:,.0f}") + (f" ({baseline:,.0f})" if baseline else "")

    names = results.allocators("cached")
    rows = [[label, *(cell(name, key) for name in names)] for key, label in CACHED_CASES.items() if names]
    compared = any(results.cached_ns(name, "simplest", baseline=True) for name in names)
    note = "In brackets: the baseline build, taking turns in the same process." if compared else ""
    return table("Cached calls", ["ns", *(LABELS[name] for name in names)], rows, note)


def neighbour_tables(results: Results) -> Iterator[str]:
    figures = {
        "worst 4 KiB call meanwhile": "worst_call_seconds",
        "the same while that thread sleeps": "quiet_worst_call_seconds",
        "the large allocation": "growth_seconds",
    }
    rows = [(label, scaled(results, "growth", "all", key, 1e-3)) for label, key in figures.items()]
    yield comparison(f"While another thread takes {GROWTH_GIB} GiB", "ms", results.allocators("growth"), rows, 3)
    rows = [(which, scaled(results, "bystander", "all", f"{which}_seconds", 1e-3)) for which in ("median", "worst")]
    title = f"An idle stream's job beside a {BYSTANDER_KERNEL_MS} ms kernel"
    yield comparison(title, "ms", results.allocators("bystander"), rows, 2)


def live_tables(results: Results) -> Iterator[str]:
    def mib(section: str, key: str) -> Callable[[str], Figure]:
        return partial(live_figures.mib, results, section, key)

    late = f"past the first {live_figures.SETTLING_REQUESTS}"
    rows: list[Row] = [
        ("all requests but the first, ms", partial(live_figures.total_ms, results, "bert_serve")),
        ("over the faster PyTorch mode, %", partial(live_figures.serving_slowdown, results)),
        (f"worst request {late}, % over that mode", partial(live_figures.worst_request, results)),
        (
            f"how many are over {live_figures.SLOW_REQUEST_PERCENT}% slower",
            partial(live_figures.slow_requests, results),
        ),
        ("held, MiB", mib("bert_serve", "held_bytes")),
    ]
    yield comparison("bert_serve, live", "", results.allocators("bert_serve"), rows, 1)
    rows = [
        ("median step, ms", partial(live_figures.median_ms, results, "empty_cache")),
        ("held at the peak, MiB", mib("empty_cache", "held_bytes")),
        ("held after the call, MiB", mib("empty_cache", "held_after_bytes")),
    ]
    yield comparison("A training step with `empty_cache()`", "", results.allocators("empty_cache"), rows, 1)
    rows = []
    for probe in live.SECTIONS["captures"].probes:
        model = f"{probe.removeprefix('captures_')} model"
        rows.append((f"{model}: graphs captured", partial(live_figures.captures, results, probe)))
        rows.append((f"{model}: median call, ms", partial(live_figures.median_ms, results, "captures", probe=probe)))
    yield comparison("Identical `generate()` calls", "", results.allocators("captures"), rows, 0)
    rows = [("free at the start", mib("full_card", "room_bytes")), ("live when full", mib("full_card", "live_bytes"))]
    yield comparison("Round-sized tensors on a full card", "MiB", results.allocators("full_card"), rows, 0)


def job_tables(results: Results) -> Iterator[str]:
    def label(name: str) -> str:
        return "vralloc" if name == "vralloc" else LABELS.get(name, name)

    def gap(job: Job, name: str) -> str:
        found = job.loss_gap(name, job.allocators[1])
        return "" if name == job.allocators[1] else f"{found:.0e}" if found else "identical"

    jobs = jobs_of(results, "jobs")
    names = jobs[0].allocators if jobs else []
    rows = [
        [job.name, f"{job.most_mib('vralloc', 'live'):,}", *(f"{job.held_mib(name):,}" for name in names)]
        + [f"{job.slowdown() - 1:+z.1%}"]
        for job in jobs
    ]
    rows += [["**geometric mean**", *[""] * (len(names) + 1), f"{mean_slowdown(jobs) - 1:+z.1%}"]] if jobs else []
    yield table("Live jobs", ["MiB held", "Live", *map(label, names), "Time against the faster mode"], rows)
    rows = [
        [job.name, *("completes" if job.completes_under_a_limit(name) else "fails" for name in names)]
        for job in jobs
        if job.completes_under_a_limit("vralloc") is not None
    ]
    yield table("Live jobs under a limit", ["1.01 × the live peak", *map(label, names)], rows)
    # Ranks share the GPU, so the driver's account is no one's.
    for section, title, memory, account in (
        ("jobs", "Single runs of the live jobs", "", ""),
        ("fsdp2", "FSDP2 on two ranks", "MiB held", "reserved"),
        ("pinning", "Jobs that pin memory", "MiB pinned", "pinned"),
    ):
        rows, jobs = [], jobs_of(results, section)
        for job in jobs:
            cells = {
                memory: [f"{job.most_mib(name, account):,}" for name in job.allocators if account],
                "seconds": [", ".join(f"{each:.3f}" for each in job.seconds(name)) for name in job.allocators],
                "gap in losses": [gap(job, name) for name in job.allocators],
            }
            rows += [[f"{job.name}: {what}", *row] for what, row in cells.items() if what]
        yield table(title, ["", *map(label, jobs[0].allocators if jobs else [])], rows)


def survival_tables(results: Results) -> Iterator[str]:
    yield table("Jobs that do not fit", shortage_figures.HEADER, shortage_figures.rows(results))
    keys = ("sleep_ms", "copy_out_ms", "wake_ms", "copy_in_ms")
    rows = [
        [label, *(shown(survival.sleep_ms(results, key, first), "{:,.0f}") for key in keys)]
        for label, first in (("first cycle", True), ("later cycles, median", False))
        if survival.sleep_ms(results, "sleep_ms", first)
    ]
    yield table("Sleep and wake of 8 GiB", ["ms", "Sleep", "Copy to pinned", "Wake", "Copy from pinned"], rows)
    rows = []
    for probe in live.SECTIONS["neighbours"].probes:
        figure = partial(results.get, "neighbours", "vralloc", probe)
        if steps := figure("step_ms"):
            label, peak = probe.removeprefix("neighbour_"), f"{figure('live_bytes') // MIB:,}"
            rows.append([label, peak, str(len(steps)), f"{min(steps[1:]):,.0f}", f"{max(steps[1:]):,.0f}"])
    header = ["Process", "Peak, MiB", "Peaks completed", "From its own cache, ms", "From its neighbour's, ms"]
    yield table("Two processes that each peak at 70% of the card", header, rows)


def scaling_table(results: Results) -> str:
    def call_ns(key: str, index: int, name: str) -> Figure:
        return ratio(results.by_live_count(name, key)[index], 1e-9)

    rows: list[Row] = [
        (f"ns a call, {count:,} live, {pattern}", partial(call_ns, key, index))
        for key, pattern in LIVE_PATTERNS.items()
        for index, count in enumerate(LIVE_COUNTS)
    ]
    rows.append(("host bytes a live block", results.host_bytes_per_block))
    note = "RMM pool keeps no record of a live block: its caller passes the size to each free."
    return comparison("Many live blocks", "", results.allocators("scaling"), rows, 0, note)


def move_tables(results: Results) -> Iterator[str]:
    rows = []
    for trace in results.main_traces + results.extra_traces:
        if steps := results.get("efficiency", "vralloc", trace, "moves_by_step"):
            passes = (results.get("replay", "vralloc", trace, key) for key in ("pass_moves", "pass_maps"))
            warm = [f"{counts[-1]:,}" if counts else "–" for counts in passes]
            milliseconds = 1e3 * results.get("efficiency", "vralloc", trace, "move_seconds")
            job = results.traces[trace].get("wall_seconds")
            share = f"{results.move_percent(trace):.2f}% of {job:.2f} s" if job else "–"
            rows.append([trace, f"{sum(steps):,}", f"{milliseconds:.1f}", share, *warm])
    header = ["Trace", "Moves, cold pass", "Their ms", "Share of the job", "Moves, fourth pass", "Maps, fourth pass"]
    by_step = ", ".join(map(str, results.moves_by_step().values()))
    note = f"Moves in each step of gpt2_pretrain, the first two counted together: {by_step}." if by_step else ""
    yield table("Page moves", header, rows, note)


def bandwidth_table(results: Results) -> str:
    rows = [
        (f"{kind}, {case}", scaled(results, "bandwidth", case, kind, 1e9))
        for kind in BANDWIDTH_KINDS
        for case in BANDWIDTH_CASES
    ]
    return comparison("Bandwidth", "GB/s", results.allocators("bandwidth"), rows, 0)


def pinned_table(results: Results) -> str:
    figures = (
        ("first allocation, µs", "first_seconds", 1e-6),
        ("free and allocate again, µs", "pair_seconds", 1e-6),
        ("held, MiB", "resident_bytes", MIB),
    )
    sizes = {f"{size // MIB} MiB" if size >= MIB else f"{size >> 10} KiB": str(size) for size in PINNED_SIZES}
    rows = [
        (f"{label}: {what}", scaled(results, "pinned", case, key, unit))
        for what, key, unit in figures
        for label, case in sizes.items()
    ]
    return comparison("Pinned host memory", "", results.allocators("pinned"), rows, 1)


def paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def tables(results: Results) -> list[str]:
    failures = "".join(f"\n    {failure}" for failure in results.failures())
    every_table = (
        *memory_tables(results),
        *speed_tables(results),
        preloaded_table(results),
        cached_table(results),
        *neighbour_tables(results),
        *job_tables(results),
        *live_tables(results),
        *survival_tables(results),
        scaling_table(results),
        *move_tables(results),
        bandwidth_table(results),
        pinned_table(results),
        failures and f"### Failed measurements\n{failures}",
    )
    return list(filter(None, every_table))


def report(results: Results) -> str:
    return paragraphs(settings(results, results.settings), *tables(results))
