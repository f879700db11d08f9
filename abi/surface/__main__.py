"""Prints what programs can rely on outside the C interface, one fact a line.

Usage: python3 -B abi/surface SOURCE_FOLDER BUILD_FOLDER

The facts come from using the build as a program would. Each is worded so that a compatible change
only adds lines. A later build therefore keeps a release's interface if it prints all of its lines.
"""

import contextlib
import ctypes
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path


def cmake_facts(source: Path) -> Iterator[str]:
    """These alone are read from the source. tests/packaging builds against the targets."""
    files = [source / "CMakeLists.txt", *source.glob("cmake/*.cmake")]
    text = re.sub(r"#.*", "", "\n".join(file.read_text() for file in files))
    for target, kind in re.findall(r"add_library\((vralloc::\w+) (\w+)", text):
        yield f"cmake target {target} {kind}"
    for setting in re.findall(
        r"\b(?:option|find_program|set(?=\([^)]* CACHE ))\((VRALLOC_\w+)", text
    ):
        yield f"cmake setting {setting}"


def main() -> None:
    source, build = (Path(argument).resolve() for argument in sys.argv[1:])
    for name in [name for name in os.environ if name.startswith("VRALLOC_")]:
        del os.environ[name]
    # The Python package takes the library that is already loaded, so it need not be installed.
    ctypes.CDLL(str(build / "libvralloc.so"))
    sys.path.insert(0, str(source / "python/src"))
    import library
    import package
    import programs

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        facts = {
            *cmake_facts(source),
            *library.facts(),
            *package.facts(),
            *programs.facts(source, build),
        }
    print(*sorted(facts), sep="\n")


main()
