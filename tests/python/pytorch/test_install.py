"""Turning vralloc on, and the messages when that cannot be done."""

import shutil
import types
from pathlib import Path

import pytest
import torch
from releases import needs

import vralloc
from processes import finish, run, start
from vralloc.torch import _shim

# No wheel carries a shim for this version.
INSTALL_UNKNOWN_VERSION = """
import torch, vralloc.torch
torch.__version__ = torch.__version__.partition("+")[0] + "a0+4fdf77b"
try:
    vralloc.torch.install()
except vralloc.Error as error:
    print(error)
print(torch.cuda.get_allocator_backend())
"""


def test_install_can_be_repeated_and_starts_nothing():
    run("""
        import vralloc.torch
        vralloc.torch.install()
        vralloc.torch.install()
        import torch
        assert torch.cuda.get_allocator_backend() == "vralloc"
        assert not torch.cuda.is_initialized()
        assert vralloc.memory_stats() == {} and torch.cuda.memory_allocated() == 0
    """)


def test_the_package_alone_changes_nothing():
    run("import torch; assert torch.cuda.get_allocator_backend() == 'native'")


def test_the_switch_reaches_torchrun_workers(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import torch\nprint(torch.cuda.get_allocator_backend())\n")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    output, errors = finish(start(*launcher, script, VRALLOC_TORCH="verbose"))
    assert output.count("vralloc") == 2
    assert errors.count("is PyTorch's allocator in process") == 3


@pytest.mark.parametrize("name", ["VRALLOC_TORCH", "VRALLOC_TORCH_POOLS", "VRALLOC_TORCH_PINNED"])
def test_a_misspelt_switch_is_refused(name):
    assert f"{name} must be" in start("-c", "import torch", **{"VRALLOC_TORCH": 1, name: "ture"}).communicate()[1]


@pytest.mark.device
def test_too_late():
    run("""
        import pytest, torch, vralloc.torch
        kept = torch.arange(4).cuda()
        with pytest.raises(vralloc.Error, match="too late.*restart the kernel"):
            vralloc.torch.install()
        assert kept.clone().tolist() == [0, 1, 2, 3]
    """)


@pytest.mark.parametrize(
    ("version", "cuda", "hip", "words"),
    [("2.7.1", "12.8", None, "2.8 or later"), ("2.11.0+cpu", None, None, "no CUDA"), ("2.11.0", None, "7.1", "ROCm")],
)
def test_unsupported_builds(version, cuda, hip, words):
    other = types.SimpleNamespace(__version__=version, version=types.SimpleNamespace(cuda=cuda, hip=hip))
    with pytest.raises(vralloc.Error, match=words):
        _shim.supported_build(other)


@pytest.mark.parametrize("version", ["2.8.0a0+5228986.nv25.06", "2.14.0a0+4fdf77b", "2.16.0rc1", "2.17.0.dev20261201"])
def test_a_pre_release_is_accepted_and_gets_no_releases_shim(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    assert _shim.supported_build(torch).version == version
    assert _shim.prebuilt_name(version) != _shim.prebuilt_name(".".join(version.split(".")[:2]) + ".0")


def test_nccl_registers_no_buffers_in_graphs_unless_told_to():
    code = "import os, torch; print(os.environ['NCCL_GRAPH_REGISTER'])"
    assert run(code, VRALLOC_TORCH=1, NCCL_GRAPH_REGISTER=None)[0] == "0\n"
    output, errors = run(code, VRALLOC_TORCH=1, NCCL_GRAPH_REGISTER=1)
    assert output == "1\n" and "can hang" in errors


def test_a_prebuilt_shim_needs_no_compiler(tmp_path):
    if not Path(vralloc.get_library_dir(), _shim.prebuilt_name(torch.__version__)).exists():
        pytest.skip("this install has no prebuilt shim for this PyTorch")
    code = "import torch; print(torch.cuda.get_allocator_backend())"
    assert run(code, VRALLOC_TORCH=1, CXX="absent++", XDG_CACHE_HOME=tmp_path)[0] == "vralloc\n"


@pytest.mark.parametrize(("compiler", "words"), [("absent++", "needs a C++ compiler"), ("false", "does not compile")])
def test_a_missing_or_failing_compiler_leaves_pytorch_as_it_was(tmp_path, compiler, words):
    output, _ = run(INSTALL_UNKNOWN_VERSION, CXX=compiler, XDG_CACHE_HOME=tmp_path)
    assert words in output and output.endswith("native\n")


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_ranks_that_start_together_compile_once(tmp_path):
    cache = tmp_path / "a cache"
    ranks = [start("-c", INSTALL_UNKNOWN_VERSION, XDG_CACHE_HOME=cache) for _ in range(3)]
    outputs, errors = zip(*map(finish, ranks), strict=True)
    assert outputs == ("vralloc\n",) * 3
    assert "".join(errors).count("compiling") == 1
    assert run(INSTALL_UNKNOWN_VERSION, XDG_CACHE_HOME=cache, CXX="absent++")[0] == "vralloc\n"


@needs(2, 11)
@pytest.mark.device
@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_settings_are_honoured_or_reported(variable):
    settings = "expandable_segments:True, per_process_memory_fraction:0.25,roundup_power2_divisions:[64:8,>:1]"
    code = """
        import torch, vralloc
        torch.empty(1, device="cuda")
        assert vralloc.get_limit() == vralloc.device_info().total_bytes // 4
        torch._C._accelerator_setAllocatorSettings("max_split_size_mb:64")
        assert torch.cuda.get_per_process_memory_fraction() == 0.25
        torch._C._accelerator_setAllocatorSettings("per_process_memory_fraction:0.5")
        assert vralloc.get_limit() == vralloc.device_info().total_bytes // 2
    """
    _, errors = run(code, VRALLOC_TORCH=1, **{variable: settings})
    assert "of PyTorch: roundup_power2_divisions\n" in errors
    assert "max_split_size_mb" not in errors, "a library's own call, which the user cannot change"


def test_ignored_settings_are_named_at_the_start():
    _, errors = run("import torch", VRALLOC_TORCH=1, PYTORCH_CUDA_ALLOC_CONF="max_split_size_mb:64")
    assert "of PyTorch: max_split_size_mb\n" in errors


@needs(2, 11)
@pytest.mark.device
def test_settings_may_be_set_after_the_import():
    code = """
        import os, torch, vralloc
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "per_process_memory_fraction:0.25"
        torch.empty(1, device="cuda")
        assert vralloc.get_limit() == vralloc.device_info().total_bytes // 4
    """
    run(code, VRALLOC_TORCH=1)


@needs(2, 11)
@pytest.mark.device
def test_a_library_may_send_the_backend_setting_again():
    code = """
        import torch
        torch.empty(1, device="cuda")
        torch._C._accelerator_setAllocatorSettings("backend:native,expandable_segments:False")
        assert torch.cuda.get_allocator_backend() == "vralloc"
    """
    assert not run(code, VRALLOC_TORCH=1, PYTORCH_CUDA_ALLOC_CONF="backend:native")[1]


@needs(2, 11)
@pytest.mark.device
def test_a_pool_that_may_not_be_split_works_whatever_backend_was_asked_for():
    code = """
        import torch
        with torch.cuda.use_mem_pool(torch.cuda.MemPool(no_split=True)):
            assert torch.empty(1 << 20, device="cuda").data_ptr()
    """
    run(code, VRALLOC_TORCH=1, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")


@pytest.mark.gpu
def test_a_threads_first_new_tensor_gives_it_a_context():
    code = """
        import ctypes, threading, torch
        first, context = torch.empty(1, device="cuda"), ctypes.c_void_p()
        def work():
            torch.empty(1 << 28, device="cuda")
            ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
        (thread := threading.Thread(target=work)).start()
        thread.join()
        assert context.value
    """
    run(code, VRALLOC_TORCH=1)


@pytest.mark.device
def test_caching_can_be_turned_off():
    run(
        """
        import torch
        tensor = torch.empty(1 << 20, device="cuda")
        torch.cuda.synchronize()
        del tensor
        assert torch.cuda.memory_reserved() == 0 < torch.cuda.max_memory_reserved()
    """,
        VRALLOC_TORCH=1,
        PYTORCH_NO_CUDA_MEMORY_CACHING=1,
    )
