"""The keys of a JSON document."""

from collections.abc import Iterator

KINDS = {bool: "boolean", int: "number", float: "number", str: "string"}


def keys(path: str, value: object) -> Iterator[str]:
    """Each key's path with the type of its value. A null tells neither, so it is left out."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from keys(f"{path}.{key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from keys(f"{path}[]", item)
    elif value is not None:
        yield f"{path} is a {KINDS[type(value)]}"
