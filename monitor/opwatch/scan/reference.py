"""The scan in PyTorch: what the kernels must match, and what tensors off CUDA get."""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opwatch import _torch
from opwatch.scan.tally import Tally

_QUICK = (torch.float32, torch.bfloat16)


def tally_of(tensor: Tensor, samples: int = 0) -> Tally | None:
    """None if every value is finite."""
    values = tensor.detach() if tensor.requires_grad else tensor
    if values.dtype.itemsize == 1:
        values = values.float()
    elif values.dtype == torch.complex32:
        values = values.to(torch.complex64)
    if cmath.isfinite(values.sum().item()):  # ten times faster than `isfinite`
        return None
    if values.is_complex():
        parts = torch.view_as_real(values.resolve_conj().resolve_neg()).reshape(-1, 2)
        nan = parts.isnan().any(1)
        posinf = parts.isposinf().any(1) & ~nan
        masks = nan, posinf, parts.isneginf().any(1) & ~nan & ~posinf
    else:
        flat = values.reshape(-1)
        masks = flat.isnan(), flat.isposinf(), flat.isneginf()
    nans, posinfs, neginfs = (int(mask.count_nonzero()) for mask in masks)
    total = nans + posinfs + neginfs
    if not total:  # only the sum overflowed
        return None
    bad = masks[0] | masks[1] | masks[2]
    lowest = torch.nonzero_static(bad, size=min(total, 3)).flatten().tolist()
    first = tuple((at, next(k for k, mask in enumerate(masks) if mask[at])) for at in lowest)
    rows: list[int] = []
    if samples and values.dim() and values.shape[0] % samples == 0:
        rows = bad.view(samples, -1).any(1).nonzero().flatten().tolist()
    among_zeros = int(values.count_nonzero()) == total
    return Tally((nans, posinfs, neginfs), first, samples if rows else 0, tuple(rows), among_zeros)


def finite_norms(tensors: Sequence[Tensor]) -> Tensor | None:
    """Their L2 norms from one call, if all are common CPU tensors and all norms are finite."""
    if not tensors or not all(each.is_cpu and each.dtype in _QUICK for each in tensors):
        return None
    norms = _torch.norms_of(tensors)
    return norms if math.isfinite(norms.max()) else None


def squares_of(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    """Its sum of squares in float64, and whether it holds a non-finite value. None means no."""
    values = tensor.detach()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    if values.is_cpu and values.dtype in _QUICK:
        quick = torch.linalg.vector_norm(values, dtype=torch.float32)
        if math.isfinite(quick):
            return quick.double().square(), None
    exact = values.double()
    return exact.square().sum(), ~exact.isfinite().all()
