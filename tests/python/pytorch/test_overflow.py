"""Tensors that overflow to the host."""

import pytest
import torch
from tensors import filled, holds, limit_to, mebibytes

import vralloc
from processes import MIB, run

pytestmark = pytest.mark.device


@pytest.fixture
def overflow():
    vralloc.configure(overflow="1GiB")
    yield
    vralloc.configure(overflow=None)
    vralloc.trim()


def test_a_spike_is_survived_and_its_survivors_come_back(overflow):
    limit_to(128)
    spike, survivor = mebibytes(100), filled(5, 100 * MIB)
    assert torch.cuda.memory_reserved() <= 128 * MIB and holds(survivor, 5)
    assert 72 * MIB <= vralloc.memory_stats()["overflow_bytes"] <= 80 * MIB
    with pytest.raises(torch.OutOfMemoryError, match="its cap of 1.00 GiB"):
        mebibytes(1024)
    del spike
    vralloc.Pool.default().wake()
    assert vralloc.memory_stats()["overflow_bytes"] == 0 and holds(survivor, 5)


def test_a_spare_pool_is_used_before_the_host(overflow):
    with torch.cuda.use_mem_pool(spare := torch.cuda.MemPool(use_on_oom=True)):
        mebibytes(64)
    limit_to(80)
    first = mebibytes(64)
    assert vralloc.memory_stats()["overflow_bytes"] == 0
    second = mebibytes(64)
    assert vralloc.memory_stats()["overflow_bytes"] > 0
    del first, second, spare


def test_it_warns_once():
    _, errors = run(
        "import vralloc; blocks = [vralloc.Block(4 << 20) for _ in range(3)]", VRALLOC_CONF="limit:2MiB,overflow:1%"
    )
    assert errors.count("overflow to the host") == 1 and "slowly" in errors


@pytest.mark.gpu
def test_training_and_a_graph_give_the_same_results_on_the_host(overflow):
    def losses():
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4))).cuda()
        inputs, optimizer = torch.randn(4096, 1024, device="cuda"), torch.optim.Adam(model.parameters())
        for _ in range(3):
            (loss := model(inputs).square().mean()).backward()
            optimizer.step()
            yield loss.item()
        with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            loss = model(inputs).square().mean()
        graph.replay()
        yield loss.item()

    expected = list(losses())
    torch._C._cuda_clearCublasWorkspaces()
    limit_to(48)
    assert list(losses()) == expected
    assert vralloc.memory_stats()["peak_overflow_bytes"] > 100 * MIB
