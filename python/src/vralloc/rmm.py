"""RMM's device memory from vralloc, and so that of cuDF and cuML."""

import functools
from typing import Any

import rmm

from vralloc import _abi, _peers
from vralloc._devices import device_count, device_info
from vralloc._library import c_api

__all__ = ["install"]


@functools.cache  # RMM's C++ side borrows the callbacks, so a resource must never die.
def _resource(index: int) -> Any:
    # Buffers are still freed while Python exits, when this module's names are gone.
    api, device, new_block, join = c_api(), _abi.Device(_abi.GPU, index), _abi.Block, _peers.join

    def allocate(size: int, stream: Any) -> int:
        join(index)
        block = new_block()
        # RMM turns a MemoryError into rmm::out_of_memory.
        api.allocate(device, size, stream.__cuda_stream__()[1], block)
        return block.ptr or 0

    def free(ptr: int, _size: int, stream: Any) -> None:
        api.free_on(ptr, stream.__cuda_stream__()[1])

    return rmm.mr.CallbackMemoryResource(allocate, free)


def install() -> None:
    """Makes vralloc RMM's memory resource on every GPU. Older buffers stay valid."""
    device_info(0)  # Says why, if there is no GPU.
    for index in range(device_count()):
        rmm.mr.set_per_device_resource(index, _resource(index))
