"""The scenarios of stand_in/scenarios.c, through each way that a program reaches each driver."""

import pytest
from conftest import SOURCES
from harness import BINARIES, PRELOAD, plain, preloaded, unchanged

CUDA = ["cuda linked", "cuda dlsym", "cuda runtime"]
HIP = ["hip6 linked", "hip7 linked", "hip7 dlsym"]
only_cuda = pytest.mark.parametrize("program", CUDA, indirect=True)
# ROCm 6 is refused pages.
WITH_PAGES = [name for name in CUDA + HIP if not name.startswith("hip6")]


def with_pages_and(other: str) -> pytest.MarkDecorator:
    cases = [(name, "pages") for name in WITH_PAGES] + [(name, other) for name in CUDA + HIP]
    return pytest.mark.parametrize(("program", "strategy"), cases, indirect=["program"])


AS_BEFORE = [
    "free_waits",
    "free_waits_during_a_capture",
    "captures",
    "capture_begins_beside_a_free",
    "out_of_memory_during_a_capture",
    "pointers",
    "errors",
    "memory_info",
    "whole_card",
    "holds_little_more",
    "scattered_blocks_are_not_kept",
    "reset",
    "reset_beside_allocations",
    "second_device_only",
    "threads",
    "forks",
    "exits",
    "vendor_specific",
]


@pytest.fixture(params=CUDA + HIP)
def program(request, build):
    driver, entrance = request.param.split()
    return [build("scenarios.c", driver), entrance]


@pytest.mark.parametrize("scenario", AS_BEFORE)
def test_the_default_changes_nothing(program, scenario):
    unchanged(*program, scenario)


@pytest.mark.parametrize("scenario", ["churn", "fork_before_use"])
def test_the_summary_counts_what_the_cache_served(program, scenario):
    assert unchanged(*program, scenario).summaries == [
        (
            "allocations=201 from_cache=198 passed_through=0 driver_calls_saved=398 "
            "peak_live_bytes=4194304 peak_held_bytes=4195328 leaked_blocks=1 leaked_bytes=1000 "
            "peak_overflow_bytes=0"
        )
    ]


@pytest.mark.parametrize("scenario", ["free_waits_for_peers", "nearly_full"])
def test_what_only_the_preload_does(program, scenario):
    assert preloaded(*program, scenario).warnings == []


@only_cuda
@pytest.mark.parametrize(
    "scenario",
    [
        "filling_up_empties_the_cache",
        "ordered_free_returns",
        "ordered_free_from_a_peer",
        "ordered_free_of_a_registered_block",
        "ordered_frees_keep_to_the_cap",
    ],
)
def test_what_needs_cuda(program, scenario):
    assert preloaded(*program, scenario).warnings == []


@only_cuda
def test_pitched_blocks_are_cached_with_the_drivers_pitch(program):
    assert unchanged(*program, "pitched").count("from_cache") >= 5


@pytest.mark.parametrize("importer", ["", PRELOAD])
def test_ipc_opens_the_right_bytes(program, importer):
    command = f"LD_PRELOAD='{importer}' '{program[0]}' {program[1]} imports"
    outcome = unchanged(*program, "exports", IMPORTER=command)
    assert outcome.output.split()[2::3] == ["1", "11", "2", "12"]


def test_a_range_size_is_no_wider_than_hips(build, tmp_path):
    program, library = build("scenarios.c", "hip7"), tmp_path / "narrow_size.so"
    plain("cc", "-shared", "-fPIC", SOURCES / "narrow_size.c", "-o", library, "-ldl")
    preloaded(program, "linked", "narrow_range_size", LD_PRELOAD=f"{PRELOAD}:{library}")


def test_a_limit_holds(program):
    preloaded(*program, "limit_of_100_mib", VRALLOC_CONF="limit:100MiB")


@pytest.mark.parametrize("cap", ["0", "1MiB"])
def test_the_cache_cap_holds(program, cap):
    assert unchanged(*program, "churn", options=f"cache:{cap}").count("from_cache") == (0 if cap == "0" else 99)


@with_pages_and("bins")
def test_an_async_free_neither_waits_nor_reuses_early(program, strategy):
    preloaded(*program, "free_returns", options="free:async", VRALLOC_CONF=f"strategy:{strategy}")


def test_async_frees_keep_to_the_cap(program):
    unchanged(*program, "async_frees_keep_to_the_cap", options="free:async")


@pytest.mark.parametrize("scenario", ["captures", "errors", "whole_card", "reset", "threads", "forks"])
def test_async_frees_change_nothing_else(program, scenario):
    unchanged(*program, scenario, options="free:async")


@pytest.mark.parametrize(
    "scenario", ["churn", "free_waits", "free_waits_during_a_capture", "captures", "whole_card", "reset", "threads"]
)
@pytest.mark.parametrize("program", WITH_PAGES, indirect=True)
def test_pages_change_nothing_else(program, scenario):
    unchanged(*program, scenario, VRALLOC_CONF="strategy:pages")


@with_pages_and("bins")
def test_the_opt_ins_keep_peers_safe(program, strategy):
    options = "free:async" if strategy == "bins" else ""
    outcome = preloaded(*program, "free_waits_for_peers", options=options, VRALLOC_CONF=f"strategy:{strategy}")
    assert outcome.warnings == []


@pytest.mark.parametrize(
    ("way", "scenario", "are_peers"),
    [(way, "both_ways", 1) for way in WITH_PAGES]
    + [(way, *case) for way in CUDA for case in [("both_ways", 0), ("before_allocating", 1)]],
)
def test_pages_are_copied_between_gpus_like_plain_memory(build, way, scenario, are_peers):
    driver, entrance = way.split()
    unchanged(build("two_gpus.c", driver), entrance, scenario, VRALLOC_CONF="strategy:pages", STAND_IN_PEERS=are_peers)


@with_pages_and("segments")
def test_carved_blocks_are_refused_to_ipc(program, strategy):
    (warning,) = preloaded(*program, "export_is_refused", VRALLOC_CONF=f"strategy:{strategy}").warnings
    assert "IpcGetMemHandle needs the default strategy" in warning


@pytest.mark.parametrize(
    ("driver", "variables", "cause"),
    [
        ("cuda", {"STAND_IN_VERSION": 11080}, "CUDA 11.8"),
        ("hip6", {"STAND_IN_VERSION": 50700000}, "5.7"),
        ("hip6", {"VRALLOC_CONF": "strategy:pages"}, "ROCm 7.14"),
        ("cuda", {"VRALLOC_CONF": "stratgy:bins"}, "stratgy"),
        ("cuda", {"VRALLOC_PRELOAD": "cache:lots"}, "cache:lots"),
    ],
)
def test_it_warns_once_and_passes_everything_through(build, driver, variables, cause):
    outcome = preloaded(build("scenarios.c", driver), "linked", "churn", **variables)
    (warning,) = outcome.warnings
    assert cause in warning
    assert warning.endswith("passing everything to the driver")
    assert outcome.count("allocations") == 0


@pytest.mark.parametrize("call", ["cuMemAlloc", "cuMemHostAlloc", "cuMemGetInfo", "cuCtxGetId"])
@pytest.mark.parametrize("nth", [1, 2, 3])
def test_one_failed_call_of_its_own_does_not_fail_the_program(churn, call, nth):
    preloaded(*churn, STAND_IN_FAIL=f"{call}:{nth}:2")


@pytest.mark.parametrize(
    "flags",
    [
        (f"-L{BINARIES}", f"-Wl,-rpath,{BINARIES}", "-lvralloc"),
        (BINARIES / "libvralloc.a", "-lm", "-Wl,--export-dynamic-symbol=vralloc_*"),
    ],
    ids=["shared", "static"],
)
def test_a_program_that_links_vralloc_has_one_state(build, flags):
    assert preloaded(build("also_linked.c", "cuda", *flags)).warnings == []


def test_a_free_waits_for_a_peer_that_vralloc_enabled_first(build):
    preloaded(build("linked_peer.c", "cuda", f"-L{BINARIES}", f"-Wl,-rpath,{BINARIES}", "-lvralloc"))


@only_cuda
def test_a_block_on_pages_has_a_buffer_id_of_its_own(program):
    preloaded(*program, "carved_blocks_have_their_own_ids", VRALLOC_CONF="strategy:pages")


@pytest.mark.parametrize("option", ["guards", "poison"])
@pytest.mark.parametrize("scenario", ["exports", "captures", "churn"])
def test_debugging_options_keep_programs_working(build, option, scenario):
    program = build("scenarios.c")
    unchanged(program, "linked", scenario, IMPORTER=f"'{program}' linked imports", VRALLOC_CONF=f"{option}:true")
