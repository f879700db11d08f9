"""Names the user's lines that hold most memory, for the out-of-memory message. The shim supplies the stacks."""

import ctypes
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from types import CodeType
from typing import Any

_MOST_SHOWN = 3
# As in `vralloc report`, so that the two name the same line.
_LIBRARY_PATH = re.compile(r"/torch/|site-packages|dist-packages|/lib/python3|torchinductor_|<frozen |<eval_with_key>")
_STACK_HEADER = "include/torch/csrc/profiler/combined_traceback.h"
_STACK_LAYOUT = re.compile(
    r"CapturedTraceback : public c10::GatheredContext {\s*struct PyFrame {\s*void\* code;[^\n]*\s*int lasti;\s*};"
    r".*? private:\s*std::vector<PyFrame> frames_;",
    re.DOTALL,
)


class _Frame(ctypes.Structure):
    _fields_ = (("code", ctypes.py_object), ("instruction", ctypes.c_int))


class _Stack(ctypes.Structure):
    _fields_ = (("frames", ctypes.POINTER(_Frame)), *((name, ctypes.c_size_t) for name in ("depth", "bytes", "blocks")))


def can_read_stacks(torch_folder: Path) -> bool:
    """Whether this PyTorch lays its stacks out as holders.hpp expects."""
    header = torch_folder / _STACK_HEADER
    return header.exists() and bool(_STACK_LAYOUT.search(header.read_text(encoding="utf-8")))


@ctypes.CFUNCTYPE(None, ctypes.POINTER(_Stack), ctypes.c_size_t, ctypes.c_void_p, ctypes.c_size_t)  # type: ignore[untyped-decorator]
def namer(stacks: Any, count: int, text: int, room: int) -> None:
    line = _describe(stacks[:count]).encode(errors="replace")[: room - 1]
    # A character that was cut in two would keep PyTorch from raising the error.
    line = line.decode(errors="ignore").encode() + b"\0"
    ctypes.memmove(text, line, len(line))


def _describe(stacks: Iterable[_Stack]) -> str:
    sizes, blocks = Counter[str](), Counter[str]()
    for stack in stacks:
        place = _users_line(stack.frames[: stack.depth])
        sizes[place] += stack.bytes
        blocks[place] += stack.blocks
    shown = (
        f"\n  {size / 2**20:,.2f} MiB in {blocks[place]} block{'s' * (blocks[place] != 1)}: {place}"
        for place, size in sizes.most_common(_MOST_SHOWN)
    )
    return "\nOf what was allocated since the history began, these lines hold most:" + "".join(shown)


def _users_line(frames: list[_Frame]) -> str:
    """The innermost frame outside installed code, or else the innermost of all."""
    if not frames:
        return "the backward pass, or C++"
    frame = next((frame for frame in frames if not _LIBRARY_PATH.search(frame.code.co_filename)), frames[0])
    code: CodeType = frame.code
    lines = (line for start, end, line in code.co_lines() if start <= frame.instruction < end)
    return f"{code.co_filename}:{next(lines, None) or code.co_firstlineno} in {code.co_name}"
