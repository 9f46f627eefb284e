"""Gradients that are clipped while GradScaler's scale is still in them."""

from __future__ import annotations

import math
from functools import partial

from torch import Tensor

from opwatch.plugin import Step
from opwatch_plugins.loop_check.run import Check, Run


class Clipping(Check):
    """A limit that the loop has multiplied by the scale is as good as unscaling."""

    kinds = ("clipped_while_scaled",)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._judged: set[str | None] = set()

    def is_resting(self) -> bool:
        return True

    def before_update(self, step: Step) -> None:
        if not (step.passes and step.passes[-1].loss_scale is not None):
            return
        for clip in step.clips:
            if clip.scale is not None and clip.source not in self._judged:
                self._judged.add(clip.source)
                known = self.run.weights.names
                names = [known[id(p)] for p in clip.parameters if id(p) in known]
                limit = clip.limit if isinstance(clip.limit, Tensor) else None
                self.read_later(
                    [clip.scale, clip.scale.new_full((), clip.limit) if limit is None else limit],  # type: ignore[arg-type]
                    partial(self._judge, step.index, names, clip.source),
                )

    def _judge(self, step: int, names: list[str], source: str | None, read: list[Tensor]) -> None:
        scale, limit = (float(each[0]) for each in read)
        if scale <= 1:
            self._judged.discard(source)  # the scale may grow
        elif math.isfinite(limit) and not (limit > 100 and limit / scale >= 1e-3):
            self.report(
                "clipped_while_scaled",
                f"gradients are clipped to {limit:g} while GradScaler's scale of {scale:g} is "
                f"still in them, so the true limit is {limit / scale:.3g}",
                "Call scaler.unscale_(optimizer) before clipping.",
                cause=source,
                step=step,
                parameters=names,
                source=source,
                evidence={"limit": limit, "loss_scale": scale},
            )
