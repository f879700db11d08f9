"""Builds the Rust workspace and puts its results into the wheel."""

import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

WORKSPACE = Path(__file__).resolve().parents[2]
PLACES = {
    "libvralloc.so": "lib/libvralloc.so.1",
    "libvralloc_preload.so": "lib/libvralloc_preload.so",
    "vralloc": "bin/vralloc",
}
GLUE = {"cupy/glue.c": "libvralloc_cupy.so", "_dlpack.c": "libvralloc_dlpack.so"}


def build_with_cargo() -> Path:
    if not shutil.which("cargo"):
        raise RuntimeError("building vralloc needs Rust, and cargo is not on the PATH: see https://rustup.rs")
    target = WORKSPACE / os.environ.get("CARGO_TARGET_DIR", "target")
    command = ["cargo", "build", "--locked", "--release", "--workspace", "--target-dir", str(target)]
    subprocess.run(command, cwd=WORKSPACE, check=True)
    return target / "release"


def build_glue(source: Path, library: Path) -> Path:
    """It uses only the C library's oldest functions, so it suits any glibc. Rust needs this compiler anyway, to link."""
    flags = ["-std=gnu11", "-O2", "-Wall", "-Wextra", "-shared", "-fPIC", "-s", f"-I{WORKSPACE / 'include'}"]
    subprocess.run([*shlex.split(os.environ.get("CC", "cc")), *flags, "-o", library, source], check=True)
    return library


class NativeFiles(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise RuntimeError("vralloc has no editable install, since the package must hold the built library")
        platform = sysconfig.get_platform().replace("-", "_")
        files = build_data["force_include"]
        # Set by build-wheel.sh, which builds for an old glibc and adds shims.
        if prebuilt := os.environ.get("VRALLOC_BINARIES"):
            binaries = Path(prebuilt)
            for shim in binaries.glob("libvralloc_torch-*.so"):
                files[str(shim)] = f"vralloc/_native/lib/{shim.name}"
        else:
            binaries = build_with_cargo()
        for name, place in PLACES.items():
            files[str(binaries / name)] = f"vralloc/_native/{place}"
        self.scratch = tempfile.TemporaryDirectory()
        for source, name in GLUE.items():
            glue = build_glue(WORKSPACE / "python/src/vralloc" / source, Path(self.scratch.name, name))
            files[str(glue)] = f"vralloc/_native/lib/{name}"
        files[str(WORKSPACE / "include")] = "vralloc/_native/include"
        files[str(WORKSPACE / "torch_shim")] = "vralloc/_native/torch_shim"
        for licence in [*WORKSPACE.glob("LICENSE-*"), *binaries.glob("LICENSE-*")]:
            build_data["extra_metadata"][str(licence)] = licence.name
        # The package uses ctypes, so one wheel serves every version of Python.
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
