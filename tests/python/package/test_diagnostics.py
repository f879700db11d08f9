"""Tags, snapshots and recording."""

import json

import pytest

import vralloc
from processes import MIB, finish, start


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
