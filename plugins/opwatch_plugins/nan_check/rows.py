"""Reads the bad samples off the tensors that a non-finite value passes through."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opwatch_plugins.nan_check.values import COMPUTED, Origin, Value

if TYPE_CHECKING:
    from opwatch.plugin import Tally


def offer_rows(
    origin: Origin, value: Value, tally: Tally, weight_shapes: set[tuple[int, ...]]
) -> None:
    if origin.rows_exact or origin.moment.pass_number != value.moment.pass_number:
        return
    shape, samples = tuple(value.shape), value.moment.samples
    if len(shape) > 2 and shape[0] != samples == shape[1]:
        origin.rows, origin.sequence_first = (), True
    exact = shape[:1] == (samples,)
    if not tally.rows or (origin.sequence_first and not exact):
        return
    if shape in weight_shapes or shape[::-1] in weight_shapes:
        # It may be a weight, its gradient or a statistic whose size only happens to fit.
        place, rule = value.place, value.rule
        forward = place is not None and place.phase == "forward" and not rule.casts
        activation = forward or (rule.pointwise and place is origin.place)
        statistic = len(shape) == 1 and "batch_norm" in rule.base
        if statistic or not (exact and activation and value.sort is COMPUTED):
            return
    # Tokens are flattened sample by sample into matrices, and heads into batches of matrices.
    flattened = len(shape) <= 2 or value.rule.base.endswith(("bmm", "softmax"))
    if exact or (flattened and not origin.rows):
        origin.rows, origin.rows_exact = tally.rows, exact
