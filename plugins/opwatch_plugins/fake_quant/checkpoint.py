"""The observers' states as one tensor, which is cheap to copy at every step."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from opwatch import OpwatchError

VERSION = 1


def pack(states: dict[str, Tensor]) -> dict[str, Any]:
    """A copy of `states`, on the device of the first."""
    flat = [state.view(-1) for state in states.values()]
    flat = flat or [torch.zeros(0, dtype=torch.int32, device="cpu")]
    device = flat[0].device
    return {
        "version": VERSION,
        "shapes": {name: tuple(state.shape) for name, state in states.items()},
        "states": torch.cat([part.to(device, non_blocking=device.type != "cpu") for part in flat]),
    }


def unpack(saved: dict[str, Any]) -> dict[str, Tensor]:
    """The states in `saved`, sharing no memory with it."""
    if saved.get("version") != VERSION:
        raise OpwatchError(
            f"the saved state of fake_quant has version {saved.get('version')!r}, "
            f"and this opwatch reads version {VERSION}"
        )
    shapes = saved["shapes"]
    with torch.inference_mode(False):
        parts = saved["states"].clone().split([math.prod(shape) for shape in shapes.values()])
        return {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=False)}
