"""MemPool, with and without an allocator of its own."""

import ctypes
import os
import sys

import libraries
import pytest
import torch
from releases import needs
from tensors import bytes_in, filled, holds, limit_to, mebibytes

import vralloc
from processes import MIB, run

pytestmark = pytest.mark.device


@pytest.fixture
def library(tmp_path):
    return libraries.build(libraries.PLUG_IN, tmp_path, "plug_in")


@pytest.fixture(params=["plain", "own allocator"])
def source(request, library):
    return None if request.param == "plain" else libraries.plug_in(library)


def test_mem_pool():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        assert pool.use_count() == 2
        inside = filled(1, 32 * MIB)
        address = inside.data_ptr()
        del inside
        inside = filled(2, 32 * MIB)
    outside = mebibytes(64)
    assert inside.data_ptr() == address != outside.data_ptr() and pool.use_count() == 1
    assert sum(segment["allocated_size"] for segment in pool.snapshot()) == 32 * MIB
    identity = pool.id
    del pool
    assert holds(inside, 2)
    del inside
    torch.cuda.empty_cache()
    assert bytes_in(identity) == 0


def test_a_mem_pool_lends_its_memory_as_a_last_resort(source):
    pool = torch.cuda.MemPool(source, use_on_oom=True)
    limit_to(150)
    with torch.cuda.use_mem_pool(pool):
        address = mebibytes(100).data_ptr()
    failures = torch.cuda.memory_stats()["num_ooms"]
    assert mebibytes(100).data_ptr() == address
    assert torch.cuda.memory_stats()["num_ooms"] == failures


def test_a_mem_pool_with_its_own_allocator(library):
    live = ctypes.c_int.in_dll(ctypes.CDLL(library), "live")
    before, pool = torch.cuda.memory_allocated(), torch.cuda.MemPool(libraries.plug_in(library))
    with torch.cuda.use_mem_pool(pool):
        tensor = filled(3, 32 * MIB)
    tensor.record_stream(torch.cuda.Stream())
    assert live.value == 1 and holds(tensor.clone(), 3)
    assert torch.cuda.memory_allocated() - before == bytes_in(pool.id) == 32 * MIB
    assert vralloc.memory_reserved() == torch.cuda.memory_reserved()
    del tensor, pool
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert live.value == 0 and torch.cuda.memory_allocated() == before == vralloc.memory_allocated()


def test_a_pool_reuses_what_another_stream_has_finished_with(source):
    pool, side = torch.cuda.MemPool(source), torch.cuda.Stream()
    for _ in range(5):
        with torch.cuda.use_mem_pool(pool):
            mebibytes(32).record_stream(side)
        torch.cuda.synchronize()
    assert bytes_in(pool.id) == 32 * MIB


def test_a_pools_tensor_is_freed_during_a_capture_that_uses_it(source):
    target, stream = mebibytes(4), torch.cuda.Stream()
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(source)):
        doomed = filled(3)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        target.copy_(doomed)
        doomed.record_stream(stream)
        del doomed
    graph.replay()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert holds(target, 3) and pool.use_count() == 1


def test_sent_tensors_are_collected_beside_another_threads_snapshots(library):
    code = f"""
        import faulthandler, os, threading, libraries, torch
        from tensors import mebibytes
        faulthandler.dump_traceback_later(200, exit=True)
        pool, kept = torch.cuda.MemPool(libraries.plug_in({library!r})), []
        torch.cuda.memory._record_memory_history(context=None, max_entries=10)
        spare = [True] * 10**6  # PyTorch 2.11 drops a reference to True in each snapshot.
        def grow():
            for _ in range(20):
                handles = [mebibytes(1).untyped_storage()._share_cuda_() for _ in range(50)]
                for handle in handles:
                    torch.UntypedStorage._release_ipc_counter_cuda(*handle[4:6])
                with torch.cuda.use_mem_pool(pool):
                    kept.append(mebibytes(20))
        (thread := threading.Thread(target=grow)).start()
        while thread.is_alive():
            torch.cuda.memory_snapshot()
        assert len(kept) == 20 and torch.cuda.memory_allocated() <= 460 << 20
        os._exit(0)
    """
    preload = f"libcuda.so.1 {os.environ.get('LD_PRELOAD', '')}"
    run(code, VRALLOC_TORCH=1, PYTHONPATH=os.pathsep.join(sys.path), LD_PRELOAD=preload)


def test_peaks_are_those_of_one_allocator(source):
    torch.cuda.reset_peak_memory_stats()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    def peaks():
        return torch.cuda.max_memory_allocated() - allocated, torch.cuda.max_memory_reserved() - reserved

    mebibytes(256)
    torch.cuda.empty_cache()
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(source)):
        inside = mebibytes(192)
    assert peaks() == (256 * MIB, 256 * MIB)
    mebibytes(128)
    del inside, pool
    assert peaks() == (320 * MIB, 320 * MIB)


def test_a_pool_shares_the_limit_and_takes_the_cache(source):
    heard, failures = [], torch.cuda.memory_stats().get("num_ooms", 0)
    limit_to(300)
    torch._C._cuda_attach_out_of_memory_observer(lambda *figures: heard.append(figures[1]))
    outside = filled(1, 64 * MIB)
    mebibytes(200)
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(source)):
        inside = mebibytes(200)
        with pytest.raises(torch.OutOfMemoryError, match="^CUDA out of memory. Tried to allocate 50.00 MiB.*limit"):
            mebibytes(50)
    with pytest.raises(torch.OutOfMemoryError):
        mebibytes(60)
    assert heard == [50 * MIB, 60 * MIB] and torch.cuda.memory_stats()["num_ooms"] == failures + 2
    assert torch.cuda.memory_reserved() <= 300 * MIB and holds(outside, 1)
    del pool, inside
    assert vralloc.Block(200 * MIB).ptr


@pytest.mark.stand_in
def test_a_pool_takes_the_cache_of_a_full_card(source):
    mebibytes(3500)
    with torch.cuda.use_mem_pool(torch.cuda.MemPool(source)):
        assert mebibytes(3000).data_ptr()


# Addresses with no memory under them, as in a server's pool that sleeps.
ASLEEP = """
int cuMemAddressReserve(void **, long, long, long, long), cuMemAddressFree(void *, long);
void *take(long bytes) { void *block = 0; cuMemAddressReserve(&block, bytes, 0, 0, 0); return block; }
void give(void *block, long bytes) { cuMemAddressFree(block, bytes); }
"""


def test_pools_that_sleep_may_add_up_to_more_than_the_card(tmp_path):
    code = f"""
        import libraries, torch
        from tensors import filled, holds, mebibytes
        size = torch.cuda.mem_get_info()[1] * 3 // 4 >> 20
        source = libraries.plug_in({libraries.build(ASLEEP, tmp_path, "asleep")!r})
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(source)):
            kept = [mebibytes(size), mebibytes(size)]
        assert holds(filled(1), 1)
        del kept, pool
    """
    preload = f"libcuda.so.1 {os.environ.get('LD_PRELOAD', '')}"
    run(code, VRALLOC_TORCH=1, PYTHONPATH=os.pathsep.join(sys.path), LD_PRELOAD=preload)


@needs(2, 10)
def test_a_mem_pool_that_does_not_split():
    pool = torch.cuda.MemPool(no_split=True)
    with torch.cuda.use_mem_pool(pool):
        kept = [mebibytes(4), mebibytes(4)]
    assert [len(segment["blocks"]) for segment in pool.snapshot()] == [1] * len(kept)
