"""Finding out where memory went."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from typing import Any

from vralloc import _abi
from vralloc._arguments import DeviceLike, as_device, as_text
from vralloc._library import c_api
from vralloc._scopes import followed_by_frameworks


@contextlib.contextmanager
def tag(name: str) -> Iterator[None]:
    """Labels this thread's allocations in snapshots and reports. Tags nest, and it is a decorator too."""
    previous = ctypes.c_char_p()
    c_api().tag_set(as_text(name, "a tag"), previous)
    try:
        with followed_by_frameworks():
            yield
    finally:
        c_api().tag_set(previous, None)


def memory_by_tag(device: DeviceLike = None) -> dict[str | None, int]:
    """Bytes in live blocks under each tag, the largest first. Untagged blocks are under None."""
    usage: dict[str | None, int] = {}

    def note(holder: Any, _: object) -> None:
        name = holder.contents.tag
        usage[None if name is None else name.decode(errors="replace")] = holder.contents.bytes

    c_api().holders_visit(as_device(device), _abi.HolderVisitor(note), None)
    return usage


def dump_snapshot(path: str | os.PathLike[str]) -> None:
    """Writes every heap, block and page as JSON, for `vralloc report`."""
    c_api().snapshot_write(as_text(os.fsdecode(path), "the path"))
