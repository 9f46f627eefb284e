"""The ops through which a compiled graph calls Python.

Each has an ordered effect, so the compiler neither drops, reorders nor recomputes it, and CUDA
graphs end before it and resume after it. It names its receiver by a handle. That is a
tensor, because a constant would give each layer a graph of its own.

No op returns a tuple. Inductor would unpack it inside a CUDA graph, which then neither owns the
tensors nor copies them in.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, Literal
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from opwatch import _torch
from opwatch.errors import OpwatchError
from opwatch.taps import checkpoints

#: How the gradient passes a function: unchanged, or times each element's own derivative.
Gradient = Literal["straight_through", "elementwise"]

_receivers: WeakValueDictionary[int, Receiver] = WeakValueDictionary()
_numbers = itertools.count(1)


class Receiver:
    """What the ops call. A `note` is a constant of the graph. Once it is gone, they do nothing."""

    def __init__(self) -> None:
        self.number = next(_numbers)
        _receivers[self.number] = self

    def new_handle(self) -> Tensor:
        with _torch.outside_inference():
            return _handle(self.number)

    def enter(self) -> Receiver | None:
        """The receiver for the other ops of one call. The graph does not keep it alive."""
        return None

    def show(self, note: str, tensors: list[Tensor]) -> None:
        pass

    def replace(self, note: str, tensor: Tensor) -> Tensor:
        return tensor


def _handle(number: int) -> Tensor:
    # It has an axis because Inductor moves scalars to the GPU.
    return torch.full((1,), number, dtype=torch.int64, device="cpu")


def _receiver(handle: Tensor) -> Receiver | None:
    return _receivers.get(handle.item())  # type: ignore[arg-type]


def _enter(handle: Tensor, differentiable: bool) -> Tensor:
    with checkpoints.InGraph(differentiable):
        receiver = _receiver(handle)
        entered = None if receiver is None else receiver.enter()
    return _handle(0 if entered is None else entered.number)


def _show(handle: Tensor, note: str, tensors: list[Tensor]) -> None:
    if (receiver := _receiver(handle)) is not None:
        receiver.show(note, tensors)


def _replace(handle: Tensor, note: str, tensor: Tensor, differentiable: bool) -> Tensor:
    with checkpoints.InGraph(differentiable):
        receiver = _receiver(handle)
        return _like(tensor, tensor if receiver is None else receiver.replace(note, tensor))


def _replace_with_slope(handle: Tensor, note: str, tensor: Tensor) -> Tensor:
    """The result and its derivative, stacked."""
    receiver = _receiver(handle)
    with checkpoints.InGraph(True), _torch.autograd_inside_op():
        leaf = tensor.detach().requires_grad_()
        result = leaf if receiver is None else receiver.replace(note, leaf)
        (slope,) = torch.autograd.grad(result, leaf, torch.ones_like(result))
    return torch.stack([_like(tensor, result.detach()), slope]).contiguous()


def _like(given: Tensor, result: Tensor) -> Tensor:
    """`result` in memory of its own, laid out as the compiler was told."""
    if (result.shape, result.dtype, result.device) != (given.shape, given.dtype, given.device):
        raise OpwatchError(
            "inside compiled code a tensor can be replaced only by one of its shape, dtype and "
            f"device: got {list(result.shape)}, {result.dtype} on {result.device} "
            f"for {list(given.shape)}, {given.dtype} on {given.device}"
        )
    shared = result.untyped_storage().data_ptr() == given.untyped_storage().data_ptr()
    if shared or result.storage_offset():
        return torch.empty_like(given).copy_(result)
    if given.is_contiguous() and result.stride() == given.stride():
        return result
    promised = torch.empty_like(given)
    return result if result.stride() == promised.stride() else promised.copy_(result)


_library = torch.library.Library("opwatch", "FRAGMENT")


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.cudagraph_unsafe,))
    _library.impl(name, _torch.never_compiled(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"opwatch::{name}", fake, lib=_library)
    op = getattr(torch.ops.opwatch, name).default
    _torch.skip_dispatcher(op, run)
    return _torch.run_once_in_order(op)


_enter_op = _define(
    "enter(Tensor handle, bool differentiable) -> Tensor",
    _enter,
    lambda handle, _: torch.empty_like(handle),
)
_show_op = _define("show(Tensor handle, str note, Tensor[] tensors) -> ()", _show, lambda *_: None)
_replace_op = _define(
    "replace(Tensor handle, str note, Tensor tensor, bool differentiable) -> Tensor",
    _replace,
    lambda handle, note, tensor, _: torch.empty_like(tensor),
)
_replace_with_slope_op = _define(
    "replace_with_slope(Tensor handle, str note, Tensor tensor) -> Tensor",
    _replace_with_slope,
    lambda handle, note, tensor: tensor.new_empty(2, *tensor.shape),
)


class _Replace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, handle: Tensor, note: str, sloped: bool) -> Tensor:
        if not sloped:
            return _replace_op(handle, note, tensor.detach(), True)  # type: ignore[no-any-return]
        result, slope = _replace_with_slope_op(handle, note, tensor.detach())
        ctx.save_for_backward(slope)
        return torch.empty_like(tensor).copy_(result)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        slopes = ctx.saved_tensors
        return (gradient * slopes[0] if slopes else gradient), None, None, None


@_torch.traced_below_dynamo
def enter(handle: Tensor) -> Tensor:
    return _enter_op(handle, torch.is_grad_enabled())  # type: ignore[no-any-return]


def show(handle: Tensor, note: str, tensors: list[Tensor]) -> None:
    _show_op(handle, note, [tensor.detach() for tensor in tensors])


@_torch.traced_below_dynamo
def replace(handle: Tensor, note: str, tensor: Tensor, gradient: Gradient) -> Tensor:
    differentiable = torch.is_grad_enabled()
    if differentiable and tensor.requires_grad:
        return _Replace.apply(tensor, handle, note, gradient == "elementwise")  # type: ignore[no-any-return]
    return _replace_op(handle, note, tensor.detach(), differentiable)  # type: ignore[no-any-return]
