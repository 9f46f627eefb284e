"""Saves tensors, and overwrites them if a flag on their device is set, without the host."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from opwatch.scan.table import TablePlan


def save(tensors: TablePlan, spares: Sequence[Tensor]) -> None:
    """`spares` are those that the plan was made with, laid out like its tensors."""
    for rows in tensors.on_gpus:
        rows.save()
    for at in tensors.others:
        spares[at].copy_(tensors.values[at].detach())


def overwrite_if(flag: Tensor, targets: TablePlan, spares: Sequence[Tensor] = ()) -> None:
    """Without `spares`, it zeroes."""
    for rows in targets.on_gpus:
        rows.restore_if(flag)
    for at in targets.others:
        values = targets.values[at].data
        source = spares[at] if spares else values.new_zeros(())
        values.copy_(torch.where(flag != 0, source, values))
