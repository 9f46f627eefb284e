"""Compares tensors by their values, to tell where the rows of one came from."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from opwatch import _torch

_MAX_FLOATS, _MAX_INTEGERS = 2**14, 2**20
_VALUES_AN_AXIS = 8
_SAMPLED = 1024  # values of a row, which rule most rows out before a whole image is compared
_PRIME = 2654435761


def is_plain(value: Any) -> bool:
    """Whether it is an ordinary tensor with rows."""
    if type(value) is not Tensor or value.layout is not torch.strided or value.is_nested:
        return False
    readable = not (value.is_meta or value.is_quantized or _torch.is_transformed(value))
    return readable and value.dim() > 0 and value.numel() > 0


def shrunk(tensor: Tensor) -> Tensor:
    """All its rows, with few values each unless it is small. Shrinking again changes nothing."""
    if tensor.numel() <= (_MAX_FLOATS if tensor.is_floating_point() else _MAX_INTEGERS):
        return tensor.detach()
    whole = 2 if tensor.dim() > 2 else 1
    steps = [slice(None, None, -(-size // _VALUES_AN_AXIS)) for size in tensor.shape[whole:]]
    index: Any = (..., *steps)
    return tensor.detach()[index].clone()


def on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu()


def varies(tensor: Tensor) -> bool:
    """A constant one, such as a mask of ones, is like any other."""
    return bool((tensor != tensor.flatten()[0]).any())


def same_values(given: Tensor, original: Tensor) -> bool:
    """Whether `given` is `original`, perhaps cast or moved."""
    if given.shape != original.shape:
        return False
    original = original.to(given)
    if given.is_cpu and given.numel() > _MAX_FLOATS:
        if (given.data_ptr(), given.stride()) == (original.data_ptr(), original.stride()):
            return True
        if not same_values(*(_sampled(each[None]) for each in (given, original))):
            return False
    return torch.equal(given, original) or bool(
        ((given == original) | (given.isnan() & original.isnan())).all()
    )


def _sampled(tensor: Tensor) -> Tensor:
    """Its rows, flat. Long ones give only the values at fixed places, scattered over all axes."""
    if (size := tensor[0].numel()) <= _SAMPLED:
        return tensor.reshape(len(tensor), -1)
    places = torch.arange(_SAMPLED, device=tensor.device) * _PRIME % size
    index: Any = (slice(None), *torch.unravel_index(places, tensor.shape[1:]))
    return tensor[index]


def row_bytes(tensor: Tensor) -> list[bytes]:
    rows = tensor.resolve_conj().reshape(len(tensor), -1)
    dense = torch.empty(rows.shape, dtype=rows.dtype, device="cpu").copy_(rows)
    return [row.tobytes() for row in dense.view(torch.uint8).numpy()]


def equal_rows(given: Tensor, original: Tensor) -> list[list[int]]:
    """For each row of `given`, the rows of `original` that have its values."""
    original = original.to(given.dtype)
    if given[0].numel() == original[0].numel() > _SAMPLED:
        likely = equal_rows(_sampled(given), _sampled(original))
        if sum(map(len, likely)) <= 2 * len(given):
            return [
                [at for at in some if same_values(row, original[at].reshape(row.shape))]
                for row, some in zip(given, likely, strict=True)
            ]
    places = defaultdict[bytes, list[int]](list)
    for at, row in enumerate(row_bytes(original)):
        places[row].append(at)
    return [places.get(row, []) for row in row_bytes(given)]


def equal_ranks(given: Tensor, original: Tensor) -> list[list[int]]:
    """Like `equal_rows`, for rows that may have been normalised."""
    likely = equal_rows(_ranks(_sampled(given)), _ranks(_sampled(original)))
    if given[0].numel() <= _SAMPLED or not all(likely) or max(map(len, likely)) == 1:
        return likely
    return equal_rows(_ranks(given), _ranks(original))


def _ranks(tensor: Tensor) -> Tensor:
    """Each value's rank in its column, which normalising leaves as it is."""
    columns = tensor.reshape(len(tensor), -1).T.double().nan_to_num().contiguous()
    return torch.searchsorted(columns.sort().values, columns).T
