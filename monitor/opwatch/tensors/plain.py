"""The exact values of any tensor, in a form that a kernel can read."""

from __future__ import annotations

from typing import Any

import torch

from opwatch import _torch
from opwatch.errors import OpwatchError

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_COMMON = (torch.float32, torch.bfloat16, torch.float16)


def plain_tensor(tensor: Any) -> torch.Tensor:
    """The values of any tensor as a strided real one, or an `OpwatchError`.

    A DTensor gives this rank's shard, a sparse or nested tensor the values that it stores, and a
    complex one an extra last axis of two.
    """
    if type(tensor) not in _PLAIN:
        if torch.nn.parameter.is_lazy(tensor):
            raise OpwatchError("the tensor has no values yet")
        if _torch.is_distributed(tensor):
            return plain_tensor(tensor.detach().to_local())
        if type(tensor).__name__ == "AsyncCollectiveTensor":
            return plain_tensor(tensor.wait())
        if _torch.has_own_dispatch(type(tensor)) and not tensor.is_nested:
            raise OpwatchError(f"the values of a {type(tensor).__name__} cannot be read")
    if tensor.is_meta:
        raise OpwatchError("the tensor has no values yet")
    if tensor.layout is not torch.strided or tensor.is_nested or _torch.is_transformed(tensor):
        return plain_tensor(_stored(tensor))
    if tensor.dtype in _COMMON and not tensor.is_neg():
        return tensor  # type: ignore[no-any-return]
    if tensor.is_quantized:
        return plain_tensor(tensor.dequantize())
    if tensor.is_complex():
        return torch.view_as_real(tensor.detach().resolve_conj())
    values: torch.Tensor = tensor.resolve_neg() if tensor.is_neg() else tensor
    if values.dtype is torch.float4_e2m1fn_x2:
        raise OpwatchError(f"the values of a {values.dtype} tensor cannot be read")
    return values


def _stored(tensor: torch.Tensor) -> torch.Tensor | None:
    if tensor.is_sparse:  # entries for the same place add up
        return tensor.detach().coalesce().values()
    if tensor.is_nested:  # without the gaps that a slice leaves
        return tensor.detach().contiguous().values()
    return _torch.stored_values(tensor)
