"""The ctypes structs must match the header that the package carries."""

import ctypes
import re
import subprocess

import vralloc
from vralloc import _abi


def test_structs_and_constants_match_the_header(tmp_path):
    facts = []
    for name, value in vars(_abi).items():
        if isinstance(value, type) and hasattr(value, "_fields_"):
            struct = "vralloc" + re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), name)
            # The header's struct may have grown at its end.
            facts.append(f"sizeof({struct}) >= {ctypes.sizeof(value)}")
            for field in (field for field, _ in value._fields_ if not field.startswith("_")):
                facts.append(f"offsetof({struct}, {field}) == {getattr(value, field).offset}")
                facts.append(f"sizeof((({struct} *)0)->{field}) == {getattr(value, field).size}")
        elif isinstance(value, int) and name not in ("SIZE_MAX", "NO_STREAM"):
            facts.append(f"VRALLOC_{name} == {value}")
    assert len(facts) > 50
    source = tmp_path / "facts.c"
    source.write_text("#include <vralloc.h>\n" + "".join(f'_Static_assert({fact}, "{fact}");\n' for fact in facts))
    subprocess.run(["cc", "-fsyntax-only", f"-I{vralloc.get_include()}", source], check=True)
