"""FullyShardedDataParallel's flat parameters."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel"
SHARDED_SCALER = "torch.distributed.fsdp.sharded_grad_scaler"


class Flat(NamedTuple):
    parameter: Any
    #: This rank's part of it, also while the parameter is gathered.
    shard: torch.Tensor
    #: With `use_orig_params`, the model's own parameters in it.
    originals: list[nn.Parameter] | None
    #: The ranks that it is spread over. None if each has all of it.
    group: Any


class FlatPart(NamedTuple):
    """One of the model's parameters in a flat one."""

    places: list[tuple[int, str]]
    shape: torch.Size
    strides: tuple[int, ...] | None
    #: Where this rank's elements begin in its shard and in the parameter, and how many they are.
    offset: int
    start: int
    length: int


def is_fsdp1(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get(FSDP1), "FullyShardedDataParallel", ()))


def has_flat_parameter(module: nn.Module) -> bool:
    return vars(module).get("_handle") is not None and is_fsdp1(module)


def flat_unit(fsdp: Any) -> Flat:
    handle = fsdp._handle
    flat, group = handle.flat_param, handle.process_group if handle.uses_sharded_strategy else None
    return Flat(flat, vars(flat).get("_local_shard", flat), flat._params, group)


def flat_parts(flat: Any) -> list[FlatPart]:
    tied: dict[tuple[int, str], list[tuple[int, str]]] = {}
    for each in flat._shared_param_infos:
        first = id(each.prim_module), each.prim_param_name
        tied.setdefault(first, []).append((id(each.module), each.param_name))
    parts = []
    for at, (info, own) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        place = id(info.module), info.param_name
        strides = None if flat._contiguities[at] else flat._strides[at]
        run = own.offset_in_shard or 0, own.intra_param_start_idx or 0, own.numel_in_shard or 0
        parts.append(FlatPart([place, *tied.get(place, ())], flat._shapes[at], strides, *run))
    return parts


def set_flat_gradients_aside(fsdp: Any) -> Callable[[], None]:
    """Returns what puts them back."""
    flat = fsdp._handle.flat_param
    owners = [flat, *(flat._params or ()), *(flat._shared_params or ())]
    gradients, unused = [each.grad for each in owners], list(flat._is_grad_none_mask or ())
    if (offloaded := vars(flat).get("_cpu_grad")) is not None:
        flat._cpu_grad = torch.zeros_like(offloaded, pin_memory=offloaded.is_pinned())
    for each in owners:
        each.grad = None

    def put_back() -> None:
        for owner, gradient in zip(owners, gradients, strict=True):
            if gradient is None or (gradient.shape, gradient.dtype) == (owner.shape, owner.dtype):
                owner.grad = gradient
            else:  # FSDP gets round the checks of `grad` in the same way.
                owner.grad = torch.empty_like(owner)
                owner.grad.data = gradient
        if unused:
            flat._is_grad_none_mask[:] = unused
        if offloaded is not None:
            flat._cpu_grad = offloaded

    return put_back
