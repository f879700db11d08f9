"""Records real out-of-memory failures in the current folder. It needs an idle GPU."""

import contextlib
import json
import lzma
import pickle
from collections.abc import Iterator
from pathlib import Path

import torch
from crash import with_short_paths
from train import VOCABULARY, build_model, step

CARD = torch.cuda.mem_get_info()[1]


@contextlib.contextmanager
def dump_at_failure(name: str, has_history: bool) -> Iterator[None]:
    torch.cuda.empty_cache()
    torch.cuda.memory._record_memory_history(
        "all" if has_history else None, stacks="python", clear_history=True
    )
    try:
        yield
    except torch.OutOfMemoryError:
        snapshot = with_short_paths(torch.cuda.memory._snapshot())
        Path(f"{name}.pickle.xz").write_bytes(lzma.compress(pickle.dumps(snapshot)))
        print(json.dumps({name: {"held_bytes": torch.cuda.memory_reserved()}}))
    torch.cuda.memory._record_memory_history(None)


def too_large_a_batch() -> None:
    """Each layer keeps about 60 KiB a token, so the forward pass fills the card about halfway through."""
    model = build_model(1024, 24)
    step(
        model,
        [],
        torch.randint(VOCABULARY, (CARD // (12 * 60 << 20), 1024), device="cuda"),
    )


if __name__ == "__main__":
    with dump_at_failure("first-step", has_history=True):
        too_large_a_batch()
    with dump_at_failure("no-history", has_history=False):
        too_large_a_batch()
