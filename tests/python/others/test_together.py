"""Several frameworks in one process."""

import importlib.util

import pytest

from processes import run

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not all(map(importlib.util.find_spec, ["torch", "cupy"])), reason="needs PyTorch and CuPy"),
]


def test_pytorch_then_cupy_take_70_percent_of_the_limit():
    run("""
        import cupy, torch, vralloc
        vralloc.torch.install()
        vralloc.cupy.install()
        vralloc.set_limit(1000 << 20)
        for torch_stream, cupy_stream in [(None, cupy.cuda.Stream.null), (torch.cuda.Stream(), cupy.cuda.Stream())]:
            with torch.cuda.stream(torch_stream):
                tensor = torch.ones(700 << 20, dtype=torch.uint8, device="cuda")
                del tensor
            with cupy_stream:
                assert int(cupy.full(700 << 20, 2, cupy.uint8).min()) == 2
        assert 700 << 20 <= vralloc.max_memory_reserved() <= 1000 << 20
    """)


def test_dlpack_keeps_arrays_alive_both_ways():
    run("""
        import cupy, torch, vralloc
        vralloc.torch.install()
        vralloc.cupy.install()
        size = 8 << 20
        array = cupy.from_dlpack(torch.full((size,), 1.0, device="cuda"))
        tensor = torch.from_dlpack(cupy.full(size, 2.0, cupy.float32))
        tensor.record_stream(torch.cuda.Stream())
        vralloc.trim()
        others = torch.zeros(size, device="cuda"), cupy.zeros(size, cupy.float32)
        assert bool((array == 1).all()) and bool((tensor == 2).all())
        del array, tensor, others
        assert vralloc.memory_allocated() == 0
    """)
