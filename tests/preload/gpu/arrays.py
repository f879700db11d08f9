"""Computes with CuPy or PyTorch, each with its own cache off."""

import os
import sys


def with_cupy() -> None:
    import cupy

    cupy.cuda.set_allocator(None)
    cupy.cuda.set_pinned_memory_allocator(None)
    for step in range(50):
        values = cupy.arange(1_000_000 + 999 * step) * 7919 % 1000
        print(int((values * values).sum()))


def with_torch() -> None:
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    import torch

    torch.manual_seed(0)
    layers = [torch.nn.Linear(512, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1)]
    model = torch.nn.Sequential(*layers).cuda()
    for step in range(20):
        batch = torch.randn(1000 + step, 512).pin_memory().cuda()
        loss = model(batch).square().mean()
        loss.backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.01 * parameter.grad
        model.zero_grad()
        print(loss.item())


if __name__ == "__main__":
    {"cupy": with_cupy, "torch": with_torch}[sys.argv[1]]()
