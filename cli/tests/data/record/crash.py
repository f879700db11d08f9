"""Usage: crash.py FILE.pickle.xz

Trains under a limit while keeping each step's output, and saves PyTorch's snapshot when that runs out of memory.
"""

import lzma
import pickle
import sys
from pathlib import Path
from typing import Any

import torch


def train() -> None:
    model = torch.nn.Sequential(
        torch.nn.Linear(1024, 4096), torch.nn.ReLU(), torch.nn.Linear(4096, 1024)
    ).cuda()
    optimizer, predictions = torch.optim.Adam(model.parameters()), []
    while True:
        output = model(torch.randn(8192, 1024, device="cuda"))
        output.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        predictions.append(output.detach().clone())


def with_short_paths(value: Any) -> Any:
    """The folders of the machine that records are of no interest."""
    if isinstance(value, list):
        return [with_short_paths(each) for each in value]
    if not isinstance(value, dict):
        return value
    if name := value.get("filename"):
        _, found, inside = name.partition("site-packages/")
        return value | {
            "filename": f"/venv/{found}{inside}" if found else Path(name).name
        }
    return {key: with_short_paths(each) for key, each in value.items()}


if __name__ == "__main__":
    torch.cuda.set_per_process_memory_fraction((1 << 30) / torch.cuda.mem_get_info()[1])
    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        train()
    except torch.OutOfMemoryError:
        Path(sys.argv[1]).write_bytes(
            lzma.compress(pickle.dumps(with_short_paths(torch.cuda.memory._snapshot())))
        )
