import gc
import sys

import pytest

import vralloc.torch

torch = pytest.importorskip("torch")
vralloc.torch.install()


@pytest.fixture(autouse=True)
def clean_slate():
    yield
    if torch.cuda.is_initialized():
        torch.cuda.memory._record_memory_history(None)
        torch.cuda.set_per_process_memory_fraction(1.0)
        if "torch._dynamo" in sys.modules:
            torch.compiler.reset()
        gc.collect()
        torch.cuda.synchronize()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
