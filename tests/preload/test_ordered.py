"""The scenarios of stand_in/ordered.c: the stream-ordered calls, and overflow."""

import pytest
from harness import COMMAND, plain, preloaded, start, unchanged
from test_stand_ins import CUDA, HIP, only_cuda


@pytest.fixture(params=CUDA + HIP)
def program(request, build):
    driver, entrance = request.param.split()
    return [build("ordered.c", driver), entrance]


@pytest.mark.parametrize("scenario", ["counters", "pools", "mistakes", "streams_end", "threads"])
def test_pools_keep_their_meaning(program, scenario, request):
    is_hip = request.node.callspec.params["program"] in HIP
    passed = unchanged(*program, scenario, STAND_IN_LAG=4).count("passed_through")
    # One is made in a capture, and on HIP a reset ends the service.
    assert passed == (scenario == "mistakes") or (scenario == "streams_end" and is_hip)


def test_what_cannot_be_served_faithfully_goes_to_the_driver(program):
    outcome = unchanged(*program, "left_to_the_driver")
    assert (outcome.count("allocations"), outcome.count("passed_through")) == (1, 2)


@pytest.mark.parametrize("scenario", ["order", "what_is_kept", "streams_stay_apart", "a_stream_for_each_request"])
def test_what_only_a_real_pool_does(program, scenario):
    assert preloaded(*program, scenario).warnings == []


@only_cuda
@pytest.mark.parametrize(
    "scenario",
    [
        "peers",
        "nothing_is_left",
        "a_trim_keeps_what_it_is_told_to",
        "each_block_has_its_own_buffer_id",
        "a_capture_ends_with_its_stream",
    ],
)
def test_what_needs_cuda(program, scenario):
    assert preloaded(*program, scenario).warnings == []


@only_cuda
def test_a_capture_is_safe_however_it_begins(program):
    unchanged(*program, "other_ways_to_capture")


@only_cuda
def test_plain_blocks_on_pages_are_told_from_ordered_ones(program):
    unchanged(*program, "threads", VRALLOC_CONF="strategy:pages")


def test_it_can_be_turned_off(program):
    outcome = plain(COMMAND, "run", "--summary", "--async", "pass", "--", *program, "counters")
    assert (outcome.count("allocations"), outcome.count("passed_through")) == (0, 3)


@only_cuda
@pytest.mark.parametrize("way", ["plain", "pitched", "ordered", "own_pages"])
def test_overflow_lets_a_program_finish(program, way):
    assert start(COMMAND, "run", "--", *program, f"overflow_{way}").returncode == 1
    outcome = plain(COMMAND, "run", "--summary", "--overflow", "2 GiB", "--", *program, f"overflow_{way}")
    (warning,) = outcome.warnings
    assert "overflow to the host, up to 2.00 GiB" in warning
    assert 1 << 30 <= outcome.count("peak_overflow_bytes") <= 2 << 30


def test_own_pages_overflow_where_every_host_node_is_refused(build):
    container = {"STAND_IN_HOST_PAGES": 2, "STAND_IN_VERSION": 13000}
    plain(COMMAND, "run", "--overflow=2GiB", "--", build("ordered.c"), "linked", "overflow_own_pages", **container)


def test_overflow_on_hip_says_why_not(build):
    result = start(COMMAND, "run", "--overflow=2GiB", "--", build("ordered.c", "hip7"), "linked", "counters")
    assert result.returncode == 0 and "needs host pages" in result.stderr
