"""The tests run against the installed package: on a GPU, under stand_in/run.sh, or with no driver at all."""

import pytest

import vralloc


def pytest_runtest_setup(item):
    has_device = vralloc.device_count() > 0
    is_stand_in = has_device and vralloc.device_info(0).name.startswith("Stand-in")
    needs = {
        "device": (has_device, "a GPU or the stand-in driver"),
        "gpu": (has_device and not is_stand_in, "a real GPU"),
        "stand_in": (is_stand_in, "the stand-in driver"),
    }
    for marker, (is_met, what) in needs.items():
        if item.get_closest_marker(marker) and not is_met:
            pytest.skip(f"needs {what}")
