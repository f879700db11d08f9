"""Chooses the memory of PyTorch's graph pools and `MemPool`s."""

import enum
import os
import sys

from vralloc._control import option_value
from vralloc._errors import Error
from vralloc.torch import _settings

_VARIABLE = "VRALLOC_TORCH_POOLS"
_RANK_COUNTS = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS")


class Backing(enum.IntEnum):
    """As in torch_shim/backing.hpp."""

    LIKE_DEFAULT_POOL = 0
    PLAIN = 1
    NATIVE = 2


def read_wish() -> str:
    wish = os.environ.get(_VARIABLE, "").strip().lower() or "auto"
    if wish not in ("auto", "plain", "pages"):
        raise Error(f"{_VARIABLE} must be auto, plain or pages, not {os.environ[_VARIABLE]!r}")
    return wish


def choose(wish: str, is_malloc_hooked: bool, is_mem_pool: bool, is_in_pool_scope: bool, settings: bytes) -> Backing:
    """Pages, which are tighter, unless other ranks may open the memory or NCCL may register it."""
    if wish == "pages" or (wish == "auto" and is_in_pool_scope):
        return Backing.LIKE_DEFAULT_POOL
    if is_malloc_hooked:
        return Backing.NATIVE
    if option_value("strategy") not in ("auto", "pages"):
        return Backing.LIKE_DEFAULT_POOL
    may_be_registered = is_mem_pool and _group_size() == 1 and option_value("overflow") == "none"
    is_shared = (_has_other_ranks() or may_be_registered) and not _settings.is_expandable(os.fsdecode(settings))
    return Backing.PLAIN if wish == "plain" or is_shared else Backing.LIKE_DEFAULT_POOL


def _group_size() -> int:
    """Zero before there is a process group."""
    distributed = sys.modules["torch"].distributed
    return int(distributed.get_world_size()) if distributed.is_available() and distributed.is_initialized() else 0


def _has_other_ranks() -> bool:
    """A pool may be made before the group is, so until then the launcher's variables count."""
    if size := _group_size():
        return size > 1
    counts = [os.environ[name].strip() for name in _RANK_COUNTS if name in os.environ]
    return counts[0] != "1" if counts else "MASTER_ADDR" in os.environ
