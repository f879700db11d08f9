"""Builds the stand-in drivers and the programs that run on them."""

import os
from collections.abc import Callable
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import ROOT, plain

STAND_INS = ROOT / "c_tests/stand_ins"
SOURCES = Path(__file__).parent / "stand_in"


@pytest.fixture(scope="session")
def built(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("built")
    plain(STAND_INS / "build.sh", folder, VRALLOC_HIP_INCLUDE=os.environ.get("VRALLOC_HIP_INCLUDE", ""))
    return folder


@pytest.fixture(scope="session")
def build(built: Path) -> Callable[..., Path]:
    """build(SOURCE, DRIVER, FLAG...) gives a program that is linked to that stand-in."""
    programs: dict[tuple[object, ...], Path] = {}

    def build_once(source: str, driver: str = "cuda", *flags: object) -> Path:
        if not (built / driver).exists():
            pytest.skip("VRALLOC_HIP_INCLUDE does not name HIP's headers")
        key = (source, driver, *flags)
        if key not in programs:
            program = built / f"program{len(programs)}"
            vendor = ["-lcuda"] if driver == "cuda" else ["-DHIP", "-lamdhip64"]
            plain(
                *["cc", "-Wall", "-Werror", "-pthread", "-o", program, SOURCES / source, SOURCES / "gpu.c"],
                *[f"-I{STAND_INS}", f"-I{ROOT}/include", f"-L{built / driver}", f"-Wl,-rpath,{built / driver}"],
                *[*flags, *vendor, "-ldl"],
            )
            programs[key] = program
        return programs[key]

    return build_once


@pytest.fixture(scope="session")
def churn(build: Callable[..., Path]) -> list[object]:
    """Allocates and frees 100 device blocks and 100 pinned ones, and leaks one more."""
    return [build("scenarios.c"), "linked", "churn"]
