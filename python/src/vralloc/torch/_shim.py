"""Finds the shim that matches PyTorch: prebuilt, cached, or compiled now."""

import fcntl
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vralloc._errors import Error
from vralloc._library import NATIVE_FOLDER, SONAME

OLDEST = (2, 8)
SHIM_SONAME = "libvralloc_torch.so"
SOURCES = NATIVE_FOLDER / "torch_shim"
_ALLOCATOR_HEADERS = ("c10/c*/*Allocator*.h", "ATen/core/CachingHostAllocator.h")


class Build(NamedTuple):
    """One build of PyTorch."""

    folder: Path
    version: str
    commit: str
    cxx11_abi: bool


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def supported_build(torch: Any) -> Build:
    version = str(torch.__version__)
    if torch.version.hip:
        raise Error(f"vralloc.torch does not support ROCm builds of PyTorch, and this is {version}")
    if not torch.version.cuda:
        raise Error(f"vralloc.torch needs a CUDA build of PyTorch, and {version} has no CUDA")
    if _numbers(version) < OLDEST:
        raise Error(f"vralloc.torch needs PyTorch {OLDEST[0]}.{OLDEST[1]} or later, and this is {version}")
    return Build(Path(torch.__file__).parent, version, torch.version.git_version, torch.compiled_with_cxx11_abi())


def prebuilt_name(version: str) -> str:
    """One shim serves every CUDA variant of a release. Nightlies differ before the "+"."""
    return f"libvralloc_torch-{version.partition('+')[0]}.so"


def find_or_compile(build: Build) -> Path:
    prebuilt = NATIVE_FOLDER / "lib" / prebuilt_name(build.version)
    if build.cxx11_abi and prebuilt.exists():
        return prebuilt
    cached = _cache_folder() / f"libvralloc_torch-{build.version}-{_digest(build)}.so"
    if not cached.exists():
        try:
            _compile_once(build, cached)
        except OSError as error:
            raise Error(f"cannot build the PyTorch shim in {cached.parent} ({error}); set XDG_CACHE_HOME") from None
    return cached


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "vralloc", "shims")


def _digest(build: Build) -> str:
    """Covers the system too, since a home folder may be shared by unlike machines."""
    system = os.uname().machine, os.confstr("CS_GNU_LIBC_VERSION")
    digest = hashlib.sha256(repr((build.commit, build.cxx11_abi, system)).encode())
    for source in [*sorted(SOURCES.iterdir()), NATIVE_FOLDER / "include" / "vralloc.h"]:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _compile_once(build: Build, target: Path) -> None:
    """Ranks that start together wait for one compiler. The lock dies with its holder."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(target.with_suffix(".lock"), "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:
            pass  # Some network file systems have no locks. The rename alone keeps the file whole.
        if target.exists():
            return
        sys.stderr.write(f"vralloc: compiling its shim for PyTorch {build.version}, once, into {target.parent}\n")
        partial = target.with_suffix(f".{os.urandom(8).hex()}.partial")
        try:
            headers = [NATIVE_FOLDER / "include", *_cuda_headers(build)]
            compile_shim(build, SOURCES, headers, NATIVE_FOLDER / "lib" / SONAME, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def _cuda_headers(build: Build) -> list[Path]:
    """The runtime's headers come with PyTorch's wheels, and the crt/ ones that they include with Triton."""
    packages = build.folder.parent
    folders = sorted(packages.glob("nvidia/cu[0-9]*/include"), reverse=True)
    folders += [packages / "nvidia/cuda_runtime/include"]
    folders += [Path(os.environ[name], "include") for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    folders += [packages / "triton/backends/nvidia/include", Path("/usr/local/cuda/include")]
    folders += Path(sys.prefix).glob("targets/*/include")  # conda
    for header in ("cuda_runtime_api.h", "crt/host_defines.h"):
        if not any((folder / header).exists() for folder in [*folders, Path("/usr/include")]):
            raise Error(f"compiling the shim for PyTorch {build.version} needs CUDA's {header}; set CUDA_HOME")
    return [folder for folder in folders if folder.is_dir()]


def _compiler(build: Build) -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    prebuilt = [path.stem.partition("-")[2] for path in (NATIVE_FOLDER / "lib").glob(prebuilt_name("*"))]
    prebuilt.sort(key=_numbers)
    raise Error(
        f"vralloc needs a C++ compiler to build its shim for PyTorch {build.version}, and "
        + (f"CXX names {named[0]!r}, which was not found" if named else "found none: install g++ or set CXX")
        + (f". This wheel needs none for PyTorch {', '.join(prebuilt)}." if prebuilt else ".")
    )


def _feature_flags(build: Build, sources: Path) -> list[str]:
    """Says which of the names that versions.hpp asks about are in this PyTorch's interface."""
    asked = set(re.findall(r"TORCH_HAS_(\w+)", (sources / "versions.hpp").read_text()))
    headers = [header for pattern in _ALLOCATOR_HEADERS for header in (build.folder / "include").glob(pattern)]
    code = re.sub(r"//.*", "", "\n".join(header.read_text("utf-8") for header in headers))
    present = set(re.findall(r"\w+", code))
    return [f"-DTORCH_HAS_{name}={name in present:d}" for name in sorted(asked)]


def compile_shim(
    build: Build, sources: Path, headers: Sequence[Path], library: Path, output: Path, flags: Sequence[str] = ()
) -> None:
    """`headers` are the folders of vralloc's and CUDA's headers, and `library` is libvralloc."""
    command = [*_compiler(build), "-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-shared", "-fvisibility=hidden", *flags]
    command += [f"-D_GLIBCXX_USE_CXX11_ABI={build.cxx11_abi:d}", *_feature_flags(build, sources)]
    command += [f"-isystem{folder}" for folder in [build.folder / "include", *headers]]
    command += [str(sources / "shim.cpp"), "-o", str(output), f"-Wl,-soname,{SHIM_SONAME}", str(library)]
    # The CUDA runtime is not linked: the shim gets whichever version libc10_cuda brings.
    command += [f"-L{build.folder / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise Error(
            f"the shim does not compile against PyTorch {build.version}. It needs a C++20 compiler, and a "
            f"PyTorch newer than this vralloc may be unsupported.\n{shlex.join(command)}\n{result.stderr[:4000]}"
        )
