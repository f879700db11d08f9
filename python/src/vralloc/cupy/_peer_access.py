"""Opens pages to a GPU when CuPy enables peer access for it, even if that GPU has allocated nothing."""

import functools
import sys
import warnings
from typing import Any

from cupy._core import _kernel
from cupy_backends.cuda.api import runtime

from vralloc import _peers

_enable_in_runtime = runtime.deviceEnablePeerAccess


def _enable(peerDevice: int) -> None:
    _enable_in_runtime(peerDevice)
    _peers.join(runtime.getDevice())


class _KernelWarnings:
    """Takes the place of `warnings` in the module that launches kernels.

    Given an array of another GPU, that module enables peer access, warns that it has, and launches. The warning
    is the only step of those that can be hooked.
    """

    def warn(self, message: Any, category: Any = None, stacklevel: int = 1, **rest: Any) -> None:
        if "Peer access" in str(message):
            _peers.join(runtime.getDevice())
        warnings.warn(message, category, stacklevel=stacklevel + 1, **rest)

    def __getattr__(self, name: str) -> Any:
        return getattr(warnings, name)


@functools.cache
def follow() -> None:
    # The second module copies the names of the first when it is imported.
    for module in filter(None, (runtime, sys.modules.get("cupy.cuda.runtime"))):
        vars(module)["deviceEnablePeerAccess"] = _enable
    _kernel.warnings = _KernelWarnings()
