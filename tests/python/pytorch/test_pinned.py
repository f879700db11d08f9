"""vralloc as PyTorch's pinned allocator. It cannot be turned off again, so the cases run in a process of their own."""

import os
import sys

import pytest
import torch
from tensors import holds, keep_stream_busy

import vralloc
from processes import MIB, run

pytestmark = pytest.mark.device


def pinned(value, size):
    return torch.empty(size, dtype=torch.uint8, pin_memory=True).fill_(value)


def sizes_are_not_rounded_to_powers_of_two():
    tensor = pinned(1, 33 * MIB)
    assert tensor.is_pinned() and holds(tensor.cuda(), 1) and pinned(0, 0).numel() == 0
    assert vralloc.memory_allocated("pinned") == 33 * MIB and vralloc.memory_reserved("pinned") <= 34 * MIB
    assert 33 * MIB <= torch.cuda.host_memory_stats()["allocated_bytes.current"] <= 34 * MIB
    del tensor
    torch._C._host_emptyCache()
    assert vralloc.memory_reserved("pinned") == 0


def memory_is_not_reused_under_a_copy():
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            spare = [pinned(0, 4 * MIB) for _ in range(6)]  # Pinning more may wait for the GPU.
            del spare
            keep_stream_busy()
            copies = [pinned(value, 4 * MIB)[MIB:].cuda(non_blocking=True) for value in range(6)]
            assert all(holds(copy, value) for value, copy in enumerate(copies))


def a_graph_keeps_what_it_copies_from():
    target = torch.zeros(MIB, dtype=torch.uint8).cuda()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
        target.copy_(pinned(7, MIB), non_blocking=True)
    others = [pinned(9, MIB) for _ in range(4)]
    graph.replay()
    assert holds(target, 7) and all(holds(other, 9) for other in others)


def a_loader_pins_on_its_thread_and_forks():
    inherited, before = pinned(3, MIB), vralloc.memory_stats("pinned")["allocation.all.allocated"]
    loader = torch.utils.data.DataLoader(range(8), 2, num_workers=2, pin_memory=True, multiprocessing_context="fork")
    assert [index for batch in loader for index in batch.cuda(non_blocking=True).tolist()] == list(range(8))
    assert vralloc.memory_stats("pinned")["allocation.all.allocated"] == before + 4 and holds(inherited, 3)


CASES = (
    sizes_are_not_rounded_to_powers_of_two,
    memory_is_not_reused_under_a_copy,
    a_graph_keeps_what_it_copies_from,
    a_loader_pins_on_its_thread_and_forks,
)


def test_pinned_memory():
    code = "import test_pinned\nfor case in test_pinned.CASES: case()"
    _, errors = run(code, VRALLOC_TORCH=1, VRALLOC_TORCH_PINNED=1, PYTHONPATH=os.pathsep.join(sys.path))
    assert "vralloc" not in errors


def test_it_is_off_until_asked_for_and_older_tensors_stay_good():
    code = """
        import os, torch, vralloc
        older = torch.ones(1 << 20, pin_memory=True)
        assert vralloc.memory_allocated("pinned") == 0
        vralloc.torch.install(pinned=True)
        newer = torch.ones(1 << 20, pin_memory=True)
        assert vralloc.memory_allocated("pinned") == 4 << 20 and os.environ["VRALLOC_TORCH_PINNED"] == "1"
        assert torch.equal(older.cuda(non_blocking=True).cpu(), newer)
    """
    run(code, VRALLOC_TORCH=1)
