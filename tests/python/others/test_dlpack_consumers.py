"""A block in PyTorch, CuPy and JAX, each of which keeps its own allocator."""

import ctypes
import gc

import pytest
from ordering import SIZE, call, fill, fill_late, settled_contents

import vralloc

pytestmark = pytest.mark.device


@pytest.fixture
def streams():
    """Two that do not wait for the default stream."""
    context, made = ctypes.c_void_p(), [ctypes.c_void_p(), ctypes.c_void_p()]
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.addressof(context), 0)
    call("cuCtxSetCurrent", context.value)
    for stream in made:
        call("cuStreamCreate", ctypes.addressof(stream), 1)
    yield [stream.value for stream in made]
    vralloc.set_limit(None)


def test_the_consumers_stream_follows_the_blocks(streams):
    with vralloc.Block(SIZE, stream=streams[0]) as block:
        fill_late(block.ptr, streams[0], 1)
        block.__dlpack__(stream=streams[1])
        fill(block.ptr, streams[1], 2)
        assert settled_contents(block.ptr).count(2) == SIZE


def test_reuse_waits_for_a_stream_that_only_the_consumer_knows(streams):
    vralloc.trim()
    vralloc.set_limit(vralloc.memory_reserved() + SIZE * 3 // 2)
    with vralloc.Block(SIZE, stream=streams[0]) as block:
        capsule = block.__dlpack__(stream=-1)
        fill_late(block.ptr, streams[1], 1)
    del capsule
    with vralloc.Block(SIZE, stream=streams[0]) as block:
        fill(block.ptr, streams[0], 2)
        assert settled_contents(block.ptr).count(2) == SIZE


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("module", "address_of"),
    [
        ("torch", lambda tensor: tensor.data_ptr()),
        ("cupy", lambda array: array.data.ptr),
        ("jax.numpy", lambda array: array.unsafe_buffer_pointer()),
    ],
)
def test_a_framework_takes_it_with_no_copy_and_frees_it_last(streams, monkeypatch, module, address_of):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    framework = pytest.importorskip(module)
    for value in (3, 7):  # The second time its kernels are ready, and could overtake the write.
        with vralloc.Block(SIZE, stream=streams[0]) as block:
            fill_late(block.ptr, streams[0], value)
            array = framework.from_dlpack(block)
            assert address_of(array) == block.ptr
        assert int(array.min()) == value == int(array.max())
        assert vralloc.memory_allocated() == SIZE
        del array
        gc.collect()
        assert vralloc.memory_allocated() == 0
