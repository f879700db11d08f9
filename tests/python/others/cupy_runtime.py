"""Lets the real CuPy run on the stand-in driver. Copies, streams and captures work, and kernels do not.

CuPy links the CUDA runtime statically, so preloading stand_in/runtime.c does not replace it. Instead each of
the runtime's functions inside CuPy is overwritten with a jump to the preloaded one.
"""

import ctypes
import functools
import mmap
import subprocess
import textwrap
from pathlib import Path

import vralloc
from processes import run


def write_jump(source, target):
    code = b"\x49\xbb" + target.to_bytes(8, "little") + b"\x41\xff\xe3"  # mov r11, target; jmp r11
    page, size = source - source % mmap.PAGESIZE, source % mmap.PAGESIZE + len(code)
    access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), ctypes.c_size_t(size), access) == 0
    ctypes.memmove(source, code, len(code))


def address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


@functools.cache
def redirect():
    """Does nothing on a real GPU."""
    if not vralloc.device_info(0).name.startswith("Stand-in"):
        return
    from cupy_backends.cuda.api import runtime

    symbols = subprocess.check_output(["nm", "--defined-only", "--no-sort", runtime.__file__], text=True)
    offsets = {name: int(offset, 16) for offset, _, name in map(str.split, symbols.splitlines())}
    start = address(ctypes.CDLL(runtime.__file__).PyInit_runtime) - offsets["PyInit_runtime"]
    preloaded = ctypes.CDLL(None)
    for name, offset in offsets.items():
        if name.startswith("cuda") and hasattr(preloaded, name):
            write_jump(start + offset, address(preloaded[name]))


def run_with_cupy(code, **variables):
    """Runs the code in a new process, which has imported cupy, pytest and vralloc."""
    here = Path(__file__).parent
    start = f"import sys; sys.path += {[str(here), str(here.parent)]}\n"
    start += "import cupy, cupy_runtime, pytest, vralloc; cupy_runtime.redirect()\n"
    return run(start + textwrap.dedent(code), **variables)
