"""The loop's clipping of gradients, and the norm that they had before it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from opwatch import _torch
from opwatch.bus.source import Site, user_line
from opwatch.gpu.readout import Readout
from opwatch.scan.norms import GradientNorms

Weights = Callable[[], Sequence[Tensor]]


@dataclass(eq=False)
class Clip:
    """One call of `clip_grad_norm_`, `clip_grads_with_norm_` or `clip_grad_value_`."""

    #: Its parameters, and its `max_norm` or `clip_value`.
    parameters: list[Tensor]
    limit: float | Tensor
    #: The L2 norm of the gradients as the call found them, on their device, if that is known.
    norm: Tensor | None
    #: GradScaler's scale if the gradients still included it.
    scale: Tensor | None
    site: Site = field(repr=False)
    #: An update's total norm includes it already.
    counted: bool = field(default=False, repr=False)

    @property
    def source(self) -> str | None:
        """`file:line` in the user's code."""
        return user_line(self.site)


class TotalNorm:
    """The L2 norm of an update's gradients, before any clipping and without the loss scale."""

    def __init__(self, value: Tensor, is_whole: bool) -> None:
        #: A scalar on the gradients' device, and its `Readout`.
        self.value = value
        #: False if it covers only this rank's shards, or may be from after a clip.
        self.is_whole = is_whole
        self.readout = Readout.of(value)


def total_norm(
    clips_by_pass: Iterable[Sequence[Clip]],
    weights: Weights,
    norms: GradientNorms | None,
    scale: Tensor | None,
    may_be_clipped: bool,
) -> TotalNorm | None:
    """From the clips of `weights`, and from `norms` for those that no clip has seen.

    None if nothing measures it, or an earlier update of the step has counted all of it.
    """
    clips = _last_of_each(clips_by_pass, weights)
    known = [clip for clip in clips if clip.norm is not None]
    parts = [_unscaled(c.norm, c.scale) for c in known if c.norm is not None and not c.counted]
    for clip in known:
        clip.counted = True
    is_whole = len(known) == len(clips)
    if norms is not None and norms.parameters:
        covered = {id(p) for clip in known for p in clip.parameters}
        if not covered.issuperset(map(id, norms.parameters)):
            squares = norms.squares
            if covered:
                rest = [at for at, p in enumerate(norms.parameters) if id(p) not in covered]
                index = torch.tensor(rest, device="cpu").to(squares.device, non_blocking=True)
                squares = squares[index]
            parts.append(_unscaled(squares.sum().sqrt_(), scale))
            is_whole &= not (may_be_clipped or _torch.is_shard(norms.parameters[0]))
    if len(parts) > 1:
        parts = [torch.stack([each.to(parts[0].device, torch.float64) for each in parts]).norm()]
    return TotalNorm(parts[0], is_whole) if parts else None


def _last_of_each(clips_by_pass: Iterable[Sequence[Clip]], weights: Weights) -> list[Clip]:
    """For each set of parameters, its first clip in the last pass that has one."""
    found: dict[int, Clip] = {}
    for clips in clips_by_pass:
        found |= {id(clip.parameters[0]): clip for clip in reversed(clips)}
    own = set(map(id, weights())) if found else set()
    return [clip for clip in found.values() if not own.isdisjoint(map(id, clip.parameters))]


def _unscaled(norm: Tensor, scale: Tensor | None) -> Tensor:
    return norm if scale is None else norm / scale.to(norm.device).reshape(())
