"""Real processes that ask each other for memory. A stand-in's memory is each process's own."""

import os
import signal
import subprocess
import sys
import time

import pytest

import vralloc
from processes import MIB

# It runs each line that it is sent, and answers with the MiB that it holds.
PROCESS = """
import os, sys, vralloc
def ask():
    try:
        vralloc.Block(4000 << 20), vralloc.Block(4000 << 20)
    except vralloc.OutOfMemoryError:
        pass
for line in sys.stdin:
    exec(line)
    print(vralloc.memory_reserved() // 2**20, flush=True)
"""
CACHE = "kept = vralloc.Block(2 << 20); vralloc.Block(64 << 20).free()"


@pytest.fixture
def process():
    started, card = [], int.from_bytes(os.urandom(4), "little")

    def start(first_line="pass", options="neighbours:true", card_offset=0):
        variables = os.environ | {"VRALLOC_CONF": options, "STAND_IN_UUID": str(card + card_offset)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([sys.executable, "-c", PROCESS], env=variables, **pipes))
        tell(started[-1], first_line)
        return started[-1]

    yield start
    for each in started:
        each.kill()
        each.communicate()


def tell(process, line="pass"):
    print(line, file=process.stdin, flush=True)
    return int(process.stdout.readline())


@pytest.mark.stand_in
def test_only_willing_processes_on_the_same_gpu_give_and_only_what_is_idle(process):
    holders = [process(CACHE), process(CACHE), process(CACHE, options=""), process(CACHE, card_offset=1)]
    process("ask()")
    assert [tell(each) for each in holders] == [2, 2, 66, 66]


@pytest.mark.stand_in
def test_stopped_and_dead_neighbours_do_not_keep_the_others_from_giving(process):
    stopped, dead, willing = (process(CACHE) for _ in range(3))
    stopped.send_signal(signal.SIGSTOP)
    dead.kill()
    asker = process("ask()")
    assert tell(willing) == 2
    # The asker has given up, so its request is not acted on late.
    stopped.send_signal(signal.SIGCONT)
    time.sleep(0.5)
    assert tell(stopped) == 66
    tell(asker, "ask()")
    assert tell(stopped) == 2


@pytest.mark.stand_in
@pytest.mark.skipif(os.geteuid() != 0, reason="needs the right to become another user")
def test_another_user_cannot_ask_even_at_the_right_socket(process):
    holder = process(CACHE)
    knock = (
        "import socket; name = [line.split()[-1] for line in open('/proc/net/unix') "
        "if '%016x' % int.from_bytes(int(os.environ['STAND_IN_UUID']).to_bytes(8, 'little'), 'big') in line][0]; "
        "os.seteuid({}); door = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET); door.connect('\\0' + name[1:]); "
        "os.seteuid(0); list(iter(lambda: door.recv(1), b''))"
    )
    process(knock.format(65534), options="")
    assert tell(holder) == 66
    process(knock.format(0), options="")
    assert tell(holder) == 2


@pytest.mark.device
def test_an_idle_process_gives_its_cache_back():
    vralloc.trim()
    before = vralloc.memory_reserved()
    vralloc.Block(64 * MIB).free()
    vralloc.configure(idle_release_ms=20)
    try:
        deadline = time.monotonic() + 30
        while vralloc.memory_reserved() > before:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    finally:
        vralloc.configure(idle_release_ms=0)


@pytest.mark.stand_in
def test_a_forked_child_does_not_keep_its_parents_seat(process):
    count_sockets = (
        "sum(__import__('pathlib').Path('/proc/self/fd', fd).is_socket() for fd in os.listdir('/proc/self/fd'))"
    )
    parent = process(CACHE)
    tell(parent, f"before = {count_sockets}; child = os.fork() or os._exit({count_sockets})")
    tell(parent, "assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == before - 1")
