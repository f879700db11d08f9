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


def test_another_rank_opens_a_graphs_activations_by_their_legacy_handles():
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
        ({"VRALLOC_TORCH_POOLS": " Pages"}, False),
        ({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}, False),
        ({"VRALLOC_CONF": "overflow:1GiB"}, False),
        ({"VRALLOC_CONF": "overflow:1GiB", "VRALLOC_TORCH_POOLS": "plain"}, True),
    ],
)
def test_graphs_get_pages_only_when_asked_to(variables, is_plain):
    code = "from test_serving import *; print(legacy_handle(capture_copy(filled(1))[1]) is not None)"
    assert run(code, **HERE, **variables)[0] == f"{is_plain}\n"


def test_a_hook_on_cuda_malloc_sees_pools_and_graphs_fill(tmp_path):
    library = libraries.build(COUNTS_MALLOCS, tmp_path, "hook")
    code = f"""
        import ctypes, pytest, test_graphs, torch
        from tensors import capture_copy, filled, mebibytes
        seen = ctypes.c_ulong.in_dll(ctypes.CDLL({library!r}), "seen")
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
            weights = mebibytes(100)
        assert seen.value == 100 << 20
        graph, output = capture_copy(filled(1, 32 << 20))
        assert seen.value >= 164 << 20 and torch.cuda.memory_allocated() >= 132 << 20
        test_graphs.test_graph_trees_branch_from_a_checkpoint(pytest.MonkeyPatch())
    """
    run(code, **HERE, LD_PRELOAD=f"{library} {os.environ.get('LD_PRELOAD', '')}")
