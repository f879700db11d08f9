"""Pools that sleep under PyTorch: graphs, gradients, and work that has nothing to do with them."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch
from tensors import capture_copy, filled, holds

import vralloc
from processes import MIB, finish, run, start

pytestmark = pytest.mark.device
EXAMPLE = Path(__file__).parents[3] / "examples/sleep_between_phases.py"


@pytest.mark.parametrize("discard", [False, True])
def test_a_graph_sleeps_with_the_pool_that_it_was_captured_in_and_keeps_its_contents(discard):
    source, pool = filled(1, 32 * MIB), vralloc.Pool()
    with pool.use():
        graph, output = capture_copy(source)
    graph.replay()
    torch.cuda.empty_cache()
    before = vralloc.memory_reserved()
    pool.sleep(discard=discard)
    assert pool.asleep and before - vralloc.memory_reserved() >= 64 * MIB
    assert vralloc.memory_stats()["asleep_bytes"] == before - vralloc.memory_reserved()
    pool.wake()
    assert holds(output, 1) and not pool.asleep
    source.copy_(filled(2, 32 * MIB))
    graph.replay()
    assert holds(output, 2)


def test_graphs_on_plain_memory_stay_awake(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    graph, output = capture_copy(filled(1, 32 * MIB))
    graph.replay()
    vralloc.Pool.default().sleep()
    try:
        assert vralloc.memory_reserved() >= 64 * MIB and holds(output, 1)
    finally:
        vralloc.Pool.default().wake()


def test_other_graphs_on_pages_sleep_with_the_default_pool_and_wake_for_a_new_capture():
    code = "import test_sleep; test_sleep.sleep_with_the_default_pool()"
    run(code, VRALLOC_TORCH=1, VRALLOC_TORCH_POOLS="pages", PYTHONPATH=os.pathsep.join(sys.path))


def sleep_with_the_default_pool():
    default, awake = vralloc.Pool.default(), vralloc.Pool()
    with awake.use():
        source = filled(1, 32 * MIB)
    first, output = capture_copy(source)
    default.sleep()
    try:
        assert vralloc.memory_stats()["asleep_bytes"] >= 64 * MIB
        first.replay()
        assert holds(output, 1)
        with awake.use():
            second, other = capture_copy(source, pool=first.pool())
        second.replay()
        assert holds(other, 1)
    finally:
        default.wake()


def test_sleeping_tensors_can_be_used_and_empty_cache_keeps_the_host_pages():
    pool = vralloc.Pool()
    with pool.use():
        read, written = filled(1), filled(2)
    pool.sleep()
    assert holds(read, 1)
    written.copy_(filled(3))
    pool.wake()
    assert holds(written, 3)
    torch.cuda.empty_cache()
    assert pool.memory_stats()["host_bytes"] == 8 * MIB
    pool.trim()
    assert pool.memory_stats()["host_bytes"] == 0


class Copies(torch.autograd.Function):
    """Needs no kernel in either direction."""

    forward = staticmethod(lambda _, tensor: tensor.clone())
    backward = staticmethod(lambda _, gradient: gradient.clone())


def test_gradients_get_the_pool_and_the_tag():
    weight = torch.zeros(MIB).cuda().requires_grad_()
    result, gradient, pool = Copies.apply(weight), torch.ones(MIB).cuda(), vralloc.Pool()
    with pool.use(), vralloc.tag("gradients"):
        result.backward(gradient)
    assert pool.memory_stats()["allocated_bytes.all.current"] == vralloc.memory_by_tag()["gradients"] == 4 * MIB
    assert torch.autograd.is_multithreading_enabled()


@pytest.mark.gpu
def test_the_first_matrix_product_leaves_no_workspace_in_the_pool():
    run("""
        import torch, vralloc
        vralloc.torch.install()
        def products(tensor):
            layer = torch.nn.functional.linear(tensor, tensor.T[:64].contiguous().T, tensor[:, 0].contiguous())
            return tensor @ tensor.T, layer
        pool, side = vralloc.Pool(), torch.cuda.Stream()
        with pool.use():
            for stream in (torch.cuda.current_stream(), side):
                with torch.cuda.stream(stream):
                    products(torch.ones(64, 64, device="cuda", dtype=torch.half))
        assert pool.memory_stats()["allocated_bytes.all.current"] == 0
        pool.sleep(discard=True)
        for stream in (torch.cuda.current_stream(), side):
            with torch.cuda.stream(stream):
                wide = torch.ones(64, 1 << 20, device="cuda")
                assert (wide @ wide.T == 1 << 20).all()
    """)


@pytest.mark.gpu
def test_the_example_learns_as_it_does_without_sleep_and_leaves_the_gpu_empty():
    awake = (
        f"import runpy, vralloc; vralloc.Pool.sleep = lambda _: 0; runpy.run_path({str(EXAMPLE)!r}, {{}}, '__main__')"
    )
    processes = start(EXAMPLE), start("-c", awake)
    slept, stayed = ([re.findall(r"[\d.]+", line)[1:] for line in finish(each)[0].splitlines()] for each in processes)
    rewards = [float(reward) for reward, _, _ in slept]
    assert rewards == pytest.approx([float(reward) for reward, _, _ in stayed], abs=0.01)
    assert rewards[-1] > rewards[0] + 0.02
    # Only cuBLAS's workspace stays. The model, its gradients, Adam's two moments and the copy sleep.
    assert all(int(held) <= 40 and int(asleep) > 5 * 144 for _, held, asleep in slept)
