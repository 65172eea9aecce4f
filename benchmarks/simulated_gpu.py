"""A device that computes on the CPU, keeps a GPU's rules about where tensors live, and counts its work.

It refuses an operation that mixes its tensors with the host's, as CUDA does. It has no autocast, so it runs
in float32. Registering it changes torch for the whole process.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "lift_fresh")
_SIZED_BY_DATA = (aten.nonzero, aten.masked_select, aten._unique2, aten._local_scalar_dense, aten.equal)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)

counts: Counter[str] = Counter()  # Of `launches`, `waits` and `attention calls`.
attention_shapes: set[tuple[object, ...]] = set()  # Those that cuDNN would build a graph for.


class _Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.bfloat16]


_setup_privateuseone_for_python_backend("simulated", _Backend())
DEVICE = torch.device("simulated", 0)


class OnDevice(Tensor):
    data_on_host: Tensor

    @staticmethod
    def __new__(cls, data: Tensor) -> "OnDevice":
        with _disable_current_modes():
            tensor = Tensor._make_wrapper_subclass(
                cls, data.shape, data.stride(), data.storage_offset(), dtype=data.dtype, device=DEVICE
            )
        tensor.data_on_host = data
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *arguments: Any) -> Any:  # type: ignore[override]
        raise AssertionError("A simulated tensor was used outside `simulating`.")


def _unwrapped(values: Any) -> Any:
    return tree_map_only(OnDevice, lambda tensor: tensor.data_on_host, values)


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords, kind = dict(keywords or {}), operation.overloadpacket
        tensors = [each for each in tree_leaves((arguments, keywords)) if isinstance(each, Tensor)]
        reads_device = any(isinstance(each, OnDevice) for each in tensors)
        stays = keywords["device"].type == DEVICE.type if keywords.get("device") else reads_device
        if not (reads_device or stays):
            return operation(*arguments, **keywords)
        from_host = sum(not isinstance(each, OnDevice) and each.ndim > 0 for each in tensors)
        if kind in (aten._to_copy, aten.copy_):
            is_queued = keywords.get("non_blocking") or arguments[2:] == (True,)
            counts["waits"] += not stays or (bool(from_host) and not is_queued)
        elif kind in _INDEXING and isinstance(arguments[0], OnDevice):
            indices = [each for each in arguments[1] if each is not None]
            counts["waits"] += from_host + sum(each.dtype == torch.bool for each in indices)
        elif from_host and not kind.__name__.endswith("_like"):
            raise RuntimeError(f"{operation} was given tensors of both the host and the device.")
        counts["waits"] += kind in _SIZED_BY_DATA
        counts["launches"] += not (operation.is_view or kind.__name__.startswith(_NO_KERNEL))
        if "device" in keywords:
            keywords["device"] = torch.device("cpu")
        result = operation(*_unwrapped(arguments), **_unwrapped(keywords))
        if kind.__name__.endswith("_"):
            return arguments[0]
        return tree_map_only(Tensor, OnDevice, result) if stays else result


class _OneKernel(torch.autograd.Function):
    """A fused attention, which counts as one launch in each direction."""

    @staticmethod
    def forward(context: Any, attend: Callable[..., Tensor], *inputs: OnDevice) -> Tensor:
        counts.update(["launches", "attention calls"])
        with _disable_current_modes(), torch.set_grad_enabled(any(context.needs_input_grad)):
            context.inputs = [each.data_on_host.detach().requires_grad_() for each in inputs]
            context.output = attend(*context.inputs)
            return OnDevice(context.output.detach())

    @staticmethod
    def backward(context: Any, gradient: OnDevice) -> tuple[Tensor | None, ...]:
        counts["launches"] += 1
        with _disable_current_modes():
            return None, *map(
                OnDevice, torch.autograd.grad(context.output, context.inputs, gradient.data_on_host)
            )


def as_one_kernel(function: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
    """Call an attention function on the query, key and value that its arguments begin with."""
    assert all(
        isinstance(each, OnDevice) for each in tree_leaves((arguments, keywords)) if torch.is_tensor(each)
    )
    rest, keywords = _unwrapped((arguments[3:], keywords))
    return _OneKernel.apply(lambda *inputs: function(*inputs, *rest, **keywords), *arguments[:3])


def _as_index(index: Any) -> Any:
    if isinstance(index, tuple):
        return tuple(map(_as_index, index))
    return torch.tensor(index, dtype=torch.long) if isinstance(index, list) else index


class _Functions(TorchFunctionMode):
    """Handles the calls that reach a device without passing through the dispatcher."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords, is_ours = keywords or {}, bool(arguments) and isinstance(arguments[0], OnDevice)
        if function is torch.tensor and torch.device(keywords.get("device") or "cpu").type == DEVICE.type:
            return function(*arguments, **keywords | {"device": None}).to(DEVICE)
        if not is_ours:
            return function(*arguments, **keywords)
        if function is Tensor.new_tensor:
            return torch.tensor(arguments[1], dtype=arguments[0].dtype).to(DEVICE)
        if function is Tensor.tolist:
            return arguments[0].cpu().tolist()
        if function in (Tensor.__getitem__, Tensor.__setitem__):
            return function(arguments[0], _as_index(arguments[1]), *arguments[2:])
        if function is torch.nn.functional.scaled_dot_product_attention:
            attention_shapes.add((arguments[0].shape, arguments[1].shape, torch.is_grad_enabled()))
            function = partial(as_one_kernel, function)
        return function(*arguments, **keywords)


@contextmanager
def simulating() -> Iterator[None]:
    """Tensors can be on `DEVICE` only inside this."""
    with torch.autograd.set_multithreading_enabled(False), _Operations(), _Functions():
        yield
