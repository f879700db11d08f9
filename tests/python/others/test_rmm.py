import ordering
import pytest

import vralloc
from processes import MIB, run

rmm = pytest.importorskip("rmm")
pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def installed():
    vralloc.rmm.install()
    yield
    vralloc.set_limit(None)
    vralloc.trim()


def test_buffers_come_from_vralloc():
    before, stream = vralloc.memory_allocated(), rmm.pylibrmm.stream.Stream()
    buffer = rmm.DeviceBuffer.to_device(b"x" * MIB, stream)
    assert vralloc.memory_allocated() == before + MIB and buffer.tobytes(stream) == b"x" * MIB
    del buffer
    assert vralloc.memory_allocated() == before
    assert rmm.DeviceBuffer(size=0).size == 0


def test_reuse_is_ordered():
    def allocate(stream):
        buffer = rmm.DeviceBuffer(size=ordering.SIZE, stream=stream)
        return buffer, buffer.ptr

    ordering.check_reuse_is_ordered(rmm.pylibrmm.stream.Stream, allocate)


def test_out_of_memory_is_rmms():
    vralloc.set_limit(256 * MIB)
    with pytest.raises(MemoryError, match="(?s)bad_alloc: out_of_memory.*limit"):
        rmm.DeviceBuffer(size=300 * MIB)
    assert rmm.DeviceBuffer(size=200 * MIB).ptr


def test_a_buffer_may_live_until_exit():
    _, errors = run("import rmm, vralloc.rmm; vralloc.rmm.install(); kept = rmm.DeviceBuffer(size=1000)")
    assert errors == ""
