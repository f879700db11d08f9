"""JAX's GPU memory from vralloc."""

import ctypes
import functools
import importlib.util
import os
import sys
from pathlib import Path

from vralloc._errors import Error
from vralloc._library import NATIVE_FOLDER, c_api

__all__ = ["install"]


@functools.cache
def install() -> None:
    """Makes JAX allocate from vralloc. Call it before JAX first uses a device. Later calls do nothing.

    JAX has no hook for an allocator. So it is told to use the stream-ordered calls, and the preload is put under its
    plug-in to serve them.
    """
    bridge = sys.modules.get("jax._src.xla_bridge")
    if bridge and bridge.backends_are_initialized():
        raise Error(
            "vralloc.jax.install() came too late: JAX has already set up its devices. Call it before JAX makes an "
            "array, or use `vralloc run --jax`. In a notebook, restart the kernel and call it in the first cell."
        )
    plug_ins = _plug_ins()
    if not plug_ins:
        raise Error('vralloc.jax needs JAX\'s plug-in for CUDA: pip install "jax[cuda13]"')
    c_api()  # The preload binds to the library that is loaded.
    adopt = ctypes.CDLL(str(NATIVE_FOLDER / "lib" / "libvralloc_preload.so")).vralloc_preload_adopt
    adopt.restype = ctypes.c_bool
    for plug_in in plug_ins:
        ctypes.CDLL(str(plug_in))
        if not adopt(os.fsencode(plug_in)):
            raise Error(f"vralloc cannot reach the driver calls of {plug_in}; use `vralloc run --jax` instead")
    os.environ.update(XLA_PYTHON_CLIENT_ALLOCATOR="cuda_async", XLA_PYTHON_CLIENT_PREALLOCATE="false")


def _plug_ins() -> list[Path]:
    package = importlib.util.find_spec("jax_plugins")
    folders = (package and package.submodule_search_locations) or []
    return [file.resolve() for folder in folders for file in Path(folder).glob("xla_cuda*/xla_cuda_plugin.so")]
