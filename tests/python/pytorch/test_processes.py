"""Tensors between processes, and forked workers."""

import re

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from ranks import on_two_ranks
from tensors import filled, holds, limit_to, mebibytes

from processes import MIB, run

pytestmark = pytest.mark.device
PATIENCE = 120


def add_one_to_each(inbox, outbox):
    outbox.put(torch.cuda.get_allocator_backend())
    while (tensor := inbox.get()) is not None:
        tensor.copy_(tensor.cpu() + 1)
        torch.cuda.synchronize()
        del tensor
        outbox.put("done")


def test_tensors_are_shared_and_their_memory_comes_back():
    context = mp.get_context("spawn")
    inbox, outbox = context.Queue(), context.Queue()
    worker = context.Process(target=add_one_to_each, args=(inbox, outbox), daemon=True)
    worker.start()
    assert outbox.get(timeout=PATIENCE) == "vralloc"

    def send(tensor):
        inbox.put(tensor)
        assert outbox.get(timeout=PATIENCE) == "done"

    neighbour, small, large = filled(9, 512), filled(1, 1000), filled(2, 70 * MIB)
    for tensor in (small, small, large[MIB:], filled(0, 0)):
        send(tensor)
    assert holds(neighbour, 9) and holds(small, 3) and holds(large[:MIB], 2) and holds(large[MIB:], 3)

    # The sender drops these first, so they wait for the receiver and are collected under pressure.
    limit_to(200)
    for _ in range(4):
        inbox.put(mebibytes(70))
        assert outbox.get(timeout=PATIENCE) == "done"
    inbox.put(None)
    worker.join(PATIENCE)
    assert worker.exitcode == 0


def sum_a_tensor(rank):
    total = filled(rank + 1)
    dist.all_reduce(total)
    assert holds(total, 3)


class GivenGradient(torch.autograd.Function):
    """Its gradient is copied from the host, so it needs no kernel."""

    @staticmethod
    def forward(context, weight, value):
        context.gradient = torch.full(weight.shape, value)
        return torch.zeros(()).cuda()

    @staticmethod
    def backward(context, _):
        return context.gradient.cuda(), None


class OneWeight(torch.nn.Module):
    """DDP would join several with a kernel before it broadcasts them."""

    def __init__(self, value):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((8 * MIB,), value))

    def forward(self, value):
        return GivenGradient.apply(self.weight, value)


def sum_bucket(_, bucket):
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])


def sum_gradients_with_ddp(rank):
    model = torch.nn.parallel.DistributedDataParallel(OneWeight(7.0 + rank).cuda())
    model.register_comm_hook(None, sum_bucket)
    assert holds(model.module.weight, 7)
    for step in range(4):
        model.zero_grad()
        model(float(step + rank)).backward()
        assert holds(model.module.weight.grad, 2 * step + 1)


@pytest.mark.parametrize("job", [sum_a_tensor, sum_gradients_with_ddp])
def test_two_ranks_over_gloo(job, tmp_path):
    on_two_ranks(job, tmp_path)


class DropsInheritedTensors(torch.utils.data.Dataset):
    def __init__(self):
        self.inherited = filled(1)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.inherited = None
        return index


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("with_history", [False, True])
def test_forked_data_loader_workers(with_history):
    torch.cuda.memory._record_memory_history("all" if with_history else None, stacks="python")
    data = DropsInheritedTensors()
    loader = torch.utils.data.DataLoader(data, 2, num_workers=2, pin_memory=True, multiprocessing_context="fork")
    assert [index for batch in loader for index in batch.cuda(non_blocking=True).tolist()] == list(range(8))
    assert holds(data.inherited, 1)


def test_a_forked_child_drops_an_inherited_mem_pool():
    code = """
        import os, torch
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
            kept = torch.empty(1 << 20, device="cuda")
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            outlives_its_graph = kept.clone()
        if (child := os.fork()) == 0:
            del pool
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """
    run(code, VRALLOC_TORCH=1)


@pytest.mark.gpu
def test_running_out_of_memory_lists_the_processes_on_the_gpu():
    held = torch.empty(3 << 30, dtype=torch.uint8, device="cuda")
    output, _ = run(
        "import vralloc\nheld = vralloc.Block(1)\ntry: vralloc.Block(1 << 30)\nexcept MemoryError as error: print(error)",
        VRALLOC_CONF="limit:64MiB",
    )
    assert re.search(r"Processes on it: .*\d+ has \d+\.\d\d GiB; ", output), output
    del held
