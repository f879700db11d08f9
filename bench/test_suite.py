"""Checks the benchmark's arithmetic and plumbing. It needs no GPU: python3 -m unittest discover -s bench"""

import lzma
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
import unittest
from contextlib import closing
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from suite import traces
from suite.chart import chart
from suite.errors import BenchmarkError
from suite.job_figures import Job
from suite.live import SECTIONS as LIVE_SECTIONS
from suite.live import Live
from suite.merge import losses, merged
from suite.publish import CHARTS, PAGES, publish
from suite.report import report
from suite.results import Results
from suite.runner import Runner
from suite.sections import CACHED_CASES
from suite.traces import ALLOCATE, FREE, STEP, Call
from workloads import shapes

BENCH = Path(__file__).resolve().parent
RMM_HEADER = "Thread,Time,Action,Pointer,Size,Stream"


def results_with(**sections: Any) -> Results:
    facts = {"calls": 1000, "peak_live_bytes": 99, "extra": False}
    machine = {"gpu": "A <GPU>", "driver": "1", "cpu": "a CPU", "cores": 1}
    settings = {section: {"machine": machine, "versions": {}, "options": ""} for section in sections}
    return Results({"traces": {"a": facts, "b": facts}, "settings": settings, "sections": sections})


def both_traces(**figures: Any) -> dict[str, Any]:
    return {"a": figures, "b": figures}


class Traces(unittest.TestCase):
    def test_a_free_repeats_its_block_and_its_slot_is_reused(self) -> None:
        calls = list(traces.parse(["op,id,bytes", "alloc,0,5", "alloc,1,7", "free,0,", "step,,", "alloc,2,1"]))
        expected = [(5, 0, 0, ALLOCATE), (7, 1, 0, ALLOCATE), (5, 0, 0, FREE), (0, 0, 0, STEP), (1, 0, 0, ALLOCATE)]
        self.assertEqual(calls, expected)
        self.assertEqual(traces.live_at_peak(calls), expected[:2])

    def test_streams_of_an_rmm_log_are_numbered(self) -> None:
        calls = traces.parse([RMM_HEADER, "1,t,allocate,0x1,5,0xa", "1,t,allocate,0x2,7,0xb", "1,t,free,0x2,7,0xb"])
        self.assertEqual(list(calls), [Call(5, 0, 0, ALLOCATE), Call(7, 1, 1, ALLOCATE), Call(7, 1, 1, FREE)])

    def test_a_free_that_the_harness_would_misreplay_is_refused(self) -> None:
        with self.assertRaisesRegex(BenchmarkError, "line 3"):
            list(traces.parse([RMM_HEADER, "1,t,allocate,0x1,5,0xa", "1,t,free,0x1,5,0xb"]))

    def test_the_peak_of_a_bundled_trace(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self.assertEqual(traces.pack("gnn_train", Path(folder))["peak_live_bytes"] >> 20, 15_677)

    def test_the_bundled_shapes_are_what_the_generator_gives(self) -> None:
        for name, (shape, settings) in shapes.BUNDLED.items():
            bundled = lzma.decompress((BENCH / f"traces/shapes/{name}.csv.xz").read_bytes()).decode()
            self.assertTrue(bundled == shapes.generate(shape, **settings), name)


class Report(unittest.TestCase):
    def test_warm_is_the_better_of_the_third_and_fourth_passes(self) -> None:
        results = results_with(replay={"torch": both_traces(pass_seconds=[9, 1, 3, 4])})
        self.assertEqual(results.warm_ns("torch", "a"), 3e6)
        self.assertEqual(results.cold_ms("torch", "a"), 9e3)

    def test_an_allocator_that_was_stopped_early_is_named(self) -> None:
        results = results_with(replay={"cub": both_traces(pass_seconds=[9, 1])})
        self.assertEqual(results.warm_ns("cub", "a"), 1e6)
        self.assertIn("CUB's is its second pass on a, b.", report(results))

    def test_a_cached_call_is_set_beside_the_baseline(self) -> None:
        results = results_with(cached={"vralloc": {"all": {"simplest": [2e-9, 4e-9]}}})
        self.assertIn("| pair, one stream | 2 (4) |", report(results))

    def test_requests_are_set_beside_the_same_ones_under_the_faster_mode(self) -> None:
        steps = {"vralloc": [999, 50, *[10] * 9, 13], "torch": [999, *[11] * 11], "expandable": [9999, *[10] * 11]}
        figures = {name: {"bert_serve": {"step_ms": each}} for name, each in steps.items()}
        shown = report(results_with(bert_serve=figures))
        self.assertIn("| over the faster PyTorch mode, % | 39.1 |", shown)
        self.assertIn("% over that mode | 30.0 |", shown)

    def test_a_model_that_captured_nothing_is_not_judged(self) -> None:
        counts = {"captures_small": 42, "captures_larger": 0}
        figures = {probe: {"step_ms": [1] * 41, "captures": count} for probe, count in counts.items()}
        results = results_with(captures={"vralloc": figures})
        self.assertNotIn("larger model: graphs captured", report(results))
        self.assertIn("| small model: graphs captured | 42 |", report(results))

    def test_a_live_job_is_not_judged_without_its_peers(self) -> None:
        figures = {"step_ms": [1] * 12, "live_bytes": 1}
        sections = {
            section: {
                "vralloc": {section: figures},
                "torch": {section: figures},
                "expandable": {section: {"error": ""}},
            }
            for section in ("bert_serve", "empty_cache", "full_card")
        }
        self.assertNotIn("over the faster", report(results_with(**sections)))
        self.assertIn("full_card, expandable", report(results_with(**sections)))

    def test_a_failed_trace_is_listed_and_leaves_no_mean(self) -> None:
        results = results_with(efficiency={"cub": {"a": {"held_bytes": 100}, "b": {"error": "out of memory"}}})
        self.assertEqual(results.efficiency("cub", "a"), 99)
        self.assertIsNone(results.mean_efficiency("cub"))
        self.assertIn("efficiency, cub, b: out of memory", report(results))

    def test_a_run_of_some_traces_says_so(self) -> None:
        self.assertRegex(report(results_with(replay={"cub": both_traces()})), "leaves out .*gnn_train")

    def test_the_chart_keeps_names_as_text(self) -> None:
        memory, speed = both_traces(held_bytes=100), both_traces(pass_seconds=[1e-4] * 4)
        svg = chart(results_with(efficiency={"cub": memory}, replay={"cub": speed}))
        self.assertIn("A <GPU>", "".join(ElementTree.fromstring(svg).itertext()))

    def test_the_manual_shows_the_committed_results(self) -> None:
        root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for page in PAGES:
            (root / page).parent.mkdir()
            shutil.copy(BENCH.parent / page, root / page)
        publish(Results.load(BENCH / "results.json"), root)
        for name in (*PAGES, *CHARTS):
            self.assertEqual((root / name).read_bytes(), (BENCH.parent / name).read_bytes())


def run_of(ms: float, losses: tuple[float, ...] = (2.0,), reserved: int = 100, given_back: int = 100) -> Any:
    return {"ms": ms, "ranks": [{"losses": losses, "reserved": reserved << 20, "given_back": given_back << 20}]}


class Jobs(unittest.TestCase):
    def test_held_memory_is_the_worse_account_in_the_worst_run(self) -> None:
        runs = {"a": [run_of(1), run_of(1, given_back=180)], "b": [run_of(1, reserved=180), run_of(1)]}
        job = Job("job", {name: {"runs": each} for name, each in runs.items()})
        self.assertEqual([job.held_mib("a"), job.held_mib("b")], [180, 180])

    def test_all_runs_count_against_the_mode_that_is_faster_over_all(self) -> None:
        times = {"vralloc": (900, 2400), "torch": (1000, 2000), "expandable": (1200, 1900)}
        job = Job("job", {name: {"runs": list(map(run_of, each))} for name, each in times.items()})
        self.assertAlmostEqual(job.slowdown(), 1.1)

    def test_a_difference_in_any_step_shows(self) -> None:
        losses = {"vralloc": (2.002, 1.0), "torch": (2.0, 1.0)}
        job = Job("job", {name: {"runs": [run_of(1, each)]} for name, each in losses.items()})
        self.assertAlmostEqual(job.loss_gap("vralloc", "torch"), 1e-3)


class Merging(unittest.TestCase):
    def setUp(self) -> None:
        self.older = results_with(replay={"vralloc": both_traces(n=1), "cub": both_traces(n=1)}, churn={}).data
        self.newer = results_with(replay={"vralloc": {"a": {"n": 2}}}).data

    def test_a_case_is_replaced_with_its_peers_and_the_rest_stays(self) -> None:
        replay = {"vralloc": {"a": {"n": 2}, "b": {"n": 1}}, "cub": {"b": {"n": 1}}}
        self.assertEqual(merged(self.older, self.newer)["sections"], {"replay": replay, "churn": {}})

    def test_what_a_merge_drops_is_named(self) -> None:
        self.assertEqual(losses(self.older, merged(self.older, self.newer)), [])
        self.newer["settings"]["replay"]["options"] = "another"
        self.assertEqual(losses(self.older, merged(self.older, self.newer)), ["replay no longer has cub, b"])

    def test_a_section_never_mixes_settings_and_the_page_gives_each(self) -> None:
        self.newer["settings"]["replay"]["machine"]["gpu"] = "another"
        both = merged(self.older, self.newer)
        self.assertEqual(both["sections"]["replay"], self.newer["sections"]["replay"])
        self.assertRegex(report(Results(both)), "`replay`: measured on another.*\n- `churn`: measured on A <GPU>")


class Processes(unittest.TestCase):
    def run_cases(self, name: str, peers_stay: bool, fault: str = "die") -> list[dict[str, Any]]:
        script = """#!/bin/sh
            echo '{"gpu": "none"}'
            while read -r request; do
                [ "$request" = die ] && { echo broken >&2; exit 1; }
                [ "$request" = babble ] && echo nonsense
                echo "{\\"process\\": $$}"
            done
        """
        requests = [(name, str(case), request) for case, request in enumerate(["live", "live", fault, "live"])]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, name).write_text(script)
            Path(folder, name).chmod(0o755)
            return list(Runner(Path(folder), Path(folder)).run_section(requests, peers_stay=peers_stay)[name].values())

    def test_each_case_has_a_new_process_and_a_death_is_a_result(self) -> None:
        for name, peers_stay in (("cub", False), ("vralloc", True)):
            first, second, death, last = self.run_cases(name, peers_stay)
            self.assertEqual(death, {"error": "broken"})
            self.assertEqual(len({each["process"] for each in (first, second, last)}), 3)

    def test_a_peer_that_stays_is_started_again_only_after_a_death(self) -> None:
        first, second, _, last = self.run_cases("cub", peers_stay=True)
        self.assertEqual(first["process"], second["process"])
        self.assertNotEqual(first["process"], last["process"])

    def test_an_answer_that_is_not_json_costs_one_case(self) -> None:
        *_, babble, last = self.run_cases("cub", peers_stay=True, fault="babble")
        self.assertIn("nonsense", babble["error"])
        self.assertIn("process", last)

    def test_live_jobs_take_all_their_steps_though_one_dies(self) -> None:
        script = """
            import json, sys
            steps = 0
            print("{}", flush=True)
            for line in sys.stdin:
                steps += int(line)
                if sys.argv[1] == "torch":
                    sys.exit("broken")
                print(json.dumps({"step_ms": [1] * steps}), flush=True)
        """
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (folder / "workloads").mkdir()
        (folder / "workloads/run_probe.py").write_text(textwrap.dedent(script))
        live = self.enterContext(closing(Live(folder, LIVE_SECTIONS, ["vralloc", "torch"])))
        for section, steps in {"bert_serve": 150, "empty_cache": 12, "captures": 41, "full_card": 1}.items():
            figures = live.run_section(section, rounds=2)
            for probe in LIVE_SECTIONS[section].probes:
                self.assertEqual(figures["vralloc"][probe], {"step_ms": [1] * steps})
                self.assertEqual(figures["torch"][probe], {"error": "broken"})


@unittest.skipUnless("BENCH_STAND_IN" in os.environ, "needs what .ci/steps/90-bench.sh builds")
class OnTheStandInDriver(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(os.environ["BENCH_FOLDER"])
        self.scratch = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def measure(self, *flags: str) -> Results:
        stand_in, path = os.environ["BENCH_STAND_IN"], self.scratch / "results.json"
        driver = {"LD_LIBRARY_PATH": stand_in, "LD_PRELOAD": f"{stand_in}/runtime.so", "STAND_IN_MEMORY_MIB": "143000"}
        command = [sys.executable, str(self.folder / "run.py"), "measure", "--allocators=vralloc", f"--results={path}"]
        subprocess.run([*command, *flags], env=os.environ | driver, stdout=subprocess.DEVNULL, check=True)
        return Results.load(path)

    def test_the_harness_holds_what_sim_holds(self) -> None:
        self.measure("--traces=gpt2_pretrain,analytics", "--sections=traces,churn")
        results = self.measure("--traces=gpt2_pretrain,analytics", "--sections=simulated")
        for trace in ("gpt2_pretrain", "analytics"):
            self.assertAlmostEqual(
                results.efficiency("sim", trace) or 0, results.efficiency("vralloc", trace) or 1, delta=0.5
            )
        self.assertIsNotNone(results.completed("vralloc", 1.02))
        self.assertIsNotNone(results.warm_ns("vralloc", "analytics"))
        self.assertGreaterEqual(results.smallest_limit("analytics") or 0, 1)
        self.assertGreater(results.get("churn", "vralloc", "8", "pairs_per_second"), 0)

    def test_the_probes_give_figures_for_both_builds(self) -> None:
        baseline = shutil.copy(self.folder / "lib/libvralloc.so.1", self.scratch / "another build.so")
        results = self.measure("--sections=cached,growth,bystander", f"--baseline={baseline}")
        for key in CACHED_CASES:
            self.assertIsNotNone(results.cached_ns("vralloc", key, baseline=True), key)
        self.assertIsNotNone(results.get("growth", "vralloc", "all", "worst_call_seconds"))
        self.assertIsNotNone(results.get("bystander", "vralloc", "all", "worst_seconds"))
