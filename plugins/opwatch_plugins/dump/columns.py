"""A field's values for the chosen samples: copied during the step, read by the writer."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from opwatch import OpwatchError
from opwatch.plugin import Batch, Readout, Rows, is_keyed_jagged, map_tensors, plain_tensor
from opwatch_plugins.dump.gather import Copier, as_numpy
from opwatch_plugins.dump.sampling import Indices


@dataclass(frozen=True)
class Block:
    """Adjacent samples: one row of `values` each, or as many as `lengths` says."""

    values: Readout
    lengths: Indices | None = None

    def arrow(self) -> pa.Array:
        values = as_numpy(self.values)
        array = pa.array(values.reshape(-1))
        for axis in range(values.ndim - 1, 0, -1):
            array = _lists(
                np.arange(math.prod(values.shape[:axis]) + 1) * values.shape[axis], array
            )
        return array if self.lengths is None else _lists(np.r_[0, self.lengths.cumsum()], array)


def _lists(offsets: Indices, items: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items)


@dataclass(frozen=True)
class Column:
    blocks: list[Block | pa.Array]

    @property
    def nbytes(self) -> int:
        return sum((b.values if isinstance(b, Block) else b).nbytes for b in self.blocks)

    def arrow(self) -> pa.Array:
        """One entry for each sample, in lists nested as deep as the sample has axes."""
        arrays = [block.arrow() if isinstance(block, Block) else block for block in self.blocks]
        return arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)


def describe(value: Any) -> str:
    if isinstance(value, torch.Tensor) and value.is_nested:
        return f"a nested tensor of {value.size(0)} samples"
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"shape {tuple(value.shape)}"
    if isinstance(value, list | tuple):
        first = f", the first with {describe(value[0])}" if value else ""
        return f"a {type(value).__name__} of {len(value)} items{first}"
    return f"type {type(value).__name__}"


def split(value: Any, batch: Batch) -> dict[str, Rows]:
    """By the suffix of the column: none, or one for each feature of a KeyedJaggedTensor."""
    if placements := getattr(value, "placements", None):
        if not all(placement.is_replicate() for placement in placements):
            raise OpwatchError(f"it is a DTensor that is spread over ranks as {placements}")
        value = value.to_local()
    parts = {f".{key}" if key else "": rows for key, rows in batch.split(value).items()}
    weighted = is_keyed_jagged(value) and hasattr(value, "weights_or_none")
    if weighted and (weights := value.weights_or_none()) is not None:
        parts |= {f"{suffix}.weights": Rows(weights, rows.bounds) for suffix, rows in parts.items()}
    return parts


def capture(rows: Rows, chosen: Indices, copier: Copier) -> Column:
    """Copy the `chosen` samples, of which there is at least one."""
    values = rows.values
    if not isinstance(values, torch.Tensor):
        return _capture_items([rows[sample] for sample in chosen.tolist()], copier)
    index, lengths = chosen, None
    if rows.bounds is not None:
        bounds = np.asarray(rows.bounds, np.int64)
        lengths = bounds[chosen + 1] - bounds[chosen]
        index = np.arange(lengths.sum()) + np.repeat(bounds[chosen + 1] - lengths.cumsum(), lengths)
    if values.layout != torch.strided and not values.is_mkldnn:  # densify the chosen rows alone
        picked = torch.from_numpy(index).to(values.device, non_blocking=True)
        values = values.detach().to_sparse_coo().index_select(0, picked).to_dense()
        index = np.arange(len(index))
    whole = len(index) == len(values)  # then the GPU needs no list of rows
    return Column([Block(copier.snapshot(dense(values), None if whole else index), lengths)])


def dense(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    values = plain_tensor(tensor if tensor.layout == torch.strided else tensor.to_dense())
    if values.shape != (*tensor.shape, *[2] * tensor.is_complex()):
        raise OpwatchError("it is a shard, or a slice under torch.vmap")
    return values


def _capture_items(items: list[Any], copier: Copier) -> Column:
    if not all(isinstance(item, torch.Tensor) for item in items):
        items = map_tensors(items, lambda _, tensor: tensor.tolist())
        try:
            return Column([pa.array(_for_arrow(items))])
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            raise OpwatchError(f"its samples do not make one column: {error}") from None
    tensors = [dense(item) for item in items]
    if len(kinds := {(t.dim(), t.dtype, t.device) for t in tensors}) > 1:
        found = "; ".join(sorted(f"{axes} axes of {dtype} on {on}" for axes, dtype, on in kinds))
        raise OpwatchError(f"its samples are of different kinds: {found}")
    if tensors[0].dim() == 0:
        return Column([Block(copier.snapshot(torch.stack(tensors)))])
    if len({tensor.shape[1:] for tensor in tensors}) == 1:
        lengths = np.array([len(tensor) for tensor in tensors])
        return Column([Block(copier.snapshot(torch.cat(tensors)), lengths)])
    return Column([Block(copier.snapshot(tensor[None])) for tensor in tensors])


def _for_arrow(item: Any) -> Any:
    """Arrow takes arrays of one axis only, and may keep memory that the loop could still change."""
    if isinstance(item, np.ndarray) and item.ndim == 1:
        return item.copy()
    return list(map(_for_arrow, item)) if isinstance(item, list | tuple | np.ndarray) else item
