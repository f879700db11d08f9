"""The functions that ONNX Runtime is given, and ONNX Runtime itself where it has the CUDA provider."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
from ordering import SIZE, call, fill, fill_late, settled_contents

import vralloc
from processes import MIB, run

pytestmark = pytest.mark.device
WIDTH, ROWS = 1024, (4096, 300, 16384, 1, 9000)


@pytest.fixture(autouse=True)
def no_limit():
    yield
    vralloc.set_limit(None, 0)


def hooks(device_id=0):
    _, options = vralloc.onnxruntime.provider(device_id)
    return (
        ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(int(options["gpu_external_alloc"])),
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(int(options["gpu_external_free"])),
    )


def test_memory_comes_from_the_sessions_gpu_whichever_is_current():
    last = vralloc.device_count() - 1
    allocate, free = hooks(str(last))
    with ThreadPoolExecutor() as thread:
        address = thread.submit(allocate, MIB).result()
    assert vralloc.memory_allocated(last) == MIB
    free(address)
    assert vralloc.memory_allocated(last) == 0


def test_a_worker_thread_gets_a_context_as_from_cuda_malloc():
    (allocate, free), context = hooks(), ctypes.c_void_p()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: free(allocate(MIB))).result()
        thread.submit(call, "cuCtxGetCurrent", ctypes.addressof(context)).result()
    assert context.value


def test_reuse_waits_for_every_stream():
    allocate, free = hooks()
    vralloc.trim(0)
    vralloc.set_limit(vralloc.memory_reserved(0) + SIZE * 3 // 2, 0)
    address, context, stream = allocate(SIZE), ctypes.c_void_p(), ctypes.c_void_p()
    call("cuDevicePrimaryCtxRetain", ctypes.addressof(context), 0)
    call("cuCtxSetCurrent", context.value)
    call("cuStreamCreate", ctypes.addressof(stream), 1)
    fill_late(address, stream.value, 1)
    free(address)
    fill(address := allocate(SIZE), None, 2)
    assert settled_contents(address).count(2) == SIZE
    free(address)


def test_a_failure_is_explained(capfd):
    vralloc.set_limit(64 * MIB, 0)
    assert hooks()[0](128 * MIB) is None
    assert "limit" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "value"),
    [("enable_cuda_graph", True), ("user_compute_stream", "94823"), ("gpu_mem_limit", 2**30), ("device_id", -1)],
)
def test_options_that_cannot_work_are_refused(name, value):
    with pytest.raises(vralloc.InvalidArgumentError, match=name):
        vralloc.onnxruntime.provider(**{name: value})


def test_other_options_are_passed_on():
    options = {"enable_cuda_graph": False, "use_tf32": 0}
    assert vralloc.onnxruntime.provider(**options)[1].items() >= options.items()


@pytest.fixture(scope="module")
def ort():
    module = pytest.importorskip("onnxruntime")
    if "CUDAExecutionProvider" not in module.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    module.preload_dlls()
    return module


@pytest.fixture(scope="module")
def model(ort, tmp_path_factory):
    """Two branches of matrix products that meet, with the weights in a file of their own."""
    numpy, onnx = pytest.importorskip("numpy"), pytest.importorskip("onnx")
    draw, node = numpy.random.default_rng(0), onnx.helper.make_node
    nodes, weights = [], []
    for branch in "ab":
        for layer in range(6):
            name, source = f"{branch}{layer}", f"{branch}{layer - 1}" if layer else "x"
            weights.append(onnx.numpy_helper.from_array(draw.standard_normal((WIDTH, WIDTH), "f") / 24, f"{name}w"))
            nodes += [node("MatMul", [source, f"{name}w"], [f"{name}p"]), node("Tanh", [f"{name}p"], [name])]
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", WIDTH]) for name in "xy")
    graph = onnx.helper.make_graph([*nodes, node("Add", ["a5", "b5"], ["y"])], "branches", [x], [y], weights)
    path = str(tmp_path_factory.mktemp("onnx") / "model.onnx")
    made = onnx.helper.make_model(graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 17)])
    onnx.save(made, path, save_as_external_data=True, location="weights")
    return path


@pytest.fixture(scope="module")
def cases(ort, model):
    """Inputs, with the outputs that the arena gives."""
    draw = pytest.importorskip("numpy").random.default_rng(1)
    arena = ort.InferenceSession(model, providers=["CUDAExecutionProvider"], enable_fallback=False)
    inputs = [draw.standard_normal((rows, WIDTH), "f") for rows in ROWS]
    return [(x, arena.run(None, {"x": x})[0]) for x in inputs]


def open_session(ort, model, *, is_parallel=False, **provider_options):
    options = ort.SessionOptions()
    options.enable_mem_pattern = False  # Each tensor is then a block, which is freed while its kernels are queued.
    options.execution_mode = ort.ExecutionMode.ORT_PARALLEL if is_parallel else ort.ExecutionMode.ORT_SEQUENTIAL
    session = ort.InferenceSession(model, options, [vralloc.onnxruntime.provider(**provider_options)])
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    return session


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"is_parallel": True, "do_copy_in_default_stream": 0}])
def test_threads_run_and_load_sessions_side_by_side(ort, model, cases, options):
    shared = open_session(ort, model, **options)
    assert vralloc.memory_allocated(0) >= 12 * WIDTH * WIDTH * 4

    def work(turn):
        session = shared if turn % 2 else open_session(ort, model, **options)
        return all((session.run(None, {"x": x})[0] == y).all() for x, y in cases[turn % 3 :])

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(8)))
    shared = None
    assert vralloc.memory_allocated(0) == 0


@pytest.mark.gpu
def test_bound_outputs_of_runs_that_do_not_wait_outlive_their_sessions(ort, model, cases):
    sessions, outputs = [open_session(ort, model), open_session(ort, model)], []
    no_wait = ort.RunOptions()
    no_wait.add_run_config_entry("disable_synchronize_execution_providers", "1")
    inputs = [ort.OrtValue.ortvalue_from_numpy(x, "cuda") for x, _ in cases]
    for turn, x in enumerate(inputs * 2):
        binding = sessions[turn % 2].io_binding()
        binding.bind_ortvalue_input("x", x)
        binding.bind_output("y", "cuda")
        sessions[turn % 2].run_with_iobinding(binding, no_wait)
        outputs.append(binding.get_outputs()[0])
    del sessions, binding
    vralloc.trim(0)
    assert all((output.numpy() == y).all() for output, (_, y) in zip(outputs, cases * 2, strict=True))


@pytest.mark.gpu
def test_a_session_survives_running_out_of_memory(ort, model, cases):
    session, (x, y) = open_session(ort, model), cases[2]
    vralloc.set_limit(vralloc.memory_allocated(0) + x.nbytes * 3 // 2, 0)
    with pytest.raises(Exception, match="nullptr|[Aa]lloc"):
        session.run(None, {"x": x})
    vralloc.set_limit(None, 0)
    assert (session.run(None, {"x": x})[0] == y).all() and session.get_providers()[0] == "CUDAExecutionProvider"


@pytest.mark.gpu
def test_two_sessions_and_pytorch_take_turns_with_the_same_memory(ort, model):
    pytest.importorskip("torch")
    code = f"""
        import numpy, torch, onnxruntime, vralloc
        vralloc.set_limit(1200 << 20)
        sessions = [onnxruntime.InferenceSession({model!r}, providers=[vralloc.onnxruntime.provider()]) for _ in "ab"]
        x, outputs = numpy.ones((40000, {WIDTH}), "f"), []
        for session in sessions * 2:
            vralloc.reset_peak_memory_stats()
            outputs.append(session.run(None, {{"x": x}})[0][-1])
            assert vralloc.max_memory_allocated() > 400 << 20
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.ones(1000 << 20, dtype=torch.uint8, device="cuda")
        assert all((output == outputs[0]).all() for output in outputs)
    """
    run(code, VRALLOC_TORCH=1)
