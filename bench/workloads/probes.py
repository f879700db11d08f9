"""PyTorch jobs in which an allocator can cost its user time or room. suite/live.py runs them, a step at a time.

Each yields at the end of a step, with a dictionary of any figures of its own.
"""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch

DEVICE = "cuda"
MIB = 1 << 20
Probe = Iterator[dict[str, int]]


def bert_serve(requests: int = 150, layers: int = 24) -> Probe:
    """BERT-large answers batches of random shape, and a dozen results outlive their requests.
    With seed 0, this is the job behind the trace of the same name."""
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_size=1024, intermediate_size=4096, num_hidden_layers=layers, num_attention_heads=16)
    with torch.device(DEVICE):
        model = BertModel(config).half().eval().requires_grad_(False)
    results: list[torch.Tensor] = []
    for _ in range(requests):
        batch, length = random.randint(1, 256), random.randint(16, 512)
        results.append(model(torch.randint(30_000, (batch, length), device=DEVICE)).last_hidden_state)
        if len(results) > 12:
            del results[random.randrange(len(results))]
        results[-1].float().mean().item()
        yield {}


def empty_cache() -> Probe:
    """GPT-2 trains, and gives its cache back after every step."""
    from torch_workloads import gpt2_pretrain

    for loss in gpt2_pretrain():
        loss.item()  # An allocator may keep what queued work still uses, and would then have less to take again.
        torch.cuda.empty_cache()
        yield {"held_after_bytes": torch.cuda.memory_reserved()}


def captures(layers: int, width: int, hidden: int, prompt_shape: tuple[int, int], calls: int = 41) -> Probe:
    """Identical calls of a compiled generate(). The compiler captures a graph anew when an input has moved."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=8000,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        max_position_embeddings=4096,
    )
    with torch.device(DEVICE):
        model = LlamaForCausalLM(config).bfloat16().eval()
    prompt = torch.randint(1000, prompt_shape, device=DEVICE)
    count, begin = 0, torch.cuda.CUDAGraph.capture_begin

    def counted(*arguments: Any, **options: Any) -> None:
        nonlocal count
        count += 1
        begin(*arguments, **options)

    # A mock that counts by itself would also keep every graph alive.
    with mock.patch.object(torch.cuda.CUDAGraph, "capture_begin", counted):
        for _ in range(calls):
            model.generate(
                prompt,
                min_new_tokens=8,
                max_new_tokens=8,
                do_sample=False,
                cache_implementation="static",
                pad_token_id=0,
            )
            yield {"captures": count}


def full_card() -> Probe:
    """After three tensors of odd sizes, layers of round-sized ones are kept until the card is full."""

    def tensors(*mib: float) -> list[torch.Tensor]:
        return [torch.empty(int(each * MIB), dtype=torch.uint8, device=DEVICE) for each in mib]

    def keep(*mib: float) -> None:
        for each in mib:
            kept.extend(tensors(each))

    def layer() -> None:
        """Temporaries leave holes between what is kept for the backward pass."""
        held = tensors(96, 96)
        keep(96)
        held.pop()
        held += tensors(288)
        keep(96, 96, 96)
        held += tensors(96)
        keep(384)
        held.pop()
        tensors(384)
        keep(96)
        held.clear()
        keep(96, 384, 384, 96)

    room = torch.cuda.mem_get_info()[0]
    kept = tensors(6.75, 2.25, 8.125)
    for fill in (layer, partial(keep, 96)):
        try:
            while True:
                fill()
        except torch.OutOfMemoryError:
            pass
    yield {"room_bytes": room, "live_bytes": sum(tensor.numel() for tensor in kept)}


PROBES: dict[str, Callable[[], Probe]] = {
    "bert_serve": bert_serve,
    "empty_cache": empty_cache,
    "captures_small": partial(captures, 2, 512, 1408, (4, 32)),
    "captures_larger": partial(captures, 6, 2048, 5632, (8, 512)),
    "full_card": full_card,
}
