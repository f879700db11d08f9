"""Two NCCL ranks on one GPU, under vralloc and under PyTorch's allocator."""

import json
from pathlib import Path

import pytest

from processes import finish, start

pytestmark = pytest.mark.gpu
JOBS = Path(__file__).with_name("nccl_jobs.py")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Each rank's results and NCCL's log, by allocator."""
    folders = [tmp_path_factory.mktemp("ranks") for _ in range(2)]
    started = [
        (start(JOBS, str(rank), folder, VRALLOC_TORCH=switch, NCCL_GRAPH_REGISTER=None), folder / f"{rank}.log")
        for switch, folder in enumerate(folders)
        for rank in range(2)
    ]
    found = {"native": [], "vralloc": []}
    try:
        for process, log in started:
            results = json.loads(finish(process)[0].splitlines()[-1])
            found[results["allocator"]].append({**results, "log": log.read_text()})
    finally:
        for process, _ in started:
            process.kill()
    return found


@pytest.mark.parametrize("job", ["ddp", "fsdp2", "short_of_memory", "graphed_collective", "registered_pool"])
def test_results_equal_pytorchs_bit_for_bit(ranks, job):
    native, ours = ([rank[job] for rank in ranks[name]] for name in ("native", "vralloc"))
    assert ours == native and len(ours) == 2


def test_nccl_hears_of_a_pools_early_and_late_segments(ranks):
    for rank in ranks["native"] + ranks["vralloc"]:
        assert len(rank["segments"]) == 2 and all(hex(address) in rank["log"] for address in rank["segments"])
