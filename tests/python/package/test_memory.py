"""Blocks, statistics, limits and pools, on host memory."""

import copy
import ctypes
import textwrap
import threading

import pytest

import vralloc
from processes import MIB, finish, start


@pytest.fixture(autouse=True)
def empty_host():
    vralloc.trim("host")
    yield
    vralloc.set_limit(None, "host")
    vralloc.trim("host")
    assert vralloc.memory_reserved("host") == 0


def block(size):
    return vralloc.Block(size, "host")


def test_a_block_is_counted_until_it_is_freed():
    with block(1000) as first:
        second = block(3 * MIB)
        assert vralloc.memory_stats("host")["requested_bytes.all.current"] == 1000 + 3 * MIB
        assert vralloc.memory_allocated("host") == 1024 + 3 * MIB
        del second
        assert vralloc.max_memory_allocated("host") >= 3 * MIB
        vralloc.reset_peak_memory_stats("host")
        assert vralloc.max_memory_allocated("host") == 1024
    first.free()
    vralloc.reset_accumulated_memory_stats("host")
    assert vralloc.memory_stats("host")["allocation.all.freed"] == vralloc.memory_allocated("host") == 0
    with pytest.raises(vralloc.Error, match="freed"):
        _ = first.ptr


def test_an_empty_block_has_no_address():
    with block(0) as empty:
        assert (empty.ptr, empty.device) == (0, "host")


def test_a_limit_refuses_and_the_program_goes_on():
    vralloc.set_limit(64 * MIB, "host")
    with block(40 * MIB):
        assert vralloc.get_limit("host") == 64 * MIB
        with pytest.raises(MemoryError, match="limit") as caught:
            block(40 * MIB)
        assert isinstance(caught.value, vralloc.OutOfMemoryError)
    with block(60 * MIB):
        assert vralloc.memory_reserved("host") <= 64 * MIB


def test_trim_keeps_what_it_is_asked_to():
    block(128 * MIB).free()
    vralloc.trim("host", keep=64 * MIB)
    assert 0 < vralloc.memory_reserved("host") <= 64 * MIB


def test_a_pool_takes_only_this_threads_blocks_and_has_its_own_limit():
    pool, others = vralloc.Pool("host", limit="32MiB"), []
    with pool.use():
        ours = block(MIB)
        thread = threading.Thread(target=lambda: others.append(block(4 * MIB)))
        thread.start()
        thread.join()
        with pytest.raises(vralloc.OutOfMemoryError):
            block(64 * MIB)
    with block(64 * MIB):
        assert pool.memory_stats()["allocated_bytes.all.current"] == MIB
    pool.close()
    ctypes.memset(ours.ptr, 1, MIB)
    ours.free()
    others.clear()
    with pytest.raises(vralloc.Error, match="closed"):
        pool.trim()


def test_nested_pools_unwind_even_if_the_outer_one_is_closed():
    outer, inner = vralloc.Pool("host"), vralloc.Pool("host")
    with outer.use():
        with inner.use():
            pass
        with block(512):
            assert outer.memory_stats()["allocation.all.current"] == 1
        with inner.use():
            outer.close()
        with block(512):
            assert inner.memory_stats()["allocation.all.current"] == 0


@pytest.mark.parametrize("make", [vralloc.Pool, vralloc.Pool.default], ids=["private", "default"])
def test_sleep_gives_memory_back_and_wake_restores_the_contents(make):
    pool = make("host")
    with pool.use(), block(5 * MIB) as kept:
        ctypes.memset(kept.ptr, 7, kept.size)
        pool.sleep()
        assert vralloc.memory_reserved("host") == 0
        with pytest.raises(vralloc.Error, match="asleep"):
            block(1)
        pool.wake()
        assert ctypes.string_at(kept.ptr, kept.size) == b"\7" * kept.size


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: block(-1), ValueError, "size"),
        (lambda: block(2**64), ValueError, "size"),
        (lambda: block(2**60), MemoryError, "memory"),
        (lambda: block(1.5), TypeError, "integer"),
        (lambda: vralloc.Block(1, "host", stream="main"), TypeError, "stream"),
        (lambda: vralloc.memory_allocated("tpu:0"), ValueError, "tpu"),
        (lambda: vralloc.memory_allocated("host\0"), ValueError, "NUL"),
        (lambda: vralloc.memory_allocated(-1), ValueError, "index"),
        (lambda: vralloc.memory_allocated(2**32), ValueError, "index"),
        (lambda: vralloc.memory_allocated(True), TypeError, "bool"),
        (lambda: vralloc.set_limit(1.5, "host"), ValueError, "1.5"),
        (lambda: vralloc.set_limit(float("nan"), "host"), ValueError, "(?i)nan"),
        (lambda: vralloc.configure(limmit=1), ValueError, "limmit"),
        (lambda: vralloc.configure(limit="1,strategy:bins"), ValueError, "not '1,strategy:bins'"),
        (lambda: vralloc.configure(record="'\",leaks:1"), ValueError, "both kinds of quote"),
        (lambda: vralloc.Pool("host", strategy="best"), ValueError, "best"),
        (lambda: copy.copy(block(0)), TypeError, "copied"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.device
def test_a_lasting_shortage_and_what_a_spike_leaves_on_the_host_are_each_said_once():
    code = """
        import sys, time, vralloc
        blocks = [vralloc.Block(48 << 20) for _ in range(2)]
        if sys.argv[1] == "spike":
            blocks[0].free()
        time.sleep(13)
    """
    jobs = [
        start("-c", textwrap.dedent(code), kind, VRALLOC_CONF="limit:64MiB,overflow:1GiB") for kind in ("spike", "")
    ]
    said = [finish(job)[1] for job in jobs]
    assert [(errors.count("wake()"), errors.count("no spike")) for errors in said] == [(1, 0), (0, 1)]
