"""The interfaces through which programs allocate. Streams are handles, and 0 is the default pool.

`allocate` gives an address, or None when there is no memory. Any other failure raises.
"""

import contextlib
import ctypes
import os
import struct
from ctypes import byref, c_void_p

from device import caller

GPU = 0  # The kind and the index of vralloc's device, in one register.


class Driver:
    """cudaMallocAsync, or with the preload, what stands in for it."""

    def __init__(self, device):
        self.device = device

    def note_stream(self, stream, is_lasting):
        pass

    def forget_stream(self, stream):
        pass

    def obtain(self, name, *arguments):
        address = c_void_p()
        status = self.device.call(name, byref(address), *arguments)
        assert status in (0, 2), f"{name} gave {status}"
        return None if status else address.value

    def allocate(self, size, stream, pool):
        if pool:
            return self.obtain("cuMemAllocFromPoolAsync", size, pool, stream)
        return self.obtain("cuMemAllocAsync", size, stream)

    def free(self, address, stream):
        self.device.must("cuMemFreeAsync", address, stream)

    def free_finished(self, address):
        self.device.must("cuMemFree_v2", address)

    def create_pool(self, limit):
        pinned = on_device = 1
        return self.device.make("cuMemPoolCreate", struct.pack("4i2Q56x", pinned, 0, on_device, 0, 0, limit))

    def destroy_pool(self, pool):
        self.device.must("cuMemPoolDestroy", pool)

    def trim(self):
        self.device.must("cuMemPoolTrimTo", self.device.make("cuDeviceGetDefaultMemPool", 0), 0)


class Plain(Driver):
    """cudaMalloc."""

    def allocate(self, size, stream, pool):
        return self.obtain("cuMemAlloc_v2", size)

    def free(self, address, stream):
        self.free_finished(address)


class Library:
    def __init__(self, device):
        self.call, self.attached = caller(ctypes.CDLL(os.environ["VRALLOC_LIBRARY"])), set()

    def must(self, name, *arguments):
        status = self.call(f"vralloc_{name}", *arguments)
        assert status == 0, f"{name} gave {status}"

    def note_stream(self, stream, is_lasting):
        if is_lasting:
            self.must("stream_attach", GPU, stream, 0)
            self.attached.add(stream)

    def forget_stream(self, stream):
        if stream in self.attached:
            self.must("stream_detach", GPU, stream)
            self.attached.remove(stream)

    def allocate(self, size, stream, pool):
        block = (c_void_p * 3)()
        status = self.call("vralloc_allocate_with", GPU, size, stream, struct.pack("4Q", 32, pool, 0, 0), block)
        assert status in (0, 1), f"an allocation gave {status}"
        return None if status else block[0]

    def free(self, address, stream):
        self.must("free_on", address, stream)

    def free_finished(self, address):
        self.must("free_idle", address)

    def create_pool(self, limit):
        pool = c_void_p()
        self.must("pool_create", GPU, f"limit:{limit or 'none'}".encode(), 0, byref(pool))
        return pool.value

    def destroy_pool(self, pool):
        self.must("pool_release", pool)

    def trim(self):
        self.must("trim", GPU, 0)


class Tensors:
    """PyTorch's allocator, or with VRALLOC_TORCH, the shim."""

    def __init__(self, device):
        import torch

        self.torch, self.tensors, self.graphs = torch, {}, []
        self.streams, self.for_captures = {0: torch.cuda.default_stream()}, torch.cuda.Stream()
        self.pooled = [torch.cuda.Stream() for _ in range(8)]
        # What the first capture sets up may wait for the device.
        self.replay(1 << 10, 0, lambda address, stream: device.fill(address, 1 << 10, 1, stream))
        self.first_graph = self.graphs.pop()

    def take_pooled_stream(self):
        self.pooled.append(stream := self.pooled.pop(0))
        self.streams[stream.cuda_stream] = stream
        return stream.cuda_stream

    def note_stream(self, stream, is_lasting):
        self.streams[stream] = self.torch.cuda.ExternalStream(stream)

    def forget_stream(self, stream):
        del self.streams[stream]

    def allocate(self, size, stream, pool):
        cuda = self.torch.cuda
        with cuda.stream(self.streams[stream]), cuda.use_mem_pool(pool) if pool else contextlib.nullcontext():
            try:
                tensor = self.torch.empty(size, dtype=self.torch.uint8, device="cuda")
            except self.torch.OutOfMemoryError:
                return None
        self.tensors[tensor.data_ptr()] = tensor
        return tensor.data_ptr()

    def free(self, address, stream):
        self.tensors.pop(address).record_stream(self.streams[stream])

    def create_pool(self, limit):
        return self.torch.cuda.MemPool()

    def destroy_pool(self, pool):
        pass

    def trim(self):
        self.graphs.clear()
        self.torch.cuda.empty_cache()

    def replay(self, size, stream, use):
        """Captures `use` of a temporary, and replays that on `stream`."""
        self.graphs.append(graph := self.torch.cuda.CUDAGraph())
        with self.torch.cuda.stream(self.for_captures):
            graph.capture_begin()
            temporary = self.torch.empty(size, dtype=self.torch.uint8, device="cuda")
            use(temporary.data_ptr(), self.for_captures.cuda_stream)
            del temporary
            graph.capture_end()
        with self.torch.cuda.stream(self.streams[stream]):
            graph.replay()
