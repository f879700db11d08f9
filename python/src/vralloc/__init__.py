"""A GPU memory allocator that PyTorch, ONNX Runtime, JAX, CuPy, Numba and RMM can share.

Call `install()` of `vralloc.torch`, `vralloc.jax`, `vralloc.cupy`, `vralloc.numba` or `vralloc.rmm`,
or give ONNX Runtime `vralloc.onnxruntime.provider()`.
Importing this package loads no library, touches no GPU and imports no framework.
"""

import importlib
from typing import TYPE_CHECKING, Any

from vralloc._blocks import Block
from vralloc._control import configure, options, set_limit, trim
from vralloc._devices import DeviceInfo, device_count, device_info, enable_peer_access, mem_get_info, peer_matrix
from vralloc._diagnostics import dump_snapshot, memory_by_tag, tag
from vralloc._errors import Error, InvalidArgumentError, NoDeviceError, OutOfMemoryError
from vralloc._library import c_api as _c_api
from vralloc._library import get_include, get_library_dir
from vralloc._pools import Pool
from vralloc._stats import (
    get_limit,
    max_memory_allocated,
    max_memory_reserved,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_accumulated_memory_stats,
    reset_peak_memory_stats,
)

__all__ = [
    "Block",
    "DeviceInfo",
    "Error",
    "InvalidArgumentError",
    "NoDeviceError",
    "OutOfMemoryError",
    "Pool",
    "configure",
    "device_count",
    "device_info",
    "dump_snapshot",
    "enable_peer_access",
    "get_include",
    "get_library_dir",
    "get_limit",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_by_tag",
    "memory_reserved",
    "memory_stats",
    "options",
    "peer_matrix",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
    "set_limit",
    "tag",
    "trim",
]

if TYPE_CHECKING:
    from vralloc import cupy as cupy
    from vralloc import jax as jax
    from vralloc import numba as numba
    from vralloc import onnxruntime as onnxruntime
    from vralloc import rmm as rmm
    from vralloc import torch as torch

    __version__: str
else:

    def __getattr__(name: str) -> Any:
        if name in ("torch", "jax", "cupy", "numba", "onnxruntime", "rmm"):
            return importlib.import_module(f"vralloc.{name}")
        if name == "__version__":
            return _c_api().version().decode()
        raise AttributeError(f"module 'vralloc' has no attribute {name!r}")
