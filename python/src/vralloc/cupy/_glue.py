"""Loads glue.c, which allocates and frees without running any Python."""

import ctypes
import functools
import os
import struct
from collections.abc import Callable
from ctypes import POINTER, c_size_t, c_void_p, py_object
from typing import Any, NoReturn

import cupy
from cupy_backends.cuda.stream import get_default_stream_ptr

from vralloc._errors import BY_STATUS, Error
from vralloc._library import c_api, get_library_dir

OVER_LIMIT = -1


class _Links(ctypes.Structure):
    _fields_ = (
        ("allocate", c_void_p),
        ("free", c_void_p),
        ("free_cached", c_void_p),
        ("get_device", py_object),
        ("get_current_stream", py_object),
        ("null_stream", py_object),
        ("external_stream_type", py_object),
        ("ptr_name", py_object),
        ("base_memory_type", py_object),
        ("memory_pointer_type", py_object),
        ("no_arguments", py_object),
        ("header_bytes", c_size_t),
        ("null_handle", c_void_p),
        ("on_first_use", py_object),
        ("on_refusal", py_object),
        ("raise_error", py_object),
    )


@functools.cache
def _library() -> ctypes.PyDLL:
    library = ctypes.PyDLL(os.path.join(get_library_dir(), "libvralloc_cupy.so"))
    for function, result, arguments in (
        (library.vralloc_cupy_start, py_object, (POINTER(_Links), py_object)),
        (library.vralloc_cupy_used_bytes, c_size_t, (c_size_t,)),
        (library.vralloc_cupy_set_limit, None, (c_size_t, c_size_t)),
    ):
        function.restype, function.argtypes = result, arguments
    return library


def _fields_of(instance: object, layout: str) -> tuple[int, ...]:
    return struct.unpack(layout, ctypes.string_at(id(instance) + object.__basicsize__, struct.calcsize(layout)))


def _check_layouts() -> None:
    """glue.c writes the fields of these two classes directly."""
    memory = cupy.cuda.UnownedMemory(0x1000, 0x200, None, 3)
    pointer = cupy.cuda.MemoryPointer(memory, 0x10)
    sizes = [kind.__basicsize__ - object.__basicsize__ for kind in (cupy.cuda.BaseMemory, cupy.cuda.MemoryPointer)]
    if (
        sizes != [struct.calcsize("PNi0P"), struct.calcsize("PPiP")]
        or _fields_of(memory, "PNi") != (0x1000, 0x200, 3)
        or _fields_of(pointer, "PPiP")[1:] != (0x1010, 3, id(memory))
    ):
        raise Error(f"vralloc does not support CuPy {cupy.__version__}, whose memory classes have changed")


def error_of(status: int) -> Error:
    """The exception for the call of this thread that has just failed."""
    return BY_STATUS.get(status, Error)(os.fsdecode(c_api().last_error()))


def _raise_error(status: int) -> NoReturn:
    raise error_of(status)


def start(pool: Any, on_first_use: Callable[[int], None], on_refusal: Callable[[int, int, int, int], None]) -> Any:
    """Returns CuPy's allocator, as a method of `pool`. Call it once.

    `on_first_use(device)` runs before a GPU's first allocation. `on_refusal(size, device, status, failures)` runs
    after each failed attempt, and returns if there should be another.
    """
    _check_layouts()
    links = _Links(
        allocate=ctypes.cast(c_api().allocate, c_void_p),
        free=ctypes.cast(c_api().free, c_void_p),
        free_cached=ctypes.cast(c_api().free_cached, c_void_p),
        get_device=cupy.cuda.runtime.getDevice,
        get_current_stream=cupy.cuda.get_current_stream,
        null_stream=cupy.cuda.Stream.null,
        external_stream_type=cupy.cuda.ExternalStream,
        ptr_name="ptr",
        base_memory_type=cupy.cuda.BaseMemory,
        memory_pointer_type=cupy.cuda.MemoryPointer,
        no_arguments=(),
        header_bytes=object.__basicsize__,
        null_handle=get_default_stream_ptr(),
        on_first_use=on_first_use,
        on_refusal=on_refusal,
        raise_error=_raise_error,
    )
    # Never released, since arrays are still freed while Python exits.
    ctypes.pythonapi.Py_IncRef(py_object(links))
    return _library().vralloc_cupy_start(links, pool)


def used_bytes(device: int) -> int:
    """The bytes of CuPy's live arrays, rounded as its own pool rounds them."""
    return int(_library().vralloc_cupy_used_bytes(device))


def set_limit(device: int, limit: int) -> None:
    """Caps `used_bytes`, or with 0 lifts the cap."""
    _library().vralloc_cupy_set_limit(device, limit)
