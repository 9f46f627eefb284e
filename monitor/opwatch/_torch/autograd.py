"""Autograd's nodes, hooks and switches."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any

import torch

_C: Any = torch._C


current_node: Callable[[], Any] = _C._current_autograd_node
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
forward_grad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled
# Several times cheaper than `torch.no_grad()`.
set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled


def node_number(node: Any) -> int:
    return node._sequence_nr()  # type: ignore[no-any-return]


def output_shape(node: Any, output: int) -> torch.Size | None:
    try:
        return torch.Size(node._input_metadata[output].shape)
    except (IndexError, RuntimeError, TypeError):  # a nested tensor's is not a list of numbers
        return None


@cache
def _saved_fields(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def is_checkpointed(node: Any) -> bool:
    if node.name() == "CheckpointFunctionBackward":
        return True
    kind: type = type(node)
    for name in _saved_fields(kind):
        try:
            saved = getattr(node, name)
        except RuntimeError:  # it has been freed, which backward is about to tell the loop
            return False
        for each in saved if isinstance(saved, tuple) else (saved,):
            hook = getattr(each, "unpack_hook", None)
            if getattr(hook, "__module__", None) == "torch.utils.checkpoint":
                return True
    return False


def reduced_axes(node: Any) -> tuple[int, ...]:
    """For the node of a mean or a sum along some axes."""
    return node._saved_dim or ()


def in_custom_function() -> bool:
    """Whether gradients are off only because an autograd Function's forward is running."""
    return not forward_grad_enabled() and not torch.is_inference_mode_enabled()


def builds_graph() -> bool:
    """Whether a backward can follow. A reentrant checkpoint's forward runs without gradients."""
    return torch.is_grad_enabled() or in_custom_function()


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


@contextmanager
def autograd_inside_op() -> Iterator[None]:
    """In an op's implementation, record a graph that no checkpoint takes for its own."""
    keys = _C.DispatchKey
    with (
        _C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        _C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor),
        torch.enable_grad(),
    ):
        yield


# From PyTorch 2.14, `apply` is written in C++ and has no frame.
_APPLY = getattr(torch.autograd.Function.apply, "__code__", None)
FunctionCall = tuple[Any, tuple[Any, ...], dict[str, Any], FrameType]


def custom_function_call() -> FunctionCall | None:
    """The outermost autograd Function that is running: its `apply`, its arguments and a frame."""
    frames = [frame for frame, _ in traceback.walk_stack(None)][::-1]
    if _APPLY is None:
        return next(filter(None, map(_call_behind_forward, frames)), None)
    if (frame := next((each for each in frames if each.f_code is _APPLY), None)) is None:
        return None
    names = frame.f_locals
    return names["cls"].apply, names["args"], names["kwargs"], frame


def _call_behind_forward(frame: FrameType) -> FunctionCall | None:
    """Before its first op, a `forward` still has the arguments that it was given."""
    code = frame.f_code
    if code.co_name != "forward" or frame.f_back is None:
        return None
    names, rest, _, values = inspect.getargvalues(frame)
    args = [*map(values.get, names[: code.co_argcount]), *values.get(rest or "", ())]
    if args and isinstance(args[0], torch.autograd.function.BackwardCFunction):
        return args[0]._forward_cls.apply, tuple(args[1:]), {}, frame.f_back  # type: ignore[attr-defined]
    if args and isinstance(args[0], torch.nn.Module):
        return None
    kinds = [torch.autograd.Function]  # One with `setup_context` gets no context here.
    for kind in kinds:
        if getattr(inspect.unwrap(kind.forward), "__code__", None) is code:
            return kind.apply, tuple(args), {}, frame.f_back
        kinds += kind.__subclasses__()
    return None


def is_custom_node(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def autocast_dtypes() -> dict[str, torch.dtype]:
    """For each kind of device on which autocast is on."""
    if not _C._is_any_autocast_enabled():
        return {}
    kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return {kind: torch.get_autocast_dtype(kind) for kind in kinds}


def saved_tensor_hook() -> object | None:
    """The innermost pack hook. A checkpoint that is not reentrant has one of its own."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks else None


def has_accumulation_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def tensor_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    """The hooks on its gradient."""
    return list((tensor._backward_hooks or {}).values())
