"""CUDA graphs, their pools, and the graph trees of torch.compile."""

import ctypes
import gc
import time

import pytest
import torch
from tensors import bytes_in, capture_copy, filled, holds, limit_to, mebibytes

from processes import MIB

pytestmark = pytest.mark.device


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


@pytest.mark.stand_in
def test_deleting_a_graph_does_not_wait_for_the_gpu(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    driver, (graph, output) = ctypes.CDLL("libcuda.so.1"), capture_copy(filled(1))
    frees = driver.stand_in_calls(b"cuMemFree")  # The driver's free waits.
    del graph, output
    torch.cuda.synchronize()
    time.sleep(0.05)
    mebibytes(300)
    assert driver.stand_in_calls(b"cuMemFree") == frees
    torch.cuda.empty_cache()
    assert driver.stand_in_calls(b"cuMemFree") > frees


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


def test_a_capture_that_pytorch_did_not_begin():
    def step():
        first, second = mebibytes(32), mebibytes(32)
        del first
        return second, mebibytes(48)

    driver, stream, graph = ctypes.CDLL("libcuda.so.1"), torch.cuda.Stream(), ctypes.c_void_p()
    handle, relaxed = ctypes.c_void_p(stream.cuda_stream), 2
    with torch.cuda.stream(stream):
        for warm_ups in (0, 3):
            for _ in range(warm_ups):
                step()
            torch.cuda.synchronize()
            assert driver.cuStreamBeginCapture_v2(handle, relaxed) == 0
            step()
            assert driver.cuStreamEndCapture(handle, ctypes.byref(graph)) == 0
            assert driver.cuGraphDestroy(graph) == 0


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
