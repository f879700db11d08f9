"""Checks and converts arguments. ctypes alone would wrap integers and cut strings short."""

import operator
import os
import re
import sys
from collections.abc import Mapping
from typing import Any, TypeAlias

from vralloc import _abi
from vralloc._errors import InvalidArgumentError
from vralloc._library import c_api

# An index, a name, a torch.device, a torch.cuda.device or a CuPy or Numba device; None for the current GPU.
DeviceLike: TypeAlias = Any
# A handle, or an object with `__cuda_stream__`; None for no stream.
StreamLike: TypeAlias = Any
OptionValue: TypeAlias = str | int | float | bool | os.PathLike[str] | None


def as_text(text: str, what: str) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a string, not {type(text).__name__}")
    if "\0" in text:
        raise InvalidArgumentError(f"{what} contains a NUL character: {text!r}")
    return text.encode()


def as_size(value: int, what: str, largest: int = _abi.SIZE_MAX) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {type(value).__name__}")
    if not 0 <= (size := operator.index(value)) <= largest:
        raise InvalidArgumentError(f"{what} must be from 0 to {largest}, not {size}")
    return size


def _option_text(name: str, value: OptionValue) -> str:
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float | os.PathLike):
        raise TypeError(f"option {name} must be a string, path, number, bool or None, not {type(value).__name__}")
    text = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    # Quoted already, as `options()` shows a path that has a comma.
    if isinstance(value, str) and re.fullmatch("\"[^\"]*\"|'[^']*'", text):
        return text
    for quote in "\"'":
        if quote not in text:
            return f"{quote}{text}{quote}"
    if set(text) & set(",;\r\n"):
        raise InvalidArgumentError(f"option {name} cannot hold both kinds of quote and a separator: {text!r}")
    return text


def as_options(options: Mapping[str, OptionValue]) -> bytes:
    return as_text(",".join(f"{name}:{_option_text(name, value)}" for name, value in options.items()), "an option")


def as_stream(stream: StreamLike) -> int:
    if stream is None:
        return _abi.NO_STREAM
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    elif hasattr(stream, "cuda_stream"):  # PyTorch's streams lack that method before 2.10.
        stream = stream.cuda_stream
    return as_size(stream, "a stream's handle")


def _gpu(index: int | None) -> _abi.Device:
    if index is not None:
        return _abi.Device(_abi.GPU, as_size(index, "a device index", 2**31 - 1))
    # PyTorch defers switching to a GPU that has no context, so the driver can be behind it.
    torch_cuda = sys.modules.get("torch.cuda")
    if torch_cuda and torch_cuda.is_initialized():
        return _abi.Device(_abi.GPU, torch_cuda.current_device())
    return _abi.Device(_abi.GPU, _abi.CURRENT)


def as_device(device: DeviceLike) -> _abi.Device:
    if isinstance(device, str):
        if device.strip().isdecimal():
            return _gpu(int(device))
        parsed = _abi.Device()
        c_api().device_parse(as_text(device, "a device name"), parsed)
        if parsed.index == _abi.CURRENT and parsed.kind < _abi.HOST:
            parsed.index = _gpu(None).index
        return parsed
    if hasattr(device, "type") and hasattr(device, "index"):  # torch.device; "cuda" under ROCm too
        if device.type != "cuda":
            raise InvalidArgumentError(f"expected a GPU, not the device {str(device)!r}")
        return _gpu(device.index)
    if hasattr(device, "idx"):  # torch.cuda.device, where a negative index selects nothing
        return _gpu(None if device.idx is None or device.idx < 0 else device.idx)
    if hasattr(device, "id"):  # CuPy and Numba
        return _gpu(device.id)
    if device is None or hasattr(device, "__index__"):
        return _gpu(device)
    raise TypeError(f"expected a device index, name or object, not {type(device).__name__}")


def device_name(device: _abi.Device) -> str:
    kind: str = ("gpu", "cuda", "hip", "host", "pinned")[device.kind]
    return f"{kind}:{device.index}" if device.kind < _abi.HOST else kind
