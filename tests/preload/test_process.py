"""The preload as one library among others, and its summary."""

import shutil
import socket
import sys

import pytest
from conftest import SOURCES
from harness import BINARIES, PRELOAD, plain, preloaded, start

NOTHING = "nothing was intercepted"
ALLOCATE = (
    "cuda, out = c.CDLL('libcuda.so.1'), c.byref(c.c_void_p());"
    "assert not (cuda.cuInit(0) or cuda.cuCtxCreate_v2(out, 0, 0) or cuda.cuMemAlloc_v2(out, c.c_size_t(1)))"
)


def test_it_is_silent_and_loads_nothing_without_a_gpu():
    script = f"echo $(echo a | tr a b); {sys.executable} -c 'import ctypes, ssl'; cc --version; cat /proc/self/maps"
    result = start("bash", "-ec", script, LD_PRELOAD=PRELOAD, VRALLOC_PRELOAD="a mistake")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("b\n")
    assert "libvralloc_preload" in result.stdout
    assert "libvralloc.so" not in result.stdout


def test_a_compiler_makes_the_same_file(tmp_path):
    for name, run in [("before", plain), ("after", preloaded)]:
        run("cc", "-c", SOURCES / "neighbour.c", "-o", tmp_path / name)
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()


def test_its_hooks_do_not_pass_for_a_driver():
    script = "import ctypes; print([hasattr(ctypes.CDLL(None), n) for n in ('cuMemAlloc_v2', 'hipMalloc', 'puts')])"
    assert preloaded(sys.executable, "-c", script).output == "[False, False, True]\n"


@pytest.mark.parametrize("variables", [{}, {"NEIGHBOUR_OPENS_DRIVER": 1}])
@pytest.mark.parametrize(("order", "seen"), [("{0}:{1}", "101\n"), ("{1}:{0}", "2\n")])
def test_another_preload_sees_the_calls_at_its_level(churn, tmp_path, order, seen, variables):
    neighbour = tmp_path / "neighbour.so"
    plain("cc", "-shared", "-fPIC", SOURCES / "neighbour.c", "-o", neighbour, "-ldl")
    outcome = preloaded(*churn, LD_PRELOAD=order.format(neighbour, PRELOAD), **variables)
    assert (outcome.output, outcome.count("from_cache")) == (seen, 198)


def test_a_second_copy_stands_aside(churn, tmp_path):
    outcome = preloaded(*churn, LD_PRELOAD=f"{PRELOAD}:{shutil.copy(PRELOAD, tmp_path)}")
    assert (len(outcome.summaries), outcome.count("from_cache")) == (1, 198)


def test_it_finds_the_allocator_after_the_program_changes_folder(built):
    script = f"import ctypes as c, os; os.chdir('/'); {ALLOCATE}"
    variables = {"LD_PRELOAD": f"./{PRELOAD.name}", "LD_LIBRARY_PATH": built / "cuda"}
    assert preloaded(sys.executable, "-c", script, cwd=BINARIES, **variables).count("allocations") == 1


def test_the_off_switch(churn):
    outcome = preloaded(*churn, options="off", LD_DEBUG="files")
    assert outcome.warnings + outcome.summaries == []
    assert "libvralloc.so" not in start(*churn, LD_PRELOAD=PRELOAD, VRALLOC_PRELOAD="off", LD_DEBUG="files").stderr


def test_the_summary_outlasts_a_closed_standard_error():
    assert preloaded("ls", "/").summaries == [NOTHING]


@pytest.mark.parametrize("options", ["summary", "cache:lots"])
def test_a_pipe_with_no_reader_does_not_end_the_program(churn, options):
    script = (
        "import os, signal, sys; reader, writer = os.pipe(); os.close(reader); os.dup2(writer, 2);"
        "signal.signal(signal.SIGPIPE, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"
    )
    preloaded(sys.executable, "-c", script, *churn, VRALLOC_PRELOAD=options)


def test_a_background_child_does_not_keep_standard_error_open():
    outcome = preloaded("bash", "-c", "(ls -l /proc/$BASHPID/fd; :) 2>/dev/null </dev/null; :")
    assert outcome.output.count("pipe:") == 1


@pytest.mark.parametrize("inheritable", [True, False])
def test_a_child_keeps_the_programs_own_copies_of_standard_error(inheritable):
    script = (
        f"import os; copies = [os.dup2(2, n, {inheritable}) for n in range(3, {1024 if inheritable else 100})];"
        "os.wait() if os.fork() else print(sum(os.path.exists(f'/proc/self/fd/{n}') for n in copies) - len(copies))"
    )
    assert preloaded(sys.executable, "-c", script).output == "0\n"


@pytest.mark.parametrize("variable", ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"])
def test_a_path_names_the_host_process_and_rank(tmp_path, variable):
    process = preloaded("bash", "-c", "cd /; echo $$", options="summary:%h.%p.%r.%%", cwd=tmp_path, **{variable: 3})
    host, pid = socket.gethostname(), process.output.strip()
    assert (tmp_path / f"{host}.{pid}.3.%").read_text() == f"vralloc: host={host} pid={pid} rank=3 {NOTHING}\n"


def test_processes_share_a_file(churn, tmp_path):
    for _ in range(2):
        preloaded(*churn, options=f"summary:{tmp_path}/all")
    assert (tmp_path / "all").read_text().count(" allocations=201 ") == 2


def test_a_summary_that_cannot_be_saved_is_shown(churn, tmp_path):
    (summary,) = preloaded(*churn, options=f"summary:{tmp_path}/missing/file").summaries
    assert "allocations=201" in summary
    assert "No such file" in summary


def test_it_uses_a_copy_of_the_allocator_that_was_opened_privately(built, tmp_path):
    copy = shutil.copy(BINARIES / "libvralloc.so.1", tmp_path)
    script = f"c.CDLL('{copy}'); {ALLOCATE}; print(open('/proc/self/maps').read())"
    outcome = preloaded(sys.executable, "-c", f"import ctypes as c; {script}", LD_LIBRARY_PATH=built / "cuda")
    assert outcome.count("allocations") == 1
    assert {word for word in outcome.output.split() if "libvralloc.so" in word} == {copy}
