"""PyTorch's memory history and snapshots."""

import pickle
import sys

import pytest
import torch
from tensors import limit_to, mebibytes
from torch.cuda import _memory_viz

from processes import MIB

pytestmark = pytest.mark.device


def make_activations():
    return mebibytes(40)


@pytest.mark.parametrize("stacks", ["python", "all"])
def test_running_out_of_memory_names_the_users_lines_that_hold_most(stacks):
    torch.cuda.memory._record_memory_history(stacks=stacks)
    limit_to(128)
    here = sys._getframe().f_lineno
    layer = torch.nn.Embedding(1024, 4096, _weight=torch.empty(1024, 4096)).cuda()
    kept = []
    with pytest.raises(torch.OutOfMemoryError) as failure:
        while True:
            kept.append(torch.empty(MIB, device="cuda"))
    first, second = str(failure.value).partition("hold most:\n")[2].splitlines()[:2]
    assert f"{4 * len(kept)}.00 MiB in {len(kept)} blocks: {__file__}:{here + 5} in test_" in first
    assert f"16.00 MiB in 1 block: {__file__}:{here + 1} in test_" in second
    del layer, failure
    torch.cuda.memory._record_memory_history(None)
    with pytest.raises(torch.OutOfMemoryError) as failure:
        mebibytes(200)
    assert "hold most" not in str(failure.value) and "_record_memory_history()" in str(failure.value)


def test_a_dumped_snapshot_has_stacks_and_opens_in_the_viewer(tmp_path):
    older = mebibytes(20)
    torch.cuda.memory._record_memory_history(stacks="python")
    kept = make_activations()
    del older
    limit_to(200)
    with pytest.raises(torch.OutOfMemoryError):
        mebibytes(300)
    torch.cuda.memory._dump_snapshot(tmp_path / "snapshot.pickle")
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())

    blocks = {block["address"]: block for segment in snapshot["segments"] for block in segment["blocks"]}
    block = blocks[kept.data_ptr()]
    assert (block["state"], block["requested_size"]) == ("active_allocated", 40 * MIB)
    assert "make_activations" in [frame["name"] for frame in block["frames"]]
    events = [event for event in snapshot["device_traces"][0] if event["action"] in ("alloc", "free_requested", "oom")]
    assert [(event["action"], event["size"] // MIB) for event in events] == [
        ("alloc", 40),
        ("free_requested", 20),
        ("oom", 300),
    ]
    assert all(event["frames"] for event in events)
    assert sum(segment["total_size"] for segment in snapshot["segments"]) == torch.cuda.memory_reserved()
    assert "total_allocated: 40.0MiB" in _memory_viz.segsum(snapshot)
    assert "<html>" in _memory_viz.trace_plot(snapshot)


@pytest.mark.parametrize("bystanders", [0, 5000])
def test_every_block_of_the_trace_lies_in_memory_that_the_trace_has_mapped(bystanders):
    """The viewer draws each block inside a segment, and pages move under this pattern.

    Beside many tensors the history adds segments one by one, and seldom surveys them all.
    """
    small = [torch.empty(1, device="cuda") for _ in range(bystanders)]
    older = [mebibytes(64), mebibytes(256), mebibytes(64)][::2]
    torch.cuda.memory._record_memory_history(context=None)
    mapped = {
        page for segment in torch.cuda.memory_snapshot() for page in pages(segment["address"], segment["total_size"])
    }
    older.append(mebibytes(300))
    kept = [mebibytes(64) for _ in range(8)][::2]
    kept.append(mebibytes(200))
    torch.cuda.empty_cache()
    snapshot = torch.cuda.memory._snapshot()
    for event in snapshot["device_traces"][0]:
        touched = pages(event.get("addr", 0), event["size"])
        if event["action"] == "segment_map":
            mapped |= touched
        elif event["action"] == "segment_unmap":
            mapped -= touched
            assert not any(touched & pages(each.data_ptr(), len(each)) for each in older[:2])
        elif event["action"] == "alloc":
            assert touched <= mapped
    assert len(small) == bystanders
    assert mapped == {page for each in snapshot["segments"] for page in pages(each["address"], each["total_size"])}


def pages(address, size):
    return set(range(address // (2 * MIB), -(-(address + size) // (2 * MIB))))


def test_the_history_is_a_ring_and_can_be_stopped():
    torch.cuda.memory._record_memory_history(max_entries=5)
    for _ in range(10):
        mebibytes(1)
    assert len(torch.cuda.memory._snapshot()["device_traces"][0]) == 5
    torch.cuda.memory._record_memory_history(None)
    mebibytes(1)
    assert torch.cuda.memory._snapshot()["device_traces"][0] == []
