"""Tensors, their subclasses and their devices."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_C: Any = torch._C


#: The handle of a GPU's current stream, without the cost of a `torch.cuda.Stream`.
raw_stream: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", None)  # type: ignore[assignment]

is_transformed: Callable[[torch.Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
FakeTensor = torch._subclasses.FakeTensor
_PLAIN_DISPATCH = _C._disabled_torch_dispatch_impl


def has_own_dispatch(kind: type) -> bool:
    return getattr(kind, "__torch_dispatch__", _PLAIN_DISPATCH) is not _PLAIN_DISPATCH


def stored_values(tensor: torch.Tensor) -> torch.Tensor | None:
    """The plain strided tensor that holds this rank's values. None if there are no values."""
    any_tensor: Any = tensor
    if is_transformed(tensor):
        return stored_values(_C._functorch.get_unwrapped(tensor))
    if tensor.is_meta or isinstance(tensor, FakeTensor) or nn.parameter.is_lazy(tensor):
        return None
    if is_traceable_wrapper_subclass(tensor):  # DTensor, jagged tensors, quantized weights
        inner = [getattr(tensor, name) for name in any_tensor.__tensor_flatten__()[0]]
        inner = [part for part in inner if isinstance(part, torch.Tensor)]
        best = next((p for p in inner if p.is_floating_point() or p.is_complex()), None)
        return None if best is None else stored_values(best)
    if has_own_dispatch(type(tensor)):
        inner_tensor = next((v for v in vars(tensor).values() if torch.is_tensor(v)), None)
        return None if inner_tensor is None else stored_values(inner_tensor)
    if tensor.is_sparse:
        return tensor._values()
    if tensor.is_mkldnn:
        return tensor.to_dense()
    if tensor.is_nested or tensor.layout != torch.strided:
        return tensor.detach().values()
    return tensor


def is_distributed(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_shard(parameter: torch.Tensor) -> bool:
    """Whether other ranks may hold other parts of it, as under FSDP or ZeRO 3."""
    return is_distributed(parameter) or not _SHARD_MARKS.isdisjoint(vars(parameter))


_SHARD_MARKS = frozenset({"_fsdp_flattened", "ds_id", "full_tensor"})


def whole_value(value: Any) -> torch.Tensor | None:
    """A copy of a scalar tensor, unless it would take a collective to know it."""
    if is_distributed(value):
        value = value.to_local() if all(p.is_replicate() for p in value.placements) else None
    return value.detach().reshape(()).clone() if torch.is_tensor(value) else None


def tensor_version(tensor: torch.Tensor) -> int:
    """A number that grows with each in-place change, other than one through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def outside_inference() -> AbstractContextManager[None]:
    """For memory that is kept: training can neither change nor save an inference tensor."""
    return _leave_inference() if torch.is_inference_mode_enabled() else nullcontext()


@contextmanager
def _leave_inference() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():  # the first would switch gradients on
        yield


def norms_of(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each one's L2 norm, in a float32 vector."""
    with torch.no_grad():
        return torch.stack(torch._foreach_norm(list(tensors), 2, torch.float32))


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def swaps_despite_weak_references() -> tuple[Any, str, Any]:
    """What to replace, and with what. `Module.to` swaps the contents of FSDP2's parameters.

    PyTorch refuses that for a tensor with a weak reference, though ours do not mind.
    """
    return torch.utils, "weakref", SimpleNamespace(getweakrefs=lambda tensor: [])
