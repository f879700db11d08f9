"""Usage: prebuild_shim.py TORCH_VERSION TORCH_FOLDER CUDA_INCLUDE BINARIES

Adds that version's shim to the folder BINARIES, which holds libvralloc.so.
"""

import sys
from pathlib import Path

TOOLS = Path(__file__).resolve().parent
sys.path.insert(0, str(TOOLS.parent / "src"))

from vralloc.torch._shim import Build, compile_shim, prebuilt_name

version, torch, cuda, binaries = sys.argv[1:]
compile_shim(
    Build(Path(torch), version, commit="", cxx11_abi=True),
    sources=TOOLS.parents[1] / "torch_shim",
    headers=[TOOLS.parents[1] / "include", Path(cuda)],
    library=Path(binaries, "libvralloc.so"),
    output=Path(binaries, prebuilt_name(version)),
    flags=["-include", str(TOOLS / "portable.hpp"), "-s", "-Wall", "-Wextra", "-Werror"],
)
