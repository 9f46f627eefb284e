"""Shows selected tensors to the plugins that watch them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from opwatch import _torch
from opwatch.taps.numbering import Call
from opwatch.taps.selected import Selected, Tap, name_of, parts


def show(tap: Tap, name: str, value: Any, call: Call) -> None:
    """Call it with the bus paused."""
    tap.fired = True
    if isinstance(value, Tensor) and _torch.is_transformed(value):
        value = _torch.stored_values(value)
    with torch.no_grad():
        tap.function(
            Selected(value, tap.selector.kind, name, call.number, call.batch, call.training)
        )


def show_parts(taps: Iterable[Tap], path: str, value: Any, call: Call) -> None:
    for tap in taps:
        for _, name, part in parts(tap, path, value):
            show(tap, name, part, call)


def show_named(
    taps: Iterable[Tap], values: Mapping[str, Any], number: Callable[[str], Call]
) -> None:
    for path, value in values.items():
        if wanting := [tap for tap in taps if tap.selector.matches(path)]:
            name = name_of(wanting[0].selector.kind, path)
            call = number(name)
            for tap in wanting:
                show(tap, name, value, call)
