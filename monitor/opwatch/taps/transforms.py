"""Replaces selected tensors, above autograd so that gradients flow."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from opwatch.bus.dispatch import Bus
from opwatch.errors import OpwatchError
from opwatch.structure import map_tensors
from opwatch.taps.numbering import Call
from opwatch.taps.selected import Selected, Tap, parts

KINDS = ("module", "input", "param", "grad")


def change(tap: Tap, name: str, tensor: Tensor, call: Call, bus: Bus) -> Tensor:
    tap.fired = True
    kind = tap.selector.kind
    selected = Selected(tensor, kind, name, call.number, call.batch, call.training, call.recomputed)
    with bus.paused(differentiable=True):
        result = tap.function(selected)
        if not isinstance(result, Tensor):
            raise OpwatchError(
                f"{tap.plugin}: the transform of {name} returned {type(result).__name__}, "
                "not a tensor"
            )
        if result is not tensor:
            bus.announce(f"opwatch.{tap.plugin}", tensor, result)
    return result


def change_parts(taps: Iterable[Tap], path: str, value: Any, call: Call, bus: Bus) -> Any:
    for tap in taps:
        changed = {
            key: change(tap, name, part, call, bus)
            for key, name, part in parts(tap, path, value)
            if isinstance(part, Tensor)
        }
        value = map_tensors(value, changed.get)
    return value
