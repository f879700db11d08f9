"""The wheel, an extension linked to another copy of the library, and the preload share one allocator."""

import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import vralloc
from processes import finish, start

EXTENSION = """
#include <vralloc.h>
int take(size_t bytes) {
  vralloc_block block;
  return vralloc_allocate((vralloc_device){VRALLOC_GPU, 0}, bytes, NULL, &block);
}
"""

PROGRAM = """
import ctypes, sys
def wheel():
    import vralloc
    return vralloc.Block(1 << 20, 0)
def extension():
    assert ctypes.CDLL(sys.argv[1]).take(ctypes.c_size_t(2 << 20)) == 0
def driver():
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(4 << 20)) == 0
kept = [globals()[name]() for name in sys.argv[2:]]
import vralloc
print(vralloc.memory_stats(0)["requested_bytes.all.current"] >> 20)
"""


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extension")
    shutil.copy(Path(vralloc.get_library_dir(), "libvralloc.so.1"), folder)
    (folder / "extension.c").write_text(EXTENSION)
    command = ["cc", "-shared", "-fPIC", f"-I{vralloc.get_include()}", "extension.c", "-o", "extension.so"]
    subprocess.run([*command, "-L.", "-l:libvralloc.so.1", "-Wl,-rpath,$ORIGIN"], cwd=folder, check=True)
    return folder / "extension.so"


@pytest.mark.device
@pytest.mark.parametrize("order", [("wheel", "extension"), ("extension", "wheel")], ids="-".join)
def test_wheel_and_extension(extension, order):
    assert finish(start("-c", PROGRAM, extension, *order))[0] == "3\n"


@pytest.mark.device
@pytest.mark.parametrize("order", list(itertools.permutations(["wheel", "extension", "driver"])), ids="-".join)
def test_under_the_preload(extension, order):
    command = ["-m", "vralloc", "run", "--", sys.executable, "-c", PROGRAM, extension, *order]
    assert finish(start(*command, LD_PRELOAD=None))[0] == "7\n"
