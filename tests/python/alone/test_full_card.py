"""Tests that fill the card, so nothing else may run on it meanwhile."""

import importlib.util

import pytest

import vralloc
from processes import MIB, run

pytestmark = pytest.mark.gpu


def test_a_job_starts_its_libraries_and_trains_on_a_card_that_another_process_has_filled():
    pytest.importorskip("torch")
    with vralloc.Block(vralloc.mem_get_info()[0] - 2048 * MIB):
        output, errors = run(
            """
            import torch, vralloc
            # These fill the card before any library has started.
            first = [torch.empty(64 << 20, dtype=torch.uint8, device="cuda") for _ in range(32)]
            model = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.Flatten(), torch.nn.Linear(14400, 10)).cuda()
            images, optimizer = torch.randn(64, 3, 32, 32, device="cuda"), torch.optim.SGD(model.parameters(), lr=1e-4)
            for _ in range(3):
                optimizer.zero_grad()
                (loss := model(images).square().mean()).backward()
                optimizer.step()
                print(loss.item())
            """,
            VRALLOC_TORCH=1,
            VRALLOC_CONF="overflow:4GiB",
        )
    vralloc.trim()
    losses = list(map(float, output.split()))
    assert len(losses) == 3 and losses[0] > losses[1] > losses[2]
    assert "overflow to the host" in errors


def test_two_processes_each_take_most_of_the_card_in_turn_only_as_neighbours():
    most = vralloc.mem_get_info()[0] * 7 // 10
    take = f"import vralloc; vralloc.Block({most})"
    vralloc.Block(most).free()
    with pytest.raises(AssertionError, match="out of memory"):
        run(take, VRALLOC_CONF="neighbours:true")
    vralloc.configure(neighbours=True)
    run(take, VRALLOC_CONF="neighbours:true")
    vralloc.configure(neighbours=False)
    assert vralloc.memory_reserved() == 0


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_jax_and_pytorch_each_use_most_of_the_card_in_turn():
    code = """
        import vralloc
        vralloc.jax.install()
        import jax, torch
        count = int(0.7 * torch.cuda.mem_get_info()[1]) >> 30
        for round_ in range(2):
            arrays = [jax.numpy.full(1 << 28, round_ + 1.0) for _ in range(count)]
            assert arrays[0][-1] == arrays[-1][0] == round_ + 1
            del arrays
            tensors = [torch.full((1 << 28,), round_ + 3.0, device="cuda") for _ in range(count)]
            assert tensors[0][-1] == tensors[-1][0] == round_ + 3
            del tensors
        assert count << 30 <= vralloc.max_memory_allocated() < (count + 3) << 30
    """
    run(code, VRALLOC_TORCH=1)
