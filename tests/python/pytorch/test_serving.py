"""The allocator calls of servers such as vLLM and SGLang, in small programs that act as they do."""

import ctypes
import os
import sys

import libraries
import pytest
import torch
from tensors import capture_copy, filled

from processes import MIB, run

pytestmark = pytest.mark.device
HERE = {"VRALLOC_TORCH": 1, "PYTHONPATH": os.pathsep.join(sys.path)}

COUNTS_MALLOCS = """
#define _GNU_SOURCE
#include <dlfcn.h>
unsigned long seen;
int cudaMalloc(void **out, unsigned long bytes) {
  void *runtime = dlopen("libc10_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  int (*next)(void **, unsigned long) = dlsym(RTLD_NEXT, "cudaMalloc") ?: dlsym(runtime, "cudaMalloc");
  return seen += bytes, next(out, bytes);
}
"""


def legacy_handle(tensor):
    """The handle of the allocation around the tensor and its offset there, or None if the driver gives none."""
    driver, start, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64(), ctypes.create_string_buffer(64)
    range_start = 11
    assert driver.cuPointerGetAttribute(ctypes.byref(start), range_start, ctypes.c_uint64(tensor.data_ptr())) == 0
    return None if driver.cuIpcGetMemHandle(handle, start) else (handle.raw, tensor.data_ptr() - start.value)


def test_another_rank_opens_a_graphs_activations_by_their_legacy_handles(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    source, pool = filled(1), torch.cuda.graph_pool_handle()
    captured = [capture_copy(source[:size], pool=pool) for size in (4 * MIB, 3 * MIB, 4096)]
    for graph, _ in captured:
        graph.replay()
    torch.cuda.synchronize()
    run(f"""
        import ctypes
        driver, context, start = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
        class Handle(ctypes.Structure):
            _fields_ = [("bytes", ctypes.c_ubyte * 64)]
        driver.cuInit(0), driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), driver.cuCtxSetCurrent(context)
        for handle, offset in {[legacy_handle(output) for _, output in captured]}:
            assert driver.cuIpcOpenMemHandle_v2(ctypes.byref(start), Handle.from_buffer_copy(handle), 1) == 0
            address, byte = ctypes.c_uint64(start.value + offset), ctypes.create_string_buffer(1)
            assert driver.cuMemcpyDtoH_v2(byte, address, ctypes.c_size_t(1)) == 0 and byte.raw == bytes([1])
            assert driver.cuMemcpyHtoD_v2(address, bytes([9]), ctypes.c_size_t(1)) == 0
            assert driver.cuCtxSynchronize() == driver.cuIpcCloseMemHandle(start) == 0
    """)
    assert all(output[:2].tolist() == [9, 1] for _, output in captured)


@pytest.mark.parametrize(
    ("variables", "is_plain"),
    [
        ({}, False),
        ({"WORLD_SIZE": 1, "MASTER_ADDR": "localhost"}, False),
        ({"VRALLOC_TORCH_POOLS": "plain"}, True),
        ({"WORLD_SIZE": 2}, True),
        ({"WORLD_SIZE": 2, "VRALLOC_TORCH_POOLS": " Pages"}, False),
        ({"WORLD_SIZE": 2, "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}, False),
    ],
)
def test_graphs_get_plain_memory_only_among_ranks_or_when_asked_to(variables, is_plain):
    code = "from test_serving import *; print(legacy_handle(capture_copy(filled(1))[1]) is not None)"
    assert run(code, **HERE, **variables)[0] == f"{is_plain}\n"


def test_the_memory_saver_sees_pools_and_graphs_fill(tmp_path):
    library = libraries.build(COUNTS_MALLOCS, tmp_path, "torch_memory_saver_hook")
    code = f"""
        import ctypes, pytest, test_graphs, torch
        from tensors import capture_copy, filled, mebibytes
        assert torch.cuda.get_allocator_backend() == "vralloc"
        seen = ctypes.c_ulong.in_dll(ctypes.CDLL({library!r}), "seen")
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
            weights = mebibytes(100)
        assert seen.value == 100 << 20
        graph, output = capture_copy(filled(1, 32 << 20))
        assert seen.value >= 164 << 20 and torch.cuda.memory_allocated() >= 132 << 20
        test_graphs.test_graph_trees_branch_from_a_checkpoint(pytest.MonkeyPatch())
    """
    run(code, **HERE, LD_PRELOAD=f"{library} {os.environ.get('LD_PRELOAD', '')}")


@pytest.mark.parametrize(("name", "variables"), [("torch_memory_saver_hook", {"TMS_INIT_ENABLE": 1}), ("hook", {})])
def test_vralloc_steps_aside_for_a_hook_that_needs_every_allocation(tmp_path, name, variables):
    library = libraries.build(COUNTS_MALLOCS, tmp_path, name)
    code = f"""
        import ctypes, torch
        tensor = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
        assert ctypes.c_ulong.in_dll(ctypes.CDLL({library!r}), "seen").value == 64 << 20
    """
    _, errors = run(code, **HERE, **variables, LD_PRELOAD=f"{library} {os.environ.get('LD_PRELOAD', '')}")
    assert errors.count("vralloc: ") == 1 and name in errors


def test_tensors_open_by_legacy_handles_once_a_transfer_library_is_imported(tmp_path):
    (tmp_path / "nixl.py").touch()
    code = f"""
        import sys, torch
        from test_serving import filled, legacy_handle
        assert legacy_handle(filled(1)) is None
        sys.path.append({str(tmp_path)!r})
        import nixl
        assert legacy_handle(filled(1)) is not None
    """
    assert run(code, **HERE)[1].count("vralloc: ") == 1


def test_unsloth_is_told_that_the_allocator_is_native(tmp_path):
    (tmp_path / "unsloth_zoo.py").write_text("import torch; print(torch.cuda.get_allocator_backend())")
    code = f"""
        import sys, torch, vralloc
        sys.path.append({str(tmp_path)!r})
        import unsloth_zoo
        tensor = torch.empty(1 << 20, dtype=torch.uint8, device="cuda")
        assert vralloc.memory_allocated() == 1 << 20
    """
    assert run(code, **HERE)[0] == "native\n"


def test_graphs_of_growing_sizes_hold_little_more_than_the_largest():
    pool, graphs = torch.cuda.graph_pool_handle(), []
    before = torch.cuda.memory_reserved()
    for size in range(128, 513, 64):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool=pool):
            torch.empty(size * MIB, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_reserved() - before <= 520 * MIB
