"""Generates correct programs, as lists of steps.

The uses of a block form one chain, each ordered after the last. A gate holds a stream until a later step opens it.
The generator follows which gates each piece of work lies behind, so it never has the host wait for one, and it knows
what must have finished at each look. A negative gate is one that the work may or may not lie behind.
"""

import random
from dataclasses import dataclass, field

KIB, MIB = 1 << 10, 1 << 20
SIZES = [KIB, 300 * KIB, 3 * MIB, 24 * MIB, 64 * MIB, 512 * MIB, 1024 * MIB]
THREADS, MOST_STREAMS, MOST_BLOCKS, STEPS = 3, 8, 10, 80
POOL_LIMIT = 256 * MIB
# The contracts: cudaMallocAsync's, cudaMalloc's and that of PyTorch's tensors.
ORDERED, PLAIN, TENSORS = "ordered", "plain", "tensors"


@dataclass(eq=False)
class Stream:
    name: int
    kind: str  # legacy, per_thread, blocking, non_blocking, or PyTorch's own: pooled
    thread: int | None = None
    gates: set = field(default_factory=set)

    def is_blocking(self):
        return self.kind in ("per_thread", "blocking")


@dataclass(eq=False)
class Block:
    name: int
    home: Stream
    stream: Stream  # of its latest use


class Generator:
    def __init__(self, contract, seed):
        self.contract, self.random, self.steps = contract, random.Random(f"{contract} {seed}"), []
        self.names = iter(range(1, 1 << 30))
        self.streams, self.destroyed, self.blocks, self.pools = [], [], [], []
        self.shut, self.touches, self.is_capturing = set(), {}, False
        self.legacy = self.add_stream("legacy")
        for thread in range(2) if contract != TENSORS else ():
            self.add_stream("per_thread", thread)
        for _ in range(3):
            self.create_stream()

    def emit(self, call, *arguments, on=None):
        thread = on.thread if on and on.thread is not None else self.random.randrange(THREADS)
        self.steps.append((thread, call, *arguments))

    def add_stream(self, kind, thread=None):
        self.streams.append(stream := Stream(next(self.names), kind, thread))
        self.emit("create_stream", stream.name, kind, self.random.random() < 0.5)
        return stream

    def queue(self, stream):
        """The legacy stream and those with default flags wait for each other."""
        if stream.is_blocking():
            stream.gates |= self.legacy.gates
        if stream is self.legacy:
            stream.gates.update(*(other.gates for other in self.streams + self.destroyed if other.is_blocking()))

    def is_held(self, stream):
        return self.may_hold(stream.gates | (self.legacy.gates if stream.is_blocking() else set()))

    def may_hold(self, gates):
        return any(abs(gate) in self.shut for gate in gates)

    def hand_over(self, block, stream):
        earlier, block.stream = block.stream, stream
        pair = {earlier, stream}
        is_implied = self.contract != TENSORS and self.legacy in pair and any(each.is_blocking() for each in pair)
        if earlier is stream or is_implied:
            return
        self.queue(earlier)
        self.queue(stream)
        stream.gates |= earlier.gates
        self.emit("record", earlier.name, on=earlier)
        self.emit("wait", stream.name, on=stream)

    def any_stream(self, likely=None):
        return likely if likely in self.streams and self.random.random() < 0.5 else self.random.choice(self.streams)

    def touch(self, block, stream):
        self.hand_over(block, stream)
        self.queue(stream)
        self.touches[slot := len(self.touches)] = set(stream.gates)
        self.emit("touch", block.name, stream.name, slot, on=stream)

    def new_block(self, stream, size, pool=0):
        self.blocks.append(block := Block(next(self.names), stream, stream))
        self.emit("allocate", block.name, size, stream.name, pool, on=stream)
        if self.contract == ORDERED and stream is self.legacy:
            # The driver makes it a barrier if it reuses memory that another stream has freed.
            blocking = [other for other in self.streams + self.destroyed if other.is_blocking()]
            stream.gates |= {-abs(gate) for other in blocking for gate in other.gates}
        return block

    def end_block(self, block):
        self.blocks.remove(block)
        if self.contract == PLAIN:
            self.emit("free_and_wait", block.name)
            self.shut.clear()
        elif self.contract == ORDERED:
            self.hand_over(block, self.any_stream(block.home))
            self.queue(block.stream)
            self.emit("free", block.name, block.stream.name, on=block.stream)
        else:
            if block.home in self.streams and self.random.random() < 0.5:
                self.hand_over(block, block.home)
            if block.stream is not block.home:
                self.queue(block.stream)
            self.emit("free", block.name, block.stream.name)

    def before_a_wait(self):
        """For calls that may wait for the device under PyTorch's own allocator."""
        if self.contract == TENSORS:
            self.open_all()

    def open_all(self):
        self.shut.clear()
        self.emit("open_all")

    # Each of the following is one choice of the generator's.

    def allocate(self):
        if len(self.blocks) < MOST_BLOCKS:
            pool, is_limited = self.random.choice([(0, False), (0, False), *self.pools])
            stream = self.any_stream(self.legacy)
            block = self.new_block(stream, self.random.choice(SIZES[:2] if is_limited else SIZES), pool)
            self.touch(block, self.any_stream(stream))

    def use(self):
        for block in self.random.sample(self.blocks, min(1, len(self.blocks))):
            self.touch(block, self.any_stream(block.stream))

    def free(self):
        for block in self.random.sample(self.blocks, min(1, len(self.blocks))):
            self.end_block(block)

    def replace(self):
        """A temporary and its successor, which is likely to get its memory."""
        home, size = self.any_stream(self.legacy), self.random.choice(SIZES)
        for stream in (home, self.any_stream(home)):
            self.touch(block := self.new_block(stream, size), self.any_stream(stream))
            self.touch(block, block.stream)
            self.end_block(block)

    def compete(self):
        """The same, where only the temporary's user is held, so that any change of order shows."""
        self.open_all()
        home, size = self.any_stream(self.legacy), self.random.choice(SIZES)
        blocking = [stream for stream in self.streams if stream.is_blocking()]
        users = blocking if blocking and home is self.legacy else self.streams
        self.touch(first := self.new_block(home, size), home)
        self.hold(user := self.random.choice([home, *users]))
        self.touch(first, user)
        if self.contract != PLAIN:
            self.end_block(first)
        successors = [self.new_block(self.any_stream(home), size) for _ in range(2)]
        for block in successors:
            self.touch(block, self.random.choice([block.stream, *users]))
            self.look()
        for block in [first, *successors]:
            if block in self.blocks:
                self.end_block(block)

    def free_when_finished(self):
        for block in [block for block in self.blocks if not self.is_held(block.stream)][:1]:
            if self.contract == ORDERED and block.stream is not self.legacy:
                self.blocks.remove(block)
                self.emit("finish", block.stream.name, on=block.stream)
                self.emit("free_finished", block.name)

    def churn(self):
        """Allocators treat a busy stream differently."""
        if self.contract != PLAIN:
            stream = self.any_stream()
            if self.contract == ORDERED:
                self.queue(stream)
            self.emit("churn", stream.name, on=stream)

    def hold(self, stream=None):
        self.queue(stream := stream or self.any_stream())
        stream.gates.add(gate := next(self.names))
        self.shut.add(gate)
        self.emit("hold", gate, stream.name, on=stream)

    def open(self):
        for gate in self.random.sample(sorted(self.shut), min(1, len(self.shut))):
            self.shut.remove(gate)
            self.emit("open", gate)

    def look(self):
        due = [slot for slot, gates in self.touches.items() if not self.may_hold(gates)]
        optional = [slot for slot, gates in self.touches.items() if self.may_hold(gates) and not gates & self.shut]
        self.emit("look", due, optional)

    def create_stream(self):
        if len(self.streams) < MOST_STREAMS:
            kinds = ["blocking", "non_blocking", "pooled" if self.contract == TENSORS else "non_blocking"]
            self.add_stream(self.random.choice(kinds))

    def destroy_stream(self):
        stream = self.any_stream()
        if stream.kind not in ("blocking", "non_blocking") or (self.contract == TENSORS and self.is_held(stream)):
            return
        self.streams.remove(stream)
        self.destroyed.append(stream)
        for block in self.blocks:
            if block.stream is stream:
                # An order that is only implied would end with the stream.
                self.touch(block, self.any_stream())
        if self.contract == TENSORS:
            self.emit("finish", stream.name)
        self.emit("destroy_stream", stream.name)

    def change_pools(self):
        if self.contract == PLAIN:
            return
        if len(self.pools) < 2:
            self.pools.append(pool := (next(self.names), self.contract == ORDERED and self.random.random() < 0.5))
            self.emit("create_pool", pool[0], POOL_LIMIT if pool[1] else 0)
        elif not (self.contract == TENSORS and self.is_capturing):
            self.before_a_wait()
            self.emit("destroy_pool", self.pools.pop(0)[0])

    def ask_too_much(self):
        limited = [name for name, is_limited in self.pools if is_limited]
        self.before_a_wait()
        stream = self.any_stream()
        size, pool = (2 * POOL_LIMIT, limited[0]) if limited else (1 << 46, 0)
        self.emit("allocate", 0, size, stream.name, pool, on=stream)

    def trim(self):
        if self.contract != PLAIN:
            self.before_a_wait()
            self.emit("trim")

    def capture_aside(self):
        """Another library's capture, which nothing that an allocator does may ruin."""
        self.is_capturing = not self.is_capturing
        self.steps.append((0, "begin_capture" if self.is_capturing else "end_capture"))

    def replay_a_graph(self):
        if self.contract == TENSORS and not self.is_capturing:
            self.queue(stream := self.any_stream())
            self.touches[slot := len(self.touches)] = set(stream.gates)
            self.emit("replay_a_graph", self.random.choice(SIZES), stream.name, slot)


WEIGHTS = {
    Generator.allocate: 16,
    Generator.use: 10,
    Generator.free: 12,
    Generator.replace: 10,
    Generator.compete: 6,
    Generator.free_when_finished: 3,
    Generator.churn: 2,
    Generator.hold: 6,
    Generator.open: 7,
    Generator.look: 10,
    Generator.create_stream: 3,
    Generator.destroy_stream: 4,
    Generator.change_pools: 2,
    Generator.ask_too_much: 1,
    Generator.trim: 1,
    Generator.capture_aside: 2,
    Generator.replay_a_graph: 1,
}


def generate(contract, seed):
    """Each step is a thread, a method of the player, and its arguments."""
    generator = Generator(contract, seed)
    for choice in generator.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=STEPS):
        choice(generator)
    generator.look()
    generator.open_all()
    if generator.is_capturing:
        generator.capture_aside()
    generator.look()
    return generator.steps
