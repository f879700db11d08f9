"""With overflow on, what autograd has saved leaves for the host, and nothing else changes."""

import contextlib
import copy
import gc

import pytest
import torch
from tensors import limit_to
from torch import nn
from torch.utils.checkpoint import checkpoint

import vralloc
import vralloc.torch
from processes import MIB

pytestmark = pytest.mark.device
ROWS = 8 * MIB // 4


@contextlib.contextmanager
def short_of_memory(mib, overflow="1GiB"):
    gc.collect()
    torch.cuda.empty_cache()
    vralloc.configure(overflow=overflow)
    limit_to(mib)
    torch.cuda.reset_peak_memory_stats()
    try:
        # The shim looks at the option again after any shortage.
        with contextlib.suppress(torch.OutOfMemoryError):
            torch.empty(1 << 40, dtype=torch.uint8, device="cuda")
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        vralloc.configure(overflow=None)
        vralloc.Pool.default().wake()
        vralloc.trim()


def stat(name):
    return vralloc.memory_stats()[name]


def activation(value):
    """Made with copies alone, since kernels do nothing on the stand-in."""
    return torch.full((ROWS,), float(value), requires_grad=True).cuda()


def saving(value):
    return activation(value).sin().grad_fn


def holds(tensor, value):
    return bool((tensor.detach().cpu() == value).all())


class Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        ctx.save_for_backward(tensor)
        return tensor.new_empty(1)


def test_saved_tensors_leave_and_come_back_as_they_were():
    with short_of_memory(64):
        nodes = [saving(value) for value in range(20)]
        assert stat("parked_host_bytes") >= 96 * MIB
        for _ in range(2):
            assert all(holds(node._saved_self, value) for value, node in enumerate(nodes))
        assert stat("peak_overflow_bytes") == 0
        del nodes
        assert stat("parked_bytes") == 0


def test_a_job_that_fits_puts_nothing_on_the_host():
    with short_of_memory(200):
        nodes = [saving(value) for value in range(20)]
        assert holds(nodes[0]._saved_self, 0) and stat("host_bytes") == 0


def test_what_the_program_can_still_reach_stays_in_place():
    with short_of_memory(96):
        kept = [activation(value) for value in range(3)]
        nodes = [tensor.sin().grad_fn for tensor in kept]
        addresses = [tensor.data_ptr() for tensor in kept]
        kept = [kept[0], kept[1].detach()[:10], kept[2].untyped_storage()]
        nodes += [saving(value) for value in range(20)]
        assert [each.data_ptr() for each in kept] == addresses == [node._saved_self.data_ptr() for node in nodes[:3]]
        assert holds(kept[0], 0) and holds(kept[1], 1) and stat("parked_host_bytes") > 0


def test_a_tensor_that_another_stream_uses_stays_in_place():
    with short_of_memory(64):
        shared = activation(3)
        shared.record_stream(torch.cuda.Stream())
        node, address = shared.sin().grad_fn, shared.data_ptr()
        del shared
        others = [saving(value) for value in range(20)]
        assert stat("parked_bytes") <= len(others) * 8 * MIB and node._saved_self.data_ptr() == address


def test_views_of_a_storage_leave_once_and_still_share_it():
    with short_of_memory(64):
        whole = activation(7)
        halves = [whole[:100].sin().grad_fn, whole.view(2, -1).t().sin().grad_fn]
        del whole
        others = [saving(value) for value in range(20)]
        assert stat("parked_bytes") >= len(others) * 8 * MIB
        first, second = (node._saved_self for node in halves)
        assert first.data_ptr() == second.data_ptr() and holds(first, 7)
        assert (first.shape, second.stride()) == ((100,), (1, ROWS // 2))


def test_a_change_in_place_is_still_an_error():
    with short_of_memory(64):
        changed = activation(1)
        node = changed.sin().grad_fn
        changed.add_(1)
        del changed
        others = [saving(value) for value in range(20)]
        with pytest.raises(RuntimeError, match="modified by an inplace operation.*is at version 1; expected version 0"):
            _ = node._saved_self
        del others


def test_the_users_hooks_work_as_ever():
    with short_of_memory(64):
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda _: activation(5)):
            replaced = saving(1)
        late = saving(2)
        others = [saving(value) for value in range(20)]
        late._raw_saved_self.register_hooks(lambda tensor: tensor.cpu() + 1, torch.Tensor.cuda)
        assert holds(replaced._saved_self, 5) and holds(late._saved_self, 3)
        with pytest.raises(RuntimeError, match="already been set"):
            late._raw_saved_self.register_hooks(lambda tensor: tensor, lambda tensor: tensor)
        del others


def test_a_python_function_gets_back_its_weights_and_what_it_has_labelled():
    with short_of_memory(96):
        labelled, frozen = activation(1), nn.Parameter(activation(2).detach(), requires_grad=False)
        labelled.label = "mine"
        outputs = [Save.apply(labelled), *(Save.apply(activation(value)) for value in range(20))]
        del labelled
        assert stat("parked_host_bytes") > 0 and holds(outputs[1].grad_fn.saved_tensors[0], 0)
        assert outputs[0].grad_fn.saved_tensors[0].label == "mine"
        product = activation(3) * frozen
        frozen.data = activation(4).detach()
        assert holds(product.grad_fn._saved_other, 4)


def test_a_tensor_of_two_streams_or_a_pool_stays():
    side, pool = torch.cuda.Stream(), torch.cuda.MemPool()
    with short_of_memory(96):
        shared = activation(1)
        nodes = [shared.sin().grad_fn]
        with torch.cuda.stream(side):
            nodes.append(shared.sin().grad_fn)
        with torch.cuda.use_mem_pool(pool):
            nodes.append(saving(2))
        del shared
        addresses = [node._saved_self.data_ptr() for node in nodes]
        others = [saving(value) for value in range(20)]
        assert [node._saved_self.data_ptr() for node in nodes] == addresses
        del others, nodes


def test_past_the_cap_it_runs_out_and_loses_nothing():
    with short_of_memory(64, overflow="32MiB"):
        nodes = []
        with pytest.raises(torch.OutOfMemoryError, match="cap of 32.00 MiB"):
            nodes.extend(saving(value) for value in range(20))
        del nodes[6:]
        assert all(holds(node._saved_self, value) for value, node in enumerate(nodes))


class Block(nn.Module):
    def __init__(self, width=256):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, states):
        return states + self.down(nn.functional.gelu(self.up(self.norm(states))))


def each_block(model, states, call):
    for block in model:
        states = call(block, states)
    return states.square().mean()


def plain(model, inputs):
    return torch.autograd.grad(model(inputs).square().mean(), list(model.parameters()))


def retained(model, inputs):
    loss = model(inputs).square().mean()
    return [torch.autograd.grad(loss, model[0].up.weight, retain_graph=True)[0] for _ in range(2)]


def double_backward(model, inputs):
    (slope,) = torch.autograd.grad(model(inputs).square().mean(), inputs, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), model[0].up.weight)


def checkpointed(model, inputs, is_reentrant=False):
    model.zero_grad()
    each_block(
        model, inputs, lambda block, states: block(checkpoint(block, states, use_reentrant=is_reentrant))
    ).backward()
    return [weight.grad for weight in model.parameters()]


def reentrant(model, inputs):
    return checkpointed(model, inputs, is_reentrant=True)


def compiled(model, inputs):
    call = torch.compile(lambda block, states: block(states), backend="aot_eager")
    return torch.autograd.grad(each_block(model, inputs, call), list(model.parameters()))


def beside_torch_func(model, inputs):
    loss = model(inputs).square().mean()
    slopes = torch.func.vmap(torch.func.grad(lambda rows: model[0](rows).sum()))(inputs.view(2, -1, 256))
    return [slopes.detach().sum(), *torch.autograd.grad(loss, list(model.parameters()))]


def beside_a_graph(model, inputs):
    loss = model(inputs).square().mean()
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(model[0]), (inputs.detach().requires_grad_(),))
    return torch.autograd.grad(loss + graphed(inputs).mean(), inputs)


def on_a_side_stream(model, inputs):
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), torch.autocast("cuda", torch.bfloat16):
        gradients = plain(model, inputs)
    side.synchronize()
    return gradients


JOBS = [plain, retained, double_backward, checkpointed, reentrant, compiled, beside_torch_func, beside_a_graph]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*AccumulateGrad")
@pytest.mark.parametrize("job", [*JOBS, on_a_side_stream])
def test_gradients_are_the_same_bit_for_bit(job):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(12))).cuda()
    inputs = torch.randn(16384, 256, device="cuda", requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    expected = [each.cpu() for each in job(model, inputs)]
    with short_of_memory(0.75 * torch.cuda.max_memory_allocated() / MIB, overflow="4GiB"):
        for _ in range(3):
            assert all(torch.equal(own.cpu(), other) for own, other in zip(job(model, inputs), expected, strict=True))
        assert stat("peak_parked_host_bytes") > 0


class Copying(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.weight = nn.Parameter(torch.full((ROWS,), float(value)))
        self.bias = nn.Parameter(torch.full((3,), value, dtype=torch.bfloat16))

    def forward(self, change=False):
        if change:
            self.weight.copy_(torch.full((ROWS,), -1.0))
        return self.weight[:5], self.bias.cpu()


def test_weights_larger_than_the_limit_take_turns():
    with short_of_memory(100, overflow=None):
        layers = vralloc.torch.park_weights(nn.ModuleList(Copying(value) for value in range(16)))
        escaped, _ = layers[3]()
        layers[5](change=True)
        for _ in range(3):
            for value, layer in enumerate(layers):
                assert all(map(holds, layer(), (-1 if value == 5 else value, value)))
        assert holds(escaped, 3) and 28 * MIB < stat("parked_host_bytes") < 64 * MIB
        assert layers[0].weight.is_cuda and layers[0].weight.shape == (ROWS,)
        with pytest.raises(RuntimeError, match="park_weights"):
            layers[0].weight.cpu()
        assert holds(layers.state_dict()["9.weight"], 9)
        del layers, layer, escaped
        gc.collect()
        assert stat("parked_bytes") == 0
        with pytest.raises(vralloc.Error, match="no layers"):
            vralloc.torch.park_weights(nn.Linear(8, 8))


def test_weights_that_were_made_in_inference_mode_can_be_parked():
    with short_of_memory(100, overflow=None), torch.inference_mode():
        layers = vralloc.torch.park_weights(nn.ModuleList(Copying(value) for value in range(16)))
        assert all(holds(layer()[0], value) for value, layer in enumerate(layers))
        del layers
        gc.collect()


def test_an_interrupted_layer_gives_its_weights_back():
    class Interrupted(Copying):
        def forward(self):
            raise KeyboardInterrupt

    layers = vralloc.torch.park_weights(nn.ModuleList([Interrupted(1)]))
    parked = stat("parked_bytes")
    with pytest.raises(KeyboardInterrupt):
        layers[0]()
    assert stat("parked_bytes") == parked > 0
    del layers
    gc.collect()


@pytest.mark.gpu
def test_a_model_with_parked_weights_gives_the_same_outputs():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(1024, 8, batch_first=True), 16).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) / 100)
    inputs = torch.randn(4, 128, 1024, device="cuda")
    # Hooks turn the layers' fused path off.
    model.layers.apply(lambda layer: layer.register_forward_hook(lambda *_: None))
    with torch.inference_mode():
        expected = copy.deepcopy(model).cuda()(inputs)
    with short_of_memory(400, overflow=None):
        vralloc.torch.park_weights(model)
        with torch.inference_mode():
            assert all(torch.equal(model(inputs), expected) for _ in range(3))
        assert stat("parked_host_bytes") > 0
        del model
        gc.collect()
