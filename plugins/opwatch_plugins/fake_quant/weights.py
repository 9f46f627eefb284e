"""A weight as evaluation would use it, outside any forward pass: for baking and exporting."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from opwatch import OpwatchError
from opwatch_plugins.fake_quant import reference
from opwatch_plugins.fake_quant.call import QuantizerCall, ScaleSource, check_tensor, prepared
from opwatch_plugins.fake_quant.scheme import QuantizerError, Scheme


class Levels(NamedTuple):
    """On the CPU, where the arithmetic gives the same bits as on a GPU.

    The weight is `(levels - zero) * step`, once `step` and `zero` are repeated over their groups.
    """

    levels: Tensor
    step: Tensor
    zero: Tensor | None
    state: Tensor | None


def whole(tensor: Tensor) -> Tensor:
    """Where FSDP2 has sharded it, every rank must call this."""
    gather = getattr(tensor, "full_tensor", None)
    return (gather() if gather else tensor).detach()


def levels_of(name: str, scheme: Scheme, state: Tensor | None, weight: Tensor) -> Levels:
    """Without a state, the weight has its own scales. It must not be empty."""
    weight = whole(weight).cpu()
    check_tensor(weight)
    if not weight.isfinite().all():
        raise OpwatchError(f"cannot export {name}: it holds a NaN or an infinity")
    scheme = scheme.changed(dequantize=False)
    weight = prepared(weight.contiguous(), scheme)
    levels, state = _quantized(weight, scheme, state)
    tiling, shape = scheme.tile(weight.shape, weight.stride())
    scales = None if state is None else state[0].view(torch.float32)
    grid = reference.grid_of(weight, tiling, scheme, scales)
    if scheme.group is None and scheme.axis is not None:  # so that it broadcasts to the levels
        along = scheme.axis % weight.dim()
        shape = tuple(size if axis == along else 1 for axis, size in enumerate(weight.shape))
    zero = None if grid.zero is None else grid.zero.reshape(shape)
    return Levels(levels.float(), grid.step.reshape(shape), zero, state)


def spread(numbers: Tensor, scheme: Scheme) -> Tensor:
    """Steps or zero points, in a shape that broadcasts to the levels."""
    if scheme.group is None:
        return numbers
    return numbers.repeat_interleave(scheme.group, -1 if scheme.axis is None else scheme.axis)


def check_bakeable(scheme: Scheme, weight: Tensor) -> None:
    if not scheme.dequantize:
        raise QuantizerError("with dequantize: false it has levels, which cannot be baked")
    if weight.is_meta:
        raise QuantizerError("it is on the meta device, as an offloaded weight is")
    check_tensor(weight.to_local() if hasattr(weight, "to_local") else weight)
    scheme.tile(weight.shape, weight.stride())


@torch.no_grad()
def bake(scheme: Scheme, state: Tensor | None, weight: Tensor) -> Tensor | None:
    """Overwrite `weight` with its quantized values. Returns the state that scaled them."""
    values, state = _quantized(whole(weight), scheme, state)
    if (mesh := getattr(weight, "device_mesh", None)) is not None:
        from torch.distributed.tensor import distribute_tensor

        placements = weight.placements  # type: ignore[attr-defined]
        values = distribute_tensor(values, mesh, placements, src_data_rank=None)
    weight.copy_(values)
    return state


def _quantized(x: Tensor, scheme: Scheme, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
    call = QuantizerCall(scheme, ScaleSource.FROZEN, state)
    if state is None:
        call = QuantizerCall(scheme.changed(observer="abs_max"), ScaleSource.OBSERVER)
    return call.run(x), call.state
