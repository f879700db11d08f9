"""Queries about GPUs."""

import pytest

import vralloc
from processes import MIB

pytestmark = pytest.mark.device


def test_queries_agree():
    info, (free, total) = vralloc.device_info(0), vralloc.mem_get_info(0)
    assert info.device == "cuda:0" and info.name and info.capability >= (6, 0)
    assert 0 < free <= total == info.total_bytes
    assert len(vralloc.peer_matrix()) == vralloc.device_count()
    with pytest.raises(vralloc.InvalidArgumentError, match=str(vralloc.device_count())):
        vralloc.device_info(vralloc.device_count())


def test_a_float_limit_is_a_fraction():
    vralloc.set_limit(0.5, 0)
    try:
        assert vralloc.get_limit(0) == pytest.approx(vralloc.device_info(0).total_bytes / 2, abs=2 * MIB)
    finally:
        vralloc.set_limit(None, 0)
    assert vralloc.get_limit(0) is None


@pytest.mark.stand_in
def test_peers():
    assert vralloc.peer_matrix()[0][1]
    vralloc.enable_peer_access(0, owner=1)
    with pytest.raises(vralloc.InvalidArgumentError):
        vralloc.enable_peer_access(0, owner=5)
