"""Turns the results into the tables of docs/python.md."""

import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from worker import Run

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

Runs = list[Run]
Job = dict[str, Runs]
Rounds = list[dict[str, float]]  # Each allocator's milliseconds in each interleaved run.


def held(runs: Runs) -> int:
    """The larger of the allocator's account and the driver's, in the worst run."""
    return max(max(run["reserved"], run["given_back"]) for run in runs)


def efficiency(runs: Runs) -> float:
    return 100 * min(run["live"] / held([run]) for run in runs)


def seconds(runs: Runs) -> float:
    """Each step's best time. Every run starts from an empty cache, so an allocator's costs recur and noise does not."""
    best: list[float] = [min(times) for times in zip(*(run["step_ms"] for run in runs), strict=True)]
    return sum(best) / 1000


def slowdown(job: Job) -> float:
    return seconds(job["vralloc"]) / min(seconds(job["native"]), seconds(job["expandable"]))


def noise(job: Job) -> float:
    """The widest gap between two runs of one allocator."""
    totals = [[sum(run["step_ms"]) for run in runs] for runs in job.values()]
    return max(max(each) / min(each) - 1 for each in totals)


def losses(job: Job) -> str:
    reference = job["native"][0]["losses"]

    def gap(runs: Runs) -> float:
        pairs = (pair for run in runs for pair in zip(run["losses"], reference, strict=True))
        return max(abs(ours - theirs) / abs(theirs) for ours, theirs in pairs)

    ours, theirs = gap(job["vralloc"]), gap(job["native"] + job["expandable"])
    return "identical" if ours == theirs == 0 else f"{ours:.0e} ({theirs:.0e})"


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---", *["--:"] * (len(header) - 1)], *rows])


def mib(size: int) -> str:
    return f"{size >> 20:,}"


def live(job: Job) -> int:
    return job["vralloc"][0]["live"]


def efficiency_table(jobs: dict[str, Job]) -> str:
    rows = [
        [name, mib(live(job)), *(f"{mib(held(job[each]))} ({efficiency(job[each]):.1f}%)" for each in ALLOCATORS)]
        for name, job in jobs.items()
    ]
    means = (statistics.mean(efficiency(job[each]) for job in jobs.values()) for each in ALLOCATORS)
    rows.append(["**mean**", "", *(f"**{mean:.1f}%**" for mean in means)])
    return table(["MiB held (efficiency)", "Live", *ALLOCATORS], rows)


def stream_table(jobs: dict[str, Job]) -> str:
    """PyTorch counts blocks that wait for another stream as live, so its efficiency would mean little here."""
    rows = ([name, mib(live(job)), *(mib(held(job[each])) for each in ALLOCATORS)] for name, job in jobs.items())
    return table(["MiB held, several streams", "Live", *ALLOCATORS], rows)


def time_table(jobs: dict[str, Job], main_jobs: dict[str, Job]) -> str:
    rows = [
        [name, *(f"{seconds(job[each]):.3f}" for each in ALLOCATORS)]
        + [f"{slowdown(job) - 1:+z.1%}", f"{noise(job):.1%}" if len(job["vralloc"]) > 1 else "one run", losses(job)]
        for name, job in jobs.items()
    ]
    mean = statistics.geometric_mean(map(slowdown, main_jobs.values()))
    rows.insert(len(main_jobs), ["**geometric mean**", "", "", "", f"**{mean - 1:+z.1%}**", "", ""])
    return table(["Seconds, alone", *ALLOCATORS, "Against the faster", "Noise", "Losses"], rows)


def mean_seconds(rounds: Rounds, allocator: str) -> float:
    return statistics.mean(each[allocator] for each in rounds) / 1000


def paired_slowdowns(rounds: Rounds) -> list[float]:
    """Over all runs and then in each, against the peer that is faster over all."""
    peer = min("native", "expandable", key=lambda name: mean_seconds(rounds, name))
    groups = [rounds, *([each] for each in rounds)]
    return [mean_seconds(group, "vralloc") / mean_seconds(group, peer) for group in groups]


def interleaved_table(jobs: dict[str, Rounds]) -> str:
    def against_the_faster(group: list[Rounds]) -> list[str]:
        whole, *each = map(statistics.geometric_mean, zip(*map(paired_slowdowns, group), strict=True))
        return [f"{whole - 1:+z.1%}", f"{min(each) - 1:+z.1%} to {max(each) - 1:+z.1%}"]

    rows = [
        [name, *(f"{mean_seconds(rounds, each):.3f}" for each in ALLOCATORS), *against_the_faster([rounds])]
        for name, rounds in sorted(jobs.items())
    ]
    mean, spread = against_the_faster(list(jobs.values()))
    rows.append(["**geometric mean**", "", "", "", f"**{mean}**", spread])
    return table(["Seconds, interleaved", *ALLOCATORS, "Against the faster", "In single runs"], rows)


def limit_table(limits: dict[str, Any]) -> str:
    rows = (
        [name, mib(limit["bytes"]), *("completes" if limit["completes"][each] else "fails" for each in ALLOCATORS)]
        for name, limit in limits.items()
    )
    return table(["Under a limit", "MiB", *ALLOCATORS], rows)


def framework_table(name: str, job: dict[str, Any]) -> str:
    """Memory is that of the worst rank in the worst run."""
    rounds, kinds = job["rounds"], ["pinned"] if name in PINNED_JOBS else ["live", "reserved"]
    allocators = list(rounds[0])

    def ranks(allocator: str) -> list[dict[str, Any]]:
        return [rank for each in rounds for rank in each[allocator]["ranks"]]

    def loss_gap(allocator: str) -> str:
        pairs = zip(ranks(allocator), ranks(allocators[1]), strict=True)
        steps = (step for ours, theirs in pairs for step in zip(ours["losses"], theirs["losses"], strict=True))
        gap = max(abs(ours / theirs - 1) for ours, theirs in steps)
        return f"{gap:.0e}" if gap else "identical"

    labels = {"pinned": "MiB pinned", "live": "MiB live", "reserved": "MiB held"}
    rows = [[labels[kind], *(mib(max(rank[kind] for rank in ranks(each))) for each in allocators)] for kind in kinds]
    for index, run in enumerate(rounds):
        rows.append([f"Seconds, run {index + 1}", *(f"{run[each]['ms'] / 1000:.2f}" for each in allocators)])
    rows.append(["Losses", *("" if each == allocators[1] else loss_gap(each) for each in allocators)])
    return table([f"{name} ({job['gpu']}, PyTorch {job['torch']})", *allocators], rows)


def tables(results: dict[str, Any]) -> str:
    main, streams = ({name: results["runs"][name] for name in sorted(names)} for names in (MAIN_JOBS, STREAM_JOBS))
    counts = sorted({len(runs) for job in results["runs"].values() for runs in job.values()})
    parts = [
        f"{results['gpu']}, PyTorch {results['torch']}, {' or '.join(map(str, counts))} runs of each.",
        efficiency_table(main),
        stream_table(streams),
        limit_table(results["limits"]),
        time_table(main | streams, main),
    ]
    if turns := results.get("interleaved"):
        count = len(turns["jobs"][MAIN_JOBS[0]])
        parts += [f"{turns['gpu']}, PyTorch {turns['torch']}, {count} runs of each.", interleaved_table(turns["jobs"])]
    parts += [framework_table(name, job) for name, job in results.get("frameworks", {}).items()]
    return "\n\n".join(parts)


def publish(results: dict[str, Any], page: Path) -> None:
    text = page.read_text(encoding="utf-8")
    start = text.index(BEGIN) + len(BEGIN)
    page.write_text(f"{text[:start]}\n\n{tables(results)}\n\n{text[text.index(END, start) :]}", encoding="utf-8")
