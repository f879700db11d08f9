"""The programs in the manual's recipes run as they stand."""

import re
from pathlib import Path

import pytest

from processes import finish, run, start

PAGE = (Path(__file__).parents[3] / "docs/recipes.md").read_text(encoding="utf-8")
PROGRAMS = dict(re.findall(r"(?ms)^## ([^\n]+)\n(?:(?!^## ).)*?^```python\n(.*?)^```", PAGE))
SELF_CHECKING = ["Surviving a spike", "Sleep in a training loop"]


def test_no_program_is_left_out():
    assert set(PROGRAMS) == {*SELF_CHECKING, "Hunting a leak"}


@pytest.mark.device
@pytest.mark.parametrize("name", SELF_CHECKING)
def test_its_own_assertions_hold(name):
    assert "assert " in PROGRAMS[name]
    run(PROGRAMS[name])


@pytest.mark.device
def test_the_leaking_line_is_named(tmp_path):
    program = PROGRAMS["Hunting a leak"].replace("job.pickle", str(tmp_path / "job.pickle"))
    (tmp_path / "job.py").write_text(program, encoding="utf-8")
    finish(start(str(tmp_path / "job.py")))
    output, _ = finish(start("-m", "vralloc", "replay", "--device", "sim", str(tmp_path / "job.pickle")))
    line = program[: program.index("# The leak.")].count("\n") + 1
    assert f"4.00 MiB a step  job.py:{line}" in output
