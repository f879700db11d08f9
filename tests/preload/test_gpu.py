"""Real programs on a real GPU. tests/gpu/run.sh builds them with gpu/Makefile, and runs these tests."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from harness import COMMAND, PRELOAD, ROOT, plain, preloaded, start, unchanged

PROGRAMS = Path(os.environ.get("VRALLOC_GPU_PROGRAMS", ROOT / "build/preload"))
pytestmark = pytest.mark.skipif(not Path("/dev/nvidiactl").exists(), reason="needs an NVIDIA GPU")

ROUNDS = 30
BEHAVIOUR = [
    "free_waits",
    "other_frees_wait",
    "contexts",
    "captures",
    "pointers",
    "attributes",
    "errors",
    "failed_kernel",
    "pitched",
    "other_kinds",
    "reset",
    "threads",
]
ORDERED = [
    "no_waits",
    "other_frees",
    "counters",
    "threshold",
    "pools",
    "left_to_the_driver",
    "captures",
    "pointers",
    "errors",
    "reset",
    "threads",
]
MPI = {
    "ucx": ["--mca", "pml", "ucx", "--mca", "pml_ucx_tls", "any", "--mca", "pml_ucx_devices", "any"],
    "smcuda": ["--mca", "pml", "ob1", "--mca", "btl", "self,smcuda"],
}


def program(name: str) -> Path:
    if not (PROGRAMS / name).exists():
        pytest.skip(f"{PROGRAMS / name} is not built")
    return PROGRAMS / name


@pytest.mark.parametrize("name", ["thrust_loop", "thrust_loop_shared", "driver_api", "cublas"])
def test_programs(name):
    outcome = unchanged(program(name), str(ROUNDS))
    print(outcome.summaries)
    assert outcome.count("from_cache") > 0


@pytest.mark.parametrize("package", ["cupy", "torch"])
def test_frameworks(package):
    if not find_spec(package):
        pytest.skip(f"needs {package}")
    outcome = unchanged(sys.executable, Path(__file__).parent / "gpu/arrays.py", package)
    print(outcome.summaries)
    assert outcome.count("from_cache") > 0


@pytest.mark.parametrize("scenario", BEHAVIOUR)
def test_behaviour(scenario):
    unchanged(program("behaviour"), scenario)


@pytest.mark.parametrize("scenario", ORDERED)
def test_stream_ordered_calls(scenario):
    unchanged(program("ordered"), scenario)


@pytest.mark.parametrize("scenario", ["no_waits", "threshold"])
@pytest.mark.parametrize("runtime", ["shared", "per_thread"])
def test_stream_ordered_calls_through_other_runtimes(runtime, scenario):
    assert unchanged(program(f"ordered_{runtime}"), scenario).count("passed_through") == 0


@pytest.mark.parametrize("importer", ["", PRELOAD])
def test_ipc(importer):
    outcome = unchanged(program("ipc"), f"LD_PRELOAD='{importer}' '{program('ipc')}'")
    assert outcome.output.count("= 1\n") == 12


@pytest.mark.parametrize(("options", "strategy"), [("free:async", "bins"), ("", "pages"), ("free:async", "pages")])
@pytest.mark.parametrize("command", [f"thrust_loop {ROUNDS}", "behaviour threads"])
def test_opt_ins(command, options, strategy):
    name, *arguments = command.split()
    unchanged(program(name), *arguments, options=options, VRALLOC_CONF=f"strategy:{strategy}")


def test_an_async_free_returns_while_a_kernel_runs():
    output = preloaded(program("behaviour"), "free_waits", options="free:async").output
    assert output == "waited = 0\nholds(block, bytes, 7) = 1\n" * 2


@pytest.mark.parametrize("transport", MPI)
@pytest.mark.parametrize(
    ("how", "strategy"),
    [("preloaded", "bins"), ("linked", "segments"), ("linked", "bins"), ("linked", "pages")],
)
def test_mpi(transport, how, strategy):
    program("mpi")
    if "mpi_built_with_cuda_support:value:true" not in plain("ompi_info", "--parsable", "--all").output:
        pytest.skip("this Open MPI was built without CUDA support")
    rank = [program("mpi_linked")] if how == "linked" else [COMMAND, "run", "--summary", "--", program("mpi")]
    launch = ["mpirun", "-n", 2, "--oversubscribe", "--mca", "opal_cuda_support", 1, *MPI[transport]]
    outcome = plain(*launch, *rank, VRALLOC_CONF=f"strategy:{strategy}")
    assert "all_wrong = 0" in outcome.output
    assert outcome.count("allocations") > 0 or how == "linked"


@pytest.mark.parametrize("scenario", ["memory_info", "whole_card"])
def test_alone_on_the_card(scenario):
    unchanged(program("behaviour"), scenario)


@pytest.mark.parametrize("way", ["plain", "pitched", "ordered", "own_pool"])
def test_alone_overflow_lets_a_program_finish(way):
    assert "gave 2" in start(program("full_card"), way).stdout
    outcome = plain(COMMAND, "run", "--overflow", "16GiB", "--", program("full_card"), way)
    assert outcome.output.endswith("= 1\n") and ["overflow to the host" in line for line in outcome.warnings] == [True]


def test_alone_it_holds_little_more():
    before, after = (run(program("behaviour"), "held").output.split() for run in (plain, preloaded))
    print(before, after)
    assert before
    for plain_mib, preloaded_mib in zip(before, after, strict=True):
        assert int(preloaded_mib) <= 1.03 * int(plain_mib)


def test_alone_four_processes_fill_the_card():
    assert preloaded(program("crowd")).output == "fitted = 4\n"
