"""Raw blocks of memory."""

import weakref
from typing import Any

from vralloc import _abi, _dlpack
from vralloc._arguments import DeviceLike, StreamLike, as_device, as_size, as_stream, device_name
from vralloc._errors import Error
from vralloc._library import c_api


class Block:
    """Bytes on a device, freed by `free`, at the end of a `with`, or when the last reference goes.

    With a `stream`, the block is used and freed in that stream's order. With none it may be used
    on any stream, and is reused only after all work queued before its free. A tensor made of it
    through DLPack shares the memory, which is then freed by whoever lets go last.
    """

    def __init__(self, size: int, device: DeviceLike = None, *, stream: StreamLike = None) -> None:
        block = _abi.Block()
        self.size = as_size(size, "the size")
        self._stream = as_stream(stream)
        c_api().allocate(as_device(device), self.size, self._stream, block)
        self.device = device_name(block.device)
        self._ptr: int = block.ptr or 0
        self._dlpack_device = _dlpack.device_of(block.device)
        self._ownership = _dlpack.Ownership(block, self.size, stream)
        self._finalizer = weakref.finalize(self, self._ownership.let_go)
        self._finalizer.atexit = False

    @property
    def ptr(self) -> int:
        """The address; 0 for an empty block."""
        if not self._finalizer.alive:
            raise Error("the block was freed")
        return self._ptr

    def free(self) -> None:
        """Frees the block, or leaves that to the last tensor made of it. Later calls do nothing."""
        self._finalizer()

    def __enter__(self) -> "Block":  # noqa: PYI034 (Python 3.10 has no Self)
        return self

    def __exit__(self, *_: object) -> None:
        self.free()

    def __reduce__(self) -> str:
        raise TypeError("a vralloc.Block cannot be copied or pickled")

    def __repr__(self) -> str:
        place = f"at {self._ptr:#x}" if self._finalizer.alive else "freed"
        return f"<vralloc.Block of {self.size} bytes on {self.device}, {place}>"

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device == "host":
            raise AttributeError("a block of host memory is not a CUDA array")
        # This protocol spells the legacy stream 1, and forbids 0.
        stream = None if self._stream == _abi.NO_STREAM else self._stream or 1
        return {"version": 3, "shape": (self.size,), "typestr": "|u1", "data": (self.ptr, False), "stream": stream}

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._dlpack_device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """The bytes as a vector of uint8, for `from_dlpack`. Work on `stream` will follow that on the block's."""
        if copy or (dl_device is not None and tuple(dl_device) != self._dlpack_device):
            raise BufferError(f"a vralloc.Block is never copied, so it stays on {self.device}")
        if self.ptr:
            _dlpack.order_streams(self._dlpack_device, self._stream, stream)
        return self._ownership.capsule(is_versioned=max_version is not None and max_version[0] >= 1)
