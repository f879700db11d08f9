"""Serves an encoder and a convolutional network with ONNX Runtime under each allocator, and prints a Markdown table.

Each allocator has a process with a session for each model, and they take single requests of changing shapes in turn.
"""

import argparse
import ctypes
import hashlib
import multiprocessing
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy

# Each word after the first changes one of ONNX Runtime's settings.
ALLOCATORS = (
    "vralloc",
    "vralloc, no patterns",
    "arena",
    "arena, exact",
    "arena, exact, shared",
    "arena, exact, shared, no patterns",
    "arena, exact, shrinking",
)
WIDTH, HEADS, LAYERS = 768, 12, 6
Shapes = tuple[tuple[int, ...], tuple[int, ...]]
sessions: list[Callable[[Any], Any]] = []


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.weights: list[Any] = []
        self.draw = numpy.random.default_rng(0)

    def add(self, kind: str, *inputs: str, **attributes: Any) -> str:
        import onnx

        self.nodes.append(onnx.helper.make_node(kind, inputs, [name := f"n{len(self.nodes)}"], **attributes))
        return name

    def constant(self, values: Any) -> str:
        import onnx

        self.weights.append(onnx.numpy_helper.from_array(numpy.asarray(values), name := f"w{len(self.weights)}"))
        return name

    def random(self, *shape: int, fan_in: int) -> str:
        return self.constant(self.draw.standard_normal(shape, "f") / fan_in**0.5)

    def save(self, path: Path, axes: list[Any]) -> None:
        from onnx import TensorProto, helper

        ends = (("x", axes), (self.nodes[-1].output[0], ["batch", "features"]))
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in ends)
        graph = helper.make_graph(self.nodes, path.stem, [x], [y], self.weights)
        model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
        path.write_bytes(model.SerializeToString())


def save_encoder(path: Path) -> None:
    graph = Graph()

    def linear(source: str, inputs: int, outputs: int) -> str:
        return graph.add("MatMul", source, graph.random(inputs, outputs, fan_in=inputs))

    def heads(source: str, order: list[int]) -> str:
        split = graph.add("Reshape", linear(source, WIDTH, WIDTH), graph.constant([0, 0, HEADS, WIDTH // HEADS]))
        return graph.add("Transpose", split, perm=order)

    def normalised(source: str, change: str) -> str:
        return graph.add("LayerNormalization", graph.add("Add", source, change), graph.constant(numpy.ones(WIDTH, "f")))

    state = linear("x", 8, WIDTH)
    for _ in range(LAYERS):
        scores = graph.add("MatMul", heads(state, [0, 2, 1, 3]), heads(state, [0, 2, 3, 1]))
        mixed = graph.add("MatMul", graph.add("Softmax", scores), heads(state, [0, 2, 1, 3]))
        joined = graph.add("Reshape", graph.add("Transpose", mixed, perm=[0, 2, 1, 3]), graph.constant([0, 0, WIDTH]))
        state = normalised(state, linear(joined, WIDTH, WIDTH))
        state = normalised(state, linear(graph.add("Relu", linear(state, WIDTH, 4 * WIDTH)), 4 * WIDTH, WIDTH))
    graph.add("Gather", state, graph.constant(0), axis=1)
    graph.save(path, ["batch", "length", 8])


def save_network(path: Path) -> None:
    graph = Graph()

    def convolve(source: str, inputs: int, outputs: int, stride: int = 1) -> str:
        weights = graph.random(outputs, inputs, 3, 3, fan_in=9 * inputs)
        return graph.add("Relu", graph.add("Conv", source, weights, pads=[1] * 4, strides=[stride] * 2))

    state, channels = "x", 3
    for wider in (128, 256, 512, 512):
        state, channels = convolve(state, channels, wider, stride=1 if channels == 3 else 2), wider
        state = graph.add("Add", state, convolve(convolve(state, wider, wider), wider, wider))
    graph.add("Flatten", graph.add("GlobalAveragePool", state))
    graph.save(path, ["batch", 3, "height", "width"])


def free_bytes() -> int:
    """On the whole GPU. The first call gives this process its context."""
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
    return free.value


def import_runtime() -> None:
    import onnxruntime

    onnxruntime.preload_dlls()
    onnxruntime.set_default_logger_severity(3)
    free_bytes()


def load(allocator: str, models: list[Path]) -> None:
    import onnxruntime as ort
    import vralloc

    settings = allocator.split(", ")
    options, run_options = ort.SessionOptions(), ort.RunOptions()
    options.intra_op_num_threads, options.enable_mem_pattern = 1, "no patterns" not in settings
    # A search for the fastest convolution would make the outputs differ between processes.
    cuda: dict[str, Any] = {"cudnn_conv_algo_search": "HEURISTIC"}
    if "exact" in settings:
        cuda["arena_extend_strategy"] = "kSameAsRequested"
    if "shared" in settings:
        where = ort.OrtMemoryInfo("Cuda", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
        ort.create_and_register_allocator_v2("CUDAExecutionProvider", where, {}, ort.OrtArenaCfg(0, 1, -1, -1))
        options.add_session_config_entry("session.use_env_allocators", "1")
    if "shrinking" in settings:
        run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")
    provider = vralloc.onnxruntime.provider(**cuda) if "vralloc" in settings else ("CUDAExecutionProvider", cuda)

    def runner(model: Path) -> Callable[[Any], Any]:
        session = ort.InferenceSession(model, options, [provider], enable_fallback=False)
        assert session.get_providers()[0] == provider[0], "this needs onnxruntime-gpu"
        return lambda x: session.run(None, {"x": x}, run_options)[0]

    sessions.extend(map(runner, models))


def serve(shapes: Shapes, is_threaded: bool) -> tuple[float, bytes]:
    """One request for each model: the seconds that they took, and a digest of the outputs."""
    inputs = [numpy.random.default_rng(0).random(shape, "f") for shape in shapes]
    with ThreadPoolExecutor(2) as threads:
        each = threads.map if is_threaded else map
        start = time.perf_counter()
        outputs = list(each(lambda run, x: run(x), sessions, inputs))
        seconds = time.perf_counter() - start
    assert all(numpy.isfinite(output).all() for output in outputs)
    return seconds, hashlib.sha256(b"".join(output.tobytes() for output in outputs)).digest()


class Contender:
    """One allocator's process. Only one works at a time, so all that the GPU loses meanwhile is its doing."""

    def __init__(self) -> None:
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.started = self.process.submit(import_runtime)
        self.held = 0
        self.peaks = {False: 0, True: 0}
        self.seconds = [0.0, 0.0, 0.0]
        self.outputs: list[bytes] = []

    def call(self, function: Callable[..., Any], *arguments: Any, is_threaded: bool = False) -> Any:
        before = free_bytes()
        work = self.process.submit(function, *arguments)
        least = before
        while not work.done():
            time.sleep(0.001)
            least = min(least, free_bytes())
        after = free_bytes()
        self.peaks[is_threaded] = max(self.peaks[is_threaded], self.held + before - min(least, after))
        self.held += before - after
        return work.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=12, help="in each of the three passes")
    draw = random.Random(0)
    requests = [
        (
            (draw.randint(1, 48), draw.randrange(32, 513, 8), 8),
            (draw.choice((4, 8)), 3, side := draw.choice((128, 224, 320, 384)), side),
        )
        for _ in range(parser.parse_args().requests)
    ]
    contenders = {name: Contender() for name in ALLOCATORS}
    with tempfile.TemporaryDirectory() as folder:
        models = [Path(folder, "encoder.onnx"), Path(folder, "network.onnx")]
        save_encoder(models[0])
        save_network(models[1])
        for contender in contenders.values():
            contender.started.result()
        for name, contender in contenders.items():
            contender.call(load, name, models)
            contender.call(serve, ((1, 8, 8), (1, 3, 32, 32)), False)
    for index, is_threaded in enumerate((False, False, True)):
        for shapes in requests:
            for contender in draw.sample(list(contenders.values()), len(contenders)):
                seconds, digest = contender.call(serve, shapes, is_threaded, is_threaded=is_threaded)
                contender.seconds[index] += seconds
                contender.outputs.append(digest)
    print("| Allocator | Peak MiB | New shapes, s | Again, s | Two threads, MiB | Two threads, s | Outputs |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, each in contenders.items():
        new, again, threaded = (f"{seconds:.3f}" for seconds in each.seconds)
        outputs = "identical" if each.outputs == contenders["arena"].outputs else "differ"
        peak, threaded_peak = (f"{peak >> 20:,}" for peak in each.peaks.values())
        print(f"| {name} | {peak} | {new} | {again} | {threaded_peak} | {threaded} | {outputs} |")
        each.process.shutdown()


if __name__ == "__main__":
    main()
