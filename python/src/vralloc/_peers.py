"""Keeps copies and launches between GPUs working under CuPy, Numba and RMM.

They copy with plain calls, which reach pages only from a peer to which those are open. The library opens them to
each GPU that it knows to be in use. Where GPUs cannot be peers, pages are not used.
"""

import contextlib
import functools
import threading
import warnings

from vralloc._control import configure, options
from vralloc._devices import peer_matrix
from vralloc._errors import Error
from vralloc._pools import Pool
from vralloc._stats import memory_stats

_lock = threading.RLock()
_joined: set[int] = set()
_can_reach = functools.cache(peer_matrix)


def join(device: int) -> None:
    """Call this before a GPU first allocates, or first uses another's memory. Later calls do nothing."""
    if device in _joined:
        return
    with _lock:
        if not all(map(all, _can_reach())):
            _prefer_segments()
            _warn_of_closed_pages(device)
        Pool(device).close()  # A new pool marks its GPU as in use.
        _joined.add(device)


def _prefer_segments() -> None:
    """Unless the user has chosen a strategy, or overflow, which needs pages."""
    chosen = options()
    if (chosen["strategy"], chosen["overflow"]) == ("auto", "none"):
        with contextlib.suppress(Error):  # Too late, if another framework has allocated.
            configure(strategy="segments")


def _warn_of_closed_pages(device: int) -> None:
    """The program may never copy between the two, so it goes on."""
    for other, is_peer in enumerate(_can_reach()[device]):
        if not is_peer and memory_stats(other).get("page_maps"):
            warnings.warn(
                f"vralloc: copies between GPUs {device} and {other} may fail, since they cannot be peers. "
                "Set VRALLOC_CONF=strategy:segments to allow them.",
                RuntimeWarning,
                stacklevel=1,
            )
