"""The build stage: fills a folder that can be copied to the machine with the GPU. It needs no GPU and no nvcc."""

import json
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from .allocators import ALLOCATORS, PRELOADED
from .errors import BenchmarkError

BENCH = Path(__file__).resolve().parent.parent
ROOT = BENCH.parent

# For each variable of the Makefile: the wheel, its folder, and the library that travels with the programs.
WHEELS = {
    "CUDA": ("nvidia-cuda-runtime", "nvidia/cu13", "lib/libcudart.so.13"),
    "CCCL": ("nvidia-cuda-cccl", "nvidia/cu13", None),
    "RMM": ("librmm-cu13", "librmm", "lib64/librmm.so"),
    "LOGGER": ("rapids-logger", "rapids_logger", "lib64/librapids_logger.so"),
    "TORCH": ("torch", "torch", None),
}
PACKAGE_LIBRARY = "python/vralloc/_native/lib/libvralloc.so.1"
PROGRAM_NEEDS = {"cub": ["CCCL"], "rmm": ["RMM", "LOGGER"], "torch": ["TORCH"]}


def run(*command: str | Path, cwd: Path) -> None:
    try:
        subprocess.run(command, cwd=cwd, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BenchmarkError(f"{command[0]} failed: {error}") from error


def installed(wheel: str) -> metadata.Distribution:
    try:
        return metadata.distribution(wheel)
    except metadata.PackageNotFoundError as error:
        raise BenchmarkError(
            f"{wheel} is not installed: run 'pip install -r bench/requirements.txt', or choose other --allocators"
        ) from error


def commit() -> str:
    """Tells the results of one build from those of another."""
    command = ["git", "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "of an unknown commit"


def add_vralloc(folder: Path) -> None:
    run("cargo", "build", "--release", "--workspace", cwd=ROOT)
    release = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
    shutil.copy2(release / "libvralloc.so", folder / "lib/libvralloc.so.1")
    shutil.copy2(release / "libvralloc_preload.so", folder / "lib")
    shutil.copy2(release / "vralloc", folder / "bin/vralloc-command")


def add_python_package(folder: Path, objects: Path, make: list[str | Path], torch_version: str) -> None:
    """With its PyTorch shim, which would otherwise be compiled on the machine that measures."""
    shim = f"libvralloc_torch-{torch_version.partition('+')[0]}.so"
    shutil.copy2(folder / "lib/libvralloc.so.1", objects / "libvralloc.so")
    run(*make, f"PYTHON={sys.executable}", shim, cwd=objects)
    copy_sources(ROOT / "python/src/vralloc", folder / "python/vralloc")
    libraries = (folder / PACKAGE_LIBRARY).parent
    libraries.mkdir(parents=True, exist_ok=True)
    for library in (folder / "lib/libvralloc.so.1", objects / shim):
        shutil.copy2(library, libraries)


def copy_sources(source: Path, target: Path) -> None:
    shutil.copytree(source, target, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))


def build(folder: Path, names: list[str]) -> None:
    programs = sorted({ALLOCATORS[name].program for name in names})
    objects = ROOT / "build/bench-objects"
    for path in (folder / "bin", folder / "lib", objects):
        path.mkdir(parents=True, exist_ok=True)

    variables = [f"SOURCE={BENCH / 'harness'}", f"OUT={folder}"]
    versions = {"vralloc": commit()}
    for variable in ["CUDA", *(need for program in programs for need in PROGRAM_NEEDS.get(program, []))]:
        wheel, subfolder, library = WHEELS[variable]
        distribution = installed(wheel)
        location = Path(str(distribution.locate_file(subfolder)))
        variables.append(f"{variable}={location}")
        versions[wheel] = distribution.version
        if library:
            shutil.copy2(location / library, folder / "lib")
    if "vralloc" in programs or PRELOADED.name in names:
        add_vralloc(folder)
    targets = [folder / "bin" / program for program in programs]
    make: list[str | Path] = ["make", "--silent", "--file", BENCH / "harness/Makefile", *variables]
    run(*make, *targets, cwd=objects)
    if "vralloc" in programs and "torch" in programs:
        add_python_package(folder, objects, make, versions["torch"])
    elif "vralloc" in programs:
        (folder / PACKAGE_LIBRARY).unlink(missing_ok=True)  # An earlier build must not be measured as this one.

    (folder / "versions.json").write_text(json.dumps(versions))
    shutil.copy2(BENCH / "run.py", folder)
    for part in ("suite", "traces", "workloads"):
        copy_sources(BENCH / part, folder / part)
