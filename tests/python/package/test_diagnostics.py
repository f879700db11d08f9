"""Tags, snapshots, recording and the list of processes."""

import json
import os
import subprocess

import pytest

import vralloc
from processes import MIB, finish, run, start

MANAGEMENT_LIBRARY = """
#include <stdio.h>
#include <unistd.h>
struct process { unsigned id; unsigned long long bytes; };
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, void **device) {
  int length = 0;
  sscanf(uuid, "GPU-%*8x-%*4x-%*4x-%*4x-%*12x%n", &length);
  return length != 40;
}
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count, struct process *list) {
  list[0] = (struct process){getpid(), 1 << 29}, list[1] = (struct process){1, 3ull << 30};
  list[2] = (struct process){2, -1}, *count = 3;
  return STATUS;
}
"""
CROWDED = """
    import ctypes, vralloc
    held, total = vralloc.Block(1), vralloc.device_info().total_bytes
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) and not cuda.cuCtxPushCurrent_v2(context)
    assert not cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(total // 2))
    try:
        vralloc.Block(total * 5 // 8)
    except MemoryError as error:
        print(error)
"""


def test_tags_nest_decorate_and_survive_exceptions():
    @vralloc.tag("größe <b>")
    def load():
        return vralloc.Block(2 * MIB, "host")

    with pytest.raises(KeyError), vralloc.tag("outer"):
        kept = [load(), load(), vralloc.Block(MIB, "host")]
        raise KeyError
    kept.append(vralloc.Block(512, "host"))
    assert list(vralloc.memory_by_tag("host").items()) == [("größe <b>", 4 * MIB), ("outer", MIB), (None, 512)]
    kept.clear()
    assert vralloc.memory_by_tag("host") == {}


def test_a_snapshot_shows_the_block_and_its_tag(tmp_path):
    with vralloc.tag("weights"), vralloc.Block(1000, "host") as block:
        vralloc.dump_snapshot(tmp_path / "100%, now.json")
        devices = json.loads((tmp_path / "100%, now.json").read_text())["devices"]
        blocks = {int(each["address"], 16): each for one in devices for heap in one["heaps"] for each in heap["blocks"]}
        assert (blocks[block.ptr]["tag"], blocks[block.ptr]["requested_size"]) == ("weights", 1000)
    with pytest.raises(vralloc.Error, match="absent"):
        vralloc.dump_snapshot(tmp_path / "absent" / "now.json")


@pytest.mark.parametrize("name", ["lr=0.1,leaks:1.vrec", "'tis.vrec", "it's;\n.vrec"])
def test_a_path_is_taken_as_it_is(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vralloc.configure(record=name)
    vralloc.configure(record=vralloc.options()["record"])
    vralloc.Block(MIB, "host").free()
    vralloc.configure(record=None)
    assert [file.name for file in tmp_path.iterdir()] == [name]


def test_a_recording_replays(tmp_path):
    vralloc.configure(record=tmp_path / "run.vrec")
    with vralloc.Block(3 * MIB, "host"), vralloc.Block(MIB, "host"):
        vralloc.configure(record=None)
        vralloc.Block(64 * MIB, "host").free()
    output, _ = finish(start("-m", "vralloc", "replay", "--device", "sim", "--json", tmp_path / "run.vrec"))
    assert json.loads(output)["peak_live_bytes"] == 4 * MIB


@pytest.mark.stand_in
@pytest.mark.parametrize("status", [0, 4])
def test_running_out_lists_the_processes_unless_nvml_refuses(tmp_path, status):
    command = ["cc", "-shared", "-fPIC", f"-DSTATUS={status}", "-xc", "-", "-o", tmp_path / "libnvidia-ml.so.1"]
    subprocess.run(command, input=MANAGEMENT_LIBRARY, text=True, check=True)
    output, _ = run(CROWDED, LD_LIBRARY_PATH=f"{tmp_path}:{os.environ['LD_LIBRARY_PATH']}")
    assert "other processes or libraries" in output
    listed = "Processes on it: 1 has 3.00 GiB; " in output and " (this one) has 512.00 MiB.\n" in output
    assert listed == (status == 0), output
