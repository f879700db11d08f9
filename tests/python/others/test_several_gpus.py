"""Several GPUs. The stand-in aborts when work touches memory that is closed to its GPU, as a kernel would fault."""

import importlib.util
import textwrap

import pytest
from cupy_runtime import run_with_cupy

from processes import run

DRIVER = """
import ctypes, vralloc
libcuda = ctypes.CDLL("libcuda.so.1")

def write_from_current_gpu(address):
    assert libcuda.cuMemsetD8Async(ctypes.c_void_p(address), 7, ctypes.c_size_t(8), None) == 0
    assert libcuda.cuCtxSynchronize() == 0

def gpus_with_contexts():
    def is_active(device):
        active = ctypes.c_int()
        assert libcuda.cuDevicePrimaryCtxGetState(device, ctypes.byref(ctypes.c_uint()), ctypes.byref(active)) == 0
        return active.value
    return list(filter(is_active, range(vralloc.device_count())))
"""


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


def with_cupy(code, **variables):
    return run_with_cupy(DRIVER + "vralloc.cupy.install()\n" + textwrap.dedent(code), **variables)


@pytest.mark.stand_in
@needs("cupy")
@pytest.mark.parametrize(("gpus", "options"), [(2, None), (4, "strategy:pages")])
def test_cupy_opens_the_gpus_that_it_uses_and_no_others(gpus, options):
    code = """
        assert gpus_with_contexts() == []
        first = cupy.empty(8, "u1")
        assert gpus_with_contexts() == [0]
        with cupy.cuda.Device(1):
            second = cupy.empty(8, "u1")
            write_from_current_gpu(first.data.ptr)
        write_from_current_gpu(second.data.ptr)
        later = cupy.empty(64 << 20, "u1")
        later.data.copy_from_device_async(second.data, 8)
        assert first.tolist() == later[:8].tolist() == [7] * 8
        with cupy.cuda.Device(1):
            write_from_current_gpu(later[-8:].data.ptr)
        assert gpus_with_contexts() == [0, 1] and vralloc.memory_stats(0)["page_maps"]
    """
    with_cupy(code, STAND_IN_DEVICES=gpus, VRALLOC_CONF=options)


@pytest.mark.stand_in
@needs("cupy")
def test_cupy_launches_from_a_gpu_that_has_allocated_nothing():
    with_cupy("""
        array = cupy.empty(8, "u1")
        with cupy.cuda.Device(1):
            # What CuPy does with each argument of a kernel.
            with pytest.warns(cupy._util.PerformanceWarning, match="Peer access") as caught:
                cupy._core._kernel._check_peer_access(array, 1)
            write_from_current_gpu(array.data.ptr)
        assert array.tolist() == [7] * 8 and caught[0].filename == "<string>"
    """)


@pytest.mark.stand_in
@needs("cupy")
@pytest.mark.parametrize("allocation", ["pass", "cupy.empty(1)"])
def test_a_cupy_program_may_enable_peer_access_itself(allocation):
    with_cupy(f"""
        array = cupy.empty(8, "u1")
        with cupy.cuda.Device(1):
            {allocation}
            cupy.cuda.runtime.deviceEnablePeerAccess(0)
            write_from_current_gpu(array.data.ptr)
        assert array.tolist() == [7] * 8
    """)


@pytest.mark.stand_in
@needs("cupy")
def test_cupy_reaches_what_another_framework_has_allocated():
    with_cupy("""
        theirs = vralloc.Block(8, 1)
        cupy.cuda.runtime.setDevice(0)
        cupy.empty(1)
        write_from_current_gpu(theirs.ptr)
        assert vralloc.memory_stats(1)["page_maps"]
    """)


@pytest.mark.stand_in
@needs("cupy")
@pytest.mark.parametrize("options", [None, "strategy:pages"])
def test_gpus_that_cannot_be_peers_get_segments_unless_told_otherwise(options):
    output, errors = with_cupy(
        """
        first = cupy.empty(1)
        with cupy.cuda.Device(1):
            second = cupy.empty(1)
        print([vralloc.memory_stats(device)["page_maps"] > 0 for device in (0, 1)])
        """,
        STAND_IN_PEERS=0,
        VRALLOC_CONF=options,
    )
    assert output == f"{[bool(options)] * 2}\n"
    assert ("copies between GPUs 1 and 0 may fail" in errors) == bool(options)


@pytest.mark.device
@needs("cupy")
def test_one_visible_gpu_keeps_its_pages():
    code = "cupy.empty(1); assert vralloc.memory_stats()['page_maps']"
    with_cupy(code, CUDA_VISIBLE_DEVICES=0, STAND_IN_DEVICES=1, STAND_IN_PEERS=0)


@pytest.mark.stand_in
@needs("numba_cuda")
def test_numba_opens_the_gpus_that_it_uses_and_no_others():
    code = """
        from numba import cuda
        array = cuda.device_array(8, "u1")
        first = cuda.current_context()
        assert gpus_with_contexts() == [0]
        with cuda.gpus[1]:
            write_from_current_gpu(array.__cuda_array_interface__["data"][0])
            cuda.current_context().enable_peer_access(first.handle)
        assert array.copy_to_host().tolist() == [7] * 8 and vralloc.memory_stats(0)["page_maps"]
    """
    run(DRIVER + textwrap.dedent(code), NUMBA_CUDA_MEMORY_MANAGER="vralloc.numba")


@pytest.mark.stand_in
@needs("rmm")
def test_rmm_opens_the_gpus_that_it_uses_and_no_others():
    code = """
        import rmm
        vralloc.rmm.install()
        assert gpus_with_contexts() == []
        rmm.mr.get_per_device_resource(0).allocate(8)
        assert gpus_with_contexts() == [0]
        address = rmm.mr.get_per_device_resource(1).allocate(8)
        context = ctypes.c_void_p()
        assert libcuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == libcuda.cuCtxSetCurrent(context) == 0
        write_from_current_gpu(address)
    """
    run(DRIVER + textwrap.dedent(code))
