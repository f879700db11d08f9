import multiprocessing

import ordering
import pytest

import vralloc
from processes import MIB, run

numpy = pytest.importorskip("numpy")
cuda = pytest.importorskip("numba.cuda")
pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def installed():
    vralloc.numba.install()
    yield
    vralloc.set_limit(None)
    vralloc.trim()


def test_arrays_come_from_vralloc():
    before, stream = vralloc.memory_allocated(), cuda.stream()
    array = cuda.to_device(numpy.arange(MIB, dtype="i4"), stream=stream)
    assert vralloc.memory_allocated(cuda.get_current_device()) == before + 4 * MIB
    stream.synchronize()
    assert array.copy_to_host()[21] == 21 and cuda.device_array(0).size == 0
    del array
    assert vralloc.memory_allocated() == before


def test_reuse_is_ordered():
    def allocate(stream):
        array = cuda.device_array(ordering.SIZE, "u1", stream=stream)
        return array, array.__cuda_array_interface__["data"][0]

    ordering.check_reuse_is_ordered(cuda.stream, allocate)


def test_out_of_memory_is_numbas():
    vralloc.set_limit(256 * MIB)
    with pytest.raises(cuda.cudadrv.driver.CudaAPIError, match="limit") as caught:
        cuda.device_array(300 * MIB, "u1")
    assert caught.value.code == 2
    assert 200 * MIB < cuda.current_context().get_memory_info().free <= 256 * MIB
    assert cuda.device_array(200 * MIB, "u1").size


def read_shared(handle):
    with handle as array:
        return array.copy_to_host().tolist()


def test_an_ipc_handle_opens_in_another_process():
    array = cuda.to_device(numpy.arange(1000))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply_async(read_shared, [array[997:].get_ipc_handle()]).get(60) == [997, 998, 999]


def test_the_environment_variable_and_closing():
    run(
        """
        import vralloc
        from numba import cuda
        array = cuda.device_array(128)
        assert vralloc.memory_allocated() == 1024
        cuda.close()
        assert vralloc.memory_allocated(0) == 0
        assert cuda.to_device([1, 2]).copy_to_host()[1] == 2
    """,
        NUMBA_CUDA_MEMORY_MANAGER="vralloc.numba",
    )


def test_too_late():
    run("""
        import pytest, vralloc.numba
        from numba import cuda
        cuda.device_array(1)
        with pytest.raises(vralloc.Error, match="too late"):
            vralloc.numba.install()
    """)
