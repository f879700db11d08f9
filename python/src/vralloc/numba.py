"""Numba's device memory from vralloc. NUMBA_CUDA_MEMORY_MANAGER=vralloc.numba does as `install`."""

import ctypes
import weakref
from typing import Any

from numba import cuda
from numba.cuda.cudadrv import driver

from vralloc import _abi, _peers, _stats
from vralloc._devices import mem_get_info
from vralloc._errors import Error, InvalidArgumentError, OutOfMemoryError
from vralloc._library import c_api

__all__ = ["install"]


class _SharedBlock:
    """Takes the place of Numba's IpcHandle, whose driver calls refuse mapped pages."""

    def __init__(self, share: bytes, offset: int, size: int, source: Any = None) -> None:
        self._share, self._offset, self.size = share, offset, size
        self._source = source  # Keeps the block alive in the process that shares it.
        self._opened: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._share, self._offset, self.size)

    def open(self, context: Any) -> Any:
        if self._source is not None:
            raise ValueError("an IPC handle cannot be opened in the process that made it")
        if self._opened is not None:
            raise ValueError("the IPC handle is already open")
        block = _abi.Block()
        c_api().share_open(_device_of(context), _abi.Share.from_buffer_copy(self._share), block)
        self._opened = block.ptr
        return driver.MemoryPointer(weakref.proxy(context), ctypes.c_void_p(block.ptr + self._offset), self.size)

    def close(self) -> None:
        if self._opened is None:
            raise ValueError("the IPC handle is not open")
        c_api().share_close(self._opened)
        self._opened = None


def _device_of(context: Any) -> _abi.Device:
    return _abi.Device(_abi.CUDA, int(context.device.id))


class _MemoryManager(cuda.GetIpcHandleMixin, cuda.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    interface_version = 1

    def initialize(self) -> None:
        _peers.join(int(self.context.device.id))
        # The base class sizes its queue of pinned and managed frees by this.
        if not self.deallocations.memory_capacity:
            self.deallocations.memory_capacity = mem_get_info(self.context.device)[1]

    def memalloc(self, size: int) -> Any:
        block = _abi.Block()
        try:
            # Numba does not say which stream will use the memory.
            c_api().allocate(_device_of(self.context), max(size, 1), _abi.NO_STREAM, block)
        except OutOfMemoryError as cause:
            raise driver.CudaAPIError(driver.binding.CUresult.CUDA_ERROR_OUT_OF_MEMORY, str(cause)) from None
        ptr, allocations = block.ptr, weakref.ref(self.allocations)

        def free() -> None:
            # First, since another thread may be given this address as soon as it is free.
            (allocations() or {}).pop(ptr, None)
            c_api().free(ptr)

        memory = driver.AutoFreePointer(weakref.proxy(self.context), ctypes.c_void_p(ptr), size, finalizer=free)
        self.allocations[ptr] = memory  # So that resetting the context frees it.
        return memory.own()

    def get_memory_info(self) -> Any:
        device = self.context.device
        free, total = mem_get_info(device)
        limit = _stats.get_limit(device)
        reachable = min(free + _stats.memory_reserved(device), total if limit is None else limit)
        return cuda.MemoryInfo(free=max(0, reachable - _stats.memory_allocated(device)), total=total)

    def get_ipc_handle(self, memory: Any) -> Any:
        ptr, block, share = memory.device_pointer_value, _abi.Range(), _abi.Share()
        try:
            c_api().pointer_query(ptr, block)
        except InvalidArgumentError:  # A view of another allocator's memory.
            return super().get_ipc_handle(memory)
        c_api().share_export(block.ptr, share)
        return _SharedBlock(bytes(share), ptr - block.ptr, memory.size, memory)


_numba_memory_manager = _MemoryManager


def install() -> None:
    """Makes Numba allocate from vralloc. Call it before Numba first uses a GPU."""
    for device in driver.driver.devices.values():
        context = device.primary_context
        if context is not None and not isinstance(context.memory_manager, _MemoryManager):
            raise Error("vralloc.numba.install() came too late: Numba already has a context, so call it earlier")
    cuda.set_memory_manager(_MemoryManager)
