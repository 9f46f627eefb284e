"""What an op's arguments say of its output: above all, that it need not be scanned."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from opwatch.plugin import Op
from opwatch_plugins.nan_check.rules import OpRule, can_overflow
from opwatch_plugins.nan_check.tape import Tag
from opwatch_plugins.nan_check.values import NAN, NEGINF, POSINF

_FLOAT16_MAX = 65504.0


def is_float(tensor: Tensor) -> bool:
    dtype = tensor.dtype
    return dtype.is_floating_point or dtype.is_complex


def unusual_scalars(arguments: tuple[Any, ...]) -> tuple[int, bool]:
    """A bit for each kind of non-finite scalar, and whether a finite one is beyond float16."""
    written, large = 0, False
    for argument in arguments:
        if type(argument) is float and not -_FLOAT16_MAX <= argument <= _FLOAT16_MAX:
            if math.isfinite(argument):
                large = True
            else:
                kind = NAN if math.isnan(argument) else POSINF if argument > 0 else NEGINF
                written |= 1 << kind
    return written, large


def source_of(op: Op, at: int) -> Tensor:
    """What a cast or a copy reads."""
    source = op.args[1] if op.schema.writes else op.args[0]
    return source[at] if isinstance(source, list | tuple) else source  # type: ignore[no-any-return]


def narrows(op: Op, output: Tensor, at: int) -> bool:
    source = source_of(op, at)
    return not isinstance(source, Tensor) or can_overflow(source.dtype, output.dtype)


def is_tame(op: Op, rule: OpRule, parents: list[Tag], output: Tensor) -> bool:
    """Whether the output is finite if the inputs are, as they are expected to be."""
    if rule.tame_within is not None:
        number, (low, high) = op.args[-1], rule.tame_within
        fits = len(op.args) == 2 and type(number) in (int, float) and low <= abs(number) <= high
        if op.kwargs or not fits:
            return False
    elif not rule.is_tame or op.kwargs:  # `out=` may narrow the dtype
        return False
    for parent in parents:
        if parent.suspect:
            return False
    if rule.base == "abs":  # Of a complex number it is real, and may overflow.
        return bool(parents) and not any(tensor.is_complex() for tensor in op.inputs)
    return bool(parents) and not output.is_complex()


def is_safe(op: Op, rule: OpRule, output: Tensor, large: bool) -> bool:
    """Whether an op that moves values cannot make a non-finite one."""
    if not rule.casts:
        return not (large and output.dtype is torch.float16)
    if op.schema.per_tensor:
        return False
    source = source_of(op, 0)
    if not isinstance(source, Tensor):
        return False
    return not can_overflow(source.dtype, output.dtype) or (output.is_cpu and source.is_cuda)
