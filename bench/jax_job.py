"""Trains a transformer with JAX on batches of changing length under each allocator, and prints a Markdown table.

Each allocator has a process, and they take single steps in turn. They share their compiled kernels.
"""

import argparse
import ctypes
import functools
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

ALLOCATORS = {
    "vralloc": {},
    "`cuda_async`": {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    "default, growing": {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    # It takes a share of the card at once, so it starts last. The others need the rest.
    "default": {},
}
LAYERS, WIDTH, HEADS, BATCH = 8, 1024, 16, 4
LENGTHS = (384, 256, 640, 512, 896)


def choose(allocator: str, kernels: str) -> None:
    os.environ.update(ALLOCATORS[allocator], JAX_COMPILATION_CACHE_DIR=kernels)
    os.environ.update(JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0", XLA_FLAGS="--xla_gpu_autotune_level=0")
    if allocator == "vralloc":
        import vralloc.jax

        vralloc.jax.install()
    import jax  # noqa: F401 (the processes import it side by side)


def loss_of(weights: Any, inputs: Any) -> Any:
    import jax

    def layer(state: Any, weight: Any) -> tuple[Any, None]:
        projected = jax.nn.standardize(state) @ weight["attention"]
        query, key, value = projected.reshape(BATCH, -1, 3, HEADS, WIDTH // HEADS).transpose(2, 0, 1, 3, 4)
        state += jax.nn.dot_product_attention(query, key, value).reshape(state.shape)
        return state + jax.nn.gelu(jax.nn.standardize(state) @ weight["up"]) @ weight["down"], None

    return ((jax.lax.scan(layer, inputs, weights)[0] - 1).astype("float32") ** 2).mean()


@functools.cache
def job() -> dict[str, Any]:
    import jax
    import numpy

    def update(weights: Any, seed: int, length: int) -> tuple[Any, Any]:
        inputs = jax.random.normal(jax.random.key(seed), (BATCH, length, WIDTH), "bfloat16")
        loss, gradients = jax.value_and_grad(loss_of)(weights, inputs)
        return loss, jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, weights, gradients)

    draw = numpy.random.default_rng(0)
    shapes = {"attention": (WIDTH, 3 * WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    weights = {name: draw.standard_normal((LAYERS, *shape), "float32") / 64 for name, shape in shapes.items()}
    weights = {name: jax.device_put(each.astype(jax.numpy.bfloat16)) for name, each in weights.items()}
    return {"weights": weights, "update": jax.jit(update, static_argnums=2)}


def step(seed: int, length: int) -> tuple[float, float]:
    """The loss and the seconds."""
    state, start = job(), time.perf_counter()
    loss, state["weights"] = state["update"](state["weights"], seed, length)
    return float(loss), time.perf_counter() - start


def describe() -> str:
    import jax

    peak = jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    return f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {peak >> 20:,} MiB live at the peak"


@functools.cache
def driver() -> ctypes.CDLL:
    library, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    if library.cuInit(0) or library.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0):
        raise SystemExit("this needs an NVIDIA GPU")
    library.cuCtxSetCurrent(context)
    return library


def free_bytes() -> int:
    free = ctypes.c_size_t()
    driver().cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(ctypes.c_size_t()))
    return free.value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60, help="timed steps, after one of each length (60)")
    lengths = [*LENGTHS, *random.Random(0).choices(LENGTHS, k=parser.parse_args().steps)]
    names, context = list(ALLOCATORS), multiprocessing.get_context("spawn")
    losses: dict[str, list[float]] = {name: [] for name in names}
    seconds, held, most_held = dict.fromkeys(names, 0.0), dict.fromkeys(names, 0), dict.fromkeys(names, 0)
    with tempfile.TemporaryDirectory() as kernels:
        workers = {name: ProcessPoolExecutor(1, context, choose, (name, kernels)) for name in names}
        for starting in [worker.submit(int) for worker in workers.values()]:
            starting.result()
        for index, length in enumerate(lengths):
            for name in names[index % len(names) :] + names[: index % len(names)]:
                before = free_bytes()
                loss, taken = workers[name].submit(step, index, length).result()
                held[name] += before - free_bytes()
                most_held[name] = max(most_held[name], held[name])
                losses[name].append(loss)
                seconds[name] += taken if index >= len(LENGTHS) else 0
        print(f"{workers['default'].submit(describe).result()}\n")
    print("| Allocator | Held with the context, MiB | Seconds | Losses against the default's |\n|---|--:|--:|--:|")
    for name in names:
        gap = max(abs(own / other - 1) for own, other in zip(losses[name], losses["default"], strict=True))
        print(f"| {name} | {most_held[name] >> 20:,} | {seconds[name]:.3f} | {f'{gap:.0e}' if gap else 'identical'} |")


if __name__ == "__main__":
    main()
