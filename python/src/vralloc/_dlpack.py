"""The owners of a block that goes to other frameworks, and the order of their streams."""

import contextlib
import ctypes
import functools
import os
import threading
from ctypes import byref, c_bool, c_int32, c_int64, c_void_p, py_object

from vralloc import _abi
from vralloc._arguments import StreamLike
from vralloc._errors import Error
from vralloc._library import c_api, get_library_dir

CPU, CUDA, ROCM = 1, 2, 10
_LEGACY_STREAM, _NO_TIMING = 1, 2


def device_of(device: _abi.Device) -> tuple[int, int]:
    """Few consumers know DLPack's types for pinned memory, and all of them can use it as the CPU's."""
    return {_abi.CUDA: CUDA, _abi.HIP: ROCM}.get(device.kind, CPU), device.index


@functools.cache
def _glue() -> tuple[ctypes.PyDLL, ctypes.CDLL]:
    """With the GIL, and without it for the call that may wait."""
    path = os.path.join(get_library_dir(), "libvralloc_dlpack.so")
    locked, unlocked = ctypes.PyDLL(path), ctypes.CDLL(path)
    for function, result, arguments in (
        (locked.vralloc_dlpack_share, c_void_p, (c_void_p, c_int64, c_int32, c_int32, c_void_p)),
        (locked.vralloc_dlpack_capsule, py_object, (c_void_p, c_bool)),
        (unlocked.vralloc_dlpack_let_go, None, (c_void_p,)),
    ):
        function.restype, function.argtypes = result, arguments
    return locked, unlocked


class Ownership:
    """A `Block`'s claim on its memory, which it shares with every capsule made of it."""

    def __init__(self, block: _abi.Block, size: int, stream: StreamLike) -> None:
        self._block, self._size, self._stream_kept_alive = block, size, stream
        self._shared: int | None = None
        self._has_let_go = False
        self._lock = threading.Lock()

    def capsule(self, *, is_versioned: bool) -> object:
        glue = _glue()[0]
        with self._lock:
            if self._has_let_go:
                raise Error("the block was freed")
            if not self._shared:
                free_on = ctypes.cast(c_api().free_on, c_void_p)
                device = device_of(self._block.device)
                self._shared = glue.vralloc_dlpack_share(self._block.ptr, self._size, *device, free_on)
            return glue.vralloc_dlpack_capsule(self._shared, is_versioned)

    def let_go(self) -> None:
        with self._lock:
            self._has_let_go = True
        if self._shared:
            _glue()[1].vralloc_dlpack_let_go(self._shared)
        else:
            c_api().free(self._block.ptr)
        self._stream_kept_alive = None


def order_streams(device: tuple[int, int], producer: int, consumer: int | None) -> None:
    """Makes the consumer's later work wait for the producer's work so far, without holding up the host."""
    # To DLPack, -1 asks for no order and None is the legacy stream.
    earlier, later = producer or _LEGACY_STREAM, consumer or _LEGACY_STREAM
    if device[0] == CPU or producer == _abi.NO_STREAM or later in (-1, earlier):
        return
    if device[0] == ROCM:
        raise BufferError("on HIP a block goes only to a consumer on its own stream; or allocate it with no stream")
    driver, context, event = ctypes.CDLL("libcuda.so.1"), c_void_p(), c_void_p()

    def call(name: str, *arguments: object) -> None:
        if status := driver[name](*arguments):
            raise BufferError(f"cannot order stream {later:#x} after the block's: {name} gave error {status}")

    with contextlib.ExitStack() as undo:
        call("cuDevicePrimaryCtxRetain", byref(context), device[1])
        undo.callback(driver.cuDevicePrimaryCtxRelease_v2, device[1])
        call("cuCtxPushCurrent_v2", context)
        undo.callback(driver.cuCtxPopCurrent_v2, byref(context))
        call("cuEventCreate", byref(event), _NO_TIMING)
        undo.callback(driver.cuEventDestroy_v2, event)
        call("cuEventRecord", event, c_void_p(earlier))
        call("cuStreamWaitEvent", c_void_p(later), event, 0)
