"""The out-of-memory message lists the processes that NVIDIA's management library reports."""

import os
import subprocess

import pytest

from processes import run

LIBRARY = """
#include <stdio.h>
#include <unistd.h>
struct process { unsigned id; unsigned long long bytes; };
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, void **device) {
  int length = 0;
  sscanf(uuid, "GPU-%*8x-%*4x-%*4x-%*4x-%*12x%n", &length);
  return length != 40;
}
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count, struct process *list) {
  list[0] = (struct process){getpid(), 1 << 29}, list[1] = (struct process){1, 3ull << 30};
  list[2] = (struct process){2, -1}, *count = 3;
  return STATUS;
}
"""
CROWDED = """
    import ctypes, vralloc
    held, total = vralloc.Block(1), vralloc.device_info().total_bytes
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) and not cuda.cuCtxPushCurrent_v2(context)
    assert not cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(total // 2))
    try:
        vralloc.Block(total * 5 // 8)
    except MemoryError as error:
        print(error)
"""


@pytest.mark.stand_in
@pytest.mark.parametrize("status", [0, 4])
def test_it_is_listed_unless_the_library_refuses(tmp_path, status):
    command = ["cc", "-shared", "-fPIC", f"-DSTATUS={status}", "-xc", "-", "-o", tmp_path / "libnvidia-ml.so.1"]
    subprocess.run(command, input=LIBRARY, text=True, check=True)
    output, _ = run(CROWDED, LD_LIBRARY_PATH=f"{tmp_path}:{os.environ['LD_LIBRARY_PATH']}")
    assert "other processes or libraries" in output
    listed = "Processes on it: 1 has 3.00 GiB; " in output and " (this one) has 512.00 MiB.\n" in output
    assert listed == (status == 0), output
