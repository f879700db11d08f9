"""What the tests must know of the differences between releases of PyTorch."""

import pytest
import torch

RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))


def needs(*release):
    return pytest.mark.skipif(RELEASE < release, reason=f"new in PyTorch {release[0]}.{release[1]}")
