"""CuPy's device memory from vralloc."""

import cupy

from vralloc.cupy import _peer_access, _pool

__all__ = ["install"]


def install() -> None:
    """Makes CuPy allocate from vralloc, in the order of its current stream. Older arrays stay valid."""
    pool = cupy.get_default_memory_pool()
    _pool.take_over(pool)
    _peer_access.follow()
    cupy.cuda.set_allocator(pool.malloc)
