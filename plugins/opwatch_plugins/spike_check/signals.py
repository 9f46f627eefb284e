"""What is measured of each update. Measuring never waits for the GPU, and reading may."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from opwatch.plugin import GradientNorms, Pass, Readout, SampleLosses, TotalNorm, plain_tensor

_TENSORS, _ELEMENTS = 16, 256  # the sample of the weights from which an update's size is estimated


@dataclass(eq=False)
class Signals:
    step: int
    #: Those whose gradients this update is the first to use, less those that are another rank's.
    passes: list[Pass]
    total: TotalNorm | None = None
    norms: GradientNorms | None = None
    lr: float | Readout | None = None
    #: The root mean square of the previous update's changes, if that was sampled.
    update: Readout | None = None
    #: The norms of single gradients are on their way to the host.
    reads_layers: bool = False

    def ready(self) -> bool:
        readouts = (self.lr, self.update, self.total and self.total.readout)
        arrived = all(each.ready() for each in readouts if isinstance(each, Readout))
        return arrived and all(each.losses_arrived for each in self.passes)

    @cached_property
    def loss(self) -> float | None:
        known = [(each.loss_value(), _weight(each)) for each in self.passes]
        losses = [loss / weight for loss, weight in known if loss is not None]
        return sum(losses) if losses else None

    def loss_on_device(self) -> Tensor | None:
        passes = [each for each in self.passes if each.loss is not None]
        losses = [each.unscaled_loss().real.float() / _weight(each) for each in passes]
        return (
            sum((each.to(losses[0].device) for each in losses[1:]), losses[0]) if losses else None
        )

    @cached_property
    def grad_norm(self) -> float | None:
        return None if self.total is None else self.total.readout.wait().item()

    @property
    def rate(self) -> float | None:
        return self.lr.wait().item() if isinstance(self.lr, Readout) else self.lr

    @property
    def update_rms(self) -> float | None:
        size = None if self.update is None else self.update.wait().item()
        return size if size and math.isfinite(size) else None  # a skipped update has none

    @cached_property
    def samples(self) -> list[tuple[Pass, SampleLosses]]:
        found = ((each, each.sample_losses()) for each in self.passes)
        return [(each, losses) for each, losses in found if losses is not None]

    @property
    def size(self) -> int:
        return sum(each.size or 1 for each in self.passes)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss or 0) and math.isfinite(self.grad_norm or 0)


def _weight(of_pass: Pass) -> float:
    """What a rank's loss gains when others run out of samples."""
    return 1 if of_pass.batch is None else max(of_pass.batch.weight, 1)


def highest_rate(optimizer: Optimizer) -> float | Readout | None:
    rates = [group["lr"] for group in optimizer.param_groups if group.get("lr") is not None]
    if rates and isinstance(rates[0], Tensor):
        return Readout.of(rates[0].detach())
    return max((float(each) for each in rates if isinstance(each, int | float)), default=None)


class UpdateSize:
    """Compares the same few elements of the weights before two updates in a row."""

    def __init__(self) -> None:
        self._before: Tensor | None = None

    def measure(self, optimizer: Optimizer, begins: bool) -> Readout | None:
        if self._before is None and not begins:
            return None
        before, now = self._before, _sample(optimizer)
        self._before = now if begins else None
        if (
            before is None
            or now is None
            or (before.shape, before.device) != (now.shape, now.device)
        ):
            return None
        return Readout.of(torch.dist(now, before) / math.sqrt(len(now)))


@torch.no_grad()
def _sample(optimizer: Optimizer) -> Tensor | None:
    held = (p for group in optimizer.param_groups for p in group["params"])
    weights = [p for p in held if p.requires_grad and not is_lazy(p)]
    matrices = [p for p in weights if p.dim() > 1] or weights
    parts = []
    for weight in matrices[:: max(math.ceil(len(matrices) / _TENSORS), 1)]:
        if weight.is_floating_point() and weight.device == matrices[0].device:
            values = plain_tensor(weight)
            if values.numel() and 0 not in values.stride():
                count = min(values.numel(), _ELEMENTS)
                parts.append(values.as_strided((count,), (values.numel() // count,)))
    return torch.cat(parts).float() if parts else None
