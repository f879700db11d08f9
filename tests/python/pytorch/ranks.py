"""Runs a job in two processes that share a GPU and talk over gloo."""

import os

import torch
import torch.distributed as dist


def join(rank, store, job):
    assert torch.cuda.get_allocator_backend() == "vralloc"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    job(rank)
    dist.barrier()
    dist.destroy_process_group()


def on_two_ranks(job, folder):
    torch.multiprocessing.spawn(join, (folder / "store", job), nprocs=2)
