"""What Python does for the shim, as in torch_shim/client.hpp."""

import ctypes
import os
import sys
import warnings
from ctypes import CFUNCTYPE, c_char_p, c_int

from vralloc._errors import Error

_Warn, _SetVariable, _GroupSize = CFUNCTYPE(None, c_char_p), CFUNCTYPE(None, c_char_p, c_char_p), CFUNCTYPE(c_int)


class _Client(ctypes.Structure):
    _fields_ = (("warn", _Warn), ("set_variable", _SetVariable), ("group_size", _GroupSize))


def _group_size() -> int:
    distributed = sys.modules["torch"].distributed
    return int(distributed.get_world_size()) if distributed.is_available() and distributed.is_initialized() else 0


# A warning may be an exception, which cannot pass through the shim, so it waits here.
_warnings: list[bytes] = []
_CLIENT = _Client(_Warn(_warnings.append), _SetVariable(os.environb.__setitem__), _GroupSize(_group_size))


def install(shim: ctypes.CDLL, pinned: bool | None) -> bool:
    """False if the shim has stepped aside."""
    shim.vralloc_torch_install.restype, shim.vralloc_torch_is_installed.restype = c_char_p, ctypes.c_bool
    choice = None if pinned is None else ctypes.byref(ctypes.c_bool(pinned))
    if failure := shim.vralloc_torch_install(ctypes.byref(_CLIENT), choice):
        raise Error(f"vralloc could not replace PyTorch's allocator: {os.fsdecode(failure)}")
    while _warnings:
        warnings.warn(f"vralloc: {os.fsdecode(_warnings.pop(0))}", stacklevel=3)
    return bool(shim.vralloc_torch_is_installed())
