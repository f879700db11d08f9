"""ONNX Runtime's GPU memory from vralloc."""

import ctypes
from typing import Any

from vralloc import _abi
from vralloc._arguments import as_size
from vralloc._errors import InvalidArgumentError
from vralloc._library import c_api

__all__ = ["provider"]

_ON_DEFAULT_STREAM = "it runs on the default stream when it has an external allocator"
_LIMITS_ARENA = "it limits the arena; call vralloc.set_limit instead"
# Given most of these, ONNX Runtime would fall back to the CPU.
_REFUSED = {
    "enable_cuda_graph": _ON_DEFAULT_STREAM,
    "user_compute_stream": _ON_DEFAULT_STREAM,
    "has_user_compute_stream": _ON_DEFAULT_STREAM,
    "gpu_mem_limit": _LIMITS_ARENA,
    "gpu_device_mem_limit": _LIMITS_ARENA,
}


def provider(device_id: int | str = 0, **options: Any) -> tuple[str, dict[str, Any]]:
    """The CUDA provider with vralloc in place of its arena: `InferenceSession(model, providers=[provider()])`.

    The arguments are that provider's options. The result holds addresses, so it is for this process alone.
    """
    for name, reason in _REFUSED.items():
        if str(options.get(name, 0)) not in ("0", "false", "False"):
            raise InvalidArgumentError(f"ONNX Runtime's {name} cannot be used with vralloc: {reason}")
    is_text = isinstance(device_id, str) and device_id.isdecimal()
    index = as_size(int(device_id) if is_text else device_id, "device_id", 2**31 - 1)  # type: ignore[arg-type]
    allocate, free = ctypes.c_void_p(), ctypes.c_void_p()
    c_api().hooks_get(_abi.Device(_abi.GPU, index), allocate, free)
    ours = {"device_id": index, "gpu_external_alloc": str(allocate.value), "gpu_external_free": str(free.value)}
    return "CUDAExecutionProvider", options | ours
