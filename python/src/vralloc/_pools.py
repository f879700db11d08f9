"""Private pools, and sleep and wake."""

import contextlib
import ctypes
import weakref
from collections.abc import Iterator

from vralloc import _abi, _stats
from vralloc._arguments import DeviceLike, OptionValue, as_device, as_options, as_size
from vralloc._errors import Error, InvalidArgumentError
from vralloc._library import c_api
from vralloc._scopes import followed_by_frameworks


class Pool:
    """Memory kept apart from the rest, with options of its own: `Pool(limit="2GiB")`."""

    def __init__(self, device: DeviceLike = None, **options: OptionValue) -> None:
        handle = ctypes.c_uint64()
        c_api().pool_create(as_device(device), as_options(options), 0, handle)
        self._own(handle.value)

    @classmethod
    def default(cls, device: DeviceLike = None) -> "Pool":
        """The pool that serves the device's allocations when no other is chosen."""
        handle = ctypes.c_uint64()
        c_api().pool_default(as_device(device), handle)
        c_api().pool_retain(handle)
        pool = cls.__new__(cls)
        pool._own(handle.value)
        return pool

    def _own(self, handle: int) -> None:
        self._id = handle
        self._finalizer = weakref.finalize(self, c_api().pool_release, handle)
        self._finalizer.atexit = False

    @property
    def _handle(self) -> int:
        if not self._finalizer.alive:
            raise Error("the pool is closed")
        return self._id

    @contextlib.contextmanager
    def use(self) -> Iterator["Pool"]:
        """Sends this thread's allocations on the pool's device here, whichever library makes them.

        Under PyTorch that covers a backward pass, and graphs captured here sleep and wake with the pool.
        """
        previous = ctypes.c_uint64()
        c_api().pool_route_thread(self._handle, previous)
        try:
            with followed_by_frameworks():
                yield self
        finally:
            try:
                c_api().pool_route_thread(previous, ctypes.c_uint64())
            except InvalidArgumentError:  # The outer pool was closed meanwhile.
                c_api().pool_route_thread(0, ctypes.c_uint64())

    def _read_stats(self) -> _abi.Stats:
        stats = _abi.Stats()
        c_api().pool_stats_get(self._handle, stats)
        return stats

    def memory_stats(self) -> dict[str, int]:
        """As `vralloc.memory_stats`, for this pool alone."""
        return _stats.as_dict(self._read_stats())

    @property
    def asleep(self) -> bool:
        """True from `sleep()` until `wake()` has brought all of it back."""
        return bool(self._read_stats().asleep)

    def trim(self, *, keep: int = 0) -> None:
        """Gives idle memory back to the driver, until at most `keep` bytes are reserved."""
        c_api().pool_trim(self._handle, as_size(keep, "keep"))

    def sleep(self, *, discard: bool = False) -> None:
        """Gives all the memory back but keeps the addresses. Contents wait in host memory unless discarded."""
        c_api().pool_sleep(self._handle, _abi.SLEEP_DISCARD if discard else 0)

    def wake(self) -> None:
        """Brings sleeping and overflowed blocks back to the GPU, at the same addresses.

        No other thread may use the pool or its blocks meanwhile.
        """
        c_api().pool_wake(self._handle)

    def close(self) -> None:
        """Gives up the pool. Its live blocks stay valid. Later calls do nothing."""
        self._finalizer()

    def __reduce__(self) -> str:
        raise TypeError("a vralloc.Pool cannot be copied or pickled")
