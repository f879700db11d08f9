"""What needs real kernels: cuDNN, Inductor and torch.distributed."""

import copy
import os
import sys

import pytest
import torch
import torch.distributed as dist
from ranks import on_two_ranks
from tensors import limit_to
from torch import nn

from processes import MIB, run

pytestmark = pytest.mark.gpu


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 4096), nn.ReLU(), nn.Linear(4096, 256)).cuda()


def losses(model, forward=None, batch_sizes=(64,) * 5):
    torch.manual_seed(1)
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.5), []
    for size in batch_sizes:
        optimizer.zero_grad()
        loss = (forward or model)(torch.randn(size, 256, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        seen.append(loss.item())
    return seen


def test_losses_equal_the_native_allocators_bit_for_bit():
    sizes = (5000, 300, 20000, 64, 9000, 31000, 12000)
    code = f"import test_training as t; print(t.losses(t.make_model(), batch_sizes={sizes}))"
    native, _ = run(code, PYTHONPATH=os.pathsep.join(sys.path))
    assert native == f"{losses(make_model(), batch_sizes=sizes)}\n"


@pytest.mark.parametrize("limit", [4096, 96])
def test_cudnn_benchmark(limit):
    limit_to(limit)
    convolution, images = nn.Conv2d(32, 32, 5), torch.randn(8, 32, 64, 64 + limit % 7)
    on_gpu = copy.deepcopy(convolution).cuda()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        output = on_gpu(images.cuda())
        output.mean().backward()
    torch.testing.assert_close(output.cpu(), convolution(images), atol=1e-3, rtol=1e-3)
    assert torch.cuda.memory_reserved() <= limit * MIB


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compile(mode):
    model = make_model()
    assert losses(model, torch.compile(model, mode=mode)) == pytest.approx(losses(make_model()), rel=1e-3)
    has_graph_pool = any(segment["segment_pool_id"] != (0, 0) for segment in torch.cuda.memory_snapshot())
    assert has_graph_pool == (mode == "reduce-overhead")


def test_graphed_callables():
    model = make_model()
    graphed = torch.cuda.make_graphed_callables(model, (torch.randn(64, 256, device="cuda"),))
    assert losses(model, graphed) == pytest.approx(losses(make_model()), rel=1e-5)


def fully_sharded(model):
    from torch.distributed.fsdp import fully_shard

    for module in (model[0], model[2], model):
        fully_shard(module)
    return model


def flat_sharded(model):
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(model)


@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, fully_sharded, flat_sharded])
def test_one_rank_on_nccl(wrap, tmp_path):
    device = torch.device("cuda", 0)
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1, device_id=device)
    try:
        assert losses(wrap(make_model())) == pytest.approx(losses(make_model()), rel=1e-5)
    finally:
        dist.destroy_process_group()


def train_with_ddp(_):
    assert losses(nn.parallel.DistributedDataParallel(make_model())) == pytest.approx(losses(make_model()), rel=1e-5)


def test_two_ranks_on_gloo(tmp_path):
    on_two_ranks(train_with_ddp, tmp_path)
