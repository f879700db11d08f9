"""PyTorch's GPU memory from vralloc."""

import contextlib
import ctypes
import functools
import os
import threading

from vralloc import _scopes
from vralloc._errors import Error
from vralloc._library import c_api
from vralloc.torch import _client, _frameworks, _holders, _shim
from vralloc.torch._weights import park_weights

__all__ = ["install", "park_weights"]

_SWITCH = "VRALLOC_TORCH"
_installing = threading.Lock()


def install(*, pinned: bool | None = None) -> None:
    """Makes vralloc PyTorch's CUDA allocator, in this process and in those that it starts.

    Call it before PyTorch first uses a GPU. With `pinned`, which VRALLOC_TORCH_PINNED gives by default, vralloc
    serves `pin_memory` too. A later call can still turn that on, and does nothing else.
    """
    # Imported first because importing PyTorch may itself call this function.
    import torch  # noqa: F401

    with _installing:
        shim = _load_shim()
        if _client.install(shim, pinned):
            _follow_python(shim)
            if pinned:
                os.environ.setdefault("VRALLOC_TORCH_PINNED", "1")


@functools.cache
def _load_shim() -> ctypes.CDLL:
    import torch

    build = _shim.supported_build(torch)
    # An extension that links vralloc::torch has brought one, and a process can use only one.
    with contextlib.suppress(OSError):
        return ctypes.CDLL(_shim.SHIM_SONAME, os.RTLD_NOLOAD)
    if torch.cuda.is_initialized():
        raise Error(
            "vralloc.torch.install() came too late: PyTorch has already initialised CUDA. "
            f"Call it before anything uses a GPU, or set {_SWITCH}=1 in the environment. "
            "In a notebook, restart the kernel and call it in the first cell."
        )
    c_api()  # The shim binds to the library that is loaded.
    return ctypes.CDLL(str(_shim.find_or_compile(build)))


@functools.cache
def _follow_python(shim: ctypes.CDLL) -> None:
    """Adds what only a Python program has: its stacks, scopes, workers and imports."""
    import torch

    if _holders.can_read_stacks(_shim.supported_build(torch).folder):
        shim.vralloc_torch_name_holders_with(_holders.namer)
    # Pools and tags belong to a thread, so in their scopes the backward pass runs on it instead of PyTorch's own.
    _scopes.add_hook(lambda: torch.autograd.set_multithreading_enabled(False))
    # A worker needs vralloc to open the tensors that this process sends it.
    os.environ.setdefault(_SWITCH, "1")
    _frameworks.follow(shim)


def _autoload() -> None:
    """Called at the end of `import torch`, through the package's `torch.backends` entry point."""
    if os.environ.get(_SWITCH, "").strip().lower() not in ("", "0", "false", "no", "off"):
        install()
