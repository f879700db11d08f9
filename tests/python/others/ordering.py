"""Checks that a library's free is ordered after the work queued on its stream."""

import ctypes

import vralloc
from processes import MIB

SIZE = 64 * MIB


def call(name, *arguments):
    assert ctypes.CDLL("libcuda.so.1")[name](*map(ctypes.c_void_p, arguments)) == 0


def fill_late(address, stream, value):
    """Queues a pause of 100 ms, and then the write."""
    call("cuLaunchHostFunc", stream, ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p).value, 100_000)
    fill(address, stream, value)


def fill(address, stream, value):
    call("cuMemsetD8Async", address, value, SIZE, stream)


def settled_contents(address):
    contents = ctypes.create_string_buffer(SIZE)
    call("cuCtxSynchronize")
    call("cuMemcpyDtoH_v2", ctypes.addressof(contents), address, SIZE)
    return contents.raw


def check_reuse_is_ordered(make_stream, allocate):
    """`allocate(stream)` gives an owner of SIZE bytes and their address. The limit forces their reuse."""
    vralloc.trim()
    vralloc.set_limit(vralloc.memory_reserved() + SIZE * 3 // 2)
    first, second = make_stream(), make_stream()
    owner, address = allocate(first)
    fill_late(address, first.__cuda_stream__()[1], 1)
    del owner
    _owner, address = allocate(second)
    fill(address, second.__cuda_stream__()[1], 2)
    assert settled_contents(address).count(2) == SIZE
