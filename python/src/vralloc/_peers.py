"""Keeps copies and launches between GPUs working under CuPy, Numba and RMM.

They copy with plain calls, and enable peer access through the driver if at all. Neither covers mapped pages. So
the GPUs in use are opened to each other, and where GPUs cannot be peers, pages are not used.
"""

import contextlib
import functools
import threading
import warnings

from vralloc._control import configure, options
from vralloc._devices import enable_peer_access, peer_matrix
from vralloc._errors import Error
from vralloc._stats import memory_reserved, memory_stats

# What the driver and the runtime answer a program that enables peer access after this module has.
ALREADY_ENABLED = 704

_lock = threading.RLock()
_joined: set[int] = set()
_pairs: set[frozenset[int]] = set()
_can_reach = functools.cache(peer_matrix)


def join(device: int) -> None:
    """Call this before a GPU's memory is first asked for. Later calls do nothing."""
    if device not in _joined:
        join_again(device)


def join_again(device: int) -> None:
    """Like `join`, but also looks for GPUs that other frameworks have begun to use since."""
    with _lock:
        if not _joined and not all(map(all, _can_reach())):
            _prefer_segments()
        for other in range(len(_can_reach())):
            pair = frozenset((device, other))
            # Peer access makes a context on both GPUs, which an unused one must be spared.
            if other != device and pair not in _pairs and (other in _joined or memory_reserved(other)):
                _pairs.add(pair)
                _open(device, other)
        _joined.add(device)


def _prefer_segments() -> None:
    """Unless the user has chosen a strategy, or overflow, which needs pages."""
    chosen = options()
    if (chosen["strategy"], chosen["overflow"]) == ("auto", "none"):
        with contextlib.suppress(Error):  # Too late, if another framework has allocated.
            configure(strategy="segments")


def _open(first: int, second: int) -> None:
    try:
        enable_peer_access(first, second)
        enable_peer_access(second, first)
    except Error as error:
        # The program may never copy between these two, so its allocation goes ahead.
        if memory_stats(second).get("page_maps"):
            warnings.warn(
                f"vralloc: copies between GPUs {first} and {second} may fail ({error}). "
                "Set VRALLOC_CONF=strategy:segments to allow them.",
                RuntimeWarning,
                stacklevel=1,
            )
