"""Prints a C file that compiles only while a header keeps all that it declares today.

Usage: describe.py HEADER. The C compiler supplies the numbers and the prototypes.
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

PREAMBLE = """\
/* Written by abi/regenerate.sh --freeze. It compiles while <vralloc.h> keeps this interface. */
#include <vralloc.h>

#define CONSTANT(name, value) _Static_assert(name == value, #name " changed")
#define SIZE(type, size) _Static_assert(sizeof(type) == size, #type " may not grow")
#define LEAST_SIZE(type, size) _Static_assert(sizeof(type) >= size, #type " shrank")
#define FIELD(type, field, offset, size) \\
  _Static_assert(offsetof(type, field) == offset && sizeof(((type *)0)->field) == size, \\
                 #type "." #field " changed")
/* A function is named first, which fails if it is gone. Declaring it again fails if it changed. */
#define DECLARED(name) _Static_assert(sizeof &name, #name)
"""
PROTOTYPE = r"(extern [^(]*\b(vralloc_\w+) \(.*;)"


def print_statements(header: str) -> Iterator[str]:
    """Yields C statements, each of which prints one assertion."""
    code = re.sub(r"/\*.*?\*/|//[^\n]*", "", header, flags=re.DOTALL)
    for name in re.findall(r"^#define (VRALLOC_\w+) +[-(]*\d", code, re.MULTILINE):
        yield f'printf("CONSTANT({name}, %lld);\\n", (long long){name});'
    for body, struct in re.findall(
        r"typedef struct[^{;]*\{(.*?)\} (\w+);", code, re.DOTALL
    ):
        fields = re.findall(r"(\w+)(?:\[\w+\])?[;,]", body)
        yield 'puts("");'
        rule = "LEAST_SIZE" if fields[0] == "struct_size" else "SIZE"
        yield f'printf("{rule}({struct}, %zu);\\n", sizeof({struct}));'
        for field in fields:
            yield (
                f'printf("FIELD({struct}, {field}, %zu, %zu);\\n",'
                f" offsetof({struct}, {field}), sizeof((({struct} *)0)->{field}));"
            )


def main() -> None:
    header = Path(sys.argv[1]).resolve()
    statements = "\n".join(print_statements(header.read_text()))
    source = f"#include <stdio.h>\nint main(void) {{\n{statements}\n}}\n"
    with tempfile.TemporaryDirectory() as folder:
        program, declarations = Path(folder, "describe"), Path(folder, "declarations")
        compiler = ["gcc", "-include", header, "-aux-info", declarations, "-o", program]
        subprocess.run([*compiler, "-xc", "-"], input=source, text=True, check=True)
        print(PREAMBLE)
        print(subprocess.check_output(program, text=True))
        for prototype, name in re.findall(PROTOTYPE, declarations.read_text()):
            print(f"DECLARED({name});\n{prototype}")


if __name__ == "__main__":
    main()
