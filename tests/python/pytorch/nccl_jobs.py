"""Usage: nccl_jobs.py RANK FOLDER

One of two NCCL ranks that share a GPU. It prints the results of each job as JSON.
"""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)) for _ in range(3))
    ).cuda()


def train(model):
    torch.manual_seed(1 + dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for rows in (7000, 300, 20000, 5000):
        (loss := (model(torch.randn(rows, 512, device="cuda")) - 1).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def ddp():
    return list(train(nn.parallel.DistributedDataParallel(make_model())))


def fsdp2():
    model = make_model()
    for module in (*model, model):
        fully_shard(module)
    return list(train(model))


def short_of_memory():
    """Both again, which under vralloc park what they save."""
    if torch.cuda.get_allocator_backend() != "vralloc":
        return ddp() + fsdp2()
    vralloc = sys.modules["vralloc"]
    vralloc.configure(limit="1100MiB", overflow="2GiB")
    losses = []
    for job in (ddp, fsdp2):
        torch.cuda.reset_peak_memory_stats()
        losses += job()
        assert vralloc.memory_stats()["peak_parked_host_bytes"] > 0
    vralloc.configure(limit=None, overflow=None)
    vralloc.Pool.default().wake()
    return losses


def graphed_collective():
    """The ranks' tensors lie differently, as they do once their work differs."""
    padding = torch.empty((1 + 3 * dist.get_rank()) << 18, device="cuda")
    outside = torch.ones(3 << 19, device="cuda")
    dist.all_reduce(outside)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        dist.all_reduce(inside := outside * (1 + dist.get_rank()))
        dist.all_reduce(outside)
    sums = []
    for _ in range(3):
        graph.replay()
        sums += [inside.double().sum().item(), outside.double().sum().item()]
        padding = torch.empty(len(padding) * 8, device="cuda")
        torch.cuda.empty_cache()
    return sums


def registered_pool():
    """One segment is there when the pool is registered, and one comes later."""
    backend, pool = dist.group.WORLD._get_backend(torch.device("cuda")), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        early = torch.full((6 << 20,), 1.0 + dist.get_rank(), device="cuda")
    backend.register_mem_pool(pool)
    with torch.cuda.use_mem_pool(pool):
        late = torch.full((10 << 20,), 2.0 + dist.get_rank(), device="cuda")
    for tensor in (early, late):
        dist.all_reduce(tensor)
    sums = [tensor.double().sum().item() for tensor in (early, late)]
    segments = [segment["address"] for segment in pool.snapshot()]
    backend.deregister_mem_pool(pool)
    return sums, segments


def main(rank, folder):
    # NCCL refuses two ranks on one GPU unless it takes them for two hosts.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="REG", NCCL_DEBUG_FILE=f"{folder}/{rank}.log")
    device = torch.device("cuda", 0)
    dist.init_process_group("nccl", f"file://{folder}/store", rank=rank, world_size=2, device_id=device)
    results = {job.__name__: job() for job in (ddp, fsdp2, short_of_memory, graphed_collective)}
    results["registered_pool"], results["segments"] = registered_pool()
    print(json.dumps({**results, "allocator": torch.cuda.get_allocator_backend()}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
