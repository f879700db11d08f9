"""Calls the program's `MemoryHook`s. Allocations take this slower way only while one is entered."""

import threading
from typing import Any

import cupy
from cupy.cuda import memory_hook

_COUNTING_UNIT = 512


def _tell(event: str, **facts: int) -> None:
    for hook in list(memory_hook.get_memory_hooks().values()):
        getattr(hook, event)(**facts)


class _Watched:
    """Owns an allocation, and reports its free."""

    def __init__(self, pointer: Any, facts: dict[str, int]) -> None:
        self._pointer, self._facts = pointer, facts

    def __del__(self) -> None:
        _tell("free_preprocess", **self._facts)
        del self._pointer
        _tell("free_postprocess", **self._facts)


class _Follower:
    def __init__(self, pool: Any) -> None:
        self._pool, self._entered, self._lock = pool, 0, threading.Lock()

    def malloc(self, size: int) -> Any:
        facts = {"device_id": cupy.cuda.runtime.getDevice(), "mem_size": -(-size // _COUNTING_UNIT) * _COUNTING_UNIT}
        _tell("malloc_preprocess", size=size, **facts)
        facts |= {"mem_ptr": 0, "pmem_id": 0}
        try:
            pointer = self._pool.malloc(size)
            facts |= {"mem_ptr": pointer.ptr, "pmem_id": id(pointer.mem)}
        finally:
            _tell("malloc_postprocess", size=size, **facts)
        memory = cupy.cuda.UnownedMemory(pointer.ptr, size, _Watched(pointer, facts), pointer.device_id)
        return cupy.cuda.MemoryPointer(memory, 0)

    def count(self, change: int) -> None:
        with self._lock:
            self._entered += change
            if cupy.cuda.get_allocator() in (self._pool.malloc, self.malloc):
                cupy.cuda.set_allocator(self.malloc if self._entered > 0 else self._pool.malloc)


def follow(pool: Any) -> None:
    """Call it once."""
    follower, hook = _Follower(pool), memory_hook.MemoryHook
    enter, leave = hook.__enter__, hook.__exit__

    def entering(self: Any) -> Any:
        entered = enter(self)
        follower.count(1)
        return entered

    def leaving(self: Any, *exception: object) -> Any:
        follower.count(-1)
        return leave(self, *exception)

    hook.__enter__, hook.__exit__ = entering, leaving
