"""JAX, and a plug-in that finds the driver as JAX's does."""

import importlib.util
import os
import subprocess
import sys

import pytest

from processes import finish, run, start

needs_jax = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")

PLUG_IN = """
#include <dlfcn.h>
int call(const char *name, void **out, unsigned long bytes) {
  int (*function)(void **, unsigned long, void *) = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
  return function(out, bytes, 0);
}
"""
TRAIN = """
import jax, vralloc
weights = jax.random.normal(jax.random.key(0), (512, 512)) / 32
update = jax.jit(jax.value_and_grad(lambda weights, rows: (jax.nn.relu(rows @ weights) - 1).var()))
for count in (3000, 50000, 700, 50000):
    loss, gradient = update(weights, jax.random.normal(jax.random.key(count), (count, 512)))
    weights -= gradient
    print(f"{loss:.4f}")
print(vralloc.max_memory_allocated(0) > 50000 * 512 * 4)
"""


@pytest.mark.device
@pytest.mark.parametrize("binding", ["lazy", "now"])
@pytest.mark.parametrize("launcher", [(), ("-m", "vralloc", "run", "--", sys.executable)], ids=["alone", "preloaded"])
def test_only_the_plug_ins_stream_ordered_calls_are_served(tmp_path, binding, launcher):
    (folder := tmp_path / "jax_plugins/xla_cuda13").mkdir(parents=True)
    library = folder / "xla_cuda_plugin.so"
    command = ["cc", "-shared", "-fPIC", f"-Wl,-z,{binding}", "-xc", "-", "-o", library, "-ldl"]
    subprocess.run(command, input=PLUG_IN, text=True, check=True)
    code = f"""
import ctypes, os, vralloc
vralloc.jax.install()
vralloc.jax.install()
driver, out = ctypes.CDLL("libcuda.so.1"), ctypes.byref(context := ctypes.c_void_p())
assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(out, 0) == driver.cuCtxSetCurrent(context) == 0
call = ctypes.CDLL({str(library)!r}).call
assert call(b"cuMemAllocAsync", out, 1 << 20) == call(b"cuMemAlloc_v2", out, 2 << 20) == 0
print(vralloc.memory_allocated(0) >> 20, os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"])
"""
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    output, _ = finish(start(*launcher, "-c", code, PYTHONPATH=path))
    assert output == f"{3 if launcher else 1} cuda_async\n"


@pytest.mark.skipif(bool(importlib.util.find_spec("jax_plugins")), reason="JAX's plug-in is installed")
def test_a_missing_plug_in_is_named():
    assert "needs JAX's plug-in" in start("-c", "import vralloc; vralloc.jax.install()").communicate()[1]


@pytest.mark.gpu
@needs_jax
def test_one_line_or_one_flag_gives_jaxs_own_results():
    growing = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    processes = [
        start("-m", "vralloc", "run", "--", sys.executable, "-c", TRAIN, **growing),
        start("-c", f"import vralloc; vralloc.jax.install()\n{TRAIN}"),
        start("-m", "vralloc", "run", "--jax", "--", sys.executable, "-c", TRAIN),
    ]
    (own, hint), *ours = map(finish, processes)
    assert "vralloc run --jax" in hint
    for output, errors in ours:
        assert output.split() == [*own.split()[:-1], "True"] and "vralloc:" not in errors


@pytest.mark.gpu
@needs_jax
def test_too_late():
    code = """
        import jax, pytest, vralloc
        jax.devices()
        with pytest.raises(vralloc.Error, match="too late"):
            vralloc.jax.install()
    """
    run(code, XLA_PYTHON_CLIENT_PREALLOCATE="false")
