"""The arithmetic behind the tables, and that the manual shows the saved results."""

import json
from pathlib import Path

import report

HERE = Path(__file__).parent


def rank(losses=(2.0,), reserved=100, given_back=100):
    return {"losses": losses, "live": 90 << 20, "reserved": reserved << 20, "given_back": given_back << 20}


def run(ms=1000, *ranks):
    return {"ms": ms, "ranks": ranks or [rank()]}


def test_efficiency_believes_the_worse_account_and_the_worst_run():
    job = [{"a": run(), "b": run(1, rank(reserved=180))}, {"a": run(1, rank(given_back=180)), "b": run()}]
    assert report.efficiency(job, "a") == report.efficiency(job, "b") == 50


def test_all_runs_count_against_the_faster_peer_and_show_their_spread():
    job = [
        {"vralloc": run(900), "native": run(1000), "expandable": run(1200)},
        {"vralloc": run(2400), "native": run(2000), "expandable": run(2000)},
    ]
    assert "| job | 1.650 | 1.500 | 1.600 | +10.0% | -10.0% to +20.0% |" in report.time_table({"job": job}, {})


def test_a_difference_in_any_step_shows():
    job = [{name: run(1, rank([2.0, 1.0])) for name in report.ALLOCATORS} for _ in range(2)]
    assert report.losses(job) == "identical"
    job[1]["vralloc"] = run(1, rank([2.002, 1.0]))
    assert report.losses(job) == "1e-03 (0e+00)"


def test_a_framework_job_shows_its_worst_rank_and_any_gap_in_losses():
    ours, theirs = run(1500, rank([2.0], 3), rank([1.001], 5)), run(2000, rank([2.0], 9), rank([1.0], 8))
    lines = report.framework_table("fsdp2", [{"vralloc": ours, "native": theirs}]).splitlines()
    assert lines[3:] == ["| MiB held | 5 | 9 |", "| Seconds, run 1 | 1.50 | 2.00 |", "| Losses | 1e-03 |  |"]


def test_the_manual_is_current():
    tables = report.tables(json.loads((HERE / "results.json").read_text()))
    assert tables in (HERE.parents[1] / "docs" / "python.md").read_text(encoding="utf-8")
