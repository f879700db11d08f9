"""CuPy's default memory pool, served by vralloc."""

import ctypes
import gc
from functools import partial
from typing import Any

import cupy
from cupy_backends.cuda.api.runtime import getDevice

from vralloc import _abi, _peers, _stats
from vralloc._arguments import as_device
from vralloc._errors import Error, OutOfMemoryError
from vralloc._library import c_api
from vralloc.cupy import _glue, _hooks


class DefaultPool(cupy.cuda.MemoryPool):  # type: ignore[misc]
    """Each method is about the current GPU.

    The base class still holds the arrays made before vralloc was installed. It also keeps the limit, so it is
    CuPy that checks the arguments and reads CUPY_GPU_MEMORY_LIMIT.
    """

    __slots__ = ()

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        super().set_limit(size, fraction)
        _glue.set_limit(getDevice(), self.get_limit())

    def free_all_blocks(self, stream: Any = None) -> None:
        super().free_all_blocks(stream)
        # Idle memory serves every stream, so none of it is one stream's.
        c_api().trim_with(as_device(getDevice()), 0, 0, _abi.TRIM_WAIT)

    def used_bytes(self) -> int:
        return int(super().used_bytes()) + _glue.used_bytes(getDevice())

    def free_bytes(self) -> int:
        device = getDevice()
        # Blocks that sleep or have overflowed are allocated without being reserved.
        idle = max(0, _stats.memory_reserved(device) - _stats.memory_allocated(device))
        return int(super().free_bytes()) + idle

    def total_bytes(self) -> int:
        return self.used_bytes() + self.free_bytes()

    def n_free_blocks(self) -> int:
        states: list[int] = []
        visit = _abi.RangeVisitor(lambda found, _: states.append(found.contents.state))
        c_api().ranges_visit(as_device(getDevice()), visit, None)
        return int(super().n_free_blocks()) + states.count(_abi.RANGE_FREE)

    def _on_first_use(self, device: int) -> None:
        _glue.set_limit(device, self.get_limit())
        super().free_all_blocks()
        _peers.join(device)

    def _on_refusal(self, size: int, device: int, status: int, failures: int) -> None:
        cause = None if status == _glue.OVER_LIMIT else _glue.error_of(status)
        if cause and not isinstance(cause, OutOfMemoryError):
            raise cause
        if failures > 1:
            limit = self.get_limit() if cause is None else _stats.get_limit(device) or 0
            raise cupy.cuda.memory.OutOfMemoryError(size, self.total_bytes(), limit) from cause
        # Twice, since finalizers that run in one collection can leave garbage for the next.
        gc.collect()
        gc.collect()
        super().free_all_blocks()


def take_over(pool: Any) -> None:
    """Turns CuPy's default pool into a DefaultPool where it lies, since libraries keep it from their import on."""
    if isinstance(pool, DefaultPool):
        return
    if type(pool) is not cupy.cuda.MemoryPool or DefaultPool.__basicsize__ != type(pool).__basicsize__:
        raise Error(f"vralloc cannot take over CuPy's default pool, which is a {type(pool).__name__}")
    on_first_use, on_refusal = partial(DefaultPool._on_first_use, pool), partial(DefaultPool._on_refusal, pool)
    DefaultPool.malloc = _glue.start(pool, on_first_use, on_refusal)
    _set_class(pool, DefaultPool)
    _hooks.follow(pool)


def _set_class(instance: object, subclass: type) -> None:
    """`instance.__class__ = subclass`, which Python refuses for compiled classes even if the layouts are the same."""
    # An object's class is the last word of its header, and counts as a reference.
    place = id(instance) + object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(subclass))
    ctypes.c_void_p.from_address(place).value = id(subclass)
