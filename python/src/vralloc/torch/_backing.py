"""Chooses the memory of PyTorch's graph pools and `MemPool`s."""

import enum
import os
import re
import sys

from vralloc._control import options
from vralloc._errors import Error

_VARIABLE = "VRALLOC_TORCH_POOLS"


class Backing(enum.IntEnum):
    """As in shim/backing.hpp."""

    LIKE_DEFAULT_POOL = 0
    PLAIN = 1
    NATIVE = 2


def read_wish() -> str:
    wish = os.environ.get(_VARIABLE, "").strip().lower() or "auto"
    if wish not in ("auto", "plain", "pages"):
        raise Error(f"{_VARIABLE} must be auto, plain or pages, not {os.environ[_VARIABLE]!r}")
    return wish


def choose(wish: str, is_in_pool_scope: bool, is_malloc_hooked: bool, settings: bytes) -> Backing:
    """Plain memory, which other ranks can open and register, unless the program has asked for what needs pages."""
    if wish == "pages" or (wish == "auto" and is_in_pool_scope):
        return Backing.LIKE_DEFAULT_POOL
    if is_malloc_hooked:
        return Backing.NATIVE
    in_force = options()
    if in_force["strategy"] not in ("auto", "pages"):
        return Backing.LIKE_DEFAULT_POOL
    is_expandable = re.search(rb"expandable_segments\s*:\s*True", settings)
    overflows_alone = in_force["overflow"] != "none" and not _is_one_of_several_ranks()
    return Backing.LIKE_DEFAULT_POOL if wish == "auto" and (is_expandable or overflows_alone) else Backing.PLAIN


def _is_one_of_several_ranks() -> bool:
    distributed = sys.modules["torch"].distributed
    return bool(distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1)
