"""The kernels' arithmetic in PyTorch. It runs on the CPU, and the kernels match it bit for bit.

Everything is float32. Divisors and dividends are tensors, because PyTorch may turn a division
that involves a Python number into a multiplication by a reciprocal.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from opwatch_plugins.fake_quant import noise
from opwatch_plugins.fake_quant.scheme import E4M3, ELEMENTS, Minifloat, Scheme, Tiling

FLOAT_MAX = torch.finfo(torch.float32).max
_EXPONENT = 0x7F800000
_BELOW_HALF = 0.5 - 2.0**-25  # adding 0.5 itself would round 0.49999997 up to 1


class Grid(NamedTuple):
    """The levels that one scale spans."""

    multiplier: Tensor  # from a value to a level
    step: Tensor  # from a level to a value
    threshold: Tensor  # the value of the highest level; with a zero point, the larger side's scale
    zero: Tensor | None = None  # the level that stands for 0


def measure(x: Tensor, tiling: Tiling, sides: int) -> Tensor:
    """The largest finite magnitude under each scale, as a *peak*.

    A peak is that float32's bits plus one, or 0 where nothing is finite. Peaks order as integers.
    With two sides, those of the positive values come first, then those of the negative ones.
    """
    values, axes = _tiled(x, tiling), 1 if tiling.grouped else (0, 2)
    if sides == 1:
        largest = values.abs().nan_to_num_(-1.0, -1.0).amax(axes).float().flatten()
    else:
        none = -torch.inf
        ends = [side.nan_to_num(none, none, none).amax(axes) for side in (values, -values)]
        both = torch.stack(ends).float().flatten()
        largest = both.clamp(min=0).abs_().masked_fill_(both == none, -1.0)
    return (largest.view(torch.int32) + 1).clamp_(min=0)


def observe(peaks: Tensor, state: Tensor | None, scheme: Scheme) -> Tensor:
    """Update `state` in place, and return the scales. Without a state they are the magnitudes."""
    found, magnitude = peaks > 0, (peaks - 1).clamp_(min=0).view(torch.float32)
    if state is None:
        return magnitude
    state = state.view(torch.float32).view(scheme.state_rows, -1)
    if scheme.observer == "abs_max":
        rows = [magnitude]
    elif scheme.observer == "moving_average_abs_max":
        total = (scheme.rate * state[1] + magnitude).clamp_(max=FLOAT_MAX)
        weight = scheme.rate * state[2] + 1
        rows = [total / weight, total, weight]
    elif scheme.observer == "ema_abs_max":
        mixed = (scheme.rate * state[0] + (1 - scheme.rate) * magnitude).clamp_(max=FLOAT_MAX)
        rows = [mixed.where(state[1] > 0, magnitude), torch.ones_like(mixed)]
    else:
        window, position = state[2:], state[1:2].long()
        window.scatter_(0, position, magnitude.where(found, window.gather(0, position)))
        rows = [window.amax(0), (state[1] + 1) % scheme.window]
    state[: len(rows)] = torch.stack(rows).where(found, state[: len(rows)])
    return magnitude if scheme.observer == "abs_max" else state[0].clone()


def measure_and_observe(x: Tensor, tiling: Tiling, state: Tensor | None, scheme: Scheme) -> Tensor:
    return observe(measure(x, tiling, scheme.sides), state, scheme)


def quantize(
    x: Tensor,
    tiling: Tiling,
    scheme: Scheme,
    scales: Tensor | None,
    *,
    out: Tensor | None,
    state: Tensor | None = None,
    unclipped: Tensor | None = None,
    tally: Tensor | None = None,
    seed: Tensor | None = None,
) -> None:
    """Quantize `x` into `out`, which has the same strides and may be `x`.

    Without `scales`, each group is scaled by its own largest magnitude, which an `abs_max`
    observer's `state` takes down. For nvfp4, `scales` is the one scale of the whole tensor.
    With a `seed`, rounding is stochastic.
    """
    source = _tiled(x, tiling)
    values = source.float()
    grid = grid_of(x, tiling, scheme, scales, state)
    finite = values.abs() <= FLOAT_MAX
    scaled = values * grid.multiplier
    chance = None if seed is None else noise.uniform(seed, tiling.elements).view(scaled.shape)
    levels = _round(scaled, grid, scheme, chance)
    largest = torch.finfo(x.dtype).max
    restored = _restore(levels, grid, scheme).clamp_(-largest, largest).to(x.dtype)
    if unclipped is not None or tally is not None:
        clipped = _clipped(values, scaled, grid, scheme) & finite
        if unclipped is not None:
            _tiled(unclipped, tiling).copy_(~clipped)
        if tally is not None:
            _add_up(tally, values.where(finite, 0), restored.where(finite, 0), grid)
            tally[2:4] += torch.stack([finite.sum(), clipped.sum()])
    if out is not None:
        result = restored if scheme.dequantize else levels.to(x.dtype)
        torch.where(finite, result, source, out=_tiled(out, tiling))


def grid_of(
    x: Tensor, tiling: Tiling, scheme: Scheme, scales: Tensor | None, state: Tensor | None = None
) -> Grid:
    """The grid of every scale, shaped to broadcast over the tiling."""
    if scales is None or scheme.blocked:
        scale = measure_and_observe(x, tiling, state, scheme)
    else:
        scale = scales
    shape = (tiling.outer, 1, tiling.inner) if tiling.grouped else (1, tiling.length, 1)
    if not scheme.symmetric:
        above, below = scale.view(2, *shape)
        return _grid_with_zero_point(above, below, scheme)
    scale = scale.view(shape)
    highest = scale.new_full((), scheme.highest)
    if scheme.format == "int":
        multiplier = highest * torch.where(scale <= 1e-30, scale + 1e-6, scale).reciprocal()
        if scheme.ties == "half_away":
            multiplier = multiplier.where(scale > 0, 0)  # Paddle clips to the scale first
        return Grid(multiplier, scale / highest, scale)
    if not scheme.blocked:
        return Grid((highest / scale).clamp_(max=FLOAT_MAX), scale / highest, scale)
    if scales is None:
        step = (_power_of_two(scale) / _power_of_two(highest)).clamp_(min=2.0**-127)
        multiplier = step.reciprocal()
    else:
        unit = (scales.view(()) / (highest * E4M3.largest)).clamp_(min=2.0**-120)
        block = _nearest((scale / highest / unit).clamp_(E4M3.smallest_normal, E4M3.largest), E4M3)
        step, multiplier = unit * block, unit.reciprocal() / block
    return Grid(multiplier, step, (step * highest).clamp_(max=FLOAT_MAX))


def _grid_with_zero_point(above: Tensor, below: Tensor, scheme: Scheme) -> Grid:
    """In the order of operations of torchao's `choose_qparams_affine`."""
    steps = above.new_full((), scheme.highest - scheme.lowest)
    step = ((above + below).clamp_(max=FLOAT_MAX) / steps).clamp_(min=2.0**-126)
    zero = ((below / step).round_() + scheme.lowest).clamp_(max=scheme.highest)
    return Grid(step.reciprocal(), step, above.maximum(below), zero)


def _tiled(x: Tensor, tiling: Tiling) -> Tensor:
    outer, length, inner, _ = tiling
    return x.as_strided((outer, length, inner), (length * inner, inner, 1))


def _power_of_two(x: Tensor) -> Tensor:
    """The largest power of two that is at most |x|, or 0 for a subnormal."""
    return (x.view(torch.int32) & _EXPONENT).view(torch.float32)


def _nearest(magnitude: Tensor, element: Minifloat) -> Tensor:
    """Round to even by adding a number so large that the unwanted bits fall off."""
    binade = _power_of_two(magnitude).clamp_(min=element.smallest_normal)
    large = binade.mul_(2.0 ** (23 - element.mantissa_bits))
    return (magnitude + large).sub_(large)


def _whole_by_chance(x: Tensor, chance: Tensor) -> Tensor:
    """|x| + chance, rounded down as if the sum were exact, with the sign of `x`."""
    magnitude = x.abs()
    whole = magnitude.floor()
    return whole.add_(magnitude.sub_(whole) >= 1 - chance).copysign_(x)


def _round(scaled: Tensor, grid: Grid, scheme: Scheme, chance: Tensor | None) -> Tensor:
    if grid.zero is not None:
        whole = scaled.round() if chance is None else _whole_by_chance(scaled, chance)
        return whole.add_(grid.zero).clamp_(scheme.lowest, scheme.highest)
    clamped = scaled.clamp(scheme.lowest, scheme.highest)
    if scheme.format != "int":
        element = ELEMENTS[scheme.format]
        if chance is None:
            return _nearest(clamped.abs_(), element).copysign_(scaled)
        binade = _power_of_two(clamped).clamp_(min=element.smallest_normal)
        gap = binade.mul_(2.0**-element.mantissa_bits)
        return _whole_by_chance(clamped.div_(gap), chance).mul_(gap)
    if chance is not None:
        return _whole_by_chance(clamped, chance)
    if scheme.ties == "half_even":
        return clamped.round_()
    return clamped.abs_().add_(_BELOW_HALF).trunc_().copysign_(scaled)


def _restore(levels: Tensor, grid: Grid, scheme: Scheme) -> Tensor:
    if grid.zero is not None:
        return (levels - grid.zero).mul_(grid.step)
    if scheme.format != "int":
        return levels * grid.step
    # Paddle's (level * scale) / highest, moved by a power of two so that it cannot overflow.
    scale = grid.threshold
    shift = torch.full_like(scale, 2.0**-64).masked_fill_(scale > 1, 2.0**64)
    return (levels * (scale / shift)).div_(scale.new_full((), scheme.highest)).mul_(shift)


def _clipped(values: Tensor, scaled: Tensor, grid: Grid, scheme: Scheme) -> Tensor:
    if scheme.blocked:
        return scaled.abs() > scheme.highest
    if grid.zero is not None:
        nearest = scaled.round().add_(grid.zero)
        return (nearest > scheme.highest) | (nearest < scheme.lowest)
    floor = grid.threshold * (scheme.lowest / scheme.highest)
    return (values > grid.threshold) | (values < floor)


def _add_up(tally: Tensor, values: Tensor, restored: Tensor, grid: Grid) -> None:
    """See `stats.py` for the order of a tally."""
    tally[0] += values.double().square_().sum()
    tally[1] += (values - restored).double().square_().sum()
    tally[4] += ((restored == 0) & (values != 0)).sum()
    tally[5] = tally[5].maximum(grid.threshold.max())
    tally[6] = tally[6].minimum(grid.threshold.min())
