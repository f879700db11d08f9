"""Facts about the Python package: its public names, and the calls that each function takes.

Definitions are read from the source, since the modules for the frameworks import their frameworks.
"""

import ast
import inspect
from collections.abc import Iterator
from pathlib import Path

import vralloc


def function_facts(
    name: str, function: ast.FunctionDef, *, is_method: bool = False
) -> Iterator[str]:
    yield f"python {name}"
    if any(
        ast.unparse(decorator) == "property" for decorator in function.decorator_list
    ):
        return
    given = function.args
    positional = [parameter.arg for parameter in given.posonlyargs + given.args][
        is_method:
    ]
    least = len(positional) - len(given.defaults)
    defaults = dict(zip(positional[least:], given.defaults, strict=True))
    keywords = dict(
        zip(
            (parameter.arg for parameter in given.kwonlyargs),
            given.kw_defaults,
            strict=True,
        )
    )
    defaults |= {keyword: default for keyword, default in keywords.items() if default}
    required = [f"{keyword}=" for keyword in keywords if keyword not in defaults]
    # Each call that is valid is a fact, so a new required parameter loses some, and an optional one none.
    for count in range(least, len(positional) + 1):
        yield f"python {name}({', '.join(positional[:count] + required)})"
    for parameter in given.args + given.kwonlyargs:
        if parameter.arg in positional or parameter.arg in keywords:
            yield f"python {name} takes {parameter.arg} by name"
    for keyword, default in defaults.items():
        yield f"python {name} has {keyword}={ast.unparse(default)}"
    if given.kwarg:
        yield f"python {name} takes any keyword"


def class_facts(name: str, definition: ast.ClassDef) -> Iterator[str]:
    for member in definition.body:
        if isinstance(member, ast.FunctionDef) and (
            member.name[0] != "_" or member.name.endswith("__")
        ):
            yield from function_facts(f"{name}.{member.name}", member, is_method=True)
    for node in ast.walk(definition):
        match node:
            case ast.Attribute(ast.Name("self"), attribute, ast.Store()) if (
                attribute[0] != "_"
            ):
                yield f"python {name}.{attribute}"


def definition_facts(name: str, source: str) -> Iterator[str]:
    yield f"python {name}"
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and name.endswith(
            f".{node.name}"
        ):
            yield from (
                function_facts(name, node)
                if isinstance(node, ast.FunctionDef)
                else class_facts(name, node)
            )


def exported(source: str) -> list[str]:
    for node in ast.parse(source).body:
        match node:
            case ast.Assign([ast.Name("__all__")], names):
                return list(ast.literal_eval(names))
    return []


def facts() -> Iterator[str]:
    for name in vralloc.__all__:
        item = getattr(vralloc, name)
        yield from definition_facts(f"vralloc.{name}", inspect.getsource(item))
        for base in getattr(item, "__mro__", ())[1:-1]:
            yield f"python vralloc.{name} is a {base.__name__}"
        for position, field in enumerate(getattr(item, "_fields", ())):
            yield f"python vralloc.{name}.{field} is item {position}"
    if hasattr(vralloc, "__version__"):
        yield "python vralloc.__version__"
    folder = Path(vralloc.__file__).parent
    for file in [*folder.glob("[!_]*.py"), *folder.glob("[!_]*/__init__.py")]:
        module, source = (
            file.relative_to(folder).parts[0].removesuffix(".py"),
            file.read_text(),
        )
        for name in exported(source):
            yield from definition_facts(f"vralloc.{module}.{name}", source)
