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
from vralloc.torch import _backing, _frameworks, _holders, _settings

__all__ = ["install"]

_SWITCH, _PINNED_SWITCH = "VRALLOC_TORCH", "VRALLOC_TORCH_PINNED"
_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")
_Chooser = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_bool, ctypes.c_bool, ctypes.c_char_p)
_installing = threading.Lock()
_callbacks: list[object] = []  # The shim calls them for as long as the process lives.


def install(*, pinned: bool | None = None) -> None:
    """Makes vralloc PyTorch's CUDA allocator, in this process and in those that it starts.

    Call it before PyTorch first uses a GPU. With `pinned`, which VRALLOC_TORCH_PINNED gives by default, vralloc
    serves `pin_memory` too. A later call can still turn that on, and does nothing else.
    """
    # Imported first because importing PyTorch may itself call this function.
    import torch  # noqa: F401

    if pinned is None:
        pinned = _read_switch(_PINNED_SWITCH) in _ON
    with _installing:
        shim = _replace_allocator()
        if shim and pinned:
            shim.vralloc_torch_serve_pinned_memory()
            os.environ.setdefault(_PINNED_SWITCH, "1")


@functools.cache
def _replace_allocator() -> ctypes.CDLL | None:
    """Returns the shim, or None if vralloc has stepped aside."""
    import torch

    from vralloc.torch import _shim

    build, wish = _shim.supported_build(torch), _backing.read_wish()
    if torch.cuda.is_initialized():
        raise Error(
            "vralloc.torch.install() came too late: PyTorch has already initialised CUDA. "
            f"Call it before anything uses a GPU, or set {_SWITCH}=1 in the environment. "
            "In a notebook, restart the kernel and call it in the first cell."
        )
    c_api()  # The shim binds to the library that is loaded.
    shim = ctypes.CDLL(str(_shim.find_or_compile(build)))
    shim.vralloc_torch_malloc_hook.restype = ctypes.c_char_p
    hook = os.fsdecode(shim.vralloc_torch_malloc_hook() or b"")
    if hook and wish == "auto" and _frameworks.sees_every_allocation(hook):
        sys.stderr.write(
            f"vralloc: PyTorch keeps its own allocator, since {os.path.basename(hook)} hooks cudaMalloc and would not "
            "see vralloc's memory. If it needs only graphs and MemPools, set VRALLOC_TORCH_POOLS=plain\n"
        )
        return None
    chooser = _Chooser(functools.partial(_backing.choose, wish, bool(hook)))
    _callbacks.append(chooser)
    swap = shim.vralloc_torch_install
    swap.restype = ctypes.c_char_p
    if failure := swap(chooser):
        raise Error(f"vralloc could not replace PyTorch's allocator: {os.fsdecode(failure)}")
    if _holders.can_read_stacks(build.folder):
        shim.vralloc_torch_name_holders_with(_holders.namer)
    _scopes.add_hook(functools.partial(_follow_scope, shim))
    # A worker needs vralloc to open the tensors that this process sends it.
    os.environ.setdefault(_SWITCH, "1")
    _settings.warn_of_ignored()
    _settings.disable_nccl_registration()
    _frameworks.follow(shim, wish)
    return shim


def _read_switch(name: str, *other_words: str) -> str:
    word = os.environ.get(name, "").strip().lower()
    if word not in (*_ON, *_OFF, *other_words):
        raise Error(f"{name} must be one of {', '.join(('1', '0', *other_words))}, not {os.environ[name]!r}")
    return word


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
    switch = _read_switch(_SWITCH, "verbose")
    if switch in _OFF:
        return
    install()
    if switch == "verbose" and _replace_allocator():
        sys.stderr.write(f"vralloc {c_api().version().decode()} is PyTorch's allocator in process {os.getpid()}\n")
