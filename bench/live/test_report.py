"""The arithmetic behind the tables, and that the manual shows the saved results."""

import json
from pathlib import Path

import report

HERE = Path(__file__).parent


def run(step_ms=(1000,), losses=(2.0,), reserved=100, given_back=100):
    return {"step_ms": step_ms, "losses": losses, "live": 90, "reserved": reserved, "given_back": given_back}


def test_efficiency_believes_the_worse_account_and_the_worst_run():
    assert report.efficiency([run(), run(given_back=180)]) == report.efficiency([run(reserved=180)]) == 50


def test_time_is_compared_with_the_faster_peer():
    job = {"vralloc": [run([600, 900]), run([1500, 500])], "native": [run([900, 900])], "expandable": [run([500, 500])]}
    assert (report.seconds(job["vralloc"]), report.slowdown(job)) == (1.1, 1.1)
    assert round(report.noise(job), 3) == 0.333


def test_interleaved_runs_all_count_and_show_their_spread():
    rounds = [
        {"vralloc": 900, "native": 1000, "expandable": 1200},
        {"vralloc": 2400, "native": 2000, "expandable": 2000},
    ]
    assert "| job | 1.650 | 1.500 | 1.600 | +10.0% | -10.0% to +20.0% |" in report.interleaved_table({"job": rounds})


def test_a_difference_in_any_step_shows():
    job = {name: [run(losses=[2.0, 1.0])] for name in report.ALLOCATORS}
    assert report.losses(job) == "identical"
    job["vralloc"].append(run(losses=[2.002, 1.0]))
    assert report.losses(job) == "1e-03 (0e+00)"


def test_a_framework_job_shows_its_worst_rank_and_any_gap_in_losses():
    def ranks(ms, *each):
        return {"ms": ms, "ranks": [{"losses": [loss], "live": 1 << 20, "reserved": mib << 20} for loss, mib in each]}

    rounds = [{"vralloc": ranks(1500, (2.0, 3), (1.001, 5)), "native": ranks(2000, (2.0, 9), (1.0, 8))}]
    lines = report.framework_table("fsdp2", {"gpu": "A GPU", "torch": "2", "rounds": rounds}).splitlines()
    assert lines[3:] == ["| MiB held | 5 | 9 |", "| Seconds, run 1 | 1.50 | 2.00 |", "| Losses | 1e-03 |  |"]


def test_the_manual_is_current():
    tables = report.tables(json.loads((HERE / "results.json").read_text()))
    assert tables in (HERE.parents[1] / "docs" / "python.md").read_text(encoding="utf-8")
