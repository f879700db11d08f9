"""Checks the benchmark's arithmetic and plumbing. It needs no GPU: python3 -m unittest discover -s bench"""

import lzma
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from suite import traces
from suite.chart import chart
from suite.errors import BenchmarkError
from suite.measure import Runner
from suite.publish import publish
from suite.report import report
from suite.results import Results
from suite.targets import targets
from suite.traces import ALLOCATE, FREE, STEP, Call
from workloads import shapes

BENCH = Path(__file__).resolve().parent
RMM_HEADER = "Thread,Time,Action,Pointer,Size,Stream"


def results_with(**sections: Any) -> Results:
    facts = {"calls": 1000, "peak_live_bytes": 99, "extra": False}
    machine = {"gpu": "A <GPU>", "driver": "1", "cpu": "a CPU", "cores": 1}
    rest = {"sim": {}, "machine": machine, "versions": {}, "options": ""}
    return Results({"traces": {"a": facts, "b": facts}, "sections": sections, **rest})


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

    def test_a_loss_to_the_fastest_peer_is_shown(self) -> None:
        seconds = {"vralloc": 2, "vralloc-plain": 6, "torch": 5, "cub": 50}
        results = results_with(replay={name: both_traces(pass_seconds=[s] * 4) for name, s in seconds.items()})
        rows = [target.cells()[2:] for target in targets(results)]
        peer = "5000000 ns, PyTorch"
        self.assertEqual(rows, [["2.50×", peer, "**missed**, floor met"], ["0.83×", peer, "**missed**"]])

    def test_a_failed_trace_is_listed_and_leaves_no_mean(self) -> None:
        results = results_with(efficiency={"cub": {"a": {"held_bytes": 100}, "b": {"error": "out of memory"}}})
        self.assertEqual(results.efficiency("cub", "a"), 99)
        self.assertIsNone(results.mean_efficiency("cub"))
        self.assertIn("efficiency, cub, b: out of memory", report(results))

    def test_a_run_of_some_traces_says_so(self) -> None:
        self.assertRegex(report(results_with()), "leaves out .*gnn_train")

    def test_the_chart_keeps_names_as_text(self) -> None:
        memory, speed = both_traces(held_bytes=100), both_traces(pass_seconds=[1e-4] * 4)
        svg = chart(results_with(efficiency={"cub": memory}, replay={"cub": speed}))
        self.assertIn("A <GPU>", "".join(ElementTree.fromstring(svg).itertext()))

    def test_the_manual_shows_the_committed_results(self) -> None:
        docs = BENCH.parent / "docs"
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(docs / "benchmarks.md", folder)
            publish(Results.load(BENCH / "results.json"), Path(folder))
            for name in ("benchmarks.md", "benchmarks.svg"):
                self.assertEqual(Path(folder, name).read_bytes(), (docs / name).read_bytes())


class Processes(unittest.TestCase):
    def test_each_case_has_a_new_process_and_a_death_is_a_result(self) -> None:
        script = """#!/bin/sh
            echo '{"gpu": "none"}'
            read -r request
            [ "$request" = die ] && { echo broken >&2; exit 1; }
            echo "{\\"process\\": $$}"
        """
        requests = [("cub", "first", "live"), ("cub", "second", "die"), ("cub", "third", "live")]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "cub").write_text(script)
            Path(folder, "cub").chmod(0o755)
            cases = Runner(Path(folder), Path(folder)).run_section(requests, waits_for_wipe=False)["cub"]
        self.assertEqual(cases["second"], {"error": "broken"})
        self.assertNotEqual(cases["first"]["process"], cases["third"]["process"])


@unittest.skipUnless("BENCH_STAND_IN" in os.environ, "needs what .ci/steps/90-bench.sh builds")
class OnTheStandInDriver(unittest.TestCase):
    def test_the_harness_holds_what_sim_holds(self) -> None:
        folder, stand_in = Path(os.environ["BENCH_FOLDER"]), os.environ["BENCH_STAND_IN"]
        driver = {"LD_LIBRARY_PATH": stand_in, "LD_PRELOAD": f"{stand_in}/runtime.so", "STAND_IN_MEMORY_MIB": "81000"}
        part = ["--allocators=vralloc", "--traces=gpt2_pretrain,analytics", "--sections=efficiency,replay,churn,tight"]
        command = [sys.executable, str(folder / "run.py"), "measure", *part]
        subprocess.run(command, env=os.environ | driver, stdout=subprocess.DEVNULL, check=True)
        results = Results.load(folder / "results.json")
        verdicts = {target.measure: target.verdict() for target in targets(results)}
        self.assertEqual(verdicts["`sim` against the GPU, widest gap in efficiency"], "met")
        self.assertEqual(results.completed("vralloc", 1.02), 1)
        self.assertIsNotNone(results.warm_ns("vralloc", "gpt2_pretrain"))
        self.assertGreater(results.get("churn", "vralloc", "8", "pairs_per_second"), 0)
