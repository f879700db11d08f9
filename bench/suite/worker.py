"""A process that answers each line with a line of JSON."""

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .allocators import Allocator
from .errors import BenchmarkError

PATIENCE_SECONDS = 60
EXIT_PATIENCE_SECONDS = 20
ERROR_CHARACTERS = 1000


def environment(allocator: Allocator) -> dict[str, str]:
    """The caller's environment, less whatever would reconfigure a peer."""
    variables = {key: value for key, value in os.environ.items() if not key.startswith("PYTORCH_")}
    if allocator.program == "torch" and (torch := find_spec("torch")) and torch.origin:
        folders = [str(Path(torch.origin).parent / "lib"), variables.get("LD_LIBRARY_PATH")]
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    return variables | allocator.environment


def abridged(errors: str) -> str:
    """Keeps both ends: C++ gives the cause before its stack, and Python after."""
    half = ERROR_CHARACTERS // 2
    return errors if len(errors) <= ERROR_CHARACTERS else f"{errors[:half]} … {errors[-half:]}"


class Worker:
    """Starts in the background; `read` gives its greeting once its context exists."""

    def __init__(self, command: list[str], variables: dict[str, str], folder: Path) -> None:
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed with the process)
        self._process = subprocess.Popen(
            command,
            cwd=folder,
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            bufsize=0,
        )

    def read(self, patience: float = PATIENCE_SECONDS) -> dict[str, Any]:
        assert self._process.stdout
        if not select.select([self._process.stdout], [], [], patience)[0]:
            self._kill()
            raise BenchmarkError(f"no answer in {patience} s")
        if line := self._process.stdout.readline():
            try:
                return dict(json.loads(line))
            except (ValueError, TypeError) as error:
                self._kill()
                raise BenchmarkError(f"answered {abridged(repr(line))}") from error
        status = self._process.wait()
        self._errors.seek(0)
        raise BenchmarkError(abridged(self._errors.read().strip()) or f"ended with status {status}")

    def send(self, request: str) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `read` says why the process ended
            self._process.stdin.write(f"{request}\n".encode())

    def ask(self, request: str) -> dict[str, Any]:
        self.send(request)
        return self.read()

    def dismiss(self) -> None:
        """Lets the process end, without waiting for it."""
        assert self._process.stdin
        self._process.stdin.close()

    def close(self) -> None:
        self.dismiss()
        try:
            self._process.wait(EXIT_PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            print(f"killed, since it did not exit: {self._process.args!r}", file=sys.stderr)
            self._kill()
        assert self._process.stdout
        self._process.stdout.close()
        self._errors.close()

    def _kill(self) -> None:
        self._process.kill()
        self._process.wait()


def close_all(workers: list[Worker]) -> None:
    """Ending a context is slow, so they end side by side."""
    for worker in workers:
        worker.dismiss()
    for worker in workers:
        worker.close()
