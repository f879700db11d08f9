import gc

import ordering
import pytest

import vralloc
from processes import MIB

cupy = pytest.importorskip("cupy")
pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def installed():
    vralloc.cupy.install()
    yield
    vralloc.set_limit(None)
    vralloc.trim()


def test_arrays_come_from_vralloc():
    before = vralloc.memory_allocated()
    array = cupy.arange(MIB, dtype=cupy.int32)
    assert vralloc.memory_allocated(array.device) == before + 4 * MIB
    assert int(cupy.sort(array[::-1])[5]) == 5 and cupy.empty(0).size == 0
    del array
    assert vralloc.memory_allocated() == before


def test_out_of_memory_is_cupys():
    vralloc.set_limit(256 * MIB)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="limit"):
        cupy.empty(300 * MIB, cupy.uint8)
    assert int(cupy.ones(200 * MIB, cupy.uint8)[-1]) == 1


def test_reuse_is_ordered():
    def allocate(stream):
        with stream:
            array = cupy.empty(ordering.SIZE, cupy.uint8)
        return array, array.data.ptr

    ordering.check_reuse_is_ordered(lambda: cupy.cuda.Stream(non_blocking=True), allocate)


def test_an_array_outlives_its_stream():
    with cupy.cuda.Stream():
        array = cupy.empty(64 * MIB, cupy.uint8)
    gc.collect()
    del array
    vralloc.trim()
    assert vralloc.memory_reserved() < 64 * MIB


def test_a_capture():
    source = cupy.arange(1000)
    (source * 2 + 1).get()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        output = source * 2 + 1
        graph = stream.end_capture()
        bystander = cupy.zeros(1000, int)
        graph.launch()
        assert int(output[7]) == 15 and not bystander.any()
