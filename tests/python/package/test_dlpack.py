"""A block's capsules, taken as a consumer in C takes them."""

import ctypes
import threading

import pytest

import vralloc
from processes import MIB, run


class Head(ctypes.Structure):
    """How a versioned tensor begins."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.CFUNCTYPE(None, ctypes.c_void_p)),
    )


def take(block, **arguments):
    """Returns the function that lets go."""
    capsule = ctypes.py_object(block.__dlpack__(max_version=(1, 0), **arguments))
    ctypes.pythonapi.PyCapsule_GetPointer.restype = ctypes.c_void_p
    address = ctypes.pythonapi.PyCapsule_GetPointer(capsule, b"dltensor_versioned")
    ctypes.pythonapi.PyCapsule_SetName(capsule, b"used_dltensor_versioned")
    return lambda: Head.from_address(address).deleter(address)


def test_numpy_shares_the_bytes_and_may_outlive_the_block():
    numpy = pytest.importorskip("numpy")
    with vralloc.Block(1000, "host") as block:
        array = numpy.from_dlpack(block)
        assert (array.ctypes.data, array.shape, array.dtype) == (block.ptr, (1000,), numpy.uint8)
    assert vralloc.memory_allocated("host") == 1024
    del array
    assert vralloc.memory_allocated("host") == 0
    assert numpy.from_dlpack(vralloc.Block(0, "host")).size == 0


@pytest.mark.parametrize("device", ["host", pytest.param(0, marks=pytest.mark.device)])
def test_the_last_owner_frees_from_any_thread(device):
    before = vralloc.memory_allocated(device)
    block = vralloc.Block(MIB, device)
    first, last = take(block), take(block)
    untaken = [block.__dlpack__(), block.__dlpack__(max_version=(1, 3))]
    first(), block.free(), untaken.clear()
    assert vralloc.memory_allocated(device) == before + MIB
    (thread := threading.Thread(target=last)).start()
    thread.join()
    assert vralloc.memory_allocated(device) == before


def test_what_cannot_be_shared_is_refused():
    with vralloc.Block(1, "host") as block:
        for arguments in ({"copy": True}, {"dl_device": (2, 0)}):
            with pytest.raises(BufferError, match="never copied"):
                block.__dlpack__(**arguments)
    with pytest.raises(vralloc.Error, match="freed"):
        block.__dlpack__()


def test_a_capsule_may_last_until_python_ends():
    assert run("import vralloc; kept = vralloc.Block(1, 'host').__dlpack__()") == ("", "")
