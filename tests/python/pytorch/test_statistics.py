"""Statistics, limits and running out of memory."""

import ctypes
import json

import libraries
import pytest
import torch
from releases import needs
from tensors import filled, holds, limit_to, mebibytes

import vralloc
from processes import MIB, run

pytestmark = pytest.mark.device
both_interfaces = pytest.mark.parametrize("api", [torch.cuda, pytest.param(torch.accelerator, marks=needs(2, 9))])


def test_statistics_match_the_native_allocators():
    code = """
        import json, torch
        kept = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in (1, 700, 1 << 20, 3 << 20, 64 << 20)]
        del kept[3]
        print(json.dumps([getattr(api, "memory_stats", dict)() for api in (torch.cuda, torch.accelerator)]))
    """
    native, ours = (json.loads(run(code, VRALLOC_TORCH=switch)[0]) for switch in (0, 1))
    for theirs, mine in zip(native, ours, strict=True):
        assert mine.keys() == theirs.keys()
        same = [key for key in mine if key.startswith(("allocat", "requested", "active", "oversize", "max_split"))]
        assert {key: mine[key] for key in same} == {key: theirs[key] for key in same}


@both_interfaces
def test_counters_resets_and_empty_cache(api):
    before = torch.cuda.memory_allocated()
    tensor = mebibytes(100)
    assert api.memory_allocated() == vralloc.memory_allocated() == before + 100 * MIB
    del tensor
    assert api.memory_reserved() == vralloc.memory_reserved() >= 100 * MIB
    assert api.max_memory_allocated() >= before + 100 * MIB
    api.empty_cache()
    assert api.memory_reserved() < 100 * MIB <= api.max_memory_reserved()
    api.reset_peak_memory_stats()
    assert (api.max_memory_allocated(), api.max_memory_reserved()) == (before, api.memory_reserved())
    api.reset_accumulated_memory_stats()
    assert api.memory_stats()["allocation.all.allocated"] == 0


# The driver's own thread holds up the stream, since empty_cache() keeps the GIL.
STALL = """
int cuLaunchHostFunc(void *, void *, long), usleep();
int stall(void) { return cuLaunchHostFunc(0, usleep, 700000); }
"""


def test_a_pool_that_pytorch_serves_waits_for_a_gpu_that_is_far_behind(tmp_path):
    stall, tensor = ctypes.CDLL(libraries.build(STALL, tmp_path, "stall")).stall, mebibytes(500)
    pool = torch.cuda.MemPool(libraries.plug_in(libraries.build(libraries.PLUG_IN, tmp_path, "plug_in")))
    limit_to(800)
    torch.cuda.synchronize()
    assert stall() == 0
    tensor[:4096].copy_(tensor[4096:8192])
    del tensor
    with torch.cuda.use_mem_pool(pool):
        assert mebibytes(500).data_ptr()


def test_empty_cache_waits_for_a_gpu_that_is_far_behind(tmp_path):
    stall, tensor = ctypes.CDLL(libraries.build(STALL, tmp_path, "stall")).stall, mebibytes(500)
    torch.cuda.synchronize()
    waits = torch.cuda.memory_stats()["num_sync_all_streams"]
    assert stall() == 0
    tensor[:4096].copy_(tensor[4096:8192])
    del tensor
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < 100 * MIB
    torch.cuda.empty_cache()
    assert torch.cuda.memory_stats()["num_sync_all_streams"] >= waits + 2


def test_memory_summary():
    tensor = mebibytes(124)
    [row] = [line for line in torch.cuda.memory_summary().splitlines() if "Allocated memory" in line]
    assert row.split("|")[2].split() == [str(tensor.numel() // 1024), "KiB"]


def test_out_of_memory_under_a_fraction_and_going_on():
    limit_to(256)
    assert vralloc.get_limit() == pytest.approx(256 * MIB, abs=1)
    kept, failures = filled(5), torch.cuda.memory_stats()["num_ooms"]
    with pytest.raises(torch.OutOfMemoryError, match="^CUDA out of memory. Tried to allocate 300.00 MiB.*limit"):
        mebibytes(300)
    assert torch.cuda.memory_stats()["num_ooms"] == failures + 1
    assert mebibytes(200).data_ptr() and holds(kept, 5)
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert mebibytes(300).data_ptr() and torch.cuda.get_per_process_memory_fraction() == 1


@pytest.mark.parametrize("size", [2**40, 2**62])
def test_more_than_the_card_has(size):
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(size, dtype=torch.uint8, device="cuda")
    assert holds(filled(1), 1)


def test_an_observer_hears_of_out_of_memory():
    heard = []
    torch.cuda.init()
    torch._C._cuda_attach_out_of_memory_observer(
        lambda *figures: heard.append((figures, torch.cuda.memory._snapshot()))
    )
    limit_to(64)
    with pytest.raises(torch.OutOfMemoryError):
        mebibytes(100)
    [((device, wanted, allowed, _), snapshot)] = heard
    assert (device, wanted, allowed) == (0, 100 * MIB, vralloc.get_limit()) and "segments" in snapshot


def test_holes_do_not_cause_out_of_memory():
    limit_to(1100)
    kept = [mebibytes(64) for _ in range(16)][::2]
    assert mebibytes(500).data_ptr() and len(kept) == 8


def test_empty_tensors():
    before = torch.cuda.memory_allocated()
    empty = torch.empty(0, 3, device="cuda")
    empty.record_stream(torch.cuda.Stream())
    torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(0))
    assert empty.clone().data_ptr() == 0 and torch.cuda.memory_allocated() == before
    assert empty.resize_(4).data_ptr()


def test_raw_allocations():
    before = torch.cuda.memory_allocated()
    address = torch.cuda.caching_allocator_alloc(MIB, stream=torch.cuda.Stream())
    assert torch.cuda.memory_allocated() == before + MIB
    torch.cuda.caching_allocator_delete(address)
    with pytest.raises(RuntimeError, match="freed already"):
        torch.cuda.caching_allocator_delete(address)


def test_the_profiler_sees_allocations_and_frees():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        tensor = mebibytes(6)
        del tensor
    usage = {event.name: event.device_memory_usage for event in profile.events()}
    assert (usage["aten::empty"], usage["[memory]"]) == (6 * MIB, -6 * MIB)


@pytest.mark.stand_in
def test_every_way_of_naming_a_gpu():
    kept = [mebibytes(10, "cuda:0"), mebibytes(30, "cuda:1")]
    usage = [torch.cuda.memory_allocated(index) for index in range(2)]
    assert usage[0] != usage[1] == kept[1].numel()
    for current in range(2):
        with torch.cuda.device(current):
            for i in range(2):
                for name in (i, str(i), f"cuda:{i}", f"gpu:{i}", torch.device("cuda", i), torch.cuda.device(i)):
                    assert vralloc.memory_allocated(name) == usage[i], name
            for name in (None, "cuda", "gpu", torch.device("cuda"), torch.cuda.device(-1)):
                assert vralloc.memory_allocated(name) == usage[current], name
    with pytest.raises(ValueError, match="cpu"):
        vralloc.memory_allocated(torch.device("cpu"))


@pytest.mark.stand_in
def test_copies_between_gpus():
    assert holds(filled(3).to("cuda:1"), 3)
    assert holds(filled(4, 100 * MIB).to("cuda:1").to("cuda:0"), 4)


@pytest.mark.stand_in
def test_copies_between_gpus_that_cannot_be_peers():
    code = "import torch; assert torch.arange(4).cuda().to('cuda:1').tolist() == [0, 1, 2, 3]"
    run(code, VRALLOC_TORCH=1, STAND_IN_PEERS=0)
