"""Makes and checks tensors with copies alone, since kernels do nothing on the stand-in."""

import torch

from processes import MIB


def mebibytes(count, device="cuda"):
    return torch.empty(count * MIB, dtype=torch.uint8, device=device)


def filled(value, size=4 * MIB):
    return torch.full((size,), value, dtype=torch.uint8).cuda()


def holds(tensor, value):
    return bool((tensor.cpu() == value).all())


def keep_stream_busy():
    """For some 50 ms. The stand-in's streams always lag."""
    torch.cuda._sleep(100_000_000)


def limit_to(mib):
    torch.cuda.set_per_process_memory_fraction(mib * MIB / torch.cuda.mem_get_info()[1])


def bytes_in(pool):
    segments = torch.cuda.memory_snapshot()
    return sum(segment["total_size"] for segment in segments if segment["segment_pool_id"] == tuple(pool))


def capture_copy(source, **options):
    """A graph that copies through a temporary, and its output."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), **options):
        output = source.clone().clone()
    return graph, output
