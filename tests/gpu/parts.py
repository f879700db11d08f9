"""What runs on the GPU, and how it is built there."""

import os
import re
import shutil
import sys
import sysconfig
import zipfile
from collections import Counter
from pathlib import Path

from runner import Job, Part, Tally, count_junit, count_totals

ROOT = Path(__file__).resolve().parents[2]
STAGE = ROOT / "build/gpu"
LIBRARIES = STAGE / "lib"
SOAK_SECONDS = 15
COMPARED_PROGRAMS = 40
# They measure or fill the card's memory, or expect a call to return before a short kernel ends.
LONE_PRELOAD_TESTS = "test_alone or other_frees or async_free_returns or no_waits or threshold"
# Their tests start processes or compile, so they are slow one after another.
WORKERS = {"test_install": 4, "test_training": 3, "test_serving": 3, "test_jax": 2, "test_recipes": 2}


def prepare(work: Path, driver: Path) -> None:
    """Lays out in `work` what the jobs expect there, and sets the variables that they share."""
    for wheel in (STAGE / "wheels").glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(work / "rmm")
    links = {
        "binaries/vralloc": STAGE / "bin/vralloc",
        "binaries/libvralloc_preload.so": LIBRARIES / "libvralloc_preload.so",
        "spare/libcuda.so": driver,
    }
    for cublas in cuda_wheels().glob("lib/libcublas.so.*"):
        links["spare/libcublas.so"] = cublas
    for name, target in links.items():
        (work / name).parent.mkdir(exist_ok=True)
        (work / name).symlink_to(target)
    os.environ.update(
        PYTHONPATH=before("PYTHONPATH", STAGE / "python", work / "rmm"),
        PYTHONUNBUFFERED="1",
        # Dozens of processes import PyTorch, which is slow without bytecode.
        PYTHONDONTWRITEBYTECODE="",
        PYTHONPYCACHEPREFIX=str(work / "bytecode"),
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
    )


def before(variable: str, *folders: Path) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))


def cuda_wheels() -> Path:
    """The CUDA libraries that come with PyTorch."""
    return Path(sysconfig.get_path("purelib"), "nvidia/cu13")


def pytest(work: Path, name: str, build: Job | None, *arguments: object, workers: int = 0, **variables: str) -> Job:
    folder = work / "pytest" / name
    folder.mkdir(parents=True)
    command: list[object] = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--durations=3"]
    command += ["-p", "no:cacheprovider", f"--basetemp={folder}/tmp", f"--junitxml={folder}/report.xml"]
    if workers:
        command += ["-p", "xdist.plugin", "-n", workers]
    return Job(name, [*command, *arguments], lambda _: count_junit(folder / "report.xml"), build, variables)


def count_soak(output: str) -> Tally:
    return Tally(passed=output.count("every block was intact"))


def count_check(output: str) -> Tally:
    results = re.findall(r"(?m)^(ok|skipped|FAILED|not run) +gpu:\S+ +\w+ +\w+ +(.*)", output)
    words = [word for word, _ in results]
    skips = Counter(detail for word, detail in results if word == "skipped")
    return Tally(words.count("ok"), words.count("FAILED") + words.count("not run"), skips)


def check_part() -> Part:
    """It holds a stream back for a limited time, so it must not wait for its turn on the GPU."""
    return Part("check", 70, [Job("check", [STAGE / "bin/vralloc", "check"], count_check)], is_alone=True)


def c_parts(work: Path) -> list[Part]:
    """Processes take turns on a GPU, so beside others these would get a fraction of their work done."""
    build = Job("the C build", [ROOT / "c_tests/build.sh", work / "c", LIBRARIES])
    soak = Job("soak", [work / "c/soak", "cuda", SOAK_SECONDS], count_soak, build)
    suite = Job("c", [work / "c/suite", "-j", 2, "-b", 50, "-t", 90, "cuda"], count_totals, build)
    return [Part("soak", 60, [soak], is_alone=True), Part("c", 180, [suite], is_alone=True)]


def preload_parts(work: Path, architecture: str) -> list[Part]:
    programs = work / "preload"
    toolkit = Path(shutil.which("nvcc") or "").resolve().parent.parent
    flags = f"-O2 -arch=sm_{architecture} -Xlinker -rpath,{toolkit}/lib64:{cuda_wheels()}/lib"
    make = ["make", "-sj", "-C", ROOT / "tests/preload/gpu", f"OUT={programs}", f"NVCCFLAGS={flags}"]
    # The compiler looks here last. They serve a toolkit that has no cuBLAS or no stub of the driver.
    spare = {
        "CPATH": before("CPATH", cuda_wheels() / "include"),
        "LIBRARY_PATH": before("LIBRARY_PATH", work / "spare"),
    }
    build = Job("the preload build", [*make, "all"], variables=spare)
    mpi_build = Job("the MPI build", [*make, f"LIBRARY_FOLDER={LIBRARIES}", "mpi"])

    def tests(name: str, build: Job, chosen: str, workers: int = 0, **variables: str) -> list[Job]:
        variables |= {"VRALLOC_BINARIES": str(work / "binaries"), "VRALLOC_GPU_PROGRAMS": str(programs)}
        return [
            pytest(work, name, build, ROOT / "tests/preload/test_gpu.py", "-k", chosen, workers=workers, **variables)
        ]

    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    return [
        Part("card", 120, tests("card", build, LONE_PRELOAD_TESTS), is_alone=True),
        Part("preload", 200, tests("preload", build, f"not ({LONE_PRELOAD_TESTS} or test_mpi)", 3)),
        Part("mpi", 200, tests("mpi", mpi_build, "test_mpi", 2, **as_root)),
    ]


def comparison_part(work: Path) -> Part:
    """It tells by the clock that work is held up, so it must not wait for its turn on the GPU."""
    shim = Job("the shim build", [sys.executable, "-c", "import vralloc.torch; vralloc.torch.install()"])
    variables = {"VRALLOC_BINARIES": str(LIBRARIES), "VRALLOC_PROGRAMS": str(COMPARED_PROGRAMS)}
    job = pytest(work, "comparison", shim, ROOT / "tests/comparison", workers=0, **variables)
    return Part("comparison", 240, [job], is_alone=True)


def cmake_job(work: Path, name: str, source: Path, *options: str) -> Job:
    folder, report = work / name, work / f"{name}.xml"
    script = 'cmake -B "$0" "$@" && cmake --build "$0" --parallel "$(nproc)"'
    # The tests that run meanwhile come first.
    configure = ["nice", "sh", "-c", script, folder, f"-S{source}", f"-DCMAKE_PREFIX_PATH={STAGE}", *options]
    command = ["ctest", "--test-dir", folder, "-j", 2, "--timeout", 90, "--output-on-failure", "--output-junit", report]
    return Job(name, command, lambda _: count_junit(report), Job(f"the {name} build", configure))


def cpp_part(work: Path, architecture: str) -> Part:
    headers = [f"-DCMAKE_CUDA_ARCHITECTURES={architecture}", f"-DRMM_PACKAGES={work / 'rmm'}"]
    torch = Path(sysconfig.get_path("purelib"), "torch/share/cmake/Torch")
    libtorch = [f"-DTorch_DIR={torch}", f"-DTORCH_CUDA_ARCH_LIST={architecture[:-1]}.{architecture[-1]}"]
    jobs = [
        cmake_job(work, "cpp", ROOT / "tests/cpp", *headers),
        cmake_job(work, "libtorch", ROOT / "tests/cpp/libtorch", *libtorch),
    ]
    return Part("cpp", 240, jobs)


def sanitizer_part() -> Part:
    return Part(
        "sanitizer", 150, [Job("sanitizer", [ROOT / "tests/diagnostics/sanitizer.sh", LIBRARIES], count_totals)]
    )


def python_parts(work: Path) -> list[Part]:
    """Each file is a job, so a framework that is missing fails the part instead of skipping its tests."""
    shim = Job("the shim build", [sys.executable, "-c", "import vralloc.torch; vralloc.torch.install()"])
    # The test of compiling would build a second shim, and needs no GPU.
    chosen = ["-m", "not stand_in", "-k", "not compile_once"]
    jobs: list[Job] = []
    alone: dict[str, list[Job]] = {"test_full_card": [], "test_serving_memory": []}
    for file in sorted((ROOT / "tests/python").rglob("test_*.py")):
        name = f"python/{file.parent.name}/{file.stem}"
        build = shim if file.parent.name in ("pytorch", "alone") or file.stem == "test_together" else None
        job = pytest(work, name, build, file, *chosen, workers=WORKERS.get(file.stem, 0))
        alone.get(file.stem, jobs).append(job)
    full, serving = alone.values()
    return [
        Part("full", 120, full, is_alone=True),
        Part("serving", 60, serving, is_alone=True),
        Part("python", 240, jobs),
    ]


def all_parts(work: Path, architecture: str) -> list[Part]:
    """`architecture` is the GPU's compute capability, as in "90"."""
    return [
        check_part(),
        *c_parts(work),
        *preload_parts(work, architecture),
        comparison_part(work),
        cpp_part(work, architecture),
        sanitizer_part(),
        *python_parts(work),
    ]
