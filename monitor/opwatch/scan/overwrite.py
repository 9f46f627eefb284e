"""Overwrites tensors if a flag on their device is set, so that the host need not know."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from opwatch.scan.table import TablePlan


def overwrite_if(flag: Tensor, targets: TablePlan, sources: Sequence[Tensor] = ()) -> None:
    """`sources` are those that the plan was made with, laid out like it. Without any, it zeroes."""
    for rows in targets.on_gpus:
        rows.restore_if(flag)
    for at in targets.others:
        values = targets.values[at].data
        source = sources[at] if sources else values.new_zeros(())
        values.copy_(torch.where(flag != 0, source, values))
