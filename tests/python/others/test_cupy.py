import gc
import threading
import weakref

import cupy_runtime
import ordering
import pytest
from cupy_runtime import run_with_cupy

import vralloc
from processes import MIB

cupy = pytest.importorskip("cupy")
pytestmark = pytest.mark.device
OutOfMemoryError = cupy.cuda.memory.OutOfMemoryError


def new(size):
    return cupy.empty(size, cupy.uint8)


@pytest.fixture(autouse=True)
def pool():
    cupy_runtime.redirect()
    vralloc.cupy.install()
    yield cupy.get_default_memory_pool()
    cupy.get_default_memory_pool().set_limit(0)
    gc.collect()
    vralloc.set_limit(None)
    vralloc.trim()


@pytest.mark.gpu
def test_arrays_come_from_vralloc():
    before = vralloc.memory_allocated()
    array = cupy.arange(MIB, dtype=cupy.int32)
    assert vralloc.memory_allocated(array.device) == before + 4 * MIB
    assert int(cupy.sort(array[::-1])[5]) == 5 and cupy.empty(0).size == 0
    del array
    assert vralloc.memory_allocated() == before


def test_a_memory_hook_hears_of_each_array_while_it_is_entered(pool):
    heard = []

    class Hook(cupy.cuda.MemoryHook):
        def malloc_postprocess(self, size, mem_ptr, **_):
            heard.append((size, mem_ptr))

        def free_postprocess(self, mem_ptr, **_):
            heard.append(mem_ptr)

    before = vralloc.memory_allocated()
    with Hook():
        address = new(MIB).data.ptr
    new(MIB)
    assert heard == [(MIB, address), address]
    assert vralloc.memory_allocated() == before and cupy.cuda.get_allocator() == pool.malloc


def test_out_of_memory_is_cupys():
    vralloc.set_limit(256 * MIB)
    with pytest.raises(OutOfMemoryError, match="limit set to: 268,435,456") as caught:
        new(300 * MIB)
    assert isinstance(caught.value.__cause__, vralloc.OutOfMemoryError)
    assert int(cupy.zeros(200 * MIB, cupy.uint8)[-1]) == 0


@pytest.mark.parametrize("whose", ["cupy", "vralloc"])
def test_cycles_are_collected_before_out_of_memory(pool, whose):
    (pool if whose == "cupy" else vralloc).set_limit(256 * MIB)
    gc.disable()
    try:
        for _ in range(4):
            cycle = [new(200 * MIB)]
            cycle.append(cycle)
            del cycle
    finally:
        gc.enable()
    assert pool.used_bytes() == 200 * MIB


def test_the_pools_limit_counts_cupys_arrays_alone(pool):
    pool.set_limit(size=1024)
    assert pool.get_limit() == 1024 and vralloc.get_limit() is None
    with vralloc.Block(8 * MIB):
        kept = [new(512), new(1)]
        with pytest.raises(OutOfMemoryError, match="limit set to: 1,024 bytes"):
            new(1)
        kept.pop()
        kept.append(new(512))
    pool.set_limit(0)
    kept.append(new(MIB))
    assert pool.used_bytes() == MIB + 1024


def test_a_limit_as_a_fraction(pool):
    pool.set_limit(fraction=1 / 1024)
    assert pool.get_limit() == cupy.cuda.runtime.memGetInfo()[1] // 1024
    with pytest.raises(OutOfMemoryError):
        new(pool.get_limit() + 1)
    with pytest.raises(ValueError, match="out of range"):
        pool.set_limit(fraction=2)


def test_the_limit_of_the_environment():
    run_with_cupy(
        """
        vralloc.cupy.install()
        kept = cupy.empty(1 << 20, "u1")
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupy.empty(1, "u1")
        assert cupy.get_default_memory_pool().get_limit() == vralloc.memory_allocated() == 1 << 20
        """,
        CUPY_GPU_MEMORY_LIMIT=MIB,
    )


@pytest.mark.parametrize("allocator", ["cupy", "vralloc"])
def test_a_free_on_the_null_stream_puts_no_stream_behind_another(pool, allocator):
    allocate = pool.malloc if allocator == "vralloc" else cupy.cuda.MemoryPool().malloc
    freed, of_slow, of_idle = allocate(MIB), allocate(ordering.SIZE), allocate(ordering.SIZE)
    slow, idle = cupy.cuda.Stream(), cupy.cuda.Stream()
    for _ in range(7):
        ordering.fill_late(of_slow.ptr, slow.ptr, 1)
    del freed
    ordering.fill(of_idle.ptr, idle.ptr, 2)
    idle.synchronize()
    assert not slow.done
    slow.synchronize()


def test_the_null_stream_is_each_threads_own_with_per_thread_default_streams():
    run_with_cupy(
        """
        import ordering
        from concurrent.futures import ThreadPoolExecutor
        vralloc.cupy.install()
        def write(fill, value):
            cupy.cuda.runtime.setDevice(0)
            with cupy.cuda.Stream.null:
                array = cupy.empty(ordering.SIZE, "u1")
                fill(array.data.ptr, cupy.cuda.Stream.ptds.ptr, value)  # CuPy launches there.
            return array
        with ThreadPoolExecutor(1) as other:
            write(ordering.fill_late, 1)
            array = other.submit(write, ordering.fill, 2).result()
            other.submit(cupy.cuda.Stream.ptds.synchronize).result()
            assert ordering.settled_contents(array.data.ptr).count(2) == ordering.SIZE
        """,
        CUPY_CUDA_PER_THREAD_DEFAULT_STREAM=1,
    )


def test_the_pools_counters_and_free_all_blocks(pool):
    pool.free_all_blocks()
    assert (pool.used_bytes(), pool.free_bytes(), pool.total_bytes(), pool.n_free_blocks()) == (0, 0, 0, 0)
    array = new(64 * MIB + 1)
    assert pool.used_bytes() == 64 * MIB + 512 and pool.total_bytes() == vralloc.memory_reserved()
    del array
    assert pool.used_bytes() == 0 and pool.free_bytes() > 64 * MIB and pool.n_free_blocks() > 0
    pool.free_all_blocks()
    assert pool.total_bytes() == vralloc.memory_reserved() == 0


def test_a_pool_that_was_used_before_installing():
    run_with_cupy("""
        pool = cupy.get_default_memory_pool()
        pool.set_limit(4096)
        older = cupy.asarray([1, 2, 3])
        vralloc.cupy.install()
        newer = pool.malloc(1024)
        assert vralloc.memory_allocated() == 1024 and pool.used_bytes() == 1536
        assert older.tolist() == [1, 2, 3] and cupy.cuda.get_allocator().__self__ is pool
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupy.empty(4096, "u1")
        del older, newer
        pool.free_all_blocks()
        assert pool.total_bytes() == vralloc.memory_reserved() == 0
    """)


def test_sizes_that_are_empty_or_wrong(pool):
    assert pool.malloc(0).ptr == 0 and pool.malloc(cupy.int64(5)).mem.size == 5
    for size, error in [(-1, OverflowError), (2**64, OverflowError), ("1", TypeError), (2**64 - 1, OutOfMemoryError)]:
        with pytest.raises(error):
            pool.malloc(size)
    assert pool.used_bytes() == 0


def test_a_view_keeps_its_block(pool):
    view = cupy.asarray(range(1000))[990:]
    new(8000).data.memset_async(0, 8000)
    assert view.tolist() == list(range(990, 1000)) and view.data.ptr == view.data.mem.ptr + 990 * view.itemsize
    del view
    assert pool.used_bytes() == 0


def test_threads_keep_the_count(pool):
    def churn():
        with cupy.cuda.Stream():
            for size in range(1, 2000):
                shared[size % len(shared)] = new(size)

    shared = [None] * 16
    threads = [threading.Thread(target=churn) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert pool.used_bytes() == sum(-(-array.size // 512) * 512 for array in shared)
    shared.clear()
    assert pool.used_bytes() == vralloc.memory_allocated() == 0


def test_arrays_may_live_until_exit():
    _, errors = run_with_cupy("""
        import threading
        vralloc.cupy.install()
        with cupy.cuda.Stream():
            kept = cupy.empty(1000)
        def churn():
            while True:
                cupy.cuda.alloc(1000)
        threading.Thread(target=churn, daemon=True).start()
    """)
    assert errors == ""


def test_reuse_is_ordered():
    def allocate(stream):
        with stream:
            array = cupy.empty(ordering.SIZE, cupy.uint8)
        return array, array.data.ptr

    ordering.check_reuse_is_ordered(lambda: cupy.cuda.Stream(non_blocking=True), allocate)


def test_an_array_outlives_its_stream():
    with cupy.cuda.Stream() as stream:
        cycle = [stream, new(64 * MIB)]
    cycle.append(cycle)
    watched = weakref.ref(stream)
    del stream, cycle
    gc.collect()
    vralloc.trim()
    assert vralloc.memory_reserved() < 64 * MIB and watched() is None


@pytest.mark.filterwarnings("ignore:ExternalStream", "error::pytest.PytestUnraisableExceptionWarning")
def test_an_external_stream_may_be_destroyed_first():
    handle = cupy.cuda.runtime.streamCreate()
    with cupy.cuda.ExternalStream(handle):
        new(MIB)
        arrays = [new(64 * MIB)]
    cupy.cuda.runtime.streamDestroy(handle)
    with pytest.raises(ZeroDivisionError):
        _ = arrays.pop(), 1 / 0  # The array dies while the exception is on its way.
    vralloc.trim()
    assert vralloc.memory_reserved() == 0


@pytest.mark.gpu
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


@pytest.mark.gpu
def test_the_pools_methods_leave_a_capture_intact(pool):
    source = cupy.arange(1000)
    (source + 1).get()
    new(64 * MIB)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        output = source + 1
        pool.free_all_blocks()
        assert pool.total_bytes() >= pool.used_bytes() > 0
        stream.end_capture().launch()
        assert int(output[7]) == 8


@pytest.mark.gpu
def test_an_allocation_may_wait_for_a_python_callback():
    run_with_cupy("""
        import faulthandler, time
        faulthandler.dump_traceback_later(60, exit=True)
        vralloc.cupy.install()
        vralloc.set_limit(256 << 20)
        block, stream, calls = vralloc.Block(200 << 20), cupy.cuda.Stream(), []
        stream.launch_host_func(lambda _: (time.sleep(0.2), calls.append("callback")), None)
        block.free()
        cupy.empty(200 << 20, "u1")
        assert calls == ["callback"]
    """)
