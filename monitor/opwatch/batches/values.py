"""Count, take and join the samples of one value: a tensor, an array, a list or a jagged one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch

from opwatch.errors import OpwatchError
from opwatch.tensors.containers import is_keyed_jagged, is_list, like


def count(value: Any) -> int | None:
    """The length of the first axis. None for a value that has none, and so no samples."""
    if isinstance(value, torch.Tensor):
        return value.size(0) if value.dim() else None
    if isinstance(value, np.ndarray):
        return len(value) if value.ndim else None
    if is_keyed_jagged(value):
        if getattr(value, "variable_stride_per_key", bool)():
            raise OpwatchError("a KeyedJaggedTensor with a stride for each key has no batch size")
        return int(value.lengths().numel()) // len(value.keys()) if value.keys() else None
    return len(value) if is_list(value) else None


def as_list(value: Any) -> list[Any]:
    return value.tolist() if hasattr(value, "tolist") else list(value)


def bounds_of(lengths: Iterable[int]) -> list[int]:
    return list(accumulate(lengths, initial=0))


def take(value: Any, rows: Sequence[int]) -> Any:
    if is_keyed_jagged(value):
        lengths = value.lengths().reshape(-1)
        size = count(value) or 0
        cells = [key * size + row for key in range(len(value.keys())) for row in rows]
        bounds = bounds_of(lengths.tolist())
        spans = [(bounds[cell], bounds[cell + 1]) for cell in cells]
        flat = [take_spans(part, spans) for part in _jagged_parts(value)]
        return _keyed_jagged(value, take(lengths, cells), flat)
    if isinstance(value, torch.Tensor) and value.is_nested:
        samples = value.unbind()
        return _nested([samples[row] for row in rows], value)
    return take_spans(value, [(row, row + 1) for row in rows])


def take_spans(value: Any, spans: Sequence[tuple[int, int]]) -> Any:
    """The rows of `value` in each `(start, stop)`. One unbroken run of a tensor is a view."""
    if is_list(value):
        return like(value, [value[row] for span in spans for row in range(*span)])
    starts, stops = np.array(spans, dtype=np.int64).reshape(-1, 2).T
    dense = not isinstance(value, torch.Tensor) or value.layout == torch.strided
    if dense and np.array_equal(starts[1:], stops[:-1]):
        return value[int(starts[0]) : int(stops[-1])] if len(spans) else value[:0]
    lengths = stops - starts
    index = np.arange(lengths.sum()) + np.repeat(stops - lengths.cumsum(), lengths)
    if isinstance(value, np.ndarray):
        return value[index]
    on_device = torch.from_numpy(index).to(value.device, non_blocking=True)
    return value[on_device] if dense else value.index_select(0, on_device)


def join(parts: Sequence[Any]) -> Any:
    first = parts[0]
    if count(first) is None:
        return first
    if is_keyed_jagged(first):
        return _join_keyed_jagged(parts)
    if is_list(first):
        return like(first, list(chain.from_iterable(parts)))
    parts = [part for part in parts if count(part)] or [first]  # empty ones have any shape
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    if first.is_nested:
        return _nested([sample for part in parts for sample in part.unbind()], first)
    if len(dtypes := {part.dtype for part in parts}) > 1:
        raise ValueError(f"the dtypes differ: {', '.join(sorted(map(str, dtypes)))}")
    return torch.cat(parts)


def _nested(samples: list[torch.Tensor], template: torch.Tensor) -> torch.Tensor:
    if samples or template.layout != torch.jagged:
        return torch.nested.as_nested_tensor(
            samples, template.dtype, template.device, template.layout
        )
    offsets = torch.zeros(1, dtype=torch.int64, device=template.device)
    return torch.nested.nested_tensor_from_jagged(template.values()[:0], offsets)


def _jagged_parts(value: Any) -> list[torch.Tensor]:
    """The values of a KeyedJaggedTensor, then its weights if it has any."""
    weights = value.weights_or_none() if hasattr(value, "weights_or_none") else None
    return [value.values()] if weights is None else [value.values(), weights]


def _keyed_jagged(template: Any, lengths: torch.Tensor, flat: list[torch.Tensor]) -> Any:
    parts = dict(zip(("values", "weights"), flat, strict=False))
    return type(template)(keys=list(template.keys()), lengths=lengths, **parts)


def _join_keyed_jagged(parts: Sequence[Any]) -> Any:
    keys = list(parts[0].keys())
    if any(list(part.keys()) != keys for part in parts):
        raise ValueError(f"the keys differ: {[list(part.keys()) for part in parts]}")
    lengths = [part.lengths().reshape(len(keys), count(part)) for part in parts]
    totals = [table.sum(1).tolist() for table in lengths]
    flat = []
    for tensors in zip(*map(_jagged_parts, parts), strict=True):
        by_part = [tensor.split(total) for tensor, total in zip(tensors, totals, strict=True)]
        flat.append(join([piece for by_key in zip(*by_part, strict=True) for piece in by_key]))
    return _keyed_jagged(parts[0], torch.cat(lengths, 1).reshape(-1), flat)
