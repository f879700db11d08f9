"""Importing the package, and the calls that may come first."""

import importlib.metadata
from pathlib import Path

import pytest

import vralloc
from processes import finish, run, start


def test_import_loads_no_library_and_no_framework():
    run(
        """
        import sys, vralloc, vralloc.torch
        assert not {"torch", "cupy", "numba", "rmm", "numpy"} & set(sys.modules)
        maps = open("/proc/self/maps").read()
        assert "libvralloc" not in maps and "libcuda" not in maps
    """,
        LD_PRELOAD=None,
    )


@pytest.mark.parametrize("driver", [{}, {"LD_PRELOAD": None, "LD_LIBRARY_PATH": None}], ids=["as_is", "bare"])
def test_statistics_are_empty_before_first_use(driver):
    run(
        """
        import vralloc
        assert vralloc.memory_stats() == {}
        assert vralloc.memory_allocated() == vralloc.max_memory_reserved(0) == 0
        vralloc.reset_peak_memory_stats()
        vralloc.trim()
        assert vralloc.memory_stats() == {}
    """,
        **driver,
    )


@pytest.mark.stand_in
def test_no_gpu_gives_an_error_and_never_host_memory():
    run(
        """
        import pytest, vralloc
        assert vralloc.device_count() == 0 and vralloc.peer_matrix() == []
        with pytest.raises(vralloc.NoDeviceError):
            vralloc.Block(1)
    """,
        STAND_IN_DEVICES=0,
    )


def test_options_come_from_the_environment_and_from_calls():
    run(
        """
        import vralloc
        assert vralloc.options()["strategy"] == "segments"
        vralloc.configure(stream_waits=False, limit="1GiB")
        assert vralloc.options()["stream_waits"] == "false"
        assert vralloc.get_limit("host") == 2**30
    """,
        VRALLOC_CONF="strategy:segments",
    )


def test_one_version_everywhere():
    assert vralloc.__version__ == importlib.metadata.version("vralloc")
    assert vralloc.__version__ in finish(start("-m", "vralloc", "--version"))[0]


def test_the_package_is_typed():
    assert Path(vralloc.__file__).with_name("py.typed").exists()
