"""Side streams."""

import ctypes
import threading

import pytest
import torch
from tensors import filled, holds, keep_stream_busy, limit_to, mebibytes

import vralloc
from processes import MIB

pytestmark = pytest.mark.device


@pytest.mark.parametrize("size", [4096, 64 * MIB])
def test_record_stream_delays_reuse(size):
    side, source, other, result = torch.cuda.Stream(), filled(1, size), filled(2, size), filled(0, size)
    with torch.cuda.stream(side):
        keep_stream_busy()
        result.copy_(source)
    source.record_stream(side)
    del source
    overwriters = [other.clone() for _ in range(3)]
    torch.cuda.current_stream().synchronize()
    side.synchronize()
    assert holds(result, 1) and all(holds(each, 2) for each in overwriters)


def test_record_stream_with_the_default_stream_of_another_gpu():
    if torch.cuda.device_count() < 2 or not torch.cuda.can_device_access_peer(1, 0):
        pytest.skip("needs two GPUs that can be peers")
    copy, result = ctypes.CDLL("libcuda.so.1").cuMemcpyAsync, mebibytes(32, "cuda:1")
    result.copy_(filled(0, 32 * MIB))  # This enables peer access.
    torch.cuda.synchronize(1)
    with torch.cuda.stream(torch.cuda.Stream()):
        source = filled(1, 32 * MIB)
        with torch.cuda.device(1):
            keep_stream_busy()
            assert copy(*map(ctypes.c_void_p, (result.data_ptr(), source.data_ptr(), 32 * MIB, 0))) == 0
        source.record_stream(torch.cuda.default_stream(1))
        del source
        overwriters = [filled(2, 32 * MIB) for _ in range(3)]
        assert holds(result, 1) and all(holds(each, 2) for each in overwriters)


def test_memory_moves_between_busy_streams_and_the_data_is_safe():
    sources = [filled(value, 64 * MIB) for value in range(4)]
    results = [filled(9, 64 * MIB) for _ in sources]
    limit_to(8 * 64 + 100)
    for source, result in zip(sources, results, strict=True):
        with torch.cuda.stream(torch.cuda.Stream()):
            staged = source.clone()
            keep_stream_busy()
            result.copy_(staged)
            del staged
    torch.cuda.synchronize()
    assert all(holds(result, value) for value, result in enumerate(results))


def test_memory_does_not_pile_up_while_the_host_runs_ahead():
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    source, result = filled(1, 64 * MIB), filled(0, 64 * MIB)
    torch.cuda.reset_peak_memory_stats()
    keep_stream_busy()
    for _ in range(40):
        with torch.cuda.stream(side):
            staged = source.clone()
        main.wait_stream(side)
        result.copy_(staged)
        staged.record_stream(main)
    assert holds(result, 1) and torch.cuda.max_memory_reserved() <= 8 * 64 * MIB


def test_a_tensor_outlives_its_external_stream():
    torch.cuda.synchronize()
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
    with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
        tensor = mebibytes(64)
    assert driver.cuStreamDestroy_v2(handle) == 0
    del tensor
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < 64 * MIB


def test_threads_with_streams_of_their_own():
    outcomes = []

    def work(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            outcomes.extend(holds(filled(value, 700 << shift).clone(), value) for shift in range(16))

    threads = [threading.Thread(target=work, args=[value]) for value in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert outcomes == [True] * 64


def test_a_block_becomes_a_tensor():
    block = vralloc.Block(MIB, stream=torch.cuda.current_stream())
    tensor = torch.as_tensor(block, device="cuda")
    assert tensor.data_ptr() == block.ptr
    tensor.record_stream(torch.cuda.Stream())
    del block
    assert holds(tensor.copy_(filled(6, MIB)), 6)


def test_tensors_sleep_and_wake():
    pool = vralloc.Pool()
    with pool.use():
        weights = filled(8, 64 * MIB)
    awake = torch.cuda.memory_reserved()
    pool.sleep()
    assert torch.cuda.memory_reserved() <= awake - 64 * MIB
    pool.wake()
    assert holds(weights, 8)


def test_a_lazy_clone_keeps_its_contents():
    source = filled(1)
    clone = source._lazy_clone()
    source.copy_(filled(2))
    assert holds(clone, 1) and holds(source, 2)
