"""Overwrites tensors if a flag on their device is set, so that the host need not know."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from opwatch.scan.table import TensorTable, local_values


def overwriter(
    table: TensorTable, targets: Sequence[Tensor], sources: Sequence[Tensor] = ()
) -> Callable[[Tensor], None]:
    """A function of the flag. `sources` are laid out like their targets; without any, it zeroes."""
    targets = local_values(targets)
    plan = table.plan(targets, sources=list(map(Tensor.data_ptr, sources)))

    def overwrite(flag: Tensor) -> None:
        for rows in plan.on_gpus:
            rows.restore_if(flag)
        for at in plan.others:
            reference(flag, targets[at], sources[at] if sources else None)

    return overwrite


def reference(flag: Tensor, target: Tensor, source: Tensor | None) -> None:
    values = target.data
    values.copy_(torch.where(flag != 0, values.new_zeros(()) if source is None else source, values))
