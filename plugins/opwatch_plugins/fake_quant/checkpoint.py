"""The observers' states as one tensor, which is cheap to copy at every step."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from opwatch import OpwatchError

VERSION = 1
Named = dict[str, Tensor]


def pack(states: Named, streams: Named) -> dict[str, Any]:
    """A copy of both. Only a run with stochastic rounding has the keys of `streams`."""
    saved = {
        "version": VERSION,
        "shapes": {name: tuple(state.shape) for name, state in states.items()},
        "states": _joined(states),
    }
    if streams:
        saved |= {"stream_names": list(streams), "streams": _joined(streams)}
    return saved


def unpack(saved: dict[str, Any]) -> tuple[Named, Named]:
    """The states and the streams in `saved`, sharing no memory with it."""
    if saved.get("version") != VERSION:
        raise OpwatchError(
            f"the saved state of fake_quant has version {saved.get('version')!r}, "
            f"and this opwatch reads version {VERSION}"
        )
    states, streams = _split(saved["states"], saved["shapes"]), {}
    if "streams" in saved:
        streams = _split(saved["streams"], dict.fromkeys(saved["stream_names"], ()))
    return states, streams


def _joined(tensors: Named) -> Tensor:
    """On the device of the first."""
    flat = [tensor.view(-1) for tensor in tensors.values()]
    flat = flat or [torch.zeros(0, dtype=torch.int32, device="cpu")]
    device = flat[0].device
    return torch.cat([part.to(device, non_blocking=device.type != "cpu") for part in flat])


def _split(joined: Tensor, shapes: dict[str, tuple[int, ...]]) -> Named:
    with torch.inference_mode(False):
        parts = joined.clone().split([math.prod(shape) for shape in shapes.values()])
        return {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=False)}
