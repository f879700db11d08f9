"""Turns the results into the tables of docs/python.md."""

import statistics
from collections.abc import Callable, Iterable
from operator import itemgetter
from pathlib import Path
from typing import Any, TypedDict

from worker import Totals

MAIN_JOBS = [
    "gpt2_pretrain",
    "llama_generate",
    "resnet_multiscale",
    "llama_lora",
    "moe_train",
    "detection_train",
    "llama_finetune",
    "gnn_train",
]
STREAM_JOBS = ["weight_prefetch", "stream_phases"]
PINNED_JOBS = ["data_loader", "activation_offload"]
ALLOCATORS = ["vralloc", "native", "expandable"]
BEGIN, END = "<!-- begin: written by bench/live/run.py publish -->", "<!-- end -->"


class Run(TypedDict):
    ms: float  # From the second step on.
    ranks: list[Totals]


Round = dict[str, Run]  # By allocator.
Job = list[Round]


def ranks(job: Job, allocator: str) -> list[Totals]:
    return [rank for each in job for rank in each[allocator]["ranks"]]


def live(job: Job, allocator: str = "vralloc") -> int:
    return max(rank["live"] for rank in ranks(job, allocator))


def held(job: Job, allocator: str) -> int:
    """The larger of the allocator's account and the driver's, in the worst run."""
    return max(max(rank["reserved"], rank["given_back"]) for rank in ranks(job, allocator))


def efficiency(job: Job, allocator: str) -> float:
    return 100 * live(job, allocator) / held(job, allocator)


def mean_seconds(job: Job, allocator: str) -> float:
    return statistics.mean(each[allocator]["ms"] for each in job) / 1000


def paired_slowdowns(job: Job) -> list[float]:
    """Over all runs and then in each, against the peer that is faster over all."""
    peer = min("native", "expandable", key=lambda name: mean_seconds(job, name))
    groups = [job, *([each] for each in job)]
    return [mean_seconds(group, "vralloc") / mean_seconds(group, peer) for group in groups]


def loss_gap(job: Job, allocator: str, reference: str) -> float:
    """The largest relative gap in any step of any rank."""
    pairs = zip(ranks(job, allocator), ranks(job, reference), strict=True)
    steps = (step for ours, theirs in pairs for step in zip(ours["losses"], theirs["losses"], strict=True))
    return max(abs(ours / theirs - 1) for ours, theirs in steps)


def losses(job: Job) -> str:
    ours, theirs = (loss_gap(job, name, "native") for name in ("vralloc", "expandable"))
    return "identical" if ours == theirs == 0 else f"{ours:.0e} ({theirs:.0e})"


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---", *["--:"] * (len(header) - 1)], *rows])


def mib(size: int) -> str:
    return f"{size >> 20:,}"


def efficiency_table(jobs: dict[str, Job]) -> str:
    rows = [
        [name, mib(live(job)), *(f"{mib(held(job, each))} ({efficiency(job, each):.1f}%)" for each in ALLOCATORS)]
        for name, job in jobs.items()
    ]
    means = (statistics.mean(efficiency(job, each) for job in jobs.values()) for each in ALLOCATORS)
    rows.append(["**mean**", "", *(f"**{mean:.1f}%**" for mean in means)])
    return table(["MiB held (efficiency)", "Live", *ALLOCATORS], rows)


def stream_table(jobs: dict[str, Job]) -> str:
    """PyTorch counts blocks that wait for another stream as live, so its efficiency would mean little here."""
    rows = ([name, mib(live(job)), *(mib(held(job, each)) for each in ALLOCATORS)] for name, job in jobs.items())
    return table(["MiB held, several streams", "Live", *ALLOCATORS], rows)


def time_table(main: dict[str, Job], streams: dict[str, Job]) -> str:
    def against_the_faster(group: Iterable[Job]) -> list[str]:
        whole, *each = map(statistics.geometric_mean, zip(*map(paired_slowdowns, group), strict=True))
        return [f"{whole - 1:+z.1%}", f"{min(each) - 1:+z.1%} to {max(each) - 1:+z.1%}"]

    rows = [
        [name, *(f"{mean_seconds(job, each):.3f}" for each in ALLOCATORS), *against_the_faster([job]), losses(job)]
        for name, job in (main | streams).items()
    ]
    mean, spread = against_the_faster(main.values())
    rows.insert(len(main), ["**geometric mean**", "", "", "", f"**{mean}**", spread, ""])
    return table(["Seconds", *ALLOCATORS, "Against the faster", "In single runs", "Losses"], rows)


def limit_table(limits: dict[str, Any]) -> str:
    rows = (
        [name, mib(limit["bytes"]), *("completes" if limit["completes"][each] else "fails" for each in ALLOCATORS)]
        for name, limit in sorted(limits.items())
    )
    return table(["Under a limit", "MiB", *ALLOCATORS], rows)


def framework_table(name: str, job: Job) -> str:
    """Memory is that of the worst rank in the worst run. Ranks share the GPU, so the driver's account is no one's."""
    allocators = list(job[0])

    def memory_row(label: str, figure: Callable[[Totals], int]) -> list[str]:
        return [label, *(mib(max(map(figure, ranks(job, each)))) for each in allocators)]

    if name in PINNED_JOBS:
        rows = [memory_row("MiB pinned", itemgetter("pinned"))]
    else:
        rows = [memory_row("MiB live", itemgetter("live")), memory_row("MiB held", itemgetter("reserved"))]
    for index, run in enumerate(job):
        rows.append([f"Seconds, run {index + 1}", *(f"{run[each]['ms'] / 1000:.2f}" for each in allocators)])
    gaps = {each: loss_gap(job, each, allocators[1]) for each in allocators if each != allocators[1]}
    shown = {each: f"{gap:.0e}" if gap else "identical" for each, gap in gaps.items()}
    rows.append(["Losses", *(shown.get(each, "") for each in allocators)])
    return table([name, *allocators], rows)


def tables(results: dict[str, Any]) -> str:
    jobs: dict[str, Job] = {name: job["rounds"] for name, job in results["jobs"].items()}
    main, streams = ({name: jobs[name] for name in sorted(names)} for names in (MAIN_JOBS, STREAM_JOBS))
    settings = {f"{job['gpu']}, PyTorch {job['torch']}" for job in results["jobs"].values()}
    counts = sorted({len(job) for job in jobs.values()})
    parts = [
        f"{'; '.join(sorted(settings))}, {' or '.join(map(str, counts))} runs of each.",
        efficiency_table(main),
        stream_table(streams),
        limit_table(results["limits"]),
        time_table(main, streams),
        *(framework_table(name, jobs[name]) for name in ("fsdp2", *PINNED_JOBS)),
    ]
    return "\n\n".join(parts)


def publish(results: dict[str, Any], page: Path) -> None:
    text = page.read_text(encoding="utf-8")
    start = text.index(BEGIN) + len(BEGIN)
    page.write_text(f"{text[:start]}\n\n{tables(results)}\n\n{text[text.index(END, start) :]}", encoding="utf-8")
