"""Weights that are larger than the card: each layer's are one parked block."""

import collections
import ctypes
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from vralloc import _abi
from vralloc._errors import Error
from vralloc._library import c_api

if TYPE_CHECKING:
    import torch

Model = TypeVar("Model", bound="torch.nn.Module")
_ALIGNMENT = 512
_SMALLEST_LAYER = 1 << 20
_ABSENT = "vralloc.torch.park_weights() has parked this weight, so only the forward pass of its own layer can use it"


def park_weights(model: Model, device: "torch.device | str | int" = "cuda") -> Model:
    """Moves a model that only runs forward to a GPU, in place of `model.to(device)`, even if it does not fit.

    The layers are the members of its `ModuleList`s and `Sequential`s. As many as must wait on the host, and come
    in ahead of their turn. Their weights are frozen, and can be used only by their own layer and `state_dict()`.
    """
    import torch

    from vralloc.torch import install

    install()
    gpu = torch.device(device)
    if gpu.type != "cuda":
        raise ValueError(f"weights can be parked only on a GPU, not on {gpu}")
    gpu = torch.device("cuda", torch.cuda.current_device() if gpu.index is None else gpu.index)
    owners = collections.Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))

    def can_park(weight: torch.Tensor) -> bool:
        is_plain = type(weight) is torch.nn.Parameter and weight.layout == torch.strided and not weight.is_meta
        return is_plain and owners[id(weight)] == 1

    layers = [(layer, list(filter(can_park, layer.parameters()))) for layer in _layers(model)]
    layers = [(layer, weights) for layer, weights in layers if sum(each.nbytes for each in weights) >= _SMALLEST_LAYER]
    if not layers:
        raise Error("park_weights found no layers of 1 MiB or more in a ModuleList or Sequential of this model")
    for layer, weights in layers:
        _Layer(weights, gpu).follow(layer)
    model.to(gpu)
    return model


def _layers(module: "torch.nn.Module") -> Iterator["torch.nn.Module"]:
    """A member that is called, and that no list of its own makes up."""
    import torch

    lists = (torch.nn.ModuleList, torch.nn.Sequential)
    for child in module.children():
        is_called = type(child).forward is not torch.nn.Module.forward
        if isinstance(module, lists) and is_called and not isinstance(child, lists):
            yield child
        else:
            yield from _layers(child)


class _Loan:
    """The memory of a borrowed layer. Its tensors keep this alive, so a view that escapes stays valid."""

    def __init__(self, layer: "_Layer", stream: int) -> None:
        block = _abi.Block()
        c_api().parked_borrow(layer.handle, stream, block)
        self.__cuda_array_interface__ = {
            "version": 2,
            "typestr": "|u1",
            "shape": (block.size,),
            "data": (block.ptr, False),
        }
        self.flags = _abi.PARKED_UNCHANGED
        self._layer, self.stream = layer, stream

    def __del__(self) -> None:
        if hasattr(self, "_layer"):
            self._layer.give_back(self.stream, self.flags)


class _Layer:
    def __init__(self, weights: list["torch.nn.Parameter"], gpu: "torch.device") -> None:
        import torch

        self._weights, self._gpu = weights, gpu
        self._loan: weakref.ref[_Loan] | None = None
        self._kept_for_graphs: torch.Tensor | None = None
        # Threads take turns in a layer, and it may call itself.
        self._turn = threading.RLock()
        self._entered: list[int] = []
        self._versions: list[int] = []
        # The type, shape, strides and offset of each.
        self._places, size = [], 0
        for weight in weights:
            strides = torch.empty_like(weight, device="meta").stride()
            self._places.append((weight.dtype, weight.shape, strides, size // weight.itemsize))
            size += -(-weight.nbytes // _ALIGNMENT) * _ALIGNMENT
        self._absent = [_absent_like(weight, gpu) for weight in weights]

        stream, block, handle = self._stream(), _abi.Block(), ctypes.c_uint64()
        c_api().allocate(_abi.Device(_abi.GPU, gpu.index), size, stream, block)
        c_api().park(block.ptr, stream, _abi.PARK_IN_TURN, handle)
        self.handle = handle.value
        weakref.finalize(self, c_api().parked_free, self.handle).atexit = False
        loan = self._borrow()
        loan.flags = 0
        for weight, view in zip(weights, self._views(loan), strict=True):
            view.copy_(weight.detach())
        for weight, absent in zip(weights, self._absent, strict=True):
            weight.requires_grad_(False).grad = None
            if weight.is_inference():
                # Such a tensor cannot count its changes, or take ordinary data.
                with torch.inference_mode(False):
                    torch.utils.swap_tensors(weight, torch.nn.Parameter(absent, requires_grad=False))
            weight.data = absent

    def follow(self, module: "torch.nn.Module") -> None:
        import torch

        module.register_forward_pre_hook(torch.compiler.disable(lambda *_: self._enter()), prepend=True)
        module.register_forward_hook(torch.compiler.disable(lambda *_: self._leave()), always_call=True)
        module.register_state_dict_post_hook(lambda _, state, prefix, __: self._save(module, state, prefix))
        forward, leave = module.forward, torch.compiler.disable(self._leave)

        @functools.wraps(forward)
        def interruptible(*arguments: Any, **options: Any) -> Any:
            try:
                return forward(*arguments, **options)
            except KeyboardInterrupt:  # PyTorch runs no hook after this.
                leave()
                raise

        module.forward = interruptible

    def give_back(self, stream: int, flags: int) -> None:
        c_api().parked_return(self.handle, stream, flags)

    def _stream(self) -> int:
        import torch

        return int(torch.cuda.current_stream(self._gpu).cuda_stream)

    def _borrow(self) -> _Loan:
        import torch

        stream = self._stream()
        loan = (self._loan and self._loan()) or _Loan(self, stream)
        if loan.stream != stream and not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize(self._gpu)
            loan.stream = stream
        self._loan = weakref.ref(loan)
        return loan

    def _views(self, loan: _Loan) -> list["torch.Tensor"]:
        import torch

        with torch.inference_mode(False):
            whole = torch.as_tensor(loan, device=self._gpu)
            if torch.cuda.is_current_stream_capturing():
                self._kept_for_graphs = whole
            return [whole.view(dtype).as_strided(*place) for dtype, *place in self._places]

    def _read_versions(self) -> list[int]:
        return [weight._version for weight in self._weights]

    def _enter(self) -> None:
        self._turn.acquire()
        self._entered.append(threading.get_ident())
        if len(self._entered) == 1:
            for weight, view in zip(self._weights, self._views(self._borrow()), strict=True):
                weight.data = view
            self._versions = self._read_versions()

    def _leave(self) -> None:
        # It also runs if an earlier hook has failed.
        if threading.get_ident() not in self._entered:
            return
        self._entered.pop()
        try:
            if not self._entered and self._loan and (loan := self._loan()):
                if self._versions != self._read_versions():
                    loan.flags = 0
                for weight, absent in zip(self._weights, self._absent, strict=True):
                    weight.data = absent
                del loan
        finally:
            self._turn.release()

    def _save(self, module: "torch.nn.Module", state: dict[str, Any], prefix: str) -> None:
        own = set(map(id, self._weights))
        try:
            self._enter()
            for name, weight in module.named_parameters():
                if id(weight) in own and prefix + name in state:
                    state[prefix + name] = weight.detach().cpu()
        finally:
            self._leave()


def _absent_like(weight: "torch.Tensor", gpu: "torch.device") -> "torch.Tensor":
    """It has the weight's shape, type and device, and raises an error if it is read."""
    import torch

    with torch.inference_mode(False):
        absent = torch.empty((), dtype=weight.dtype, device=gpu).expand(weight.shape)
    torch._C._set_storage_data_ptr_access_error_msg(absent.untyped_storage()._cdata, _ABSENT)
    return absent
