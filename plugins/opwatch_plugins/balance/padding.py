"""Widen padded fields so that pieces of batches can be joined, and trim what no sample needs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from opwatch import OpwatchError
from opwatch.plugin import Batch
from opwatch_plugins.balance.config import BalanceConfig


def is_dense(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and not value.is_nested
    return isinstance(value, np.ndarray)


def check_pad(config: BalanceConfig, batch: Batch) -> None:
    for key, fill in config.pad.items():
        value = batch.fields.get(key)
        if key not in batch.fields:
            raise OpwatchError(
                f"pad names {key!r}, which is not in the batch; "
                f"its keys are {', '.join(map(repr, batch.fields))}"
            )
        if (dtype := _numeric_dtype(value)) is None:
            raise OpwatchError(f"pad names {key!r}, which is no dense tensor or array of numbers")
        if not _can_hold(dtype, fill):
            raise OpwatchError(f"the pad value of {key!r}, {fill}, does not fit its type, {dtype}")


def _numeric_dtype(value: Any) -> torch.dtype | None:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return torch.from_numpy(np.empty(0, value.dtype)).dtype
    return value.dtype if isinstance(value, torch.Tensor) and is_dense(value) else None


def _can_hold(dtype: torch.dtype, fill: float) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return not torch.finfo(dtype).max < abs(fill) < float("inf")
    if dtype == torch.bool:
        return fill in (0, 1)
    return torch.iinfo(dtype).min <= fill <= torch.iinfo(dtype).max and not fill % 1


def join_padded(config: BalanceConfig, pieces: Sequence[Batch]) -> Batch:
    if len(pieces) == 1:
        return pieces[0]
    shapes = {
        key: np.max([piece.fields[key].shape[1:] for piece in pieces], axis=0).tolist()
        for key in config.pad
    }
    first, *rest = (
        piece.replace({key: _widen(config, key, piece.fields[key], shapes[key]) for key in shapes})
        for piece in pieces
    )
    return first.join(*rest)


def trim(config: BalanceConfig, batch: Batch, longest: int) -> Batch:
    """Drop the columns that are padding in every padded field, but keep `longest` of them.

    All fields lose equally many, so that labels stay in line with their inputs.
    """
    tables = {k: v for k, v in batch.fields.items() if is_dense(v) and v.ndim > 1}
    padded = {key: value for key, value in tables.items() if key in config.pad}
    widths = {value.shape[1] for value in padded.values()}
    for key, value in tables.items():
        # Another axis of the same width may run along the tokens too, and would be left behind.
        if widths.intersection(value.shape[2 if key in padded else 1 :]):
            return batch
    if not padded or max(widths) <= longest:
        return batch
    blank = (_blank_columns(config, key, value) for key, value in padded.items())
    cut = min(max(widths) - longest, min(widths) - 1, *blank)
    if cut <= 0:
        return batch
    columns = slice(cut, None) if config.pad_side == "left" else slice(None, -cut)
    return batch.replace({key: _compact(value[:, columns]) for key, value in padded.items()})


def _widen(config: BalanceConfig, key: str, value: Any, tail: list[int]) -> Any:
    if list(value.shape[1:]) == tail:
        return value
    shape, fill = (len(value), *tail), config.pad[key]
    is_tensor = isinstance(value, torch.Tensor)
    wide = value.new_full(shape, fill) if is_tensor else np.full(shape, fill, value.dtype)
    left = config.pad_side == "left"
    axes = zip(value.shape, shape, strict=True)
    wide[tuple(slice(new - old, new) if left else slice(old) for old, new in axes)] = value
    return wide


def _blank_columns(config: BalanceConfig, key: str, value: Any) -> int:
    tensor, fill = torch.as_tensor(value), config.pad[key]
    used = ~tensor.isnan() if fill != fill else tensor != fill
    columns = used.transpose(0, 1).flatten(1).any(1).tolist()
    outside_in = columns if config.pad_side == "left" else columns[::-1]
    return [*outside_in, True].index(True)


def _compact(value: Any) -> Any:
    return value.contiguous() if isinstance(value, torch.Tensor) else np.ascontiguousarray(value)
