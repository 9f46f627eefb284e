"""Read each sample's length and its number of valid tokens from a batch."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np
import torch

from opwatch import OpwatchError
from opwatch.plugin import Batch, Rows
from opwatch_plugins.balance.config import BalanceConfig
from opwatch_plugins.balance.planners import Ints


def measure(config: BalanceConfig, batch: Batch, size: int) -> tuple[Ints, Ints]:
    """The lengths, and what each sample counts for in the mean loss. Both are 1 unless named."""
    lengths = units = np.ones(size, dtype=np.int64)
    if config.mask is not None:
        lengths = _count(batch, config.mask, "mask", 0, 0)
    elif config.length is not None:
        lengths = _lengths(batch, config.length)
    if config.weight_by == "tokens":
        if config.labels is not None:
            units = _count(batch, config.labels, "labels", config.ignore_index, config.label_shift)
        elif config.mask is not None and config.label_shift:
            units = _count(batch, config.mask, "mask", 0, config.label_shift)
        else:
            units = np.maximum(lengths - config.label_shift, 0)
    return lengths, units


def _split(batch: Batch, key: str, option: str) -> list[Rows]:
    if key not in batch.fields:
        raise OpwatchError(
            f"{option} is {key!r}, which is not in the batch; "
            f"its keys are {', '.join(map(repr, batch.fields))}"
        )
    if key not in batch.sizes and key not in batch.layout.ragged:
        raise OpwatchError(f"{option} is {key!r}, which has no entry for each sample")
    return list(batch.split(batch.fields[key]).values())


def _lengths(batch: Batch, key: str) -> Ints:
    if key in batch.fields and any(key in r.offsets[:1] for r in batch.layout.ragged.values()):
        return np.diff(torch.as_tensor(batch.fields[key]).tolist()).astype(np.int64)
    return reduce(np.add, [_row_lengths(rows, key) for rows in _split(batch, key, "length")])


def _row_lengths(rows: Rows, key: str) -> Ints:
    values = rows.values
    if rows.bounds is not None:
        return np.array(rows.lengths(), dtype=np.int64)
    if hasattr(values, "shape") and np.prod(values.shape[1:]) != 1:
        raise OpwatchError(
            f"length is {key!r}, which has the shape {tuple(values.shape)} and not one number for "
            "each sample; to count the nonzero entries of a field, name it as mask"
        )
    items = values.reshape(-1).tolist() if hasattr(values, "shape") else values
    numbers = [_length(item) for item in items]
    for number in numbers:
        if not isinstance(number, int | float) or not 0 <= number < 2**40 or number % 1:
            raise OpwatchError(
                f"length is {key!r}, which holds {number!r}: not a whole number >= 0"
            )
    return np.array(numbers, dtype=np.int64)


def _length(item: Any) -> Any:
    if getattr(item, "ndim", None) == 0:
        return item.item()
    return len(item) if hasattr(item, "__len__") else item


def _count(batch: Batch, key: str, option: str, blank: int, shift: int) -> Ints:
    """How many entries of each sample are not `blank`, after its first `shift` positions."""
    try:
        counts = [_count_rows(rows, blank, shift) for rows in _split(batch, key, option)]
    except (TypeError, ValueError) as error:
        raise OpwatchError(f"{option} is {key!r}, which does not hold numbers: {error}") from error
    return reduce(np.add, counts)


def _count_rows(rows: Rows, blank: int, shift: int) -> Ints:
    if rows.bounds is not None:
        hits = _hits(rows.values, blank, 0).numpy(force=True)
        totals, bounds = np.concatenate([[0], hits.cumsum()]), np.array(rows.bounds)
        counts: Ints = totals[bounds[1:]] - totals[np.minimum(bounds[:-1] + shift, bounds[1:])]
        return counts
    if hasattr(rows.values, "shape"):
        return _hits(rows.values, blank, shift).numpy(force=True)
    each = [_hits(torch.as_tensor(item)[None], blank, shift) for item in rows.values]
    return torch.cat(each).numpy(force=True)


def _hits(values: Any, blank: int, shift: int) -> torch.Tensor:
    tensor = torch.as_tensor(values)
    # Compared in a narrow type, -100 would wrap round to a label that exists.
    hits = (tensor if tensor.is_floating_point() or not blank else tensor.long()) != blank
    return hits.long() if hits.dim() == 1 else hits[:, shift:].flatten(1).sum(1)
