"""Usage: play.py ALLOCATOR FIRST_SEED END_SEED

Plays those programs, and prints for each a line of JSON with what the program could see at every step.
"""

import ctypes
import faulthandler
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import allocators
import programs
from device import DISABLE_TIMING, NON_BLOCKING, RELAXED, Device

ALLOCATORS = {
    "driver": (allocators.Driver, programs.ORDERED),
    "library": (allocators.Library, programs.ORDERED),
    "plain": (allocators.Plain, programs.PLAIN),
    "tensors": (allocators.Tensors, programs.TENSORS),
}
# What takes longer than this is behind a gate.
PATIENCE = float(os.environ.get("PATIENCE", "3"))
WAITED = "the call waited for a gate"
DEFAULT_STREAMS = {"legacy": 0, "per_thread": 2}


class Player:
    """Its methods are the steps of a program. Each returns what the program has seen, if anything."""

    def __init__(self, device, allocator):
        self.device, self.allocator = device, allocator
        self.streams, self.own_streams, self.blocks, self.pools, self.gates = {}, set(), {}, {0: 0}, {}
        self.written, self.expected = {}, {}
        self.event = device.make("cuEventCreate", DISABLE_TIMING)
        self.aside = device.make("cuStreamCreate", NON_BLOCKING)
        ctypes.memset(device.words, 0, ctypes.sizeof(device.words))

    def create_stream(self, name, kind, is_lasting):
        if kind in DEFAULT_STREAMS:
            self.streams[name] = DEFAULT_STREAMS[kind]
        elif kind == "pooled":
            self.streams[name] = self.allocator.take_pooled_stream()
        else:
            self.streams[name] = self.device.make("cuStreamCreate", NON_BLOCKING * (kind == "non_blocking"))
            self.own_streams.add(name)
            self.allocator.note_stream(self.streams[name], is_lasting)

    def destroy_stream(self, name):
        self.own_streams.remove(name)
        self.allocator.forget_stream(self.streams[name])
        self.device.must("cuStreamDestroy_v2", self.streams[name])

    def record(self, stream):
        self.device.must("cuEventRecord", self.event, self.streams[stream])

    def wait(self, stream):
        self.device.must("cuStreamWaitEvent", self.streams[stream], self.event, 0)

    def finish(self, stream):
        self.device.must("cuStreamSynchronize", self.streams[stream])

    def hold(self, gate, stream):
        self.gates[gate] = self.device.hold(gate, self.streams[stream])

    def open(self, gate):
        self.gates.pop(gate)()

    def open_all(self):
        for gate in list(self.gates):
            self.open(gate)

    def allocate(self, block, size, stream, pool):
        address = self.allocator.allocate(size, self.streams[stream], self.pools[pool])
        if address:
            self.blocks[block] = address, size
        return "allocated" if address else "out of memory"

    def free(self, block, stream):
        self.allocator.free(self.blocks.pop(block)[0], self.streams[stream])

    def free_finished(self, block):
        self.allocator.free_finished(self.blocks.pop(block)[0])

    def free_and_wait(self, block):
        with ThreadPoolExecutor(1) as other:
            other.submit(lambda: self.gates and (time.sleep(0.003), self.open_all()))
            self.free_finished(block)
            return self.seen()

    def churn(self, stream):
        for size in [programs.KIB] * 260 + [3 * programs.MIB] * 3:
            self.allocator.free(self.allocator.allocate(size, self.streams[stream], 0), self.streams[stream])

    def read_ends(self, address, size, stream, slot, byte):
        self.expected[slot] = byte * 0x01010101
        self.device.read(2 * slot, address, stream)
        self.device.read(2 * slot + 1, address + size - 4, stream)

    def touch(self, block, stream, slot):
        """Writes a new block, and reads any."""
        if block not in self.written:
            self.written[block] = 1 + block % 255
            self.device.fill(*self.blocks[block], self.written[block], self.streams[stream])
        self.read_ends(*self.blocks[block], self.streams[stream], slot, self.written[block])

    def replay_a_graph(self, size, stream, slot):
        def use(address, capturing):
            self.device.fill(address, size, 1 + slot % 255, capturing)
            self.read_ends(address, size, capturing, slot, 1 + slot % 255)

        self.allocator.replay(size, self.streams[stream], use)

    def seen(self):
        ends = {slot: self.device.words[2 * slot : 2 * slot + 2] for slot in self.expected}
        wrong = [slot for slot, words in ends.items() if set(words) - {0, self.expected[slot]}]
        return {"unfinished": [slot for slot, words in ends.items() if not words[1]], "wrong": wrong}

    def look(self, due, optional):
        for slots, seconds in (due, PATIENCE / 2), (optional, PATIENCE / 30):
            deadline = time.monotonic() + seconds
            while set(slots) & set(self.seen()["unfinished"]) and time.monotonic() < deadline:
                time.sleep(0.0005)
        time.sleep(0 if self.device.is_stand_in else 0.002)  # for work that should have been held
        return self.seen()

    def create_pool(self, name, limit):
        self.pools[name] = self.allocator.create_pool(limit)

    def destroy_pool(self, name):
        self.allocator.destroy_pool(self.pools.pop(name))

    def trim(self):
        self.allocator.trim()

    def begin_capture(self):
        self.device.must("cuStreamBeginCapture_v2", self.aside, RELAXED)

    def end_capture(self):
        graph = ctypes.c_void_p()
        status = self.device.call("cuStreamEndCapture", self.aside, ctypes.byref(graph))
        return status or self.device.call("cuGraphDestroy", graph)

    def tidy(self):
        self.open_all()
        self.end_capture()
        self.device.must("cuCtxSynchronize")
        for address, _ in self.blocks.values():
            self.allocator.free(address, 0)
        for pool in list(self.pools)[1:]:
            self.destroy_pool(pool)
        for stream in list(self.own_streams):
            self.destroy_stream(stream)
        self.device.must("cuStreamDestroy_v2", self.aside)
        self.device.must("cuCtxSynchronize")
        self.trim()


def play(player, steps, threads):
    """It stops at a call that waits, or at work that is late, since the rest would only be slow."""
    seen = []
    for thread, name, *arguments in steps:
        step = threads[thread].submit(getattr(player, name), *arguments)
        if wait([step], PATIENCE).not_done:
            player.open_all()
            step.result()
            return [*seen, WAITED]
        seen.append(step.result())
        if name == "look" and set(arguments[0]) & set(seen[-1]["unfinished"]):
            break
    return seen


def main(name, first_seed, end_seed):
    faulthandler.enable(all_threads=False)
    kind, contract = ALLOCATORS[name]
    device = Device()
    allocator = kind(device)
    threads = [ThreadPoolExecutor(1, initializer=device.enter) for _ in range(programs.THREADS)]
    for seed in range(int(first_seed), int(end_seed)):
        player = Player(device, allocator)
        seen = play(player, programs.generate(contract, seed), threads)
        player.tidy()
        print(json.dumps(seen), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
