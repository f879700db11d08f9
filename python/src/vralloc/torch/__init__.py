"""PyTorch's GPU memory from vralloc."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Iterator

from vralloc import _scopes
from vralloc._errors import Error
from vralloc._library import c_api
from vralloc.torch import _settings

__all__ = ["install"]

_SWITCH = "VRALLOC_TORCH"
_Listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
_listener = _Listener(lambda settings: _settings.warn_of_ignored(os.fsdecode(settings)))
_installing = threading.Lock()


def install() -> None:
    """Makes vralloc PyTorch's CUDA allocator, in this process and in those that it starts.

    Call it before PyTorch first uses a GPU. Later calls do nothing.
    """
    # Imported here because importing PyTorch may itself call this function.
    import torch

    from vralloc.torch import _shim

    with _installing:
        build = _shim.supported_build(torch)
        if torch.cuda.get_allocator_backend() == "vralloc":
            return
        if torch.cuda.is_initialized():
            raise Error(
                "vralloc.torch.install() came too late: PyTorch has already initialised CUDA. "
                f"Call it before anything uses a GPU, or set {_SWITCH}=1 in the environment."
            )
        c_api()  # The shim binds to the library that is loaded.
        shim = ctypes.CDLL(str(_shim.find_or_compile(build)))
        swap = shim.vralloc_torch_install
        swap.restype = ctypes.c_char_p
        if failure := swap(_listener):
            raise Error(f"vralloc could not replace PyTorch's allocator: {os.fsdecode(failure)}")
        _scopes.add_hook(functools.partial(_follow_scope, shim))
        _settings.disable_nccl_registration()
        # A worker needs vralloc to open the tensors that this process sends it.
        os.environ.setdefault(_SWITCH, "1")


@contextlib.contextmanager
def _follow_scope(shim: ctypes.CDLL, is_pool: bool) -> Iterator[None]:
    """Pools and tags belong to a thread, so the backward pass runs on this one instead of PyTorch's own."""
    import torch

    shim.vralloc_torch_count_pool_scopes(int(is_pool))
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        shim.vralloc_torch_count_pool_scopes(-int(is_pool))


def _autoload() -> None:
    """Called at the end of `import torch`, through the package's `torch.backends` entry point."""
    switch = os.environ.get(_SWITCH, "").strip().lower()
    if switch in ("", "0", "false", "no", "off"):
        return
    if switch not in ("1", "true", "yes", "on", "verbose"):
        raise Error(f"{_SWITCH} must be 1, 0 or verbose, not {os.environ[_SWITCH]!r}")
    install()
    if switch == "verbose":
        sys.stderr.write(f"vralloc {c_api().version().decode()} is PyTorch's allocator in process {os.getpid()}\n")
