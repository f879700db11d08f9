"""Small C libraries that stand for the parts of other projects that allocate or hold up a stream."""

import ctypes
import subprocess

import torch

PLUG_IN = """
int cuMemAlloc_v2(void **, unsigned long), cuMemFree_v2(void *), live;
void *take(unsigned long bytes) { void *block = 0; live += !cuMemAlloc_v2(&block, bytes); return block; }
void give(void *block) { live -= !cuMemFree_v2(block); }
"""


def build(source, folder, name):
    library = folder / f"{name}.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    return str(library)


def plug_in(library):
    """Before 2.11 a MemPool does not keep its allocator alive, so these are never dropped."""
    _plug_ins.append(torch.cuda.memory.CUDAPluggableAllocator(library, "take", "give"))
    return _plug_ins[-1].allocator()


_plug_ins = []
