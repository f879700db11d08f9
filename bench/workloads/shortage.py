"""Usage: shortage.py JOB ALLOCATOR. suite/shortage.py starts this, with the allocator's environment.

It loads its job and prints a line. It then answers each line, which names a case, with a line of JSON.
"""

import contextlib
import gc
import json
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.utils.checkpoint
import torch_workloads

MIB = 1 << 20
SHAPES = random.Random()
Figures = dict[str, Any]


class Training(NamedTuple):
    model: Any
    loss: Callable[[], torch.Tensor]
    steps: int
    shapes_vary: bool = False


def vit_large() -> Training:
    import timm

    with torch.device("cuda"):
        model = timm.create_model("vit_large_patch16_224")
        images, labels = torch.randn(160, 3, 224, 224), torch.randint(1000, (160,))
    loss = torch.autocast("cuda", torch.bfloat16)(lambda: torch.nn.functional.cross_entropy(model(images), labels))
    return Training(model, loss, 6)


def recorded(name: str, steps: int, shapes_vary: bool = True) -> Training:
    with mock.patch.multiple(torch_workloads, train=Training, own_random=lambda: SHAPES):
        job: Any = torch_workloads.WORKLOADS[name]()
    return Training(job.model, job.loss, steps, shapes_vary)


TRAININGS: dict[str, Callable[[], Training]] = {
    "gpt2_pretrain": lambda: recorded("gpt2_pretrain", 6, shapes_vary=False),
    "llama_finetune": lambda: recorded("llama_finetune", 40),
    "vit_large": vit_large,
    "resnet_multiscale": lambda: recorded("resnet_multiscale", 20),
    "gnn_train": lambda: recorded("gnn_train", 20),
}


def timed(step: Callable[[], float], count: int) -> Figures:
    """Every case has the same batches. A step gives a number that depends on all of its work."""
    torch.manual_seed(0)
    SHAPES.setstate(torch_workloads.own_random().getstate())
    random.seed(0)
    torch.cuda.reset_peak_memory_stats()
    times, checks, peaks = [], [], []
    for _ in range(count):
        start = time.perf_counter()
        checks.append(step())
        times.append(round(1000 * (time.perf_counter() - start), 2))
        peaks.append(torch.cuda.max_memory_allocated())  # So far.
    figures: Figures = {"step_ms": times, "checks": checks, "step_peaks": peaks, "peak_bytes": peaks[-1]}
    figures["held_bytes"] = torch.cuda.memory_reserved()
    if torch.cuda.get_allocator_backend() == "vralloc":
        stats = sys.modules["vralloc"].memory_stats()
        figures |= {key: stats[key] for key in ("peak_parked_host_bytes", "peak_overflow_bytes", "host_bytes")}
    return figures


@contextlib.contextmanager
def limited(limit: float, overflow: str | None) -> Iterator[None]:
    import vralloc

    vralloc.configure(limit=int(limit), overflow=overflow)
    try:
        yield
    finally:
        vralloc.configure(limit=None, overflow=None)
        vralloc.Pool.default().wake()
        vralloc.trim()  # So that each case pins its own host memory.


@contextlib.contextmanager
def filled_card(left: float) -> Iterator[None]:
    """Memory that is not vralloc's takes all but that much."""
    from cuda.bindings import driver

    torch.cuda.empty_cache()
    status, filler = driver.cuMemAlloc(int(torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - left))
    if status:
        raise RuntimeError(f"the card could not be filled: {status}")
    try:
        yield
    finally:
        driver.cuMemFree(filler)


@contextlib.contextmanager
def recomputing(model: Any, share: float) -> Iterator[None]:
    """The first `share` of the model's repeated layers keep only their input."""
    lists = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList | torch.nn.Sequential))
    layers = max(lists, key=len)
    with contextlib.ExitStack() as stack:
        for layer in layers[: round(share * len(layers))]:

            def forward(*arguments: Any, plain: Any = layer.forward, **options: Any) -> Any:
                return torch.utils.checkpoint.checkpoint(plain, *arguments, use_reentrant=False, **options)

            stack.enter_context(mock.patch.object(layer, "forward", forward))
        yield


class Trainer:
    def __init__(self, job: Training) -> None:
        self._job = job
        self._weights = [weight for weight in job.model.train().parameters() if weight.requires_grad]
        # It does all of its work, and every case has the same weights.
        self._optimizer = torch.optim.AdamW(self._weights, lr=0)
        self._marks = [torch.cuda.Event(enable_timing=True) for _ in range(3)]
        self._peak = 0

    def run(self, case: str) -> Figures:
        remedy, _, percent = case.partition(":")
        share, steps = float(percent or 0) / 100, self._job.steps
        if remedy == "room":
            timed(self._step, steps if self._job.shapes_vary else 2)  # It loads kernels.
            figures = timed(self._step, steps) | {"bus_bytes_per_ms": bus_bytes_per_ms()}
            self._peak = figures["peak_bytes"]
            start, middle, end = self._marks
            return figures | {"forward_ms": start.elapsed_time(middle), "backward_ms": middle.elapsed_time(end)}
        if remedy == "fits":
            with limited(self._peak + 200 * MIB, "32GiB"):
                return timed(self._step, steps)
        if remedy == "parking":
            with limited((1 - share) * self._peak, "32GiB"):
                return timed(self._step, steps)
        if remedy == "filled":
            with limited(1 << 50, "32GiB"), filled_card((1 - share) * self._peak):
                return timed(self._step, steps)
        if remedy == "overflow":
            # Hooks of the user's own keep vralloc from parking.
            own_hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
            with limited((1 - share) * self._peak, "32GiB"):
                return timed(lambda: self._step(own_hooks), 2)
        if remedy == "recompute":
            with recomputing(self._job.model, share):
                return timed(self._step, 12 if self._job.shapes_vary else 3)
        return self._offload(remedy)

    def _offload(self, remedy: str) -> Figures:
        if remedy == "trl":
            import accelerate
            from trl.models.activation_offloading import get_act_offloading_ctx_manager

            accelerate.PartialState()
            around = get_act_offloading_ctx_manager(self._job.model, warn_if_no_head=False)
        else:
            around = torch.autograd.graph.save_on_cpu(pin_memory=True)
        steps = 2 if self._job.shapes_vary else 1
        timed(lambda: self._step(around), steps)  # It pins memory.
        return timed(lambda: self._step(around), steps)

    def _step(self, around: contextlib.AbstractContextManager[Any] | None = None) -> float:
        self._marks[0].record()
        with around or contextlib.nullcontext():
            loss = self._job.loss()
            self._marks[1].record()
            loss.backward()
        self._marks[2].record()
        check = self._weights[0].grad.norm()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return float(check.item())


class Prefill:
    """A Llama of 5 billion weights reads 4,096 tokens. The card is smaller than its weights by that percentage."""

    def __init__(self) -> None:
        from transformers import LlamaConfig, LlamaModel

        config = LlamaConfig(hidden_size=4096, intermediate_size=14336, num_hidden_layers=24, num_key_value_heads=8)
        with torch.device("cuda"):
            self._model = LlamaModel._from_config(config, dtype=torch.bfloat16).eval()
        self._weight_bytes = sum(weight.nbytes for weight in self._model.parameters())
        self._peak = 0

    def run(self, case: str) -> Figures:
        remedy, _, percent = case.partition(":")
        limit = self._weight_bytes / (1 + float(percent or 0) / 100)
        if remedy == "room":
            self._peak = timed(self._step, 2)["peak_bytes"]
        if remedy == "parking":
            import vralloc.torch

            vralloc.torch.park_weights(self._model)
            with limited(limit, None):
                return timed(self._step, 8)
        if remedy == "accelerate":
            import accelerate

            layer_bytes = sum(weight.nbytes for weight in self._model.layers[0].parameters())
            kept = len(self._model.layers) - int((self._peak - limit) // layer_bytes + 1)
            places: dict[str, int | str] = {name: 0 for name, _ in self._model.named_children() if name != "layers"}
            places |= {f"layers.{index}": 0 if index < kept else "cpu" for index in range(len(self._model.layers))}
            self._model.layers[kept:].cpu()
            accelerate.dispatch_model(self._model, places, main_device=0)
        return timed(self._step, 5)

    @torch.no_grad()
    def _step(self) -> float:
        states = self._model(torch_workloads.tokens(4, 1024), use_cache=False).last_hidden_state
        return float(states[:, -1].float().abs().sum().item())


def bus_bytes_per_ms() -> float:
    on_host = torch.empty(256 * MIB, dtype=torch.uint8, pin_memory=True)
    on_gpu = on_host.cuda()
    times = timed(lambda: float(on_host.copy_(on_gpu)[0]), 3)["step_ms"]
    return float(on_host.nbytes / min(times))


def main(name: str, allocator: str) -> None:
    # Libraries print too, so they get standard error.
    with open(os.dup(1), "w", buffering=1) as answers:
        os.dup2(2, 1)
        if allocator == "vralloc":
            import vralloc.torch

            vralloc.torch.install()
        # cuDNN's attention compiles a kernel for each new shape, which would be most of the time.
        torch.backends.cuda.enable_cudnn_sdp(False)
        torch.manual_seed(0)
        job = Prefill() if name == "prefill" else Trainer(TRAININGS[name]())
        gc.freeze()
        print(json.dumps({"gpu": torch.cuda.get_device_name()}), file=answers)
        for line in sys.stdin:
            print(json.dumps(job.run(line.strip())), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
