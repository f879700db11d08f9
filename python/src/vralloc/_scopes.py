"""What the installed frameworks do inside `Pool.use()` and `tag()`, so that those cover all their work."""

import contextlib
from collections.abc import Callable, Iterator

Hook = Callable[[], contextlib.AbstractContextManager[object]]
_hooks: list[Hook] = []


def add_hook(hook: Hook) -> None:
    _hooks.append(hook)


@contextlib.contextmanager
def followed_by_frameworks() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for hook in _hooks:
            stack.enter_context(hook())
        yield
