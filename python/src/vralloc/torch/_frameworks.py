"""Frameworks that count on how PyTorch's own allocator gets its memory."""

import ctypes
import importlib.machinery
import os
import sys
from collections.abc import Callable, Sequence

from vralloc.torch import _settings

# vLLM and SGLang hand their caches to these, which open them by CUDA IPC or fall back to a far slower way.
_TRANSFER_LIBRARIES = ("nixl", "nixl_cu12", "nixl_cu13", "mooncake", "lmcache")
# It keeps the cuBLAS workspace of vLLM's graphs alive only under an allocator called "native".
_UNSLOTH = "unsloth_zoo"


def sees_every_allocation(malloc_hook: str) -> bool:
    """Whether the library that hooks `cudaMalloc` may need more than the pools, which PyTorch's allocator can serve."""
    is_memory_saver = os.path.basename(malloc_hook).startswith("torch_memory_saver")
    return not is_memory_saver or os.environ.get("TMS_INIT_ENABLE", "0").lower() in ("1", "true", "yes", "y")


class _ImportWatcher:
    """Runs an action once, when one of its packages is about to be imported. It finds no module itself."""

    def __init__(self, packages: Sequence[str], action: Callable[[str], None]) -> None:
        self._packages, self._action = packages, action

    def start(self) -> None:
        if loaded := [name for name in self._packages if name in sys.modules]:
            self._action(loaded[0])
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in self._packages and importlib.machinery.PathFinder.find_spec(name):
            self._packages = ()
            self._action(name)


def follow(shim: ctypes.CDLL, wish: str) -> None:
    """`wish` is the value of VRALLOC_TORCH_POOLS."""

    def serve_plain_memory(library: str) -> None:
        # With that setting the frameworks' own guards speak.
        if wish != "pages" and not _settings.is_expandable(_settings.from_environment()):
            shim.vralloc_torch_serve_plain_memory()
            sys.stderr.write(
                f"vralloc: new tensors get plain memory, not movable pages, so that {library} can open them\n"
            )

    _ImportWatcher(_TRANSFER_LIBRARIES, serve_plain_memory).start()
    _ImportWatcher([_UNSLOTH], lambda _: shim.vralloc_torch_pass_for_native()).start()
