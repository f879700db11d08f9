"""Frameworks that count on how PyTorch's own allocator gets its memory."""

import ctypes
import importlib.machinery
import sys
from collections.abc import Callable, Sequence

# vLLM and SGLang hand their caches to these, which open them by CUDA IPC or fall back to a far slower way.
_TRANSFER_LIBRARIES = ("nixl", "nixl_cu12", "nixl_cu13", "mooncake", "lmcache")
# It keeps the cuBLAS workspace of vLLM's graphs alive only under an allocator called "native".
_UNSLOTH = "unsloth_zoo"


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


def follow(shim: ctypes.CDLL) -> None:
    _ImportWatcher(_TRANSFER_LIBRARIES, lambda name: shim.vralloc_torch_serve_ipc_library(name.encode())).start()
    _ImportWatcher([_UNSLOTH], lambda _: shim.vralloc_torch_pass_for_native()).start()
