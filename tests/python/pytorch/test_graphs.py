"""CUDA graphs, their pools, MemPool, and the graph trees of torch.compile."""

import ctypes
import gc
import subprocess

import pytest
import torch
from tensors import filled, holds, limit_to, mebibytes

from processes import MIB

pytestmark = pytest.mark.device

PLUG_IN = """
int cuMemAlloc_v2(void **, unsigned long), cuMemFree_v2(void *), live;
void *take(unsigned long bytes) { void *block = 0; live += !cuMemAlloc_v2(&block, bytes); return block; }
void give(void *block) { live -= !cuMemFree_v2(block); }
"""


def bytes_in(pool):
    segments = torch.cuda.memory_snapshot()
    return sum(segment["total_size"] for segment in segments if segment["segment_pool_id"] == tuple(pool))


def capture_copy(source, **options):
    """A graph that copies through a temporary, and its output."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), **options):
        output = source.clone().clone()
    return graph, output


def test_a_graph_keeps_its_temporaries_to_itself():
    source = filled(1, 32 * MIB)
    graph, output = capture_copy(source)
    torch.cuda.empty_cache()
    bystanders = [filled(7, 32 * MIB) for _ in range(3)]
    for value in (2, 3):
        source.copy_(filled(value, 32 * MIB))
        graph.replay()
        assert holds(output, value)
    assert all(holds(each, 7) for each in bystanders)


def test_a_dead_graphs_memory_comes_back():
    graph, output = capture_copy(filled(1, 32 * MIB))
    pool = graph.pool()
    graph.replay()
    torch.cuda.synchronize()
    del graph
    torch.cuda.empty_cache()
    assert holds(output, 1) and bytes_in(pool) >= 32 * MIB
    del output
    torch.cuda.empty_cache()
    assert bytes_in(pool) == 0 and torch.cuda.memory_reserved() < 32 * MIB


def test_graphs_that_share_a_pool_share_temporaries():
    source, pool = filled(4, 32 * MIB), torch.cuda.graph_pool_handle()
    captured = [capture_copy(source, pool=pool) for _ in range(4)]
    assert bytes_in(pool) <= 5 * 32 * MIB + 4 * MIB
    for graph, _ in captured:
        graph.replay()
    assert all(holds(output, 4) for _, output in captured)


def test_a_capture_that_forks_to_a_side_stream():
    source, side = filled(5), torch.cuda.Stream()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        main, first = torch.cuda.current_stream(), source.clone()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            second = first.clone()
        first.record_stream(side)
        del first
        main.wait_stream(side)
        output = second.clone()
    graph.replay()
    assert holds(output, 5)


def test_a_tensor_used_on_two_streams_is_freed_during_a_capture():
    source, doomed = filled(5), filled(6)
    doomed.record_stream(torch.cuda.Stream())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        del doomed
        output = source.clone()
    graph.replay()
    assert holds(output, 5)


def test_out_of_memory_does_not_ruin_a_capture():
    source = filled(2)
    limit_to(128)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with pytest.raises(torch.OutOfMemoryError):
            mebibytes(200)
        output = source.clone()
    graph.replay()
    assert holds(output, 2)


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


def test_a_mem_pool_lends_its_memory_as_a_last_resort():
    pool = torch.cuda.MemPool(use_on_oom=True)
    limit_to(150)
    with torch.cuda.use_mem_pool(pool):
        address = mebibytes(100).data_ptr()
    failures = torch.cuda.memory_stats()["num_ooms"]
    assert mebibytes(100).data_ptr() == address
    assert torch.cuda.memory_stats()["num_ooms"] == failures


def test_a_mem_pool_with_its_own_allocator(tmp_path):
    (tmp_path / "plug_in.c").write_text(PLUG_IN)
    library = tmp_path / "plug_in.so"
    subprocess.run(["cc", "-shared", "-fPIC", tmp_path / "plug_in.c", "-o", library], check=True)
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    live = ctypes.c_int.in_dll(ctypes.CDLL(library), "live")
    before, plug_in = torch.cuda.memory_allocated(), torch.cuda.CUDAPluggableAllocator(str(library), "take", "give")
    pool = torch.cuda.MemPool(plug_in.allocator())
    with torch.cuda.use_mem_pool(pool):
        tensor = filled(3, 32 * MIB)
    tensor.record_stream(torch.cuda.Stream())
    assert live.value == 1 and holds(tensor.clone(), 3)
    assert torch.cuda.memory_allocated() - before == bytes_in(pool.id) == 32 * MIB
    del tensor, pool
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert live.value == 0


def test_a_mem_pool_that_does_not_split():
    pool = torch.cuda.MemPool(no_split=True)
    with torch.cuda.use_mem_pool(pool):
        kept = [mebibytes(4), mebibytes(4)]
    assert [len(segment["blocks"]) for segment in pool.snapshot()] == [1] * len(kept)


def test_graph_trees_branch_from_a_checkpoint(monkeypatch):
    restores, restore = [], torch._C._cuda_setCheckpointPoolState
    monkeypatch.setattr(torch._C, "_cuda_setCheckpointPoolState", lambda *state: restores.append(restore(*state)))
    # Inputs are copied in by a kernel, which would do nothing on the stand-in.
    monkeypatch.setattr(torch, "_foreach_copy_", lambda targets, sources: [*map(torch.Tensor.copy_, targets, sources)])
    trunk = torch.compile(lambda x: (x.clone(), x[:MIB].clone()), backend="cudagraphs")
    left = torch.compile(lambda x: x[1024:].clone().clone(), backend="cudagraphs")
    right = torch.compile(lambda x: x[2048:].clone(), backend="cudagraphs")
    for step, branch in enumerate([left] * 3 + [right] * 3 + [left, right]):
        torch.compiler.cudagraph_mark_step_begin()
        whole, part = trunk(filled(step))
        assert holds(branch(whole), step) and holds(whole, step) and holds(part, step)
        del whole, part
        gc.collect()
    assert restores
