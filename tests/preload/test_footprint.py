"""The scenarios of stand_in/footprint.c: the cache follows the program's own size."""

import pytest
from harness import PRELOAD, preloaded, start

LARGE_CARD = {"STAND_IN_MEMORY_MIB": 140 << 10}
MIB = 1 << 20


@pytest.mark.parametrize(
    ("scenario", "least_from_cache"),
    [("changing_sizes", 1400), ("large_loop_among_changing_sizes", 90), ("loop_before_a_long_kernel", 1)],
)
def test_the_peak_stays_near_the_programs_own(build, scenario, least_from_cache):
    assert preloaded(build("footprint.c"), "linked", scenario, **LARGE_CARD).count("from_cache") >= least_from_cache


@pytest.mark.parametrize("driver", ["cuda", "hip7"])
@pytest.mark.parametrize(
    ("scenario", "from_cache"), [("large_loop", 98), ("ordered_loop", 99), ("used_once_before_a_long_kernel", 0)]
)
def test_a_large_block_is_kept_if_it_recurs(build, driver, scenario, from_cache):
    assert preloaded(build("footprint.c", driver), "linked", scenario, **LARGE_CARD).count("from_cache") == from_cache


def test_pools_make_room_for_each_other_and_have_one_peak(build):
    outcome = preloaded(build("footprint.c"), "linked", "one_kind_after_another", **LARGE_CARD)
    assert outcome.count("peak_live_bytes") == 2224 * MIB
    assert 2224 * MIB <= outcome.count("peak_held_bytes") <= 1.1 * 2224 * MIB


def test_a_chosen_cache_size_is_kept_whatever_the_programs_size(build):
    options = {"LD_PRELOAD": PRELOAD, "VRALLOC_PRELOAD": "cache:2GiB"}
    assert "device_bytes" in start(build("footprint.c"), "linked", "changing_sizes", **options, **LARGE_CARD).stdout
