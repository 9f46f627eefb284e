"""Upper bounds on the bytes that any choice of a batch's samples takes on the wire.

Ranks announce them with their sizes, so that a receiver needs no second exchange to size its
buffers. Each bound is a pair: bytes on the host, and bytes on the GPU.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from opwatch.plugin import Batch, is_keyed_jagged
from opwatch_plugins.balance import codec
from opwatch_plugins.balance.packing import ALIGNMENT, aligned
from opwatch_plugins.balance.planners import Ints

_FRAME = 8 + ALIGNMENT + 32  # a message's length prefix, its padding and its outer brackets
_LIST_FRAME = np.array([32, 0])  # around the samples of a nested tensor or an array of objects


def footprint(batch: Batch, size: int) -> tuple[Ints, Ints]:
    """The bytes for a piece of the batch whatever it holds (2), and for each sample (size x 2)."""
    fixed = _measure(codec.skeleton(batch)) + np.array([_FRAME, 0])
    each = np.zeros((size, 2), dtype=np.int64)
    offsets = {level for ragged in batch.layout.ragged.values() for level in ragged.offsets}
    levels = {level for ragged in batch.layout.ragged.values() for level in ragged.lengths}
    for key, value in batch.fields.items():
        fixed[0] += len(codec.dumps(key)) + 2
        sampled = key in batch.sizes or key in batch.layout.ragged or key in levels
        try:
            if sampled and key not in offsets:
                fixed += _add_samples(batch, value, each)
            else:  # offsets only get fewer and smaller
                fixed += _measure(value)
        except codec.Unsendable as error:
            raise codec.Unsendable(f"the field {key!r} cannot move: {error}") from None
    return fixed, each


def _add_samples(batch: Batch, value: Any, each: Ints) -> Ints:
    """Add the samples' bytes to `each`, and return those of the field itself."""
    if is_keyed_jagged(value):
        weights = codec.weights_of(value)
        for rows in batch.split(value).values():
            each += value.lengths().element_size() * _side(value.lengths())
            for flat in (value.values(), weights):
                if flat is not None:
                    each += np.outer(rows.lengths(), _row_bytes(flat))
        return _measure(value, payload=False)
    rows = batch.split(value)[""]
    if isinstance(value, torch.Tensor) and value.is_nested:
        each += [_measure(sample) for sample in value.unbind()]
        return _LIST_FRAME
    if isinstance(value, torch.Tensor) and value.is_sparse:
        return _measure(value)
    if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype != object):
        row = _row_bytes(value)
        each += row if rows.bounds is None else np.outer(rows.lengths(), row)
        return _measure(value, payload=False)
    items = np.array([(0, 0), *(_item_bytes(item) for item in value)]).cumsum(0)
    each += np.diff(items if rows.bounds is None else items[list(rows.bounds)], axis=0)
    hollow: Ints = _measure(value[:0] if hasattr(value, "shape") else type(value)()) + _LIST_FRAME
    return hollow


def _item_bytes(item: Any) -> tuple[int, int]:
    if type(item) is int:  # lists of ids and lengths are in most batches, so they get a short cut
        return len(str(item)) + 1, 0
    host, device = _measure(item) if type(item) is not str else (len(codec.dumps(item)) + 1, 0)
    return host, device


def _side(value: Any) -> Ints:
    return np.array([0, 1] if getattr(value, "is_cuda", False) else [1, 0])


def _row_bytes(value: Any) -> Ints:
    row: Ints = math.prod(value.shape[1:]) * value.itemsize * _side(value)
    return row


def _measure(value: Any, payload: bool = True) -> Ints:
    tensors: list[torch.Tensor] = []
    sizes = [len(codec.dumps(codec.encode(value, tensors))) + 1, 0]
    for tensor in tensors:
        sizes[0] += len(codec.dumps(codec.spec(tensor))) + 1
        sizes[tensor.is_cuda] += aligned(tensor.nbytes) if payload else ALIGNMENT
    return np.array(sizes)
