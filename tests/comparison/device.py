"""All that a program does with a GPU besides allocating, on the real driver or its stand-in."""

import ctypes
from ctypes import byref, c_uint32, c_void_p

RELAXED, NON_BLOCKING, DISABLE_TIMING, PORTABLE_AND_MAPPED = 2, 1, 2, 3
WORDS = 1 << 16
# A copy engine would make streams wait for each other.
COPY_A_WORD = b""".version 6.3
.target sm_70
.address_size 64
.entry copy(.param .u64 to, .param .u64 from) {
  .reg .u64 %to, %from; .reg .u32 %word;
  ld.param.u64 %to, [to]; ld.param.u64 %from, [from];
  ld.volatile.u32 %word, [%from]; st.volatile.u32 [%to], %word;
}"""


def caller(library):
    """Calls a function by name. Integers are passed whole."""
    return lambda name, *arguments: getattr(library, name)(
        *(c_void_p(each) if isinstance(each, int) else each for each in arguments)
    )


class Device:
    def __init__(self):
        library = ctypes.CDLL("libcuda.so.1")
        self.call, self.is_stand_in = caller(library), hasattr(library, "stand_in_hold")
        self.must("cuInit", 0)
        self.context = self.make("cuDevicePrimaryCtxRetain", 0)
        self.enter()
        self.words = (c_uint32 * WORDS).from_address(self.make("cuMemHostAlloc", 4 * WORDS, PORTABLE_AND_MAPPED))
        if not self.is_stand_in:
            self.copy = self.make("cuModuleGetFunction", self.make("cuModuleLoadData", COPY_A_WORD), b"copy")
        # A kernel's first launch may wait for the whole device.
        block = self.make("cuMemAlloc_v2", 1 << 24)
        for size in (1 << 10, 1 << 24):
            self.fill(block, size, 1, 0)
        self.read(0, block, 0)
        self.must("cuMemFree_v2", block)

    def must(self, name, *arguments):
        status = self.call(name, *arguments)
        assert status == 0, f"{name} gave {status}"

    def make(self, name, *arguments):
        made = c_void_p()
        self.must(name, byref(made), *arguments)
        return made.value

    def enter(self):
        self.must("cuCtxSetCurrent", self.context)

    def address_of(self, word):
        return ctypes.addressof(self.words) + 4 * word

    def fill(self, block, size, byte, stream):
        for start, length in [(block, 4), (block + size - 4, 4)] if self.is_stand_in else [(block, size)]:
            self.must("cuMemsetD8Async", start, byte, length, stream)

    def read(self, word, address, stream):
        if self.is_stand_in:
            return self.must("cuMemcpyAsync", self.address_of(word), address, 4, stream)
        values = [c_void_p(self.address_of(word)), c_void_p(address)]
        arguments = (c_void_p * 2)(*map(ctypes.addressof, values))
        return self.must("cuLaunchKernel", self.copy, 1, 1, 1, 1, 1, 1, 0, stream, arguments, 0)

    def hold(self, gate, stream):
        """Returns what opens the gate. Gates take words from the end."""
        if self.is_stand_in:
            number = self.call("stand_in_hold", stream)
            return lambda: self.call("stand_in_release", number)
        self.must("cuStreamWaitValue32_v2", stream, self.address_of(WORDS - gate), 1, 0)
        return lambda: self.words.__setitem__(WORDS - gate, 1)
