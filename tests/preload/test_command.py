"""`vralloc run`."""

import json
import shutil
import signal
import subprocess

import pytest
from harness import COMMAND, PRELOAD, plain, start


def test_it_preloads(churn):
    assert plain(COMMAND, "run", "--summary", "--", *churn).count("from_cache") == 198


def test_options_go_after_those_of_the_environment():
    flags = ["--cache", "2 GB", "--free", "Async", "--strategy", "PAGES"]
    names = ["VRALLOC_PRELOAD", "VRALLOC_CONF", "LD_PRELOAD"]
    outcome = plain(COMMAND, "run", *flags, "printenv", *names, VRALLOC_CONF="limit:50%", LD_PRELOAD="libm.so.6")
    assert outcome.output.split() == ["cache:2147483648,free:Async", "limit:50%,strategy:pages", f"libm.so.6:{PRELOAD}"]


def test_one_flag_sets_jax_up():
    names = ["XLA_PYTHON_CLIENT_ALLOCATOR", "XLA_PYTHON_CLIENT_PREALLOCATE"]
    assert plain(COMMAND, "run", "--jax", "printenv", *names).output.split() == ["cuda_async", "false"]


@pytest.mark.parametrize(
    ("library", "advice", "taken"),
    [
        ("libc10_cuda.so", "backend:cudaMallocAsync", {"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}),
        ("xla_cuda_plugin.so", "--jax", {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async"}),
        ("libtensorflow_framework.so.2", "cuda_malloc_async", {"TF_GPU_ALLOCATOR": "cuda_malloc_async"}),
    ],
)
def test_it_says_once_how_to_reach_a_framework_with_its_own_pool(churn, tmp_path, library, advice, taken):
    plain("cc", "-shared", "-xc", "/dev/null", "-o", tmp_path / library)
    loaded = {"LD_PRELOAD": tmp_path / library}
    (hint,) = plain(COMMAND, "run", "--", *churn, **loaded).warnings
    assert advice in hint
    assert plain(COMMAND, "run", "--", *churn, **loaded, **taken).warnings == []
    assert plain(COMMAND, "run", "--no-hints", "--", *churn, **loaded).warnings == []


def test_only_the_shim_silences_the_hint_for_pytorch(churn, tmp_path):
    libraries = [tmp_path / "libc10_cuda.so", tmp_path / "libvralloc_torch.so"]
    for library in libraries:
        plain("cc", "-shared", "-xc", "/dev/null", "-o", library)
    (hint,) = plain(COMMAND, "run", "--", *churn, LD_PRELOAD=libraries[0], VRALLOC_TORCH=1).warnings
    assert "despite VRALLOC_TORCH" in hint and "vralloc::torch" in hint
    assert plain(COMMAND, "run", "--", *churn, LD_PRELOAD=":".join(map(str, libraries))).warnings == []


def test_it_says_how_to_reach_onnx_runtime(churn, tmp_path):
    plain("cc", "-shared", "-xc", "/dev/null", "-o", library := tmp_path / "libonnxruntime_providers_cuda.so")
    (hint,) = plain(COMMAND, "run", "--", *churn, LD_PRELOAD=library).warnings
    assert "vralloc::onnxruntime" in hint and "vralloc.onnxruntime" in hint


def test_arguments_stay_as_they_are():
    assert plain(COMMAND, "run", "--", "printf", "%s|", "a b", "$HOME", "--help", "").output == "a b|$HOME|--help||"


@pytest.mark.parametrize(
    ("command", "status"),
    [(["sh", "-c", "exit 7"], 7), (["sh", "-c", "kill $$"], -signal.SIGTERM), (["/no/such"], 127), (["/"], 126)],
)
def test_the_exit_status_is_the_programs(command, status):
    assert start(COMMAND, "run", "--", *command).returncode == status


def test_a_signal_reaches_the_program():
    script = "trap 'exit 9' USR1; echo ready; while :; do sleep 0.01; done"
    with subprocess.Popen([COMMAND, "run", "--", "sh", "-c", script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGUSR1)
        assert process.wait(60) == 9


def test_children_that_start_elsewhere_write_to_the_same_file(tmp_path):
    (folder := tmp_path / "100%,off").mkdir()
    plain(COMMAND, "run", "--summary=rank%r", "--", "bash", "-c", "cd /; ls; ls; :", cwd=folder)
    assert len((folder / "rank0").read_text().splitlines()) == 3


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--cache=lots", "size"),
        ("--summary='\",off", "quotes"),
        ("--summary=%x", "%h"),
        ("--free=never", "async"),
        ("--overflow=lots", "lots"),
    ],
)
def test_a_bad_option_stops_it_before_the_program(flag, cause):
    result = start(COMMAND, "run", flag, "--", "echo", "ran")
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr


@pytest.mark.parametrize("prefix", ["plain", "with space"])
def test_it_finds_the_preload_in_its_prefix(tmp_path, prefix):
    for folder in ["bin", "lib64"]:
        (tmp_path / prefix / folder).mkdir(parents=True)
    command = [shutil.copy(COMMAND, tmp_path / prefix / "bin"), "run", "cat", "/proc/self/maps"]
    assert PRELOAD.name in start(*command).stderr
    preload = shutil.copy(PRELOAD, tmp_path / prefix / "lib64")
    assert preload in plain(*command).output


def test_a_recording_has_the_programs_allocations(churn, tmp_path):
    plain(COMMAND, "run", "--", "sh", "-c", '"$@"; ls', "sh", *churn, VRALLOC_CONF=f"record:{tmp_path}/%r.vrec", RANK=5)
    replay = json.loads(plain(COMMAND, "replay", "--device", "sim", "--json", tmp_path / "5.vrec").output)
    assert replay["peak_live_bytes"] == 4 << 20
