"""The verdict must not pass what did not pass. Shell commands stand for the tests."""

import contextlib
import io
import tempfile
import unittest
from collections import Counter
from pathlib import Path

from runner import Job, Part, Runner, Tally, count_junit, count_totals, report

PASS = "echo '2 passed, 0 skipped, 0 failed'"


def job(script: str, build: Job | None = None) -> Job:
    return Job("job", ["sh", "-c", script], count_totals, build)


class Verdict(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(contextlib.chdir(self.folder))
        self.enterContext(contextlib.redirect_stdout(io.StringIO()))

    def report_of(self, *parts: Part, seconds: float = 60) -> str:
        return report(Runner(self.folder, seconds).run(parts), "here")

    def test_a_pass_is_counted_and_logged(self) -> None:
        text = self.report_of(Part("a", 60, [job(PASS), job(f"echo 'skipped  x/auto: too few GPUs'; {PASS}")]))
        self.assertRegex(text, r"a +ok +4 passed +0 failed +1 skipped")
        self.assertIn("a skipped 1: too few GPUs", text)
        self.assertTrue(text.endswith("PASSED: a (here)"))
        for name in ("a.log", "all.log"):
            self.assertIn("too few GPUs", (self.folder / name).read_text())

    def test_each_way_to_fail_fails_its_part_alone(self) -> None:
        ways = {
            "exit status 3": job(f"{PASS}; exit 3"),
            "1 failed": job("echo '2 passed, 0 skipped, 1 failed'"),
            "no test ran": job("echo '0 passed, 9 skipped, 0 failed'"),
            "could not start": Job("job", [self.folder / "absent"], count_totals),
            "build: exit status 1\nno compiler": job(PASS, Job("build", ["sh", "-c", "echo no compiler; false"])),
        }
        for words, bad in ways.items():
            with self.subTest(words):
                text = self.report_of(Part("good", 60, [job(PASS)]), Part("bad", 60, [job(PASS), bad]))
                self.assertIn(words, text)
                self.assertTrue(text.endswith("FAILED: bad (here)"))

    def test_a_hung_part_is_stopped_and_the_next_one_runs(self) -> None:
        text = self.report_of(Part("hung", 0.2, [job(f"{PASS}; sleep 600")], True), Part("next", 60, [job(PASS)]))
        self.assertIn("stopped after", text)
        self.assertTrue(text.endswith("FAILED: hung (here)"))

    def test_parts_that_get_no_time_fail(self) -> None:
        text = self.report_of(Part("hung", 600, [job("sleep 600")], True), Part("next", 60, [job(PASS)]), seconds=0.2)
        self.assertTrue(text.endswith("FAILED: hung, next (here)"))

    def test_a_lone_part_overlaps_no_other_and_a_build_runs_once(self) -> None:
        build = Job("build", ["mkdir", "built"])
        shared = Part("shared", 60, [job(f"test -e done && {PASS}", build)])
        lone = Part("lone", 60, [job(f"sleep 0.2; test -e built && touch done && {PASS}", build)], True)
        self.assertTrue(self.report_of(shared, lone).endswith("PASSED: lone, shared (here)"))

    def test_junit_reports(self) -> None:
        file = self.folder / "report.xml"
        self.assertEqual(count_junit(file), Tally())
        cases = ["", "<failure/>", "<error/>", '<skipped message="why"/>']
        file.write_text(f"<testsuite>{''.join(f'<testcase>{case}</testcase>' for case in cases)}</testsuite>")
        self.assertEqual(count_junit(file), Tally(1, 2, Counter(why=1)))
