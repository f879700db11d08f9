"""Runs code in a new process, for what can happen only once in each."""

import os
import subprocess
import sys
import textwrap

MIB = 2**20


def start(*arguments, **variables):
    """A variable that is None is removed."""
    # Installing vralloc in the tests' own process sets VRALLOC_TORCH.
    environment = {**os.environ, "VRALLOC_TORCH": None, **variables}
    environment = {name: str(value) for name, value in environment.items() if value is not None}
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, *arguments], env=environment, stdout=pipe, stderr=pipe, text=True)


def finish(process):
    """Returns its output and its error output, once it has succeeded."""
    try:
        output, errors = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output, errors


def run(code, **variables):
    return finish(start("-c", textwrap.dedent(code), **variables))
