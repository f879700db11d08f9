"""Options, limits and trimming."""

import functools
import os

from vralloc import _abi
from vralloc._arguments import DeviceLike, OptionValue, as_device, as_options, as_size
from vralloc._library import c_api


def configure(**options: OptionValue) -> None:
    """Sets options as VRALLOC_CONF does, such as `configure(limit="20GiB")` or `configure(record="run.vrec")`."""
    c_api().configure(as_options(options))


def options() -> dict[str, str]:
    """The value in force of every option."""
    return {name: option_value(name) for name in _option_indices()}


def option_value(name: str) -> str:
    return os.fsdecode(_option(_option_indices()[name]).value)


def _option(index: int) -> _abi.Option:
    option = _abi.Option()
    c_api().option_get(index, option)
    return option


@functools.cache
def _option_indices() -> dict[str, int]:
    return {_option(index).name.decode(): index for index in range(c_api().option_count())}


def set_limit(limit: float | None, device: DeviceLike = None) -> None:
    """Caps the memory reserved: an int is bytes, a float is a fraction of the device, None lifts the cap."""
    if isinstance(limit, float):
        c_api().limit_set_fraction(as_device(device), limit)
    else:
        c_api().limit_set(as_device(device), _abi.SIZE_MAX if limit is None else as_size(limit, "the limit"))


def trim(device: DeviceLike = None, *, keep: int = 0) -> None:
    """Gives idle memory back to the driver, until at most `keep` bytes are reserved."""
    c_api().trim(as_device(device), as_size(keep, "keep"))
